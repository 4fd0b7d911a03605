"""Sums over whole tables, each as one plain loop and in a parallel form."""

from operator import attrgetter

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Integer

from jaxlm import tuning

_serial = attrgetter("serial_sums")


def cumulative(values: Integer[Array, " n"]) -> Integer[Array, " n"]:
    def loop(values: Array) -> Array:
        return lax.scan(lambda total, x: (total + x,) * 2, jnp.zeros((), values.dtype), values)[1]

    return tuning.select(_serial, loop, lax.cumsum, values)


def widest_step(offsets: Int[Array, " n"]) -> Int[Array, ""]:
    """The largest difference between neighbours."""

    def loop(offsets: Array) -> Array:
        def step(n: Array, widest: Array) -> Array:
            return jnp.maximum(widest, offsets[n] - offsets[n - 1])

        return lax.fori_loop(1, len(offsets), step, jnp.int32(0))

    return tuning.select(_serial, loop, lambda x: jnp.diff(x).max(), offsets)


def tally(values: Int[Array, " n"], size: int) -> Int[Array, " size"]:
    """How many of the values are 0, 1, and so on, for a small `size`."""

    def scatter(values: Array) -> Array:
        return jax.ops.segment_sum(jnp.ones_like(values), values, size)

    def compare(values: Array) -> Array:
        return jnp.stack([jnp.sum(values == k, dtype=jnp.int32) for k in range(size)])

    return tuning.select(_serial, scatter, compare, values)
