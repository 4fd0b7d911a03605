"""Make a model of n-grams that are listed in any order, with their weights."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxlm import threads
from jaxlm.ngram.index import MISSING, Index
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.tables import (
    Rows,
    Table,
    find_rows,
    host_model_of,
    index_of,
    scrambled,
    suffix_rows,
)
from jaxlm.text.streams import Alphabet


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


def _rows(indexes: Sequence[Index], ids: Int[np.ndarray, "order rows"]) -> Rows:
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


def _sorted(order: int, contexts: Rows, tokens: Rows, num_contexts: int) -> tuple[Rows, Rows]:
    """Where each row of an index comes from, and its context.

    A lone integer sorts ten times as fast as `argsort`, so a row's place takes over the last bits
    of its key. The few rows that tie without those bits are sorted again.
    """
    shift, mask = 32 - num_contexts.bit_length(), (1 << len(tokens).bit_length()) - 1

    def keys(rows: slice | Rows) -> np.ndarray:
        return (contexts[rows].astype(np.uint64) << 32 | scrambled(tokens[rows])) << shift

    def pack(rows: slice) -> None:
        packed[rows] = keys(rows) & ~np.uint64(mask) | np.arange(rows.start, rows.stop, dtype="u8")

    def unpack(rows: slice) -> Rows:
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


def _taken(places: Rows, *columns: np.ndarray) -> list[np.ndarray]:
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
