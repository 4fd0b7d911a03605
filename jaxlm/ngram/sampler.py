"""Draw from a back-off model by rejection, at a cost that does not grow with the vocabulary.

Every stored continuation of the context, at every order, is proposed in proportion to its
probability times the back-off weights above it. A proposal stands if no longer n-gram holds its
token, and what stands is exactly the model's distribution. Each order offers a mass of at most 1,
so a token takes fewer attempts on average than the model has orders.

Those bounds hold for a model that sums to one, but the weights are leaves and can be anything. The
sampler rejects every proposal where its fixed-point sums would overflow or be too coarse, and
`jaxlm.sample` then finishes the sentence from the model's distribution.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxlm.model import Ids, is_traced
from jaxlm.ngram.index import MISSING, Index, context_rows, cumulative, mulhi, take
from jaxlm.ngram.sharded_table import ShardedTable, rows_per_device
from jaxlm.runtime import devices, tuning
from jaxlm.runtime.meshes import AXIS
from jaxlm.streams import PAD

# A probability of 1 in fixed point. Float32 sums would lose the rare words of a large vocabulary.
_ONE = 2.0**31
# The most that a context's stored probabilities may add up to. Their sum wraps around at 2.
_MOST = 1.5
# The least mass that the orders up to each one must offer, or rounding would distort the draws.
_LEAST = 1 / 16
# How many contexts are checked at once.
_BLOCK = 1 << 22

# By model, and for as long as it lives. Changing a weight makes another model.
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
        stands = jnp.all((after == MISSING) | (jnp.arange(len(after)) <= order))
        stands &= self.in_range & (least >= _LEAST) & jnp.isfinite(total)
        return jnp.where(stands, token, PAD), jnp.where(stands, after[:-1], rows)


def sampler_of(model: Any) -> BackoffSampler | None:
    """The sampler of a `BackoffModel`, or `None` if its sums are known to overflow.

    The sums take four bytes an n-gram, so they are made on first use. They are kept unless the
    weights are traced, or are NumPy arrays, which can change in place.
    """
    if model in _samplers:
        return _samplers[model]
    sizes = [4 * rows_per_device(table) for table in model.stored_log_probs]
    remedy = "Free some memory, or use a smaller model."
    devices.require_memory(sum(sizes) + max(sizes), "sampling", remedy)
    starts = [np.array([0, model.alphabet.size], np.int32), *(x.starts for x in model.indexes)]
    sums: list[Any] = []
    in_range: Any = np.True_
    for log_probs, offsets in zip(model.stored_log_probs, starts, strict=True):
        table, in_range = running_sums(log_probs, offsets, in_range)
        sums.append(table)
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
    """The probability before each row of one order, and after the last; and whether no context
    has more than `_MOST`, given that the orders below are `in_range`.

    The sums wrap around, which leaves differences below 2 exact. Counting the wraps shows the rest.
    """
    block = min(rows_per_device(starts), len(starts) - 1, _BLOCK)
    if isinstance(log_probs, ShardedTable):
        runs = (log_probs.mapped(partial(_running_in_run, wraps)) for wraps in (False, True))
        tables = [replace(table, rows=len(log_probs) + 1) for table in runs]
        return tables[0], _in_range(block, tables[0], tables[1], starts, in_range)
    sums = _running(_fixed_point(log_probs))
    given = sums, _running(sums[1:] < sums[:-1]), starts, in_range
    serial, parallel = partial(_in_range, 1), partial(_in_range, block)
    return sums, tuning.select(lambda t: t.serial_sums, serial, parallel, *given)


def _in_range(block: int, sums: Any, wraps: Any, starts: Any, so_far: Any) -> Bool[Array, ""]:
    """Whether `so_far` holds and no context has more than `_MOST`, checked `block` at a time."""

    def check(n: Array, so_far: Array) -> Array:
        bounds = take(starts, n * block + jnp.arange(block + 1, dtype=jnp.int32))
        low, high = take(sums, bounds), take(wraps, bounds)
        wrapped = high[1:] - high[:-1] != (low[1:] < low[:-1])
        return so_far & ~jnp.any(wrapped | (low[1:] - low[:-1] > jnp.uint32(_MOST * _ONE)))

    return lax.fori_loop(0, -(-(len(starts) - 1) // block), check, so_far)


def _fixed_point(log_probs: Array) -> Array:
    """A weight that is too large for 32 bits, or NaN, becomes one that is above `_MOST`."""
    weights = jnp.fmin(jnp.exp(log_probs.astype(jnp.float32)), (_MOST + 2) / 2)
    return jnp.round(weights * _ONE).astype(jnp.uint32)


def _running(values: Array) -> Array:
    return cumulative(jnp.pad(values.astype(jnp.uint32), (1, 0)))


def _running_in_run(wraps: bool, log_probs: Array, first: Array) -> Array:
    """One device's part of the running sums, or of the running count of their `wraps`."""

    def running(values: Array) -> Array:
        sums = _running(values)
        totals, firsts = lax.all_gather((sums[-1], first), AXIS)
        return sums + jnp.sum(totals, where=firsts < first, dtype=jnp.uint32)

    sums = running(_fixed_point(log_probs))
    return (running(sums[1:] < sums[:-1]) if wraps else sums)[:-1]


def _pick(sums: Any, start: Array, size: Array, width: int, bits: Array) -> tuple[Array, Array]:
    """One of `size` rows, at most `width`, in proportion to its probability; and their total."""
    if isinstance(sums, ShardedTable):
        base, end = sums.take(jnp.stack([start, start + size]))
    else:
        base, end = take(sums, start), take(sums, start + size)
    mass = end - base
    query = start, size, base, mulhi(bits, mass)
    if isinstance(sums, ShardedTable):
        return start + sums.summed(partial(_passed_in_run, width), *query), mass / _ONE
    return start + _passed(width, sums, *query), mass / _ONE


def _passed(width: int, sums: Array, start: Array, size: Array, base: Array, point: Array) -> Array:
    """How many of the `size` sums after `start` exceed `base` by at most `point`."""
    levels = (width - 1).bit_length()

    def halve(level: int | Array, offset: Array) -> Array:
        later = jnp.minimum(offset + jnp.int32(1 << (levels - 1 - level)), size)
        return jnp.where(take(sums, start + later) - base <= point, later, offset)

    def search(unroll: bool) -> Callable[[], Array]:
        return lambda: lax.fori_loop(0, levels, halve, jnp.int32(0), unroll=unroll)

    return tuning.select(lambda t: t.unrolled_search, search(True), search(False))


def _passed_in_run(
    width: int, run: Array, first: Array, start: Array, size: Array, *level: Array
) -> Array:
    """Each device searches the sums that it holds, so that a search takes one exchange."""
    low, high = (jnp.clip(row - first, -1, len(run) - 1) for row in (start, start + size))
    return _passed(width, run, low, high - low, *level)
