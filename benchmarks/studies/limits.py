"""The rates that JAX reaches on this machine, and each workload as a share of what they allow.

Counting needs a sort of every token for each order. Scoring and sampling need a random read for
each token and order, though a model that stays in the cache can beat that rate. Training needs its
matrix products.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads
from benchmarks.bench import Bench
from benchmarks.corpus import SEED
from benchmarks.variants import Variant


def run(bench: Bench) -> None:
    rates, order = _rates(bench), workloads.order(bench)

    def race(work: str, variant: Variant, limit: str, each: float) -> None:
        """`each` is how much of the limit's unit one token needs."""
        floor = each / rates[limit] if limit in rates else None
        bench.race(work, {"jaxlm": replace(variant, floor=floor)}, limit=limit)

    with bench.part("count models"):
        corpus = workloads.main_corpus(bench)
        race("count and estimate", workloads.counting(corpus, order), "sort", order)
        model = workloads.count_model(corpus.stream, corpus.alphabet, order)
        variant = workloads.scoring(model, corpus.stream, on_device=bench.device != "cpu")
        race("score", variant, "gather", order)
        race("sample", workloads.sampling(model, bench.pick(2, 1000, 10_000)), "gather", order)
    for name, (shape, steps) in workloads.networks(bench).items():
        variant = workloads.training(shape, bench.corpus, steps)
        race(f"train the {name} network", variant, f"matmul, {shape.dtype}", shape.flops_per_token)


def _rates(bench: Bench) -> dict[str, float]:
    random, rates = np.random.default_rng(SEED), {}
    size, rows = bench.pick(1000, 2**22, 10**7, 10**8), bench.pick(16, 1024, 2048, 8192)
    table = random.integers(2**31, size=bench.pick(1000, 2**24, 10**8, 10**9), dtype=np.int32)

    def measure(work: str, unit: str, variant: Variant, dtype: str) -> None:
        shapes = [np.shape(array) for array in variant.inputs]
        for result in bench.race(
            work, {"JAX": variant}, unit=unit, dtype=dtype, shapes=shapes
        ).values():
            rates[work] = result.rate

    # Into a buffer that exists, because a CPU would otherwise spend the time on page faults.
    overwrite = jax.jit(lambda old, new: old.at[:].set(new + 1), donate_argnums=0, keep_unused=True)
    target = [jnp.zeros_like(table)]

    def copy(table: jax.Array) -> jax.Array:
        target.append(overwrite(target.pop(), table))
        return target[0]

    measure("copy", "byte", Variant(copy, 2 * table.nbytes, (table,)), "int32")
    places = random.integers(len(table), size=size, dtype=np.int32)
    measure("gather", "read", Variant(jax.jit(lambda t, i: t[i]), size, (table, places)), "int32")
    with jax.enable_x64(True):
        keys = random.integers(2**63, size=size, dtype=np.uint64)
        sort = jax.jit(lambda keys: jax.lax.sort(keys, is_stable=False))
        measure("sort", "key", Variant(sort, size, (keys,)), "uint64")
    for dtype in ["float32"] if bench.device == "cpu" else ["float32", "bfloat16"]:
        inputs = tuple(random.standard_normal((2, rows, rows), np.float32).astype(jnp.dtype(dtype)))
        variant = Variant(jax.jit(jnp.matmul), 2 * rows**3, inputs)
        measure(f"matmul, {dtype}", "FLOP", variant, dtype)
    return rates
