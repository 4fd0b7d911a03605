"""Add up the counts of a corpus's parts. A run holds one order's distinct n-grams and counts.

Input: for each part, its unigram counts and one run for each order from 2. Output: their sum in
the same form. Runs are in index order. An accelerator merges them with one sort, as long as the
order fits in its memory. Otherwise the host merges, where a new size needs no compilation.

Runs travel between the stages of counting as iterators, lowest order first. The receiver is then a
run's only owner, and frees it as soon as it has been merged, linked or copied.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, UInt64

from jaxlm.errors import MAX_ROWS, check_rows
from jaxlm.ngram.columns import MISSING, cumulative, take
from jaxlm.ngram.counting.kernel import PADDING, SortedNgrams
from jaxlm.ngram.index import INVERSE, scramble, work_size
from jaxlm.ngram.tables import RowIndices, sort_keys
from jaxlm.runtime import devices, memory, threads, tuning
from jaxlm.runtime.transfers import to_device, to_host, tree_to_host
from jaxlm.streams import PAD

REMEDY = "Use a lower order, a smaller vocabulary, less text, or a machine with more memory."
# The peak device memory of a merge for each input row, including the runs themselves.
MERGE_BYTES = 72
# The peak host memory for each n-gram while parts are merged.
ACCUMULATOR_BYTES = 28
# Roughly how many rows of a run one thread merges at a time, so that they stay in the cache.
_BLOCK = 1 << 15
# The context and the new row of padding, which must sort after every real row.
_LAST = 2**31 - 1

Keys = UInt64[np.ndarray, " _rows"]


class HostRun(NamedTuple):
    """A run on the host, without padding. It is sorted by key, which is index order.

    A key's high word is the row of the context, and its low word the scrambled token.
    """

    keys: UInt64[np.ndarray, " rows"]
    # These are int32 while they fit, and then int64.
    counts: Int[np.ndarray, " rows"]

    @property
    def size(self) -> int:
        return len(self.keys)

    @property
    def total(self) -> int:
        return int(self.counts.sum(dtype=np.int64))

    def columns(self) -> tuple[RowIndices, RowIndices, RowIndices]:
        """Return the contexts, tokens and counts."""
        return self.contexts, self.tokens, self.counts

    @property
    def contexts(self) -> RowIndices:
        return self.keys.view(np.int32)[int(np.little_endian) :: 2]

    @property
    def tokens(self) -> RowIndices:
        low = self.keys.view(np.uint32)[1 - np.little_endian :: 2]
        return (low * np.uint32(INVERSE)).view(np.int32)


class DeviceRun(NamedTuple):
    """A run on an accelerator, in index order. The first `size` rows are real."""

    # These have no suffixes.
    rows: SortedNgrams
    size: int
    # The sum of the counts, which is below 2**31.
    total: int

    def columns(self) -> tuple[np.ndarray, ...]:
        """Return the contexts, tokens and counts, on the host."""
        return tuple(column[: self.size] for column in tree_to_host(self.rows[:3]))


Run = HostRun | DeviceRun


class CountAccumulator:
    """A running sum of counts, which owns its runs.

    Parts wait on a stack and are merged when they have similar sizes. A row is therefore copied
    only a logarithmic number of times, and a stack holds at most twice the distinct n-grams.
    Threads may add runs at the same time if each uses its own stack.
    """

    def __init__(self, unigrams: Int[np.ndarray, " vocabulary"], runs: Iterable[Run] = ()) -> None:
        self.unigrams = unigrams.astype(np.int64)
        self._stacks: defaultdict[int, list[list[Run]]] = defaultdict(list)
        self.add_runs(runs)

    def add_unigrams(self, counts: Int[np.ndarray, " vocabulary"]) -> None:
        """Add the count of each id. The vocabulary grows if these have more ids."""
        if (extra := len(counts) - len(self.unigrams)) > 0:
            self.unigrams = np.pad(self.unigrams, (0, extra))
        self.unigrams[: len(counts)] += counts

    def add_runs(self, runs: Iterable[Run], stack: int = 0) -> None:
        """Add the orders from 2 of one part, whose ids must be in the vocabulary already."""
        parts = self._stacks[stack]
        if part := list(runs):
            parts.append(part)
        while len(parts) > 1 and 2 * self._rows(parts[-1]) >= self._rows(parts[-2]):
            parts[-2:] = [self._merged(parts[-2:])]

    def move_to_host(self, stack: int = 0) -> None:
        for part in self._stacks[stack]:
            for n in range(len(part)):
                part[n] = on_host(part[n])

    def total(self) -> tuple[Run, ...]:
        """Merge all the parts into one, and return its runs."""
        parts = [part for stack in sorted(self._stacks) for part in self._stacks[stack]]
        if len(parts) > 1:
            parts = [self._merged(parts)]
        self._stacks = defaultdict(list, {0: parts})
        return tuple(parts[0]) if parts else ()

    def relabel(self, ids: Int[np.ndarray, " old"], size: int) -> None:
        """Give each token `t` the id `ids[t]` out of `size` ids. Tokens may share an id."""
        if self.total() and not np.array_equal(ids, np.arange(len(ids))):
            self._stacks[0] = [self._merged(self._stacks[0], ids)]
        old, self.unigrams = self.unigrams, np.zeros(size, np.int64)
        np.add.at(self.unigrams, ids, old)

    def pop_runs(self) -> Iterator[Run]:
        """Remove the runs of the sum and hand them over. The unigram counts stay."""
        runs = list(self.total())
        self._stacks.clear()
        return (runs.pop(0) for _ in range(len(runs)))

    def _rows(self, part: list[Run]) -> int:
        return len(self.unigrams) + sum(run.size for run in part)

    def _merged(self, parts: list[list[Run]], ids: np.ndarray | None = None) -> list[Run]:
        """Merge some of this object's parts order by order, freeing their runs on the way."""
        first = np.arange(len(self.unigrams), dtype=np.int32) if ids is None else ids
        merged, contexts = [], [first] * len(parts)
        while parts[0]:
            run, contexts = _merge_order([part.pop(0) for part in parts], contexts, ids)
            merged.append(run)
            memory.release()
        return merged


