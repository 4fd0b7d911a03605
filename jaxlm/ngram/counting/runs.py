"""The n-grams of one order as sorted runs, on the host or on an accelerator."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, UInt64

from jaxlm.errors import MAX_ROWS, check_rows
from jaxlm.ngram.counting.kernel import PADDING, Rows
from jaxlm.ngram.index import INVERSE, MISSING, cumulative, scramble, take, work_size
from jaxlm.ngram.tables import RowIndices, scrambled
from jaxlm.runtime import devices, memory, threads, tuning
from jaxlm.runtime.transfers import to_device, tree_to_host
from jaxlm.streams import PAD

# The n-grams of one order as sorted keys on the host, where a new size costs no compilation.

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

    def columns(self) -> tuple[RowIndices, RowIndices, RowIndices]:
        """The contexts, tokens and counts."""
        return self.contexts.copy(), self.tokens, self.counts

    @property
    def contexts(self) -> RowIndices:
        return self.keys.view(np.int32)[int(np.little_endian) :: 2]

    @property
    def tokens(self) -> RowIndices:
        return (self.keys.view(np.uint32)[1 - np.little_endian :: 2] * np.uint32(INVERSE)).view(
            np.int32
        )


def keys_of(contexts: RowIndices, tokens: RowIndices) -> Keys:
    keys = np.empty(len(tokens), np.uint64)
    for part in threads.slices(len(keys)):
        keys[part] = contexts[part].astype(np.uint64) << 32 | scrambled(tokens[part])
    return keys


def relabel(run: Run, contexts: RowIndices, ids: RowIndices) -> tuple[Run, RowIndices]:
    """The run with new numbers for its contexts and tokens, and the new row of each old one."""
    memory.require(48 * run.size, f"renumbering {run.size:,} n-grams", REMEDY)
    keys = keys_of(contexts.take(run.contexts), ids.take(run.tokens))
    run, rows = _distinct(keys, run.counts.astype(np.int64), np.argsort(keys))
    return run._replace(counts=run.counts.astype(_type_for(run.counts.max(initial=0)))), rows


def merge_on_host(runs: list[Run], contexts: list[RowIndices]) -> tuple[Run, list[RowIndices]]:
    """One order, and the new row of each old one. `contexts` are those of the order below.

    Merging keeps rows in order, so the keys are still sorted once their contexts are renumbered.
    """
    most = sum(len(run.keys) for run in runs)
    memory.require(16 * most, f"merging {most:,} n-grams", REMEDY)
    kind = _type_for(sum(int(run.counts.max(initial=0)) for run in runs))
    result, size = Run(np.empty(most, np.uint64), np.empty(most, kind)), 0
    moved = [np.empty(len(run.keys), np.int32) for run in runs]

    def block(parts: list[slice]) -> tuple[list[slice], Run, RowIndices]:
        pieces = [Run(run.keys[at], run.counts[at]) for run, at in zip(runs, parts, strict=True)]
        keys = np.concatenate([piece.keys for piece in pieces])
        counts: RowIndices = np.concatenate([piece.counts for piece in pieces], dtype=kind)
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


def _blocks(runs: list[Run], contexts: list[RowIndices]) -> Iterator[list[slice]]:
    """Cut all the runs at the same contexts."""
    pairs = [*zip(runs, contexts, strict=True)]
    cuts = np.unique(np.concatenate([rows.take(run.contexts[::_BLOCK]) for run, rows in pairs]))
    bounds = [
        [*run.keys.searchsorted(rows.searchsorted(cuts).astype(np.uint64) << 32), len(run.keys)]
        for run, rows in pairs
    ]
    for starts, stops in pairwise(np.array(bounds).T.tolist()):
        yield [*map(slice, starts, stops)]


def _distinct(keys: Keys, counts: RowIndices, order: RowIndices) -> tuple[Run, RowIndices]:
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


# The n-grams of one order on an accelerator, where one sort adds up several runs.

# The peak of a merge for each row that goes in, the runs themselves included.
MERGE_BYTES = 72
# The context and the new row of padding, which sorts after every real one.
_LAST = 2**31 - 1


class DeviceRun(NamedTuple):
    """The first `size` rows are real. They have no suffixes."""

    rows: Rows
    size: int
    # The sum of the counts, which is below 2**31.
    total: int

    def columns(self) -> tuple[np.ndarray, ...]:
        return columns_on_host(self.rows, self.size)


def columns_on_host(rows: Rows, size: int) -> tuple[np.ndarray, ...]:
    """The contexts, tokens and counts of the `size` real rows."""
    return tuple(column[:size] for column in tree_to_host(rows[:3]))


def on_host(run: Run | DeviceRun) -> Run:
    if isinstance(run, Run):
        return run
    contexts, tokens, counts = run.columns()
    return Run(keys_of(contexts, tokens), counts.copy())


def on_device(run: Run | DeviceRun) -> Rows:
    """On the current device. The counts must fit 32 bits."""
    if isinstance(run, DeviceRun):
        return jax.tree.map(_here, run.rows)
    columns = zip(run.columns(), PADDING, strict=False)
    size = work_size(run.size)
    placed = (to_device(x.astype(np.int32, copy=False), size, padding) for x, padding in columns)
    return Rows._make([*placed, None])


def trimmed(rows: Rows, size: int, contexts: Array | None = None) -> DeviceRun:
    """A copy of the `size` real rows with little padding, and with renumbered `contexts`."""
    rows, total = _trim(rows, contexts, work_size(size))
    return DeviceRun(rows, size, int(total))


def can_merge(runs: Sequence[Run | DeviceRun]) -> bool:
    """Whether the device should merge them, has the memory, and can add their counts in 32 bits."""
    rows = sum(work_size(run.size) for run in runs)
    return (
        tuning.current().merges_on_device
        and rows <= MAX_ROWS
        and rows * MERGE_BYTES <= devices.free_memory()
        and sum(run.total for run in runs) < 2**31
    )


def merge_on_device(
    runs: Sequence[Run | DeviceRun], contexts: Sequence[Any], ids: np.ndarray | None
) -> tuple[DeviceRun, list[Array]]:
    """One order, and the new row of each old one. `contexts` are those of the order below, and
    `ids`, if given, renumber the tokens.
    """
    tables, table = [_table(rows) for rows in contexts], None if ids is None else _table(ids)
    rows, size, moved = _merge([on_device(run) for run in runs], tables, table)
    check_rows(int(size))
    return trimmed(rows, int(size)), moved


def _table(numbers: Array | np.ndarray) -> Array:
    if isinstance(numbers, jax.Array):
        return _here(numbers)
    return to_device(numbers.astype(np.int32, copy=False), work_size(len(numbers)), _LAST)


def _here(array: Array) -> Array:
    device = devices.current()
    return array if array.devices() == {device} else jax.device_put(array, device)


@jax.jit(static_argnums=2)
def _trim(rows: Rows, contexts: Array | None, size: int) -> tuple[Rows, Array]:
    rows = rows.resized(size)
    if contexts is not None:
        renumbered = jnp.where(rows.counts > 0, take(contexts, rows.contexts), MISSING)
        rows = rows._replace(contexts=renumbered)
    return rows, rows.counts.sum()


@jax.jit
def _merge(
    runs: list[Rows], contexts: list[Array], ids: Array | None
) -> tuple[Rows, Array, list[Array]]:
    """The distinct rows, their number, and for each run the rows that its own went to."""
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
    merged = Rows(by_row(high, MISSING), by_row(tokens, PAD), counts, None)
    return merged, opened[-1], jnp.split(moved, cuts)
