"""Keep large arrays from crossing between host and device, or make them cross quickly."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Shaped

from jaxlm.model import Ids, is_traced
from jaxlm.runtime import cluster, devices, threads, tuning
from jaxlm.streams import PAD, Alphabet, as_corpus, as_stream


def checked_corpus(stream: Any, alphabet: Alphabet) -> Ids:
    """`as_corpus`, except that valid ids on the current device are checked there, and stay."""
    return stream if _can_stay(stream, alphabet) else as_corpus(stream, alphabet)


def checked_stream(stream: Any, alphabet: Alphabet) -> Array | np.ndarray:
    """The same for `as_stream`. Few ids come to the host, where a new length compiles nothing."""
    many = isinstance(stream, jax.Array) and stream.nbytes > tuning.current().direct_bytes
    return stream if many and _can_stay(stream, alphabet) else as_stream(stream, alphabet)


def to_host(table: Shaped[Array | np.ndarray, " rows"]) -> Shaped[np.ndarray, " rows"]:
    """A table as a NumPy array, by the fastest way for its size."""
    if isinstance(table, jax.Array) and table.ndim == 1 and not table.is_fully_replicated:
        return _joined(table)
    if not _is_staged(table):
        return np.asarray(table)
    copy_to_host([table], [result := np.empty(table.shape, table.dtype)])
    return result


def tree_to_host(tree: Any) -> Any:
    """`to_host` for every table of a pytree, with the large ones on their way at the same time."""
    tables, structure = jax.tree.flatten(tree)
    results = [np.empty(x.shape, x.dtype) if _is_staged(x) else to_host(x) for x in tables]
    staged = [n for n, table in enumerate(tables) if _is_staged(table)]
    copy_to_host([tables[n] for n in staged], [results[n] for n in staged])
    return jax.tree.unflatten(structure, results)


def copy_to_host(tables: Sequence[Any], targets: Sequence[np.ndarray]) -> None:
    """From a GPU, large tables go in blocks through pinned memory. That is fast once it has been
    allocated, so a few small stages serve all the blocks.
    """
    # The tables take turns, so that the programs that cut them are compiled side by side.
    turns = zip_longest(*map(_copies, tables, targets))
    threads.each(operator.call, [*filter(None, chain(*turns))])


def to_device(
    table: Shaped[np.ndarray, " rows"], size: int, padding: Any, before: int = 0
) -> Shaped[Array, " size"]:
    """A table padded to `size` rows, `before` of which precede it."""
    return jax.device_put(padded(table, size, padding, before), may_alias=True)


def tree_to_device(tree: Any) -> Any:
    """A pytree with its NumPy arrays on the current device. Its other leaves stay as they are."""

    def place(leaf: Any) -> Any:
        return jax.device_put(leaf, may_alias=True) if isinstance(leaf, np.ndarray) else leaf

    return jax.tree.map(place, tree)


def padded(
    table: Shaped[np.ndarray, " rows"], size: int, padding: Any, before: int = 0
) -> Shaped[np.ndarray, " size"]:
    result, stop = adoptable(size, table.dtype), before + len(table)
    result[:before], result[before:stop], result[stop:] = padding, table, padding
    return result


def adoptable(size: int, dtype: Any) -> Shaped[np.ndarray, " size"]:
    """An empty array aligned to 64 bytes, which JAX takes on a CPU without a copy. NumPy, unlike
    XLA, asks for huge pages, which make random look-ups faster.
    """
    size *= np.dtype(dtype).itemsize
    spare = np.empty(size + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size].view(dtype)


def _joined(table: Array) -> np.ndarray:
    """A table that is split over devices, perhaps of many processes. No device sees it whole."""
    result = np.empty(table.shape, table.dtype)
    for shard in table.addressable_shards:
        result[shard.index] = to_host(shard.data)
    if not table.is_fully_addressable:
        places: Any = table.sharding.devices_indices_map(table.shape)
        for device, rows in places.items():
            own = result[rows] if device.process_index == cluster.index() else result[:0]
            result[rows] = cluster.gather(own)[device.process_index]
    return result


def _copies(table: Any, target: np.ndarray) -> list[Callable[[], None]]:
    if not _is_staged(table):
        return [partial(np.copyto, target, table)]
    size = min((tuning.current().stage_bytes or 0) // table.itemsize, len(table))
    # Committed, or the threads' own default device would draw the table to it.
    source = jax.device_put(table, table.sharding)
    pinned = table.sharding.with_memory_kind("pinned_host")

    def copy(start: int) -> None:
        block = source if size == len(table) else _block(source, start, size)
        target[start : start + size] = jax.device_put(block, pinned)

    # Blocks are of one size, so the last overlaps the one before it.
    starts = *range(0, len(table) - size, size), len(table) - size
    return [partial(copy, start) for start in starts]


def _can_stay(stream: Any, alphabet: Alphabet) -> bool:
    return (
        isinstance(stream, jax.Array)
        and not is_traced(stream)
        and (stream.ndim, stream.dtype, stream.devices()) == (1, np.int32, {devices.current()})
        and bool(_in_range(stream, alphabet.size))
    )


def _is_staged(table: Array | np.ndarray) -> bool:
    if not (isinstance(table, jax.Array) and table.ndim == 1 and len(table.devices()) == 1):
        return False
    tuned = tuning.current()
    return tuned.stage_bytes is not None and table.nbytes > tuned.direct_bytes


@jax.jit
def _in_range(stream: Array, size: int | Array) -> Array:
    highest = stream.max(initial=PAD)
    return (stream.min(initial=PAD) >= PAD) & (highest > PAD) & (highest < size)


@jax.jit(static_argnums=2)
def _block(table: Array, start: int | Array, size: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(table, start, size)
