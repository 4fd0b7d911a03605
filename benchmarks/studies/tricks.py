"""This study compares three common optimisations of array code with their slow forms."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from benchmarks.bench import Bench
from jaxlm.bench import precision
from jaxlm.bench.corpus import SEED
from jaxlm.bench.variants import Variant


def run(bench: Bench) -> None:
    size, tokens = bench.pick(16, 512, 1024), bench.pick(32, 1024, 4096)
    random = np.random.default_rng(SEED)
    logits = random.standard_normal((size, size), np.float32)
    stream = bench.corpus.sized(tokens + 1).folded(size).stream[: tokens + 1]
    pairs = np.stack([stream[:-1], stream[1:]], axis=1)
    details: dict[str, Any] = {"matrix": [size, size], "tokens": tokens, "dtype": "float32"}

    bench.race("hoist repeated work", _hoisting(logits, pairs), **details)
    with jax.default_matmul_precision("float32"):  # or only the large product would use TF32
        variants = _products(logits, random.standard_normal((tokens, size), np.float32))
        bench.race("one matrix product", variants, products=precision.products(), **details)
    bench.race("one early transfer", _transfers(logits, pairs), **details)


def _hoisting(logits: np.ndarray, pairs: np.ndarray) -> dict[str, Variant]:
    """Score batches of 16 with a bigram table that has to be normalised."""
    normalise = jax.jit(jax.nn.log_softmax)
    look_up = jax.jit(lambda table, batch: table[batch[:, 0], batch[:, 1]])

    def repeated(logits: Array, *batches: Array) -> list[Array]:
        return [look_up(normalise(logits), batch) for batch in batches]

    def hoisted(logits: Array, *batches: Array) -> list[Array]:
        table = normalise(logits)
        return [look_up(table, batch) for batch in batches]

    inputs = logits, *pairs.reshape(-1, 16, 2)
    return {
        "normalise for each batch": Variant(repeated, len(pairs), inputs, calls=len(inputs) - 1),
        "normalise once": Variant(hoisted, len(pairs), inputs, calls=len(inputs) - 1),
    }


def _products(matrix: np.ndarray, vectors: np.ndarray) -> dict[str, Variant]:
    forms: dict[str, Callable[[Array, Array], Array]] = {
        "compiled loop of matrix-vector products": lambda m, vs: jax.lax.map(m.__matmul__, vs),
        "matrix product": lambda m, vs: vs @ m.T,
    }
    return {name: Variant(jax.jit(f), len(vectors), (matrix, vectors)) for name, f in forms.items()}


def _transfers(table: np.ndarray, pairs: np.ndarray) -> dict[str, Variant]:
    """Both make a call a token, start on the host and end with the total on the device."""
    add = jax.jit(lambda table, total, pair: total + table[pair[0], pair[1]])
    add_next = jax.jit(lambda table, total, pairs, n: (add(table, total, pairs[n]), n + 1))

    def late(table: Array, total: Array, _: Array) -> Array:
        for pair in pairs:
            total = add(table, total, jax.device_put(pair))
        return total

    def early(table: Array, total: Array, n: Array) -> Array:
        moved = jax.device_put(pairs)
        for _ in range(len(pairs)):
            total, n = add_next(table, total, moved, n)
        return total

    inputs = table, np.float32(0), np.int32(0)
    return {
        "a transfer a token": Variant(late, len(pairs), inputs, calls=len(pairs)),
        "one transfer": Variant(early, len(pairs), inputs, calls=len(pairs)),
    }
