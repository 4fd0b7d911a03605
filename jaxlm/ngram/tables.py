"""A back-off model as plain tables on the host, for work that changes its size."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxlm import memory, threads
from jaxlm.errors import InputError
from jaxlm.ngram.index import MISSING, MULTIPLIER, Index, capacity, with_bounds
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.sharding import gathered, placed
from jaxlm.text.streams import PAD, Alphabet
from jaxlm.transfers import adoptable, padded, tree_to_host

Rows = Int[np.ndarray, " _rows"]


class Table(NamedTuple):
    """The rows of one order, sorted as its index is. Unigrams share the context 0."""

    contexts: Int[np.ndarray, " rows"]
    tokens: Int[np.ndarray, " rows"]
    log_probs: Float[np.ndarray, " rows"]
    # Zeros at the top order.
    log_backoffs: Float[np.ndarray, " rows"]


def tables_of(model: object) -> list[Table]:
    if not isinstance(model, BackoffModel) or np.ndim(model._log_probs[0]) != 1:
        raise InputError(f"This needs one n-gram model, and got a {type(model).__name__}.")
    model = tree_to_host(gathered(model))
    size = model.alphabet.size
    keys = [(np.zeros(size, np.int32), np.arange(size, dtype=np.int32))]
    for index in model._indexes:
        starts = index.starts[: len(keys[-1][0]) + 1]
        contexts = np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
        keys.append((contexts, index.tokens[: len(contexts)]))
    backoffs = *model._log_backoffs, np.zeros(len(keys[-1][0]), np.float32)
    return [
        Table(contexts, tokens, log_probs[: len(tokens)], log_backoffs[: len(tokens)])
        for (contexts, tokens), log_probs, log_backoffs in zip(
            keys, model._log_probs, backoffs, strict=True
        )
    ]


def model_of(
    tables: Sequence[Table], alphabet: Alphabet, indexes: Sequence[Index] = ()
) -> BackoffModel:
    """`host_model_of`, on the current device."""
    return placed(host_model_of(tables, alphabet, indexes))


def host_model_of(
    tables: Sequence[Table], alphabet: Alphabet, indexes: Sequence[Index] = ()
) -> BackoffModel:
    """Make a model without JAX. `indexes` are those that are built already, from order 2 up."""
    indexes = [*indexes]
    for table in tables[len(indexes) + 1 :]:
        indexes.append(index_of(table, indexes, alphabet))
    sizes = [alphabet.size, *(len(index.tokens) for index in indexes)]

    def weights(columns: list[np.ndarray]) -> tuple[Any, ...]:
        narrow = (column.astype(np.float32, copy=False) for column in columns)
        return tuple(padded(column, sizes[n], 0) for n, column in enumerate(narrow))

    log_probs, log_backoffs = [t.log_probs for t in tables], [t.log_backoffs for t in tables[:-1]]
    return BackoffModel(tuple(indexes), weights(log_probs), weights(log_backoffs), alphabet)


def index_of(table: Table, lower: Sequence[Index], alphabet: Alphabet) -> Index:
    """`build_index` and `with_bounds` on the host, where no new size needs a compilation."""
    rows, contexts = len(table.tokens), len(lower[-1].tokens) if lower else alphabet.size
    size = capacity(rows)
    memory.require(20 * size, f"indexing {rows:,} n-grams", "Use a smaller model.")
    starts, buckets = adoptable(contexts + 1, np.int32), adoptable(size + 1, np.int32)

    def bucket(part: slice) -> np.ndarray:
        start, stop = starts.take(table.contexts[part]), starts[1:].take(table.contexts[part])
        return _bucket(start, stop, table.tokens[part])

    width = _fill_offsets(starts, table.contexts.__getitem__, rows)
    window = _fill_offsets(buckets, bucket, rows)
    columns: Any = padded(table.tokens, size, PAD), starts, buckets, None, alphabet.size
    return with_bounds(Index(*columns), window, width)


def scrambled(tokens: Rows) -> np.ndarray:
    return tokens.astype(np.uint32) * np.uint32(MULTIPLIER)


def restricted(tables: Sequence[Table], kept: Sequence[Bool[np.ndarray, " _rows"]]) -> list[Table]:
    """Only the kept rows, among which must be their contexts. Their order is unchanged."""
    result, places = [], np.zeros(1, np.int32)
    for table, keep in zip(tables, kept, strict=True):
        rest = Table(*(column[keep] for column in table))
        result.append(rest._replace(contexts=places.take(rest.contexts)))
        places = np.cumsum(keep, dtype=np.int32) - 1
    return result


def find_rows(index: Index, contexts: Rows, tokens: Rows) -> Rows:
    """`Index.find` on the host, which needs neither a JAX backend nor a compilation."""
    index = tree_to_host(index)
    stored, starts, buckets = map(np.asarray, (index.tokens, index.starts, index.buckets))
    rows = np.empty(len(tokens), np.int32)

    def fill(part: slice) -> None:
        context, token = contexts[part].astype(np.intp), tokens[part]
        start, stop = starts.take(context, mode="clip"), starts.take(context + 1, mode="clip")
        # Most contexts have one row. They skip their bucket, and save a cache miss.
        large = np.flatnonzero(stop - start > 1)
        bucket = _bucket(start.take(large), stop.take(large), token.take(large))
        start[large], stop[large] = buckets.take(bucket), buckets[1:].take(bucket)
        hit = (start < stop) & (stored.take(start, mode="clip") == token)
        found = np.where(hit, start, np.int32(MISSING))
        left = np.flatnonzero(~hit & (start + 1 < stop))
        row = start.take(left) + 1
        while len(left):  # a bucket holds one row on average
            hit = stored.take(row) == token.take(left)
            found[left] = np.where(hit, row, np.int32(MISSING))
            more = np.flatnonzero(~hit & (row + 1 < stop.take(left)))
            left, row = left.take(more), row.take(more) + 1
        rows[part] = found

    threads.each(fill, threads.slices(len(rows)))
    return rows


def suffix_rows(index: Index | None, lower: Rows, contexts: Rows, tokens: Rows) -> Rows:
    """The row of each n-gram without its oldest token, given those of the order below and that
    order's index. Bigrams have neither.
    """
    if index is None:
        return tokens
    shorter = np.empty_like(contexts)

    def fill(part: slice) -> None:
        rows = lower.take(contexts[part], mode="clip") if len(lower) else MISSING
        shorter[part] = np.where(contexts[part] == MISSING, MISSING, rows)

    threads.each(fill, threads.slices(len(contexts)))
    return find_rows(index, shorter, tokens)


def _fill_offsets(offsets: Rows, segments: Callable[[slice], np.ndarray], rows: int) -> int:
    """Fill in where each run of the rows' sorted segment ids starts. Return the longest run."""
    offsets[:] = 0
    for part in threads.slices(rows):
        if len(ids := segments(part)):
            offsets[ids[0] + 1 : ids[-1] + 2] += np.bincount(ids - ids[0])
    longest = int(offsets.max())
    np.cumsum(offsets, out=offsets)
    return longest


def _bucket(start: Rows, stop: Rows, tokens: Rows) -> Rows:
    """The bucket of each token, among the rows of a context."""
    return start + (scrambled(tokens) * (stop - start).astype(np.uint64) >> 32).view(np.int64)
