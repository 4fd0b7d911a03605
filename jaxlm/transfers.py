"""Keep large arrays from crossing between host and device, or make them cross quickly."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Shaped

from jaxlm import devices, hosts, tuning
from jaxlm.model import Ids
from jaxlm.text.streams import PAD, Alphabet, as_corpus

_STAGES = 8


def checked_corpus(stream: Any, alphabet: Alphabet) -> Ids:
    """`as_corpus`, except that sound ids on the current device are checked there, and stay."""
    if (
        isinstance(stream, jax.Array)
        and (stream.ndim, stream.dtype, stream.devices()) == (1, np.int32, {devices.current()})
        and _in_range(stream, alphabet.size)
    ):
        return stream
    return as_corpus(stream, alphabet)


def to_host(table: Shaped[Array | np.ndarray, " rows"]) -> Shaped[np.ndarray, " rows"]:
    """From a GPU, a large table goes in blocks through pinned memory. That is fast once it has
    been allocated, so a few small stages serve all the blocks.
    """
    if isinstance(table, jax.Array) and table.ndim == 1 and not table.is_fully_replicated:
        return _joined(table)
    stage = tuning.current().stage_bytes
    if (
        isinstance(table, np.ndarray)
        or not stage
        or table.nbytes <= stage
        or len(table.devices()) > 1
    ):
        return np.asarray(table)
    size = stage // table.itemsize
    # Committed, or the threads' own default device would draw the table to it.
    source = jax.device_put(table, table.sharding)
    pinned = table.sharding.with_memory_kind("pinned_host")
    result = np.empty(table.shape, table.dtype)

    def copy(start: int) -> None:
        result[start : start + size] = jax.device_put(_block(source, start, size), pinned)

    # Blocks are of one size, so the last overlaps the one before it.
    starts = [*range(0, len(table) - size, size), len(table) - size]
    with ThreadPoolExecutor(_STAGES) as pool:
        list(pool.map(copy, starts))
    return result


def to_device(
    table: Shaped[np.ndarray, " rows"], size: int, padding: Any
) -> Shaped[Array, " size"]:
    """A table padded to `size` rows."""
    return jax.device_put(padded(table, size, padding), may_alias=True)


def padded(
    table: Shaped[np.ndarray, " rows"], size: int, padding: Any
) -> Shaped[np.ndarray, " size"]:
    result = adoptable(size, table.dtype)
    result[: len(table)], result[len(table) :] = table, padding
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
            own = result[rows] if device.process_index == hosts.index() else result[:0]
            result[rows] = hosts.gather(own)[device.process_index]
    return result


@jax.jit
def _in_range(stream: Array, size: int | Array) -> Array:
    highest = stream.max(initial=PAD)
    return (stream.min(initial=PAD) >= PAD) & (highest > PAD) & (highest < size)


@jax.jit(static_argnums=2)
def _block(table: Array, start: int | Array, size: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(table, start, size)
