"""A back-off model as NumPy tables on the host, for work that changes its size.

On the host a new size needs no compilation, so this module repeats the index's construction and
search in NumPy. Importing, exporting, pruning and normalizing a model all go through these tables.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxlm.errors import InputError
from jaxlm.model import Model, check_model
from jaxlm.ngram.columns import MISSING
from jaxlm.ngram.index import MULTIPLIER, Index, capacity, with_bounds
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.sharding import gathered, keeps_shards, placed
from jaxlm.runtime import memory, threads
from jaxlm.runtime.transfers import adoptable, padded, tree_to_host
from jaxlm.streams import PAD, Alphabet

RowIndices = Int[np.ndarray, " _rows"]

# The peak host memory for each n-gram while a model is normalized.
_NORMALIZING_BYTES = 70


class NgramTable(NamedTuple):
    """The keys and weights of one order, on the host, in index order and without padding."""

    # Unigrams share the context 0.
    contexts: Int[np.ndarray, " rows"]
    tokens: Int[np.ndarray, " rows"]
    log_probs: Float[np.ndarray, " rows"]
    # At the top order these are zeros.
    log_backoffs: Float[np.ndarray, " rows"]


def tables_of(model: object) -> list[NgramTable]:
    check_model(model)
    if not isinstance(model, BackoffModel) or jax.tree.leaves(model.stored_log_probs)[0].ndim != 1:
        raise InputError(f"This needs one n-gram model, and got a {type(model).__name__}.")
    model = tree_to_host(gathered(model))
    size = model.alphabet.size
    keys = [(np.zeros(size, np.int32), np.arange(size, dtype=np.int32))]
    for index in model.indexes:
        starts = index.starts[: len(keys[-1][0]) + 1]
        contexts = np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
        keys.append((contexts, index.tokens[: len(contexts)]))
    backoffs = *model.log_backoffs, np.zeros(len(keys[-1][0]), np.float32)
    return [
        NgramTable(contexts, tokens, log_probs[: len(tokens)], log_backoffs[: len(tokens)])
        for (contexts, tokens), log_probs, log_backoffs in zip(
            keys, model.stored_log_probs, backoffs, strict=True
        )
    ]


def model_of(
    tables: Sequence[NgramTable], alphabet: Alphabet, indexes: Sequence[Index] = ()
) -> BackoffModel:
    """Make a model on the current device. `indexes` are any already built, from order 2 up."""
    return placed(_host_model(tables, alphabet, indexes))


def _host_model(
    tables: Sequence[NgramTable], alphabet: Alphabet, indexes: Sequence[Index]
) -> BackoffModel:
    indexes = [*indexes]
    for table in tables[len(indexes) + 1 :]:
        indexes.append(index_of(table.contexts, table.tokens, indexes, alphabet))
    sizes = [alphabet.size, *(len(index.tokens) for index in indexes)]

    def weights(columns: list[np.ndarray]) -> tuple[Any, ...]:
        narrow = (column.astype(np.float32, copy=False) for column in columns)
        return tuple(padded(column, sizes[n], 0) for n, column in enumerate(narrow))

    log_probs, log_backoffs = [t.log_probs for t in tables], [t.log_backoffs for t in tables[:-1]]
    return BackoffModel(tuple(indexes), weights(log_probs), weights(log_backoffs), alphabet)


def index_of(
    contexts: RowIndices, tokens: RowIndices, lower: Sequence[Index], alphabet: Alphabet
) -> Index:
    """Index one order, given the indexes below it. This is `build_index` for the host."""
    rows, num_contexts = len(tokens), len(lower[-1].tokens) if lower else alphabet.size
    size = capacity(rows)
    starts, buckets = adoptable(num_contexts + 1, np.int32), adoptable(size + 1, np.int32)

    def bucket(part: slice) -> np.ndarray:
        start, stop = starts.take(contexts[part]), starts[1:].take(contexts[part])
        return _bucket(start, stop, tokens[part])

    width = _fill_offsets(starts, contexts.__getitem__, rows)
    window = _fill_offsets(buckets, bucket, rows)
    columns: Any = padded(tokens, size, PAD), starts, buckets, None, alphabet.size
    return with_bounds(Index(*columns), window, width)


def scrambled(tokens: RowIndices) -> np.ndarray:
    return tokens.astype(np.uint32) * np.uint32(MULTIPLIER)


def restricted(
    tables: Sequence[NgramTable], kept: Sequence[Bool[np.ndarray, " _rows"]]
) -> list[NgramTable]:
    """Select rows without reordering them. The context of every kept row must be kept too."""
    result, places = [], np.zeros(1, np.int32)
    for table, keep in zip(tables, kept, strict=True):
        rest = NgramTable(*(column[keep] for column in table))
        result.append(rest._replace(contexts=places.take(rest.contexts)))
        places = np.cumsum(keep, dtype=np.int32) - 1
    return result


def find_rows(index: Index, contexts: RowIndices, tokens: RowIndices) -> RowIndices:
    """Return the row of each n-gram, or `MISSING`. This is `Index.find` for the host."""
    index = tree_to_host(index)
    stored, starts, buckets = map(np.asarray, (index.tokens, index.starts, index.buckets))
    rows = np.empty(len(tokens), np.int32)

    def fill(part: slice) -> None:
        context, token = contexts[part].astype(np.intp), tokens[part]
        start, stop = starts.take(context, mode="clip"), starts.take(context + 1, mode="clip")
        # Most contexts have one row. They skip their bucket, which saves a cache miss.
        large = np.flatnonzero(stop - start > 1)
        bucket = _bucket(start.take(large), stop.take(large), token.take(large))
        start[large], stop[large] = buckets.take(bucket), buckets[1:].take(bucket)
        hit = (start < stop) & (stored.take(start, mode="clip") == token)
        found = np.where(hit, start, np.int32(MISSING))
        left = np.flatnonzero(~hit & (start + 1 < stop))
        row = start.take(left) + 1
        while len(left):  # A bucket holds one row on average.
            hit = stored.take(row) == token.take(left)
            found[left] = np.where(hit, row, np.int32(MISSING))
            more = np.flatnonzero(~hit & (row + 1 < stop.take(left)))
            left, row = left.take(more), row.take(more) + 1
        rows[part] = found

    threads.each(fill, threads.slices(len(rows)))
    return rows


def suffix_rows(
    index: Index | None, lower: RowIndices, contexts: RowIndices, tokens: RowIndices
) -> RowIndices:
    """Return the row of each n-gram without its oldest token.

    `index` and `lower` are the index and the suffix rows of the order below. Bigrams need neither.
    """
    if index is None:
        return tokens
    shorter = np.empty_like(contexts)

    def fill(part: slice) -> None:
        rows = lower.take(contexts[part], mode="clip") if len(lower) else MISSING
        shorter[part] = np.where(contexts[part] == MISSING, MISSING, rows)

    threads.each(fill, threads.slices(len(contexts)))
    return find_rows(index, shorter, tokens)


def _fill_offsets(offsets: RowIndices, segments: Callable[[slice], np.ndarray], rows: int) -> int:
    """Given sorted segment ids, write where each segment starts. Return the longest length."""
    offsets[:] = 0
    for part in threads.slices(rows):
        if len(ids := segments(part)):
            offsets[ids[0] + 1 : ids[-1] + 2] += np.bincount(ids - ids[0])
    longest = int(offsets.max())
    np.cumsum(offsets, out=offsets)
    return longest


def _bucket(start: RowIndices, stop: RowIndices, tokens: RowIndices) -> RowIndices:
    """Return the bucket of each token among the rows of a context."""
    return start + (scrambled(tokens) * (stop - start).astype(np.uint64) >> 32).view(np.int64)


class UnsortedTable(NamedTuple):
    """The ids and weights of one order as an ARPA file lists them: on the host, in any order."""

    # The boundary may only come first or last.
    ids: Int[np.ndarray, "order rows"]
    log_probs: Float[np.ndarray, " rows"]
    log_backoffs: Float[np.ndarray, " rows"]


class DuplicateError(ValueError):
    """An n-gram is listed twice. The arguments are its order and its two rows."""


def from_unsorted(
    unigrams: NgramTable, unsorted: Iterable[UnsortedTable], alphabet: Alphabet
) -> BackoffModel:
    """Make a model on the host from its unigrams and its higher orders, with the given weights.

    A context or suffix that is not listed is added with the probability that backing off gives
    it, which changes no score. The orders from there up are then indexed again.
    """
    builder = _ModelBuilder(unigrams, alphabet)
    # One order is indexed while the next is being read.
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: None)
        for table in unsorted:
            running.result()
            running = pool.submit(builder.add, table)
        running.result()
    return _host_model(builder.tables, alphabet, builder.indexes)


class _ModelBuilder:
    """Sorts and indexes one order after another.

    `tables` and `suffixes` start at order 1, and `unsorted` and `indexes` at order 2.
    """

    def __init__(self, unigrams: NgramTable, alphabet: Alphabet) -> None:
        self.tables, self.suffixes, self.alphabet = [unigrams], [unigrams.contexts], alphabet
        self.unsorted: list[UnsortedTable] = []
        self.indexes: list[Index] = []

    def add(self, table: UnsortedTable) -> None:
        self.unsorted.append(table)
        while len(self.indexes) < len(self.unsorted):
            self._advance(self.unsorted[len(self.indexes)])

    def _advance(self, table: UnsortedTable) -> None:
        """Index the next order, or go back to the lowest order that lacks a context or suffix."""
        indexes, lower = self.indexes, self.tables[-1]
        contexts, tokens = _rows(indexes, table.ids[:-1]), table.ids[-1]
        shorter = suffix_rows(indexes[-1] if indexes else None, self.suffixes[-1], contexts, tokens)
        if (lacking := (contexts == MISSING) | (shorter == MISSING)).any():
            valid = self._add_parts(table.ids[:, lacking])
            del indexes[valid:], self.tables[valid + 1 :], self.suffixes[valid + 1 :]
            return
        log_probs = table.log_probs
        if len(added := np.flatnonzero(np.isnan(log_probs))):
            log_probs = log_probs.copy()
            log_probs[added] = lower.log_backoffs[contexts[added]] + lower.log_probs[shorter[added]]
        places, contexts = _sorted(len(table.ids), contexts, tokens, len(lower.tokens))
        tokens, *weights, shorter = _taken(places, tokens, log_probs, table.log_backoffs, shorter)
        self.tables.append(NgramTable(contexts, tokens, *weights))
        self.suffixes.append(shorter)
        indexes.append(index_of(contexts, tokens, indexes, self.alphabet))

    def _add_parts(self, ids: np.ndarray) -> int:
        """Add the missing contexts and suffixes of some n-grams, with a probability of NaN.

        Return the number of indexes that are still valid.
        """
        while len(ids) > 2:
            parts = np.concatenate([ids[:-1], ids[1:]], axis=1)
            parts = parts[:, _rows(self.indexes, parts) == MISSING]
            if not parts.size:
                break
            parts = parts[:, np.lexsort(parts)]
            ids = parts[:, np.diff(parts, prepend=MISSING).any(axis=0)]
            zeros, n = np.zeros(ids.shape[1], np.float32), len(ids) - 2
            pairs = zip(self.unsorted[n], (ids, zeros + np.nan, zeros), strict=True)
            self.unsorted[n] = UnsortedTable(*(np.concatenate(pair, axis=-1) for pair in pairs))
        return len(ids) - 2


def _rows(indexes: Sequence[Index], ids: Int[np.ndarray, "order rows"]) -> RowIndices:
    rows = ids[0]
    for index, tokens in zip(indexes, ids[1:], strict=False):
        rows = find_rows(index, rows, tokens)
    return rows


def _sorted(
    order: int, contexts: RowIndices, tokens: RowIndices, num_contexts: int
) -> tuple[RowIndices, RowIndices]:
    """Return the permutation that puts rows in index order, and their contexts in that order.

    Sorting plain integers is ten times as fast as `argsort`, so each row's position replaces the
    low bits of its key. The few rows that tie without those bits are sorted again.
    """
    shift, mask = 32 - num_contexts.bit_length(), (1 << len(tokens).bit_length()) - 1

    def keys(rows: slice | RowIndices) -> np.ndarray:
        return (contexts[rows].astype(np.uint64) << 32 | scrambled(tokens[rows])) << shift

    def pack(rows: slice) -> None:
        packed[rows] = keys(rows) & ~np.uint64(mask) | np.arange(rows.start, rows.stop, dtype="u8")

    def unpack(rows: slice) -> RowIndices:
        some = packed[rows.start : rows.stop + 1]
        ties = np.flatnonzero(some[1:] ^ some[:-1] <= mask) + rows.start
        places[rows], ranked[rows] = packed[rows] & mask, packed[rows] >> (32 + shift)
        return ties

    packed, parts = np.empty(len(tokens), np.uint64), threads.slices(len(tokens))
    places, ranked = np.empty_like(contexts), np.empty_like(contexts)
    threads.each(pack, parts)
    packed.sort()
    ties = np.concatenate(threads.each(unpack, parts))
    ties = np.union1d(ties, ties + 1)
    whole = keys(places[ties])
    again = np.argsort(whole, kind="stable")
    places[ties] = places[ties[again]]
    if len(repeats := np.flatnonzero(np.diff(whole[again]) == 0)):
        raise DuplicateError(order, *places[ties[repeats[0] : repeats[0] + 2]])
    return places, ranked


def _taken(places: RowIndices, *columns: np.ndarray) -> list[np.ndarray]:
    """Permute 32-bit columns. They are interleaved first, so that a row costs one cache miss."""
    rows = np.empty((len(places), len(columns)), np.int32)
    results = [np.empty(len(places), column.dtype) for column in columns]

    def join(part: slice) -> None:
        np.stack([column[part].view(np.int32) for column in columns], axis=1, out=rows[part])

    def split(part: slice) -> None:
        for result, bits in zip(results, rows.take(places[part], 0, mode="clip").T, strict=True):
            result[part] = bits.view(result.dtype)

    for step in join, split:
        threads.each(step, threads.slices(len(places)))
    return results


class NormalizedTable(NamedTuple):
    """The exact probabilities of one order, for pruning and mixing: on the host, in index order.

    They are float64, because `unseen_mass` is a small difference of large sums.
    """

    contexts: RowIndices
    suffixes: RowIndices
    probs: np.ndarray
    # For each context: its back-off weight, and the probability that the order below gives to the
    # tokens that are not stored after the context.
    backoffs: np.ndarray
    unseen_mass: np.ndarray


def normalized_tables(model: BackoffModel, tables: list[NgramTable]) -> list[NormalizedTable]:
    """Divide each context's distribution by its total, which preserves the back-off form."""
    zeros, probs = tables[0].contexts, np.exp(tables[0].log_probs, dtype=np.float64)
    totals = probs.sum(keepdims=True)
    orders = [NormalizedTable(zeros, zeros, probs / totals, np.zeros(1), np.zeros(1))]
    for (below, table), index in zip(pairwise(tables), (None, *model.indexes), strict=False):
        lower, size = orders[-1], len(below.tokens)
        suffixes = suffix_rows(index, lower.suffixes, table.contexts, table.tokens)
        probs = np.exp(table.log_probs, dtype=np.float64)
        unseen = np.maximum(1 - np.bincount(table.contexts, lower.probs[suffixes], size), 0)
        unseen[unseen < 1e-12] = 0  # This is rounding error in a context that has every token.
        backoffs = np.exp(below.log_backoffs, dtype=np.float64) * totals[lower.suffixes]
        totals = np.bincount(table.contexts, probs, size) + backoffs * unseen
        if not ((totals > 0) & (totals < np.inf)).all():
            raise InputError(
                f"After some {len(orders)}-gram the model's probabilities add up to zero or "
                "infinity, so it cannot be pruned or mixed. Fix that n-gram's back-off weight."
            )
        probs /= totals[table.contexts]
        orders.append(NormalizedTable(table.contexts, suffixes, probs, backoffs / totals, unseen))
    return orders


@keeps_shards
def normalized(model: Model) -> Model:
    """Make a back-off model sum to one, as an imported one may not. Other models already do."""
    if not isinstance(model, BackoffModel):
        return model
    tables = tables_of(model)
    rows = sum(len(table.tokens) for table in tables)
    memory.require(
        _NORMALIZING_BYTES * rows, f"normalizing {rows:,} n-grams", "Prune the model first."
    )
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        orders = normalized_tables(model, tables)
        tables = [
            t._replace(log_probs=np.log(o.probs)) for t, o in zip(tables, orders, strict=True)
        ]
        for n, order in enumerate(orders[1:]):
            tables[n] = tables[n]._replace(log_backoffs=np.log(order.backoffs))
    return model_of(tables, model.alphabet, model.indexes)
