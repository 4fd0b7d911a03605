"""A back-off model as plain tables on the host, to build, resize or normalize it."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxlm.errors import InputError
from jaxlm.model import Model
from jaxlm.ngram.index import MISSING, MULTIPLIER, Index, capacity, with_bounds
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.sharding import gathered, keeps_shards, placed
from jaxlm.runtime import memory, threads
from jaxlm.runtime.transfers import adoptable, padded, tree_to_host
from jaxlm.streams import PAD, Alphabet

# A back-off model as plain tables on the host, for work that changes its size.

RowIndices = Int[np.ndarray, " _rows"]


class Table(NamedTuple):
    """The rows of one order, sorted as its index is. Unigrams share the context 0."""

    contexts: Int[np.ndarray, " rows"]
    tokens: Int[np.ndarray, " rows"]
    log_probs: Float[np.ndarray, " rows"]
    # Zeros at the top order.
    log_backoffs: Float[np.ndarray, " rows"]


def tables_of(model: object) -> list[Table]:
    if not isinstance(model, BackoffModel) or np.ndim(model.stored_log_probs[0]) != 1:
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
        Table(contexts, tokens, log_probs[: len(tokens)], log_backoffs[: len(tokens)])
        for (contexts, tokens), log_probs, log_backoffs in zip(
            keys, model.stored_log_probs, backoffs, strict=True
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


def scrambled(tokens: RowIndices) -> np.ndarray:
    return tokens.astype(np.uint32) * np.uint32(MULTIPLIER)


def restricted(tables: Sequence[Table], kept: Sequence[Bool[np.ndarray, " _rows"]]) -> list[Table]:
    """Only the kept rows, among which must be their contexts. Their order is unchanged."""
    result, places = [], np.zeros(1, np.int32)
    for table, keep in zip(tables, kept, strict=True):
        rest = Table(*(column[keep] for column in table))
        result.append(rest._replace(contexts=places.take(rest.contexts)))
        places = np.cumsum(keep, dtype=np.int32) - 1
    return result


def find_rows(index: Index, contexts: RowIndices, tokens: RowIndices) -> RowIndices:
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


def suffix_rows(
    index: Index | None, lower: RowIndices, contexts: RowIndices, tokens: RowIndices
) -> RowIndices:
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


def _fill_offsets(offsets: RowIndices, segments: Callable[[slice], np.ndarray], rows: int) -> int:
    """Fill in where each run of the rows' sorted segment ids starts. Return the longest run."""
    offsets[:] = 0
    for part in threads.slices(rows):
        if len(ids := segments(part)):
            offsets[ids[0] + 1 : ids[-1] + 2] += np.bincount(ids - ids[0])
    longest = int(offsets.max())
    np.cumsum(offsets, out=offsets)
    return longest


def _bucket(start: RowIndices, stop: RowIndices, tokens: RowIndices) -> RowIndices:
    """The bucket of each token, among the rows of a context."""
    return start + (scrambled(tokens) * (stop - start).astype(np.uint64) >> 32).view(np.int64)


# Make a model of n-grams that are listed in any order, with their weights.


class Listing(NamedTuple):
    """N-grams of one order. The boundary may stand only first and last."""

    ids: Int[np.ndarray, "order rows"]
    log_probs: Float[np.ndarray, " rows"]
    log_backoffs: Float[np.ndarray, " rows"]


class RepeatError(ValueError):
    """Its arguments are an order, and two rows of that order's listing with the same n-gram."""


def from_listings(unigrams: Table, listings: Iterable[Listing], alphabet: Alphabet) -> BackoffModel:
    """The model of orders 2 and up over `unigrams`, on the host, with the weights as given.

    A context or suffix that is not listed is added with the probability that backing off gives
    it, which changes no score. The orders from there up are then indexed again.
    """
    assembly = _Assembly(unigrams, alphabet)
    # One order is indexed while the next is being made.
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: None)
        for listing in listings:
            running.result()
            running = pool.submit(assembly.add, listing)
        running.result()
    return host_model_of(assembly.tables, alphabet, assembly.indexes)


class _Assembly:
    """Tables and their rows' suffixes from order 1 up; listings and indexes from order 2."""

    def __init__(self, unigrams: Table, alphabet: Alphabet) -> None:
        self.tables, self.suffixes, self.alphabet = [unigrams], [unigrams.contexts], alphabet
        self.listings: list[Listing] = []
        self.indexes: list[Index] = []

    def add(self, listing: Listing) -> None:
        self.listings.append(listing)
        while len(self.indexes) < len(self.listings):
            self._advance(self.listings[len(self.indexes)])

    def _advance(self, listing: Listing) -> None:
        """Index the next order, or else go back to the lowest that lacks a part of its n-grams."""
        indexes, lower = self.indexes, self.tables[-1]
        contexts, tokens = _rows(indexes, listing.ids[:-1]), listing.ids[-1]
        shorter = suffix_rows(indexes[-1] if indexes else None, self.suffixes[-1], contexts, tokens)
        if (lacking := (contexts == MISSING) | (shorter == MISSING)).any():
            sound = _add_parts(self.listings, indexes, listing.ids[:, lacking])
            del indexes[sound:], self.tables[sound + 1 :], self.suffixes[sound + 1 :]
            return
        log_probs = listing.log_probs
        if len(added := np.flatnonzero(np.isnan(log_probs))):
            log_probs = log_probs.copy()
            log_probs[added] = lower.log_backoffs[contexts[added]] + lower.log_probs[shorter[added]]
        places, contexts = _sorted(len(listing.ids), contexts, tokens, len(lower.tokens))
        tokens, *weights, shorter = _taken(places, tokens, log_probs, listing.log_backoffs, shorter)
        self.tables.append(Table(contexts, tokens, *weights))
        self.suffixes.append(shorter)
        indexes.append(index_of(self.tables[-1], indexes, self.alphabet))


