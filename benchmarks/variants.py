"""The variants that several studies share."""

from typing import Any

import jax
import numpy as np

import jaxlm
from benchmarks.workloads import count_model
from jaxlm import neural, ngram
from jaxlm.bench import precision
from jaxlm.bench.corpus import SEED, Corpus
from jaxlm.bench.shapes import Shape
from jaxlm.bench.variants import Variant


def counting(corpus: Corpus, order: int) -> Variant:
    """Time ids on the device to an indexed model, and report the n-grams of orders 2 and up."""
    details: dict[str, Any] = {"order": order, "dtype": "int32"}

    def answer(model: ngram.BackoffModel) -> list[int]:
        details["ngrams"] = model.sizes.tolist()
        return details["ngrams"][1:]

    return Variant(
        lambda stream: count_model(stream, corpus.alphabet, order),
        len(corpus),
        (corpus.stream,),
        answer=answer,
        details=details,
    )


def scoring(model: jaxlm.Model, stream: np.ndarray, on_device: bool = False) -> Variant:
    """Time scoring from host to host, or on the device alone, and report the total."""

    def total(scores: Any) -> float:
        return float(np.asarray(scores).sum(dtype=np.float64))

    if on_device:
        return Variant(model.log_probs, len(stream), (stream,), answer=total)
    return Variant(lambda: jaxlm.score_tokens(model, stream), len(stream), answer=total)


def sampling(model: jaxlm.Model, sentences: int, max_length: int = 200) -> Variant:
    """Time drawing sentences as ids on the host. Padding does not count as work."""
    key = jax.random.key(SEED)

    def draw() -> np.ndarray:
        return np.asarray(jaxlm.sample(model, key, sentences, max_length=max_length))

    def real(ids: np.ndarray) -> int:
        return int((ids != jaxlm.PAD).sum())

    return Variant(draw, real, details={"sentences": sentences, "max_length": max_length})


def training(shape: Shape, corpus: Corpus, steps: int) -> Variant:
    """One epoch of plain Adam, shuffling included."""
    key, recipe = jax.random.key(SEED), shape.recipe()
    return Variant(
        lambda model, stream: neural.train(model, stream, key, recipe),
        steps * shape.batch,
        (shape.model(), shape.stream(corpus, steps)),
        calls=steps,
        answer=lambda run: run.train_loss,
        details=shape._asdict() | {"products": precision.products(shape.dtype)},
    )