def keys_of(contexts: RowIndices, tokens: RowIndices) -> Keys:
    keys = np.empty(len(tokens), np.uint64)

    def fill(part: slice) -> None:
        keys[part] = sort_keys(contexts[part], tokens[part])

    threads.each(fill, threads.slices(len(keys)))
    return keys


def run_of(rows: SortedNgrams, size: int, contexts: Array | None = None) -> Run:
    """Copy the `size` real rows to where runs are merged. `contexts` renumbers their contexts."""
    if tuning.current().merges_on_device:
        rows, total = _trim(rows, contexts, work_size(size))
        return DeviceRun(rows, size, int(total))
    old, tokens, counts = (column[:size] for column in tree_to_host(rows[:3]))
    keys = keys_of(old if contexts is None else to_host(contexts).take(old), tokens)
    return HostRun(keys, counts.copy())


def on_host(run: Run) -> HostRun:
    if isinstance(run, HostRun):
        return run
    contexts, tokens, counts = run.columns()
    return HostRun(keys_of(contexts, tokens), counts.copy())


def on_device(run: Run) -> SortedNgrams:
    """Return a run's rows on the current device. Its counts must fit in 32 bits."""
    if isinstance(run, DeviceRun):
        return jax.tree.map(_here, run.rows)
    columns = zip(run.columns(), PADDING, strict=False)
    size = work_size(run.size)
    placed = (to_device(x.astype(np.int32, copy=False), size, padding) for x, padding in columns)
    return SortedNgrams._make([*placed, None])


def narrowed(counts: np.ndarray) -> np.ndarray:
    """Convert counts to int32 if they fit."""
    return counts.astype(_type_for(counts.max(initial=0)), copy=False)


