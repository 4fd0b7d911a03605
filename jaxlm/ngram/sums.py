"""Sums over whole tables.

On a CPU, XLA splits a long sum into a tree of kernels. Each takes time to compile and memory to
fill, so one plain loop is sooner on both counts. Accelerators need the tree.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Integer


def cumulative(values: Integer[Array, " n"]) -> Integer[Array, " n"]:
    def loop(values: Array) -> Array:
        return lax.scan(lambda total, x: (total + x,) * 2, jnp.zeros((), values.dtype), values)[1]

    return lax.platform_dependent(values, cpu=loop, default=lax.cumsum)


def widest_step(offsets: Int[Array, " n"]) -> Int[Array, ""]:
    """The largest difference between neighbours."""

    def loop(offsets: Array) -> Array:
        def step(n: Array, widest: Array) -> Array:
            return jnp.maximum(widest, offsets[n] - offsets[n - 1])

        return lax.fori_loop(1, len(offsets), step, jnp.int32(0))

    return lax.platform_dependent(offsets, cpu=loop, default=lambda x: jnp.diff(x).max())


def tally(values: Int[Array, " n"], size: int) -> Int[Array, " size"]:
    """How many of the values are 0, 1, and so on, for a small `size`."""

    def scatter(values: Array) -> Array:
        return jax.ops.segment_sum(jnp.ones_like(values), values, size)

    def compare(values: Array) -> Array:
        return jnp.stack([jnp.sum(values == k, dtype=jnp.int32) for k in range(size)])

    return lax.platform_dependent(values, cpu=scatter, default=compare)