def _rows(indexes: Sequence[Index], ids: Int[np.ndarray, "order rows"]) -> RowIndices:
    rows = ids[0]
    for index, tokens in zip(indexes, ids[1:], strict=False):
        rows = find_rows(index, rows, tokens)
    return rows


def _add_parts(listings: list[Listing], indexes: Sequence[Index], ids: np.ndarray) -> int:
    """List the parts of some n-grams that are not indexed, with a probability of NaN. Return how
    many indexes that leaves sound.
    """
    while len(ids) > 2:
        parts = np.concatenate([ids[:-1], ids[1:]], axis=1)
        parts = parts[:, _rows(indexes, parts) == MISSING]
        if not parts.size:
            break
        parts = parts[:, np.lexsort(parts)]
        ids = parts[:, np.diff(parts, prepend=MISSING).any(axis=0)]
        zeros = np.zeros(ids.shape[1], np.float32)
        pairs = zip(listings[len(ids) - 2], (ids, zeros + np.nan, zeros), strict=True)
        listings[len(ids) - 2] = Listing(*(np.concatenate(pair, axis=-1) for pair in pairs))
    return len(ids) - 2


def _sorted(
    order: int, contexts: RowIndices, tokens: RowIndices, num_contexts: int
) -> tuple[RowIndices, RowIndices]:
    """Where each row of an index comes from, and its context.

    A lone integer sorts ten times as fast as `argsort`, so a row's place takes over the last bits
    of its key. The few rows that tie without those bits are sorted again.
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
        raise RepeatError(order, *places[ties[repeats[0] : repeats[0] + 2]])
    return places, ranked


def _taken(places: RowIndices, *columns: np.ndarray) -> list[np.ndarray]:
    """Columns of 32 bits are put side by side, so that a row costs one miss of the cache."""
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


# Make a back-off model sum to one, which an imported one may not.

# Of the host's memory, for each n-gram.
_PEAK_BYTES = 70


class Order(NamedTuple):
    """One order in float64, since `room` is a small difference of large sums."""

    contexts: RowIndices
    suffixes: RowIndices
    probs: np.ndarray
    # By context: its back-off weight, and what the order below gives the tokens that it lacks.
    backoffs: np.ndarray
    room: np.ndarray


def exact_orders(model: BackoffModel, tables: list[Table]) -> list[Order]:
    """Each context's distribution divided by its total, which keeps the back-off form."""
    zeros, totals = (
        tables[0].contexts,
        np.exp(tables[0].log_probs, dtype=np.float64).sum(keepdims=True),
    )
    probs = np.exp(tables[0].log_probs, dtype=np.float64) / totals
    orders = [Order(zeros, zeros, probs, np.zeros(1), np.zeros(1))]
    for (below, table), index in zip(pairwise(tables), (None, *model.indexes), strict=False):
        lower, size = orders[-1], len(below.tokens)
        suffixes = suffix_rows(index, lower.suffixes, table.contexts, table.tokens)
        probs = np.exp(table.log_probs, dtype=np.float64)
        room = np.maximum(1 - np.bincount(table.contexts, lower.probs[suffixes], size), 0)
        room[room < 1e-12] = 0  # rounding, in a context that has every token
        backoffs = np.exp(below.log_backoffs, dtype=np.float64) * totals[lower.suffixes]
        totals = np.bincount(table.contexts, probs, size) + backoffs * room
        if not ((totals > 0) & (totals < np.inf)).all():
            raise InputError(
                f"After some {len(orders)}-gram the model's probabilities add up to zero or "
                "infinity, so it cannot be pruned or mixed. Mend that n-gram's back-off weight."
            )
        probs /= totals[table.contexts]
        orders.append(Order(table.contexts, suffixes, probs, backoffs / totals, room))
    return orders


@keeps_shards
def normalized(model: Model) -> Model:
    """Any other kind of model sums to one as it is."""
    if not isinstance(model, BackoffModel):
        return model
    tables = tables_of(model)
    rows = sum(len(table.tokens) for table in tables)
    memory.require(_PEAK_BYTES * rows, f"normalising {rows:,} n-grams", "Prune the model first.")
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        orders = exact_orders(model, tables)
        tables = [
            t._replace(log_probs=np.log(o.probs)) for t, o in zip(tables, orders, strict=True)
        ]
        for n, order in enumerate(orders[1:]):
            tables[n] = tables[n]._replace(log_backoffs=np.log(order.backoffs))
    return model_of(tables, model.alphabet, model.indexes)