def _merge_order(
    runs: Sequence[Run], contexts: Sequence[Any], ids: np.ndarray | None
) -> tuple[Run, list[Any]]:
    """Merge runs of one order. Return the result, and the new rows of each run's old rows.

    `contexts` are those new rows for the order below. If there is only one run, `ids` may renumber
    its tokens.
    """
    if _fit_device(runs):
        with devices.unless_exhausted():
            return merge_on_device(runs, contexts, ids)
    held, contexts = [on_host(run) for run in runs], [to_host(rows) for rows in contexts]
    rows = sum(run.size for run in held)
    memory.require((16 if ids is None else 48) * rows, f"merging {rows:,} n-grams", REMEDY)
    if ids is None:
        return merge_on_host(held, contexts)
    return relabel_on_host(held[0], contexts[0], ids)


def relabel_on_host(
    run: HostRun, contexts: RowIndices, ids: RowIndices
) -> tuple[HostRun, list[RowIndices]]:
    """Renumber a run's contexts and tokens, which needs a full sort."""
    keys = keys_of(contexts.take(run.contexts), ids.take(run.tokens))
    run, rows = _distinct(keys, run.counts.astype(np.int64), np.argsort(keys))
    return run._replace(counts=narrowed(run.counts)), [rows]


def merge_on_host(
    runs: list[HostRun], contexts: list[RowIndices]
) -> tuple[HostRun, list[RowIndices]]:
    """Merge block by block. Merging preserves order, so renumbered keys are still sorted."""
    most = sum(len(run.keys) for run in runs)
    kind = _type_for(sum(int(run.counts.max(initial=0)) for run in runs))
    result, size = HostRun(np.empty(most, np.uint64), np.empty(most, kind)), 0
    moved = [np.empty(len(run.keys), np.int32) for run in runs]

    def block(parts: list[slice]) -> tuple[list[slice], HostRun, RowIndices]:
        pieces = [
            HostRun(run.keys[at], run.counts[at]) for run, at in zip(runs, parts, strict=True)
        ]
        keys = np.concatenate([piece.keys for piece in pieces])
        counts: RowIndices = np.concatenate([piece.counts for piece in pieces], dtype=kind)
        renumbered = (rows.take(one.contexts) for rows, one in zip(contexts, pieces, strict=True))
        np.concatenate([*renumbered], out=HostRun(keys, counts).contexts)
        # A stable sort finds the sorted pieces, and merges them in linear time.
        return parts, *_distinct(keys, counts, np.argsort(keys, kind="stable"))

    for parts, run, rows in threads.streamed(block, _blocks(runs, contexts)):
        check_rows(stop := size + len(run.keys))
        result.keys[size:stop], result.counts[size:stop] = run
        for target, at in zip(moved, parts, strict=True):
            own, rows = np.split(rows, [at.stop - at.start])
            np.add(own, size, out=target[at])
        size = stop
    return HostRun(result.keys[:size], result.counts[:size]), moved


def _blocks(runs: list[HostRun], contexts: list[RowIndices]) -> Iterator[list[slice]]:
    """Cut all the runs at the same contexts."""
    pairs = [*zip(runs, contexts, strict=True)]
    cuts = np.unique(np.concatenate([rows.take(run.contexts[::_BLOCK]) for run, rows in pairs]))
    bounds = [
        [*run.keys.searchsorted(rows.searchsorted(cuts).astype(np.uint64) << 32), len(run.keys)]
        for run, rows in pairs
    ]
    for starts, stops in pairwise(np.array(bounds).T.tolist()):
        yield [*map(slice, starts, stops)]


