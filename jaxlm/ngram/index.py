"""The index of the n-grams of one order, and sums over whole tables."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Integer, UInt32

from jaxlm.model import Ids, last_tokens
from jaxlm.ngram.sharded_table import ShardedTable
from jaxlm.runtime import tuning
from jaxlm.streams import PAD

# Sums over whole tables, each as one plain loop and in a parallel form.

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


# The n-grams of one order, laid out so that the sort which counts them also indexes them.
#
# An n-gram is a row. Its key is the row of its context, one order down, and its last token; the
# row of a unigram is its id. Rows are sorted by context, then by the scrambled token. A context's
# `n` rows thus lie in hash order, and cutting the hash range into `n` equal buckets makes them a
# hash table with one bucket a row and no empty slots.

# The row of an n-gram that is not in the table.
MISSING = -1
# Model files record this, and it changes whenever the layout or `scramble` does.
LAYOUT_VERSION = 1
MULTIPLIER = 0x9E3779B1
INVERSE = pow(MULTIPLIER, -1, 1 << 32)
# Holds nearly any bucket, since they average one row.
_WINDOW = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Index:
    """The integer structure of one order above the first. Padding follows the real rows."""

    tokens: Int[Array, " rows"]
    # Context `c` owns the rows, and the buckets, from `starts[c]` up to `starts[c + 1]`.
    starts: Int[Array, " contexts_and_one"]
    # Bucket `b` holds the rows from `buckets[b]` up to `buckets[b + 1]`.
    buckets: Int[Array, " rows+1"]
    # The most rows in one bucket and in one context, rounded up. Counts made under `jit` have no
    # static bound on a bucket.
    window: int | None = field(metadata={"static": True})
    width: int = field(metadata={"static": True})

    @property
    def size(self) -> Int[Array | np.integer, ""]:
        """The number of real rows."""
        if isinstance(self.starts, ShardedTable):
            return self.starts.take(jnp.int32(len(self.starts) - 1))
        return self.starts[-1]

    def span(self, context: Int[Array, "*n"]) -> tuple[Int[Array, "*n"], Int[Array, "*n"]]:
        """The first row of each context, and how many it has. A missing context has none."""
        if isinstance(self.starts, ShardedTable):
            start, stop = self.starts.take(jnp.stack([context, context + 1]))
            return start, stop - start
        start = take_alone(self.starts, context)
        return start, take_alone(self.starts, context + 1) - start

    def find(self, context: Int[Array, " n"], token: Int[Array, " n"]) -> Int[Array, " n"]:
        """The row of each n-gram, or `MISSING`. Whole keys are compared."""
        start, size = self.span(context)
        window = min(self.window or _WINDOW, len(self.tokens))
        # Most contexts fit in the window. They skip their bucket, and save a cache miss.
        large = size > window
        bucket = jnp.where(large, _bucket(start, size, token), MISSING)
        first = jnp.where(large, take_alone(self.buckets, bucket), start)

        # The barriers keep XLA from repeating this arithmetic in every loop that waits on memory.
        def probe(n: int | Array, found: Array) -> Array:
            query = first + n * window, start, size, token
            if isinstance(self.tokens, ShardedTable):
                hit = MISSING + self.tokens.summed(partial(_search_run, window), *query)
            else:
                hit = _search(window, self.tokens, *query)
            return _unfused(jnp.maximum(found, hit))

        missing = jnp.full_like(first, MISSING)
        if self.window is not None:
            return probe(0, missing)
        if isinstance(self.buckets, ShardedTable):
            longest = jnp.max(self.buckets.take(bucket + 1) - first, initial=0)
        else:
            longest = jnp.diff(self.buckets).max()
        return lax.fori_loop(0, longest // window + 1, probe, missing)


def matches(
    indexes: tuple[Index, ...], stream: Int[Array, " tokens"], boundary: int
) -> Iterator[tuple[Int[Array, " tokens"], Int[Array, " tokens"]]]:
    """For orders 2 and up, the rows of each position's context and of its n-gram.

    A context is the n-gram that the position before found one order down. No n-gram continues
    past a boundary, so contexts stop there by themselves.
    """
    row, before = jnp.where(stream == PAD, boundary, stream), boundary
    for index in indexes:
        context = lax.optimization_barrier(jnp.pad(row, (1, 0), constant_values=before)[:-1])
        row, before = index.find(context, stream), MISSING
        yield context, row


def context_rows(indexes: tuple[Index, ...], context: Ids, boundary: int) -> Int[Array, " orders"]:
    """For orders 2 and up, the row of the context at the end of a stream."""
    tokens = last_tokens(context, len(indexes))
    rows = jnp.where(tokens == PAD, boundary, tokens)
    ends = [rows[-1:]]
    for n, index in enumerate(indexes[:-1], 1):
        rows = index.find(rows[:-1], tokens[n:])
        ends.append(rows[-1:])
    return jnp.concatenate(ends)


def build_index(
    contexts: Int[Array, " rows"], tokens: Int[Array, " rows"], num_contexts: int, vocabulary: int
) -> Index:
    """Index rows that are sorted by context and scrambled token, and padded with `PAD` tokens."""
    real = tokens != PAD
    starts = _offsets(jnp.where(real, contexts, num_contexts), num_contexts)
    start = take(starts, contexts)
    bucket = _bucket(start, take(starts, contexts + 1) - start, tokens)
    buckets = _offsets(jnp.where(real, bucket, len(tokens)), len(tokens))
    return Index(tokens, starts, buckets, window=None, width=vocabulary)


def bounds(index: Index) -> Int[Array, " 2"]:
    """The most rows in a bucket and in a context, for `with_bounds`."""
    return jnp.array([widest_step(index.buckets), widest_step(index.starts)])


def with_bounds(index: Index, bucket: int, context: int) -> Index:
    """Replace the worst-case bounds by the true ones, or by sizes just above them."""
    window = max(bucket, _WINDOW)
    return replace(index, window=window, width=min(capacity(context), index.width))


def scramble(token: Int[Array, "*n"]) -> UInt32[Array, "*n"]:
    """Fibonacci hashing (Knuth, TAOCP 6.4). The multiplier is odd, so no two ids collide."""
    return token.astype(jnp.uint32) * jnp.uint32(MULTIPLIER)


def mulhi(x: Array, y: Array) -> Array:
    """The high half of the product of two `uint32`s. JAX 0.10 cannot compile its own for a mesh."""
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(z).sharding.mesh for z in (x, y))
    if all(mesh.empty for mesh in meshes):
        return lax.mulhi(x, y)
    (x1, x0), (y1, y0) = ((z >> 16, z & 0xFFFF) for z in (x, y))
    middle = x1 * y0 + (x0 * y0 >> 16)
    return x1 * y1 + (middle >> 16) + (x0 * y1 + (middle & 0xFFFF) >> 16)


def take(table: Array | ShardedTable, row: Int[Array, "*n"]) -> Array:
    """`table[row]`, where `MISSING` reads row 0, which costs no cache miss."""
    if isinstance(table, ShardedTable):
        return table.take(row)
    return jnp.asarray(table).at[row].get(mode="clip", wrap_negative_indices=False)


def take_alone(table: Array | ShardedTable, row: Int[Array, "*n"]) -> Array:
    """`take` in a loop of its own. A CPU overlaps more cache misses in so short a loop."""
    return _unfused(take(table, _unfused(row)))


def capacity(size: int) -> int:
    """Round a table's size up, so that similar sizes share a compilation."""
    step = 1 << max(size.bit_length() - (5 if size > 1 << 16 else 0), 8)
    return max(-(-size // step), 1) * step


def work_size(size: int) -> int:
    """`capacity` for an array that is not kept. While compiling takes longer than the work, more
    padding costs less than another program would.
    """
    coarse = size <= tuning.current().coarse_size
    return capacity(1 << (size - 1).bit_length() if coarse else size)


@jax.jit(inline=True)
def _unfused(x: Array) -> Array:
    """A barrier to fusion, on a device that gains from one."""
    return tuning.select(lambda t: t.separate_gathers, lax.optimization_barrier, lambda x: x, x)


def _search(
    window: int, tokens: Array, at: Array, start: Array, size: Array, token: Array
) -> Array:
    """The row that holds `token`, among the `window` from `at` and the `size` from `start`."""
    at = _unfused(jnp.minimum(at, len(tokens) - window))
    stored = jax.vmap(lambda row: lax.dynamic_slice_in_dim(tokens, row, window))(at)
    rows = at[:, None] + jnp.arange(window, dtype=jnp.int32)
    owned = (start[:, None] <= rows) & (rows < (start + size)[:, None])
    return jnp.max(jnp.where(owned & (stored == token[:, None]), rows, MISSING), axis=1)


def _search_run(
    window: int, run: Array, first: Array, at: Array, start: Array, *key: Array
) -> Array:
    """`_search` in one device's part of the window, counted from `MISSING`. At most one has it."""
    hit = _search(min(window, len(run)), run, jnp.maximum(at - first, 0), start - first, *key)
    return jnp.where(hit == MISSING, 0, first + hit - MISSING)


def _bucket(start: Array, size: Array, token: Array) -> Array:
    return start + mulhi(scramble(token), size.astype(jnp.uint32)).astype(jnp.int32)


def _offsets(segments: Array, count: int) -> Array:
    """Where each run of sorted segment ids starts, and where the last one stops."""
    sizes = jax.ops.segment_sum(jnp.ones_like(segments), segments + 1, count + 1, True)
    return cumulative(sizes)
