"""The models and pieces of work that several studies measure."""

from functools import lru_cache
from typing import Any

import jax
import numpy as np

import jaxlm
from benchmarks.bench import Bench
from jaxlm import neural, ngram
from jaxlm.bench import precision
from jaxlm.bench.corpus import SEED, Corpus
from jaxlm.bench.shapes import LARGE, MEDIUM, SMALL, Shape
from jaxlm.bench.variants import Variant


def order(bench: Bench) -> int:
    """Return the count models' order. It is low in a short run, since each order must compile."""
    return bench.pick(2, 3, 5)


def main_corpus(bench: Bench) -> Corpus:
    """The corpus as it is, or for an accelerator grown tenfold."""
    return _grown(bench.corpus, main_tokens(bench))


def main_tokens(bench: Bench) -> int:
    return len(bench.corpus) * bench.pick(1, 1, 1, 10)


_grown = lru_cache(1)(Corpus.sized)


def networks(bench: Bench) -> dict[str, tuple[Shape, int]]:
    """The small model and one that fills the device, with the steps to time."""
    name = bench.pick("medium", "medium", "medium", "large")
    shape = bench.pick(Shape(50, 2, 8, 8, 64), MEDIUM._replace(batch=256), MEDIUM, LARGE)
    if bench.accelerated and bench.scale == "tiny":
        name, shape = "large", shape._replace(dtype=LARGE.dtype)
    return {"small": (SMALL, bench.pick(4, 200, 2000)), name: (shape, bench.pick(2, 2, 16, 100))}


def count_model(stream: Any, alphabet: jaxlm.Alphabet, order: int) -> ngram.BackoffModel:
    return ngram.estimate(ngram.count(stream, alphabet, order))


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


def phrases(corpus: Corpus, count: int, length: int = 8) -> np.ndarray:
    """N-grams from seeded places of the corpus, one in each row."""
    starts = np.random.default_rng(SEED).integers(len(corpus), size=count)
    return corpus.stream.take(starts[:, None] + np.arange(length), mode="wrap")