def _distinct(keys: Keys, counts: RowIndices, order: RowIndices) -> tuple[HostRun, RowIndices]:
    """Add up the counts of equal keys, which `order` sorts. Also return each key's new row."""
    keys = keys.take(order)
    closes = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=closes[:-1])
    rows = np.empty(len(keys), np.int32)
    rows[order] = np.cumsum(closes, dtype=np.int32) - closes
    lasts = np.flatnonzero(closes)
    # A running sum may wrap around, which leaves its differences exact.
    sums = np.cumsum(counts.take(order), dtype=counts.dtype).take(lasts)
    return HostRun(keys.take(lasts), np.diff(sums, prepend=counts.dtype.type(0))), rows


def _type_for(largest: int | np.integer) -> type:
    return np.int32 if largest < 2**31 else np.int64


def _fit_device(runs: Sequence[Run]) -> bool:
    """Return whether the device merges runs, has the memory, and can add these in 32 bits."""
    rows = sum(work_size(run.size) for run in runs)
    return (
        tuning.current().merges_on_device
        and rows <= MAX_ROWS
        and rows * MERGE_BYTES <= devices.free_memory()
        and sum(run.total for run in runs) < 2**31
    )


def merge_on_device(
    runs: Sequence[Run], contexts: Sequence[Any], ids: np.ndarray | None
) -> tuple[Run, list[Array]]:
    tables, table = [_table(rows) for rows in contexts], None if ids is None else _table(ids)
    rows, size, moved = _merge([on_device(run) for run in runs], tables, table)
    check_rows(int(size))
    return run_of(rows, int(size)), moved


def _table(numbers: Array | np.ndarray) -> Array:
    if isinstance(numbers, jax.Array):
        return _here(numbers)
    return to_device(numbers.astype(np.int32, copy=False), work_size(len(numbers)), _LAST)


def _here(array: Array) -> Array:
    device = devices.current()
    return array if array.devices() == {device} else jax.device_put(array, device)


@jax.jit(static_argnums=2)
def _trim(rows: SortedNgrams, contexts: Array | None, size: int) -> tuple[SortedNgrams, Array]:
    rows = rows.resized(size)
    if contexts is not None:
        renumbered = jnp.where(rows.counts > 0, take(contexts, rows.contexts), MISSING)
        rows = rows._replace(contexts=renumbered)
    return rows, rows.counts.sum()


@jax.jit
def _merge(
    runs: list[SortedNgrams], contexts: list[Array], ids: Array | None
) -> tuple[SortedNgrams, Array, list[Array]]:
    """Return the distinct rows, their number, and the new rows of each run's old rows."""
    renumbered = [
        run._replace(contexts=jnp.where(run.counts > 0, take(table, run.contexts), _LAST))
        for run, table in zip(runs, contexts, strict=True)
    ]
    joined = jax.tree.map(lambda *columns: jnp.concatenate(columns), *renumbered)
    slots = jnp.arange(len(joined.counts), dtype=jnp.int32)
    low = scramble(joined.tokens if ids is None else take(ids, joined.tokens))
    with jax.enable_x64(True):
        keys = joined.contexts.astype(jnp.uint64) << 32 | low.astype(jnp.uint64)
        keys, source = lax.sort((keys, slots), is_stable=False, num_keys=1)
        high, low = (keys >> 32).astype(jnp.int32), keys.astype(jnp.uint32)
    differs = (slots == 0) | (high != jnp.roll(high, 1)) | (low != jnp.roll(low, 1))
    opened = cumulative((differs & (high != _LAST)).astype(jnp.int32))
    rows = jnp.where(high == _LAST, _LAST, opened - 1)

    def by_row(values: Array, padding: int) -> Array:
        return jnp.full_like(slots, padding).at[rows].set(values, mode="drop")

    tokens = (low * jnp.uint32(INVERSE)).astype(jnp.int32)
    counts = jax.ops.segment_sum(take(joined.counts, source), rows, len(slots))
    moved = jnp.empty_like(slots).at[source].set(rows, unique_indices=True)
    cuts = [*accumulate(len(run.counts) for run in runs[:-1])]
    merged = SortedNgrams(by_row(high, MISSING), by_row(tokens, PAD), counts, None)
    return merged, opened[-1], jnp.split(moved, cuts)
