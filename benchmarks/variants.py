"""The variants that several studies share."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxlm
from benchmarks.bench import Bench
from jaxlm import neural
from jaxlm.bench import precision
from jaxlm.bench.corpus import SEED, Corpus
from jaxlm.bench.shapes import Shape
from jaxlm.bench.variants import Variant
from jaxlm.bench.workloads import building


def counting(corpus: Corpus, order: int) -> Variant:
    """Time a build without its roofline, whose probes would add to a device's peak memory."""
    return replace(building(corpus, order), cost=None)


def scoring(model: jaxlm.Model, stream: np.ndarray, on_device: bool = False) -> Variant:
    """Time scoring from host to host, or on the device alone, and report the total."""

    def total(scores: Any) -> float:
        return float(np.asarray(scores).sum(dtype=np.float64))

    details = {"dtype": "float32"}
    if on_device:
        return Variant(model.log_probs, len(stream), (stream,), answer=total, details=details)
    return Variant(
        lambda: jaxlm.score_tokens(model, stream), len(stream), answer=total, details=details
    )


def sampling(model: jaxlm.Model, sentences: int, max_length: int = 200) -> Variant:
    """Time drawing sentences as ids on the host. Padding does not count as work."""
    key = jax.random.key(SEED)

    def draw() -> np.ndarray:
        return np.asarray(jaxlm.sample(model, key, sentences, max_length=max_length))

    def real(ids: np.ndarray) -> int:
        return int((ids != jaxlm.PAD).sum())

    details = {"sentences": sentences, "max_length": max_length, "dtype": "float32"}
    return Variant(draw, real, details=details)


def training(shape: Shape, corpus: Corpus, steps: int) -> Variant:
    """One epoch of plain Adam, shuffling included."""
    key, recipe = jax.random.key(SEED), shape.recipe()
    return Variant(
        lambda model, stream: neural.train(model, stream, key, recipe),
        steps * shape.batch,
        (shape.model(), shape.stream(corpus, steps)),
        calls=steps,
        answer=lambda run: run.train_loss,
        details=shape._asdict() | {"steps": steps, "products": precision.products(shape.dtype)},
    )


def large_table(bench: Bench) -> jax.Array:
    """Return a table far larger than any cache. Its values do not matter."""
    return jnp.arange(bench.pick(1000, 2**26, 10**8, 10**9), dtype=jnp.int32)


def copying(bench: Bench) -> Variant:
    """Copy a large table, and count the bytes that are read and those that are written."""
    # Into a buffer that exists, because a CPU would otherwise spend the time on page faults.
    overwrite = jax.jit(lambda old, new: old.at[:].set(new + 1), donate_argnums=0, keep_unused=True)
    target = [jnp.zeros_like(table := large_table(bench))]

    def copy(table: jax.Array) -> jax.Array:
        target.append(overwrite(target.pop(), table))
        return target[0]

    return Variant(copy, 2 * table.nbytes, (table,), answer=lambda result: result[:1])
