"""Make a model of n-grams that are listed in any order, with their weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxlm import threads
from jaxlm.ngram.index import MISSING, MULTIPLIER, Index
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.tables import Rows, Table, find_rows, index_of, model_of, suffix_rows
from jaxlm.text.streams import Alphabet


class Listing(NamedTuple):
    """N-grams of one order. The boundary may stand only first and last."""

    ids: Int[np.ndarray, "order rows"]
    log_probs: Float[np.ndarray, " rows"]
    log_backoffs: Float[np.ndarray, " rows"]


class RepeatError(ValueError):
    """Its arguments are an order, and two rows of that order's listing with the same n-gram."""


def from_listings(unigrams: Table, listings: Sequence[Listing], alphabet: Alphabet) -> BackoffModel:
    """The model of orders 2 and up over `unigrams`, with the weights as they are given.

    A context or suffix that is not listed is added with the probability that backing off gives
    it, which changes no score. The orders from there up are then indexed again.
    """
    listings, tables, suffixes = [*listings], [unigrams], [unigrams.contexts]
    indexes: list[Index] = []
    while len(indexes) < len(listings):
        listing = listings[len(indexes)]
        contexts, tokens = _rows(indexes, listing.ids[:-1]), listing.ids[-1]
        shorter = suffix_rows(indexes[-1] if indexes else None, suffixes[-1], contexts, tokens)
        if (lacking := (contexts == MISSING) | (shorter == MISSING)).any():
            sound = _add_parts(listings, indexes, listing.ids[:, lacking])
            del indexes[sound:], tables[sound + 1 :], suffixes[sound + 1 :]
            continue
        added, lower = np.flatnonzero(np.isnan(listing.log_probs)), tables[-1]
        places = _sorted_places(len(listing.ids), contexts, tokens)
        log_probs = listing.log_probs.copy() if len(added) else listing.log_probs
        log_probs[added] = lower.log_backoffs[contexts[added]] + lower.log_probs[shorter[added]]
        columns = contexts, tokens, log_probs, listing.log_backoffs, shorter
        *table, shorter = threads.each(np.take, columns, [places] * len(columns))
        tables.append(Table(*table))
        suffixes.append(shorter)
        indexes.append(index_of(tables[-1], indexes, alphabet))
    return replace(model_of(tables, alphabet, indexes), _lopsided=_is_lopsided(tables))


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


def _sorted_places(order: int, contexts: Rows, tokens: Rows) -> Rows:
    keys = contexts.astype(np.uint64) << 32
    keys |= tokens.astype(np.uint32) * np.uint32(MULTIPLIER)
    places = np.argsort(keys)
    ranked = keys.take(places)
    if len(repeats := np.flatnonzero(ranked[1:] == ranked[:-1])):
        raise RepeatError(order, *np.flatnonzero(keys == ranked[repeats[0]])[:2])
    return places


def _is_lopsided(tables: Sequence[Table]) -> bool:
    """Whether drawing by rejection could overflow its sums, or take thousands of attempts."""
    gain, log_backoffs = 0.0, np.array([-np.inf])
    for table in tables:
        stored = np.bincount(table.contexts, np.exp(table.log_probs), len(log_backoffs))
        offered = stored + np.exp(np.minimum(log_backoffs, 0))
        if stored.max(initial=0) > 1.5 or offered.min(initial=1) < 0.01:
            return True
        gain, log_backoffs = gain + log_backoffs.max(initial=0), table.log_backoffs
    return bool(gain > 10)
