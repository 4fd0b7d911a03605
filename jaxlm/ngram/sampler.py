"""Sample from a back-off model by rejection, at a cost that does not grow with the vocabulary.

Every stored continuation of the context, at every order, is proposed in proportion to its
probability times the back-off weights above it. A proposal is accepted if no longer n-gram holds
its token, so accepted tokens follow the model's distribution exactly. Each order offers a mass of
at most 1, so on average a token takes fewer attempts than the model has orders.

These bounds hold for a model that sums to one, but the weights are leaves and can be anything. The
sampler rejects every proposal for which its fixed-point sums would overflow or be too coarse, and
`jaxlm.sample` then finishes the sentence from the model's full distribution.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxlm.model import Ids, is_traced
from jaxlm.ngram.columns import MISSING, as_column, search_loop, take
from jaxlm.ngram.index import Index, context_rows, mulhi
from jaxlm.runtime import devices, tuning
from jaxlm.streams import PAD

# A probability of 1 in fixed point. Float32 sums would lose the rare words of a large vocabulary.
_ONE = 2.0**31
# The most that a context's stored probabilities may add up to. Their sum wraps around at 2.
_MOST = 1.5
# The least mass that the orders up to each one must offer, or rounding would distort the samples.
_LEAST = 1 / 16
# How many contexts are checked at once.
_BLOCK = 1 << 22

# Each model's sampler is cached while the model lives. Changing a weight makes another model.
_samplers: WeakKeyDictionary[Any, "BackoffSampler | None"] = WeakKeyDictionary()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BackoffSampler:
    """A `Sampler` whose state is the row of the context at each order."""

    indexes: tuple[Index, ...]
    log_backoffs: tuple[Float[Array, " _rows"], ...]
    sums: tuple[UInt32[Array, " _rows"], ...]
    # Whether the stored probabilities of every context add up to at most `_MOST`.
    in_range: Bool[Array, ""]
    boundary: int = field(metadata={"static": True})

    def start(self, context: Ids) -> Int[Array, " contexts"]:
        return context_rows(self.indexes, context, self.boundary)

    def attempt(
        self, key: PRNGKeyArray, rows: Int[Array, " contexts"]
    ) -> tuple[Int[Array, ""], Int[Array, " contexts"]]:
        order_bits, row_bits = jax.random.bits(key, (2,), jnp.uint32)
        size = len(self.sums[0]) - 1
        token, total = _pick(self.sums[0], jnp.int32(0), jnp.int32(size), size, row_bits)
        tokens, offers, least = [token], [total], total
        for n, index in enumerate(self.indexes):
            row, mass = _pick(self.sums[n + 1], *index.span(rows[n]), index.width, row_bits)
            log_backoff = jnp.where(rows[n] == MISSING, 0, take(self.log_backoffs[n], rows[n]))
            backoff = jnp.exp(log_backoff.astype(jnp.float32))
            total = backoff * total + mass
            offers, least = [*(backoff * offer for offer in offers), total], jnp.fmin(least, total)
            tokens.append(take(index.tokens, row))
        point = (order_bits >> 8) * 2.0**-24 * total
        order = jnp.minimum(jnp.sum(jnp.stack(offers) <= point, dtype=jnp.int32), len(rows))
        token = lax.optimization_barrier(lax.select_n(order, *tokens))

        found = [index.find(rows[n, None], token[None]) for n, index in enumerate(self.indexes)]
        after = jnp.concatenate([token[None], *found])
        accepted = jnp.all((after == MISSING) | (jnp.arange(len(after)) <= order))
        accepted &= self.in_range & (least >= _LEAST) & jnp.isfinite(total)
        return jnp.where(accepted, token, PAD), jnp.where(accepted, after[:-1], rows)


def sampler_of(model: Any) -> BackoffSampler | None:
    """Return the sampler of a `BackoffModel`, or `None` if its sums are known to overflow.

    The sums take four bytes per n-gram, so they are made on first use. They are cached unless the
    weights are traced, or are NumPy arrays, which can change in place.
    """
    if model in _samplers:
        return _samplers[model]
    sizes = [4 * as_column(column).rows_per_device for column in model.stored_log_probs]
    remedy = "Free some memory, or use a smaller model."
    devices.require_memory(sum(sizes) + max(sizes), "sampling", remedy)
    starts = [np.array([0, model.alphabet.size], np.int32), *(x.starts for x in model.indexes)]
    sums: list[Any] = []
    in_range: Any = np.True_
    for log_probs, offsets in zip(model.stored_log_probs, starts, strict=True):
        column, in_range = running_sums(log_probs, offsets, in_range)
        sums.append(column)
    tables = model.indexes, model.log_backoffs, tuple(sums)
    sampler: Any = BackoffSampler(*tables, in_range, model.alphabet.boundary)
    if is_traced(sampler):
        return sampler
    sampler = sampler if in_range else None
    if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model.stored_log_probs)):
        _samplers[model] = sampler
    return sampler


@jax.jit
def running_sums(log_probs: Any, starts: Any, in_range: Any) -> tuple[Any, Bool[Array, ""]]:
    """Return the probability before each row of one order and after its last row, and whether
    this order and those below (`in_range`) give no context more than `_MOST`.

    The sums wrap around, which leaves differences below 2 exact. Counting the wraps detects larger
    differences.
    """

    def sums_and_wraps(values: Array, prefix_sums: Callable[[Array], Array]) -> tuple[Array, Array]:
        sums = prefix_sums(_fixed_point(values))
        return sums, prefix_sums(sums[1:] < sums[:-1])

    column = as_column(log_probs)
    sums, wraps = column.scan(sums_and_wraps)
    block = min(as_column(starts).rows_per_device, len(starts) - 1, _BLOCK)
    serial, parallel = partial(_in_range, 1), partial(_in_range, block)
    operands = sums, wraps, starts, in_range
    if column.mesh is not None:
        return sums, parallel(*operands)
    return sums, tuning.select(lambda t: t.serial_sums, serial, parallel, *operands)


def _in_range(block: int, sums: Any, wraps: Any, starts: Any, so_far: Any) -> Bool[Array, ""]:
    """Return whether `so_far` holds and no context exceeds `_MOST`, checking `block` at a time."""

    def check(n: Array, so_far: Array) -> Array:
        bounds = take(starts, n * block + jnp.arange(block + 1, dtype=jnp.int32))
        low, high = take(sums, bounds), take(wraps, bounds)
        wrapped = high[1:] - high[:-1] != (low[1:] < low[:-1])
        return so_far & ~jnp.any(wrapped | (low[1:] - low[:-1] > jnp.uint32(_MOST * _ONE)))

    return lax.fori_loop(0, -(-(len(starts) - 1) // block), check, so_far)


def _fixed_point(log_probs: Array) -> Array:
    """Convert to fixed point. NaN, or a weight too large for 32 bits, comes out above `_MOST`."""
    weights = jnp.fmin(jnp.exp(log_probs.astype(jnp.float32)), (_MOST + 2) / 2)
    return jnp.round(weights * _ONE).astype(jnp.uint32)


def _pick(sums: Any, start: Array, size: Array, width: int, bits: Array) -> tuple[Array, Array]:
    """Pick one of `size` rows in proportion to its probability. Return it and the rows' total."""
    column = as_column(sums)
    base, end = column.take_pair(start, start + size)
    mass = end - base
    offset = column.count(partial(_bisect, width), start, size, base, mulhi(bits, mass))
    return start + offset, mass / _ONE


def _bisect(width: int, sums: Array, start: Array, size: Array, base: Array, point: Array) -> Array:
    """Count the `size` sums after `start` that exceed `base` by at most `point`.

    `width` is a static upper bound on `size`.
    """
    levels, stop = (width - 1).bit_length(), start + size

    def halve(level: int | Array, row: Array) -> Array:
        later = jnp.minimum(row + jnp.int32(1 << (levels - 1 - level)), stop)
        return jnp.where(take(sums, later) - base <= point, later, row)

    return search_loop(levels, halve, start) - start
