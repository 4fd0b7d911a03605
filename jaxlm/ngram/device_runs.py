"""The n-grams of one order on an accelerator, where one sort adds up several runs."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxlm import devices, tuning
from jaxlm.limits import MAX_ROWS, check_rows
from jaxlm.ngram.grouping import PADDING, Rows
from jaxlm.ngram.host_runs import Run, keys_of
from jaxlm.ngram.index import INVERSE, MISSING, scramble, take, work_size
from jaxlm.ngram.sums import cumulative
from jaxlm.text.streams import PAD
from jaxlm.transfers import to_device, tree_to_host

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


def merge(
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
