"""Counts as sorted keys on the host, where they are added up.

Every merge gives a table of a new size, which on a device would cost a compilation.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt64

from jaxlm import memory, threads
from jaxlm.limits import check_rows
from jaxlm.ngram.index import MULTIPLIER
from jaxlm.ngram.tables import Rows, scrambled

REMEDY = "Use a lower order, a smaller vocabulary, less text, or a machine with more memory."
# The peak for each n-gram, while two tallies merge.
TALLY_BYTES = 28
# About the rows of one table that a thread merges at a time, so that they stay in the cache.
_BLOCK = 1 << 15
_INVERSE = np.uint32(pow(MULTIPLIER, -1, 1 << 32))

Keys = UInt64[np.ndarray, " _rows"]


class Run(NamedTuple):
    """The distinct n-grams of one order, by rising key, which is the order of its index.

    A key's high word is the row of the context, and its low word the scrambled token.
    """

    keys: UInt64[np.ndarray, " rows"]
    # 32 bits while they fit, and then 64.
    counts: Int[np.ndarray, " rows"]

    @property
    def contexts(self) -> Rows:
        return self.keys.view(np.int32)[int(np.little_endian) :: 2]

    @property
    def tokens(self) -> Rows:
        return (self.keys.view(np.uint32)[1 - np.little_endian :: 2] * _INVERSE).view(np.int32)


class Tally(NamedTuple):
    """The count of each id, and a run for each order from 2 up."""

    unigrams: Int[np.ndarray, " vocabulary"]
    runs: list[Run]

    @property
    def sizes(self) -> list[int]:
        return [len(self.unigrams), *(len(run.keys) for run in self.runs)]


def keys_of(contexts: Rows, tokens: Rows) -> Keys:
    keys = np.empty(len(tokens), np.uint64)
    for part in threads.slices(len(keys)):
        keys[part] = contexts[part].astype(np.uint64) << 32 | scrambled(tokens[part])
    return keys


def total(tallies: Iterable[Tally]) -> Tally:
    """The sum of one or more tallies, which are used up.

    Tallies wait on a stack, and merge when they are of like size. So a row is copied only a
    logarithmic number of times, and the stack holds at most twice the distinct n-grams.
    """
    stack: list[Tally] = []
    for tally in tallies:
        stack.append(tally)
        while len(stack) > 1 and 2 * sum(stack[-1].sizes) >= sum(stack[-2].sizes):
            stack[-2:] = [merged(stack[-2:])]
    return merged(stack)


def merged(tallies: Sequence[Tally]) -> Tally:
    """Their sum, over the largest vocabulary. Each gives up its runs as they are merged."""
    if len(tallies) == 1:
        return tallies[0]
    unigrams = np.zeros(max(len(tally.unigrams) for tally in tallies), np.int64)
    for tally in tallies:
        unigrams[: len(tally.unigrams)] += tally.unigrams
    runs, rows = [], [np.arange(len(unigrams), dtype=np.int32)] * len(tallies)
    while tallies[0].runs:
        run, rows = _merge([tally.runs.pop(0) for tally in tallies], rows)
        runs.append(run)
        memory.release()
    return Tally(unigrams, runs)


def relabelled(tally: Tally, ids: Int[np.ndarray, " old"], size: int) -> Tally:
    """The tally, which is used up, with `ids[t]` for each token `t`. Tokens may share an id."""
    unigrams = np.zeros(size, np.int64)
    np.add.at(unigrams, ids, tally.unigrams)
    if np.array_equal(ids, np.arange(len(ids))):
        return Tally(unigrams, tally.runs)
    runs, rows = [], ids
    while tally.runs:
        old = tally.runs.pop(0)
        memory.require(48 * len(old.keys), f"renumbering {len(old.keys):,} n-grams", REMEDY)
        keys = keys_of(rows.take(old.contexts), ids.take(old.tokens))
        run, rows = _summed(keys, old.counts.astype(np.int64), np.argsort(keys))
        runs.append(run._replace(counts=run.counts.astype(_type_for(run.counts.max(initial=0)))))
    return Tally(unigrams, runs)


def _merge(runs: list[Run], contexts: list[Rows]) -> tuple[Run, list[Rows]]:
    """One order, and the new row of each old one. `contexts` are those of the order below.

    Merging keeps rows in order, so the keys are still sorted once their contexts are renumbered.
    """
    most = sum(len(run.keys) for run in runs)
    memory.require(16 * most, f"merging {most:,} n-grams", REMEDY)
    kind = _type_for(sum(int(run.counts.max(initial=0)) for run in runs))
    result, size = Run(np.empty(most, np.uint64), np.empty(most, kind)), 0
    moved = [np.empty(len(run.keys), np.int32) for run in runs]

    def merge(parts: list[slice]) -> tuple[list[slice], Run, Rows]:
        pieces = [Run(run.keys[at], run.counts[at]) for run, at in zip(runs, parts, strict=True)]
        keys = np.concatenate([piece.keys for piece in pieces])
        counts: Rows = np.concatenate([piece.counts for piece in pieces], dtype=kind)
        renumbered = (rows.take(one.contexts) for rows, one in zip(contexts, pieces, strict=True))
        np.concatenate([*renumbered], out=Run(keys, counts).contexts)
        # A stable sort finds the sorted pieces, and merges them in linear time.
        return parts, *_summed(keys, counts, np.argsort(keys, kind="stable"))

    for parts, run, rows in threads.streamed(merge, _blocks(runs, contexts)):
        check_rows(stop := size + len(run.keys))
        result.keys[size:stop], result.counts[size:stop] = run
        for target, at in zip(moved, parts, strict=True):
            own, rows = np.split(rows, [at.stop - at.start])
            np.add(own, size, out=target[at])
        size = stop
    return Run(result.keys[:size], result.counts[:size]), moved


def _blocks(runs: list[Run], contexts: list[Rows]) -> Iterator[list[slice]]:
    """Cut all the runs at the same contexts."""
    pairs = [*zip(runs, contexts, strict=True)]
    cuts = np.unique(np.concatenate([rows.take(run.contexts[::_BLOCK]) for run, rows in pairs]))
    bounds = [
        [*run.keys.searchsorted(rows.searchsorted(cuts).astype(np.uint64) << 32), len(run.keys)]
        for run, rows in pairs
    ]
    for starts, stops in pairwise(np.array(bounds).T.tolist()):
        yield [*map(slice, starts, stops)]


def _summed(keys: Keys, counts: Rows, order: Rows) -> tuple[Run, Rows]:
    """The distinct keys with their sums, and the row that each key went to. `order` sorts them."""
    keys = keys.take(order)
    closes = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=closes[:-1])
    rows = np.empty(len(keys), np.int32)
    rows[order] = np.cumsum(closes, dtype=np.int32) - closes
    lasts = np.flatnonzero(closes)
    # A running sum may wrap around, which leaves its differences exact.
    sums = np.cumsum(counts.take(order), dtype=counts.dtype).take(lasts)
    return Run(keys.take(lasts), np.diff(sums, prepend=counts.dtype.type(0))), rows


def _type_for(largest: int | np.integer) -> type:
    return np.int32 if largest < 2**31 else np.int64
