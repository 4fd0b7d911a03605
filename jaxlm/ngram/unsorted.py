"""Make a back-off model on the host from n-grams that are listed in any order, as in an ARPA file.

Each batch of n-grams is *linked* as soon as it is read: the row of its context replaces all but its
last id. An order therefore takes the same memory for each n-gram, however long its n-grams are.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxlm.ngram.columns import MISSING
from jaxlm.ngram.index import Index, capacity
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.tables import RowIndices, find_rows, index_of, sort_keys
from jaxlm.runtime import threads
from jaxlm.runtime.transfers import adoptable, padded
from jaxlm.streams import Alphabet

# The columns of a record. They are interleaved, so that moving a row costs one cache miss.
_TOKEN, _SUFFIX, _LOG_PROB, _LOG_BACKOFF = range(RECORD_WIDTH := 4)


class UnsortedTable(NamedTuple):
    """The ids and weights of some n-grams of one order, as an ARPA file lists them."""

    # The boundary may only come first or last.
    ids: Int[np.ndarray, "order rows"]
    log_probs: Float[np.ndarray, " rows"]
    log_backoffs: Float[np.ndarray, " rows"]


class LinkedTable(NamedTuple):
    """An `UnsortedTable` whose contexts and suffixes have been found in the order below."""

    # This is `MISSING` for an *orphan*, an n-gram whose context or suffix is not listed.
    contexts: Int[np.ndarray, " rows"]
    # The last token, the row of the suffix, and the bits of the two weights.
    records: Int[np.ndarray, "rows 4"]
    # The ids of the orphans, in the order of their rows.
    orphans: Int[np.ndarray, "order orphans"]


class DuplicateError(ValueError):
    """An n-gram of the order that was being added is listed twice. The arguments are its rows."""


class _Order(NamedTuple):
    """The columns of a finished order, in index order and followed by padding."""

    rows: int
    suffixes: RowIndices
    log_probs: Any
    log_backoffs: Any


class ModelBuilder:
    """Sorts and indexes one order after another, and keeps the given weights.

    A context or suffix that is not listed is added with the probability that backing off gives
    it, which changes no score. The orders from there up are then indexed again.
    """

    def __init__(self, unigram_weights: Float[np.ndarray, "2 size"], alphabet: Alphabet) -> None:
        weights = (padded(column, alphabet.size, 0) for column in unigram_weights)
        self._alphabet = alphabet
        # `_orders` starts at order 1, and `_indexes` at order 2.
        self._orders = [_Order(alphabet.size, np.zeros(alphabet.size, np.int32), *weights)]
        self._indexes: list[Index] = []

    def link(self, table: UnsortedTable) -> LinkedTable:
        """Link some n-grams of the next order. Many threads may call this at once."""
        contexts, tokens = self._rows(table.ids[:-1]), table.ids[-1]
        suffixes = tokens
        if self._indexes:
            suffixes = find_rows(self._indexes[-1], self._orders[-1].suffixes[contexts], tokens)
        weights = table.log_probs.view(np.int32), table.log_backoffs.view(np.int32)
        records = np.stack([tokens, suffixes, *weights], axis=1)
        orphans = np.flatnonzero((contexts == MISSING) | (suffixes == MISSING))
        contexts[orphans] = MISSING
        return LinkedTable(contexts, records, table.ids[:, orphans])

    def add(self, table: LinkedTable, is_top: bool) -> None:
        """Add all the n-grams of the next order."""
        if table.orphans.size:
            table = self._with_missing_parts(table)
        places, contexts = _sorted(table, self._orders[-1].rows)
        rows, size = len(places), capacity(len(places))
        columns = [adoptable(size, np.int32) for _ in range(RECORD_WIDTH)]
        # The top order needs neither suffixes nor back-off weights. Untouched memory is free.
        wanted = (_TOKEN, _LOG_PROB) if is_top else range(RECORD_WIDTH)

        def permute(part: slice) -> None:
            records = table.records.take(places[part], 0, mode="clip")
            for n in wanted:
                columns[n][part] = records[:, n]

        threads.each(permute, threads.slices(rows))
        tokens, suffixes, *weights = columns
        for column in columns:
            column[rows:] = 0
        self._orders.append(_Order(rows, suffixes, *(x.view(np.float32) for x in weights)))
        self._indexes.append(index_of(contexts, tokens[:rows], self._indexes, self._alphabet))

    def model(self) -> BackoffModel:
        """Return the model, whose leaves are NumPy arrays."""
        *_, log_probs, log_backoffs = zip(*self._orders, strict=True)
        return BackoffModel(tuple(self._indexes), log_probs, log_backoffs[:-1], self._alphabet)

    def _rows(self, ids: Int[np.ndarray, "order rows"]) -> RowIndices:
        rows = ids[0]
        for index, tokens in zip(self._indexes, ids[1:], strict=False):
            rows = find_rows(index, rows, tokens)
        return rows

    def _ids(self, order: int, rows: RowIndices) -> Int[np.ndarray, "order rows"]:
        """Undo `_rows`."""
        ids = np.empty((order, len(rows)), np.int32)
        for n in reversed(range(1, order)):
            index: Any = self._indexes[n - 1]
            contexts = np.arange(len(index.starts) - 1, dtype=np.int32)
            ids[n] = index.tokens.take(rows)
            rows = np.repeat(contexts, np.diff(index.starts)).take(rows)
        ids[0] = rows
        return ids

    def _with_missing_parts(self, table: LinkedTable) -> LinkedTable:
        """Add what the orphans lack to the lower orders, and link the table again."""
        is_orphan, order = table.contexts == MISSING, len(table.orphans)
        ids = np.empty((order, len(is_orphan)), np.int32)
        ids[:-1, ~is_orphan] = self._ids(order - 1, table.contexts[~is_orphan])
        ids[-1], ids[:, is_orphan] = table.records[:, _TOKEN], table.orphans

        removed, lacking = [], table.orphans
        while len(lacking) > 2 and (lacking := self._missing_parts(lacking)).size:
            removed.append(self._pop_with(lacking))
        while removed:
            self.add(self._with_backed_off(self._link_all(removed.pop())), is_top=False)
        weights = table.records[:, _LOG_PROB:].view(np.float32)
        return self._link_all(UnsortedTable(ids, *weights.T))

    def _link_all(self, table: UnsortedTable) -> LinkedTable:
        def link(part: slice) -> LinkedTable:
            return self.link(UnsortedTable(*(column[..., part] for column in table)))

        parts = threads.each(link, threads.slices(len(table.log_probs)))
        contexts, records, orphans = zip(*parts, strict=True)
        return LinkedTable(np.concatenate(contexts), np.concatenate(records), np.hstack(orphans))

    def _missing_parts(self, ids: np.ndarray) -> np.ndarray:
        """Return the distinct contexts and suffixes of some n-grams that are not in the model."""
        parts = np.concatenate([ids[:-1], ids[1:]], axis=1)
        parts = parts[:, self._rows(parts) == MISSING]
        parts = parts[:, np.lexsort(parts)]
        return parts[:, np.diff(parts, prepend=MISSING).any(axis=0)]

    def _pop_with(self, new: np.ndarray) -> UnsortedTable:
        """Remove the last order, and return it with `new` n-grams whose probability is NaN."""
        rows, extra = self._orders[-1].rows, new.shape[1]
        ids = np.concatenate([self._ids(len(new), np.arange(rows, dtype=np.int32)), new], axis=1)
        (*_, log_probs, log_backoffs), _ = self._orders.pop(), self._indexes.pop()
        log_probs = padded(log_probs[:rows], rows + extra, np.nan)
        return UnsortedTable(ids, log_probs, padded(log_backoffs[:rows], rows + extra, 0))

    def _with_backed_off(self, table: LinkedTable) -> LinkedTable:
        """Replace each probability of NaN by the one that backing off gives."""
        lower, log_probs = self._orders[-1], table.records[:, _LOG_PROB].view(np.float32)
        added = np.flatnonzero(np.isnan(log_probs))
        contexts, suffixes = table.contexts[added], table.records[added, _SUFFIX]
        log_probs[added] = lower.log_backoffs[contexts] + lower.log_probs[suffixes]
        return table


def _sorted(table: LinkedTable, num_contexts: int) -> tuple[RowIndices, RowIndices]:
    """Return the permutation that puts rows in index order, and their contexts in that order.

    Sorting plain integers is ten times as fast as `argsort`, so each row's position replaces the
    low bits of its key. The few rows that tie without those bits are sorted again.
    """
    contexts, tokens = table.contexts, table.records[:, _TOKEN]
    shift, mask = 32 - num_contexts.bit_length(), (1 << len(tokens).bit_length()) - 1

    def keys(rows: slice | RowIndices) -> np.ndarray:
        return sort_keys(contexts[rows], tokens[rows]) << shift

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
    _sort(packed, threads.cores())
    ties = np.concatenate(threads.each(unpack, parts))
    ties = np.union1d(ties, ties + 1)
    whole = keys(places[ties])
    again = np.argsort(whole, kind="stable")
    places[ties] = places[ties[again]]
    if len(repeats := np.flatnonzero(np.diff(whole[again]) == 0)):
        raise DuplicateError(*places[ties[repeats[0] : repeats[0] + 2]])
    return places, ranked


def _sort(keys: np.ndarray, cores: int) -> None:
    """Sort in place. Splitting at the median is quick, and each half then takes half the cores."""
    if cores < 2 or len(threads.slices(len(keys))) < 2:
        keys.sort()
        return
    keys.partition(len(keys) // 2)
    threads.each(_sort, np.split(keys, [len(keys) // 2]), [cores // 2] * 2)
