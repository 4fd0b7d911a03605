"""The n-grams of one order as sorted keys on the host, where a new size costs no compilation."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt64

from jaxlm import memory, threads
from jaxlm.limits import check_rows
from jaxlm.ngram.index import INVERSE
from jaxlm.ngram.tables import Rows, scrambled

REMEDY = "Use a lower order, a smaller vocabulary, less text, or a machine with more memory."
# About the rows of one table that a thread merges at a time, so that they stay in the cache.
_BLOCK = 1 << 15

Keys = UInt64[np.ndarray, " _rows"]


class Run(NamedTuple):
    """The distinct n-grams of one order, by rising key, which is the order of its index.

    A key's high word is the row of the context, and its low word the scrambled token.
    """

    keys: UInt64[np.ndarray, " rows"]
    # 32 bits while they fit, and then 64.
    counts: Int[np.ndarray, " rows"]

    @property
    def size(self) -> int:
        return len(self.keys)

    @property
    def total(self) -> int:
        return int(self.counts.sum(dtype=np.int64))

    def columns(self) -> tuple[Rows, Rows, Rows]:
        """The contexts, tokens and counts."""
        return self.contexts.copy(), self.tokens, self.counts

    @property
    def contexts(self) -> Rows:
        return self.keys.view(np.int32)[int(np.little_endian) :: 2]

    @property
    def tokens(self) -> Rows:
        return (self.keys.view(np.uint32)[1 - np.little_endian :: 2] * np.uint32(INVERSE)).view(
            np.int32
        )


def keys_of(contexts: Rows, tokens: Rows) -> Keys:
    keys = np.empty(len(tokens), np.uint64)
    for part in threads.slices(len(keys)):
        keys[part] = contexts[part].astype(np.uint64) << 32 | scrambled(tokens[part])
    return keys


def relabel(run: Run, contexts: Rows, ids: Rows) -> tuple[Run, Rows]:
    """The run with new numbers for its contexts and tokens, and the new row of each old one."""
    memory.require(48 * run.size, f"renumbering {run.size:,} n-grams", REMEDY)
    keys = keys_of(contexts.take(run.contexts), ids.take(run.tokens))
    run, rows = _distinct(keys, run.counts.astype(np.int64), np.argsort(keys))
    return run._replace(counts=run.counts.astype(_type_for(run.counts.max(initial=0)))), rows


def merge(runs: list[Run], contexts: list[Rows]) -> tuple[Run, list[Rows]]:
    """One order, and the new row of each old one. `contexts` are those of the order below.

    Merging keeps rows in order, so the keys are still sorted once their contexts are renumbered.
    """
    most = sum(len(run.keys) for run in runs)
    memory.require(16 * most, f"merging {most:,} n-grams", REMEDY)
    kind = _type_for(sum(int(run.counts.max(initial=0)) for run in runs))
    result, size = Run(np.empty(most, np.uint64), np.empty(most, kind)), 0
    moved = [np.empty(len(run.keys), np.int32) for run in runs]

    def block(parts: list[slice]) -> tuple[list[slice], Run, Rows]:
        pieces = [Run(run.keys[at], run.counts[at]) for run, at in zip(runs, parts, strict=True)]
        keys = np.concatenate([piece.keys for piece in pieces])
        counts: Rows = np.concatenate([piece.counts for piece in pieces], dtype=kind)
        renumbered = (rows.take(one.contexts) for rows, one in zip(contexts, pieces, strict=True))
        np.concatenate([*renumbered], out=Run(keys, counts).contexts)
        # A stable sort finds the sorted pieces, and merges them in linear time.
        return parts, *_distinct(keys, counts, np.argsort(keys, kind="stable"))

    for parts, run, rows in threads.streamed(block, _blocks(runs, contexts)):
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


def _distinct(keys: Keys, counts: Rows, order: Rows) -> tuple[Run, Rows]:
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
