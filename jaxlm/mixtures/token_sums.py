"""Floating-point sums by token that repeat bit for bit on every device.

A range coder needs the very same distribution when it decodes as when it encoded.
"""

from functools import partial
from operator import attrgetter

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxlm import tuning
from jaxlm.ngram.grouping import sort_groups


def sums_by_token(
    tokens: Int[Array, " n"], columns: tuple[Float[Array, " n"], ...], size: int
) -> tuple[Float[Array, " size"], ...]:
    """For each column, the sum of its values for each of `size` ids. `PAD` is left out."""
    scattered, by_sorting = partial(_scattered, size), partial(_by_sorting, size)
    return tuning.select(attrgetter("ordered_scatters"), scattered, by_sorting, tokens, *columns)


def _scattered(size: int, tokens: Array, *columns: Array) -> tuple[Array, ...]:
    """Files that a CPU compressed with a cache decode only with this order of additions."""
    return tuple(jax.ops.segment_sum(column, tokens, size) for column in columns)


def _by_sorting(size: int, tokens: Array, *columns: Array) -> tuple[Array, ...]:
    """Sort by token, add up each run of equal tokens in a fixed tree, and store the run's total.

    The differences of one running sum would be simpler, but would lose the tiny values.
    """

    def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return right[0], right[1] + jnp.where((left[0] == right[0])[:, None], left[1], 0)

    zeros = jnp.zeros_like(tokens)
    order = sort_groups(zeros, zeros + len(tokens), tokens.astype(jnp.uint32))
    tokens = tokens[order]
    _, sums = lax.associative_scan(add, (tokens, jnp.stack(columns, axis=1)[order]))
    last = jnp.append(tokens[:-1] != tokens[1:], True) & (tokens >= 0)
    rows = jnp.where(last, tokens, size + jnp.arange(len(tokens), dtype=tokens.dtype))
    blank = jnp.zeros(size, sums.dtype)
    return tuple(blank.at[rows].set(each, mode="drop", unique_indices=True) for each in sums.T)
