"""The index that finds an n-gram's row. The sort that counts the n-grams also builds it.

An n-gram is a row in the table of its order. Its key is its last token and the row of its context,
one order down. The row of a unigram is its id. Rows are in *index order*: sorted by context, and
then by the scrambled token. The `n` rows of a context thus lie in hash order, and cutting the hash
range into `n` equal buckets makes them a hash table with no empty slots.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, UInt32

from jaxlm.model import Ids, last_tokens
from jaxlm.ngram.columns import (
    MISSING,
    Column,
    as_column,
    cumulative,
    histogram,
    read_alone,
    take,
    take_alone,
    unfused,
    windows,
)
from jaxlm.runtime import meshes, tuning
from jaxlm.streams import PAD

# Model files record this version. It must change whenever the layout or `scramble` changes.
LAYOUT_VERSION = 1
MULTIPLIER = 0x9E3779B1
INVERSE = pow(MULTIPLIER, -1, 1 << 32)
# The number of rows that one probe reads. It covers nearly any bucket, since they average one row.
_WINDOW = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Index:
    """The keys of one order above the first, in index order and followed by padding.

    Counts and models share this structure. It is built on a device or on the host, and queried on
    a device.
    """

    tokens: Int[Array, " rows"]
    # Context `c` owns the rows, and the buckets, from `starts[c]` up to `starts[c + 1]`.
    starts: Int[Array, " contexts_and_one"]
    # Bucket `b` holds the rows from `buckets[b]` up to `buckets[b + 1]`.
    buckets: Int[Array, " rows+1"]
    # Upper bounds on the rows in one bucket and in one context. Counts made under `jit` have no
    # static bound on a bucket.
    window: int | None = field(metadata={"static": True})
    width: int = field(metadata={"static": True})

    @property
    def size(self) -> Int[Array | np.integer, ""]:
        """The number of real rows."""
        return as_column(self.starts).last()

    def span(self, context: Int[Array, "*n"]) -> tuple[Int[Array, "*n"], Int[Array, "*n"]]:
        """Return each context's first row and number of rows. A missing context has no rows."""
        return as_column(self.starts).take_step(context)

    def find(self, context: Int[Array, " n"], token: Int[Array, " n"]) -> Int[Array, " n"]:
        """Return the row of each n-gram, or `MISSING`. Whole keys are compared."""
        start, size = self.span(context)
        window = min(self.window or _WINDOW, len(self.tokens))
        # Most contexts fit in the window. They skip their bucket, which saves a cache miss.
        large = size > window
        bucket = jnp.where(large, bucket_of(start, size, token), MISSING)
        first = jnp.where(large, take_alone(self.buckets, bucket), start)

        # The barriers keep XLA from repeating this arithmetic in every loop that waits on memory.
        def probe(n: int | Array, found: Array) -> Array:
            query = first + n * window, start, size, token
            hit = as_column(self.tokens).find(partial(_search, window), *query)
            return unfused(jnp.maximum(found, hit))

        missing = jnp.full_like(first, MISSING)
        if self.window is not None:
            return probe(0, missing)
        longest = as_column(self.buckets).widest_step(bucket)
        return lax.fori_loop(0, longest // window + 1, probe, missing)


@runtime_checkable
class Searchable(Protocol):
    """An `Index` or a `PackedIndex`."""

    def find(self, context: Int[Array, " n"], token: Int[Array, " n"]) -> Int[Array, " n"]: ...


def matches(
    indexes: tuple[Searchable, ...], stream: Int[Array, " tokens"], boundary: int
) -> Iterator[tuple[Int[Array, " tokens"], Int[Array, " tokens"]]]:
    """For each order from 2, yield the rows of each position's context and of its n-gram.

    The context is the n-gram that the previous position matched one order down. No n-gram
    continues past a boundary, so contexts stop there without a further test.
    """
    row, before = jnp.where(stream == PAD, boundary, stream), boundary
    for index in indexes:
        context = lax.optimization_barrier(jnp.pad(row, (1, 0), constant_values=before)[:-1])
        row, before = index.find(context, stream), MISSING
        yield context, row


def context_rows(
    indexes: tuple[Searchable, ...], context: Ids, boundary: int
) -> Int[Array, " orders"]:
    """For each order from 2, return the row of the context at the end of a stream."""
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
    """Index rows that are in index order and padded with `PAD` tokens."""
    real = tokens != PAD
    starts = _offsets(jnp.where(real, contexts, num_contexts), num_contexts)
    start = take(starts, contexts)
    bucket = bucket_of(start, take(starts, contexts + 1) - start, tokens)
    buckets = _offsets(jnp.where(real, bucket, len(tokens)), len(tokens))
    return Index(tokens, starts, buckets, window=None, width=vocabulary)


def with_bounds(index: Index, bucket: int, context: int) -> Index:
    """Replace the worst-case bounds on the rows of a bucket and a context by the true ones."""
    window = max(bucket, _WINDOW)
    return replace(index, window=window, width=min(capacity(context), index.width))


def scramble(token: Int[Array, "*n"]) -> UInt32[Array, "*n"]:
    """Apply Fibonacci hashing (Knuth, TAOCP 6.4). The multiplier is odd, so no ids collide."""
    return token.astype(jnp.uint32) * jnp.uint32(MULTIPLIER)


def mulhi(x: Array, y: Array) -> Array:
    """Return the high half of the product of two `uint32` arrays."""
    if not meshes.in_types(x, y):  # JAX 0.10 cannot compile `lax.mulhi` for a mesh.
        return lax.mulhi(x, y)
    (x1, x0), (y1, y0) = ((z >> 16, z & 0xFFFF) for z in (x, y))
    middle = x1 * y0 + (x0 * y0 >> 16)
    return x1 * y1 + (middle >> 16) + (x0 * y1 + (middle & 0xFFFF) >> 16)


def capacity(size: int) -> int:
    """Round a table's size up, so that similar sizes share a compilation."""
    step = 1 << max(size.bit_length() - (5 if size > 1 << 16 else 0), 8)
    return max(-(-size // step), 1) * step


def work_size(size: int) -> int:
    """Round a temporary array's size up. Padding a small array costs less than compiling again."""
    coarse = size <= tuning.current().coarse_size
    return capacity(1 << (size - 1).bit_length() if coarse else size)


def _search(
    window: int, tokens: Array, at: Array, start: Array, size: Array, token: Array
) -> Array:
    """Find `token` in the `window` rows from `at` that are among the `size` rows from `start`."""
    end = len(tokens)

    def in_window(width: int, at: Array) -> Array:
        width = min(width, end)  # A shard may be shorter than the window.
        at = jnp.minimum(at, end - width)
        rows = at.astype(jnp.int32)[:, None] + jnp.arange(width, dtype=jnp.int32)
        owned = (start[:, None] <= rows) & (rows < (start + size)[:, None])
        same = windows(tokens, width, at) == token[:, None]
        return jnp.max(jnp.where(owned & same, rows, MISSING), axis=1)

    def in_two_steps(at: Array) -> Array:
        """Most tokens are in the first row. Its short loop also brings the others into cache."""
        stop = jnp.minimum(start + size, end)
        hit = (read_alone(Column(tokens).take, at) == token) & (at < stop)
        rest = jnp.where(hit | (at + 1 >= stop), MISSING, at + 1)
        return jnp.where(hit, at, read_alone(partial(in_window, max(window - 1, _WINDOW)), rest))

    return tuning.select(lambda t: t.separate_gathers, in_two_steps, partial(in_window, window), at)


def bucket_of(start: Array, size: Array, token: Array) -> Array:
    """Return the bucket of each token among the `size` rows from `start`."""
    return start + mulhi(scramble(token), size.astype(jnp.uint32)).astype(jnp.int32)


def _offsets(segments: Array, count: int) -> Array:
    """Given sorted segment ids, return where each segment starts and where the last one stops."""
    return cumulative(histogram(segments + 1, count + 1, is_sorted=True))
