"""This study measures the machine's basic rates, and the share of them that each workload reaches.

Counting must sort every token once for each order. Scoring and sampling need one random read for
each token and order, although a model that fits in the cache can beat that rate. Training is
compared with a bare matrix product in the same precision.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads
from benchmarks.bench import Bench
from benchmarks.variants import counting, sampling, scoring, training
from jaxlm.bench import precision
from jaxlm.bench.corpus import SEED
from jaxlm.bench.variants import Variant


def run(bench: Bench) -> None:
    bench.run_parts(PARTS)


class _Limits:
    """Rates, and the workloads that they limit. A continued run measures both again."""

    def __init__(self, bench: Bench) -> None:
        self.bench, self.rates = bench.afresh(), dict[str, float]()

    def measure(self, work: str, unit: str, variant: Variant, **details: Any) -> None:
        """Measure a rate. Only the first row of the result is copied to the host."""
        shapes = [np.shape(array) for array in variant.inputs]
        variants = {"JAX": replace(variant, answer=lambda result: result[:1])}
        for result in self.bench.race(work, variants, unit=unit, shapes=shapes, **details).values():
            self.rates[work] = result.rate

    def race(self, work: str, variant: Variant, limit: str, each: float) -> None:
        """Measure a workload, one token of which needs `each` units of the `limit`."""
        floor = each / self.rates[limit] if limit in self.rates else None
        self.bench.race(work, {"jaxlm": replace(variant, floor=floor)}, limit=limit)


def _table(bench: Bench) -> jax.Array:
    """Return a table far larger than any cache. Its values do not matter."""
    return jnp.arange(bench.pick(1000, 2**24, 10**8, 10**9), dtype=jnp.int32)


def copying(bench: Bench) -> Variant:
    """Copy a large table, and count the bytes that are read and those that are written."""
    # Into a buffer that exists, because a CPU would otherwise spend the time on page faults.
    overwrite = jax.jit(lambda old, new: old.at[:].set(new + 1), donate_argnums=0, keep_unused=True)
    target = [jnp.zeros_like(table := _table(bench))]

    def copy(table: jax.Array) -> jax.Array:
        target.append(overwrite(target.pop(), table))
        return target[0]

    return Variant(copy, 2 * table.nbytes, (table,), answer=lambda result: result[:1])


def _copy(bench: Bench) -> None:
    _Limits(bench).measure("copy", "byte", copying(bench), dtype="int32")


def _gather_and_sort(limits: _Limits) -> None:
    random, size = np.random.default_rng(SEED), limits.bench.pick(1000, 2**22, 10**7, 10**8)
    places = random.integers(len(table := _table(limits.bench)), size=size, dtype=np.int32)
    gather = jax.jit(lambda table, places: table[places])
    limits.measure("gather", "read", Variant(gather, size, (table, places)), dtype="int32")
    with jax.enable_x64(True):
        keys = random.integers(2**63, size=size, dtype=np.uint64)
        sort = jax.jit(lambda keys: jax.lax.sort(keys, is_stable=False))
        limits.measure("sort", "key", Variant(sort, size, (keys,)), dtype="uint64")


def _count_models(bench: Bench) -> None:
    _gather_and_sort(limits := _Limits(bench))
    corpus, order = workloads.main_corpus(bench), workloads.order(bench)
    limits.race("count and estimate", counting(corpus, order), "sort", order)
    model = workloads.count_model(corpus.stream, corpus.alphabet, order)
    variant = scoring(model, corpus.stream, on_device=bench.accelerated)
    limits.race("score", variant, "gather", order)
    limits.race("sample", sampling(model, bench.pick(2, 1000, 10_000)), "gather", order)


def _networks(bench: Bench) -> None:
    limits, rows = _Limits(bench), bench.pick(16, 1024, 2048, 8192)
    matrices = np.random.default_rng(SEED).standard_normal((2, rows, rows), np.float32)
    for dtype in ["float32", "bfloat16"] if bench.accelerated else ["float32"]:
        inputs, products = tuple(matrices.astype(jnp.dtype(dtype))), precision.products(dtype)
        variant = Variant(jax.jit(jnp.matmul), 2 * rows**3, inputs)
        limits.measure(_matmul(dtype), "FLOP", variant, dtype=dtype, products=products)
    for name, (shape, steps) in workloads.networks(bench).items():
        work, variant = f"train the {name} network", training(shape, bench.corpus, steps)
        limits.race(work, variant, _matmul(shape.dtype), shape.flops_per_token)


def _matmul(dtype: str) -> str:
    products = precision.products(dtype)
    return f"matmul, {dtype}" if products == dtype else f"matmul, {dtype} as {products}"


PARTS = {"copy": _copy, "count-models": _count_models, "networks": _networks}
