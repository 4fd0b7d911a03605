"""Copy large arrays between the host and a device quickly, or avoid copying them."""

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
    """Like `as_corpus`, but ids on the current device are checked there and stay there."""
    return stream if _can_stay(stream, alphabet) else as_corpus(stream, alphabet)


def checked_stream(stream: Any, alphabet: Alphabet) -> Array | np.ndarray:
    """Like `as_stream`, but a long stream on the current device stays there.

    A short stream is copied to the host, where a new length needs no compilation.
    """
    many = isinstance(stream, jax.Array) and stream.nbytes > tuning.current().direct_bytes
    return stream if many and _can_stay(stream, alphabet) else as_stream(stream, alphabet)


def to_host(vector: Shaped[Array | np.ndarray, " rows"]) -> Shaped[np.ndarray, " rows"]:
    """Return a vector as a NumPy array, by the fastest way for its size."""
    if isinstance(vector, jax.Array) and vector.ndim == 1 and not vector.is_fully_replicated:
        return _joined(vector)
    if not _is_staged(vector):
        return np.asarray(vector)
    copy_to_host([vector], [result := np.empty(vector.shape, vector.dtype)])
    return result


def tree_to_host(tree: Any) -> Any:
    """Apply `to_host` to every array of a pytree, copying the large arrays concurrently."""
    vectors, structure = jax.tree.flatten(tree)
    results = [np.empty(x.shape, x.dtype) if _is_staged(x) else to_host(x) for x in vectors]
    staged = [n for n, vector in enumerate(vectors) if _is_staged(vector)]
    copy_to_host([vectors[n] for n in staged], [results[n] for n in staged])
    return jax.tree.unflatten(structure, results)


def copy_to_host(vectors: Sequence[Any], targets: Sequence[np.ndarray]) -> None:
    """Copy vectors into NumPy arrays. From a GPU, large vectors go through pinned memory.

    Pinned memory is fast but slow to allocate, so a few small buffers serve all the blocks.
    """
    # Interleaving the vectors compiles the programs that slice them in parallel.
    interleaved = chain(*zip_longest(*map(_copies, vectors, targets)))
    threads.each(operator.call, [*filter(None, interleaved)])


def to_device(
    vector: Shaped[np.ndarray, " rows"], size: int, padding: Any, before: int = 0
) -> Shaped[Array, " size"]:
    """Pad a vector to `size` rows, `before` of which precede it, and put it on the device."""
    return jax.device_put(padded(vector, size, padding, before), may_alias=True)


def tree_to_device(tree: Any) -> Any:
    """Put a pytree's NumPy arrays on the current device. Its other leaves stay as they are."""

    def place(leaf: Any) -> Any:
        return jax.device_put(leaf, may_alias=True) if isinstance(leaf, np.ndarray) else leaf

    return jax.tree.map(place, tree)


def padded(
    vector: Shaped[np.ndarray, " rows"], size: int, padding: Any, before: int = 0
) -> Shaped[np.ndarray, " size"]:
    result, stop = adoptable(size, vector.dtype), before + len(vector)
    result[:before], result[before:stop], result[stop:] = padding, vector, padding
    return result


def adoptable(size: int, dtype: Any) -> Shaped[np.ndarray, " size"]:
    """Allocate an array aligned to 64 bytes, which JAX can use on a CPU without a copy.

    Unlike XLA, NumPy asks for huge pages, which make random look-ups faster.
    """
    size *= np.dtype(dtype).itemsize
    spare = np.empty(size + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size].view(dtype)


def _joined(vector: Array) -> np.ndarray:
    """Gather a sharded vector, perhaps from many processes, one shard at a time.

    `multihost_utils.process_allgather` would put the whole vector on every device, and a vector is
    sharded because it may not fit there.
    """
    result = np.empty(vector.shape, vector.dtype)
    for shard in vector.addressable_shards:
        result[shard.index] = to_host(shard.data)
    if not vector.is_fully_addressable:
        places: Any = vector.sharding.devices_indices_map(vector.shape)
        for device, rows in places.items():
            own = result[rows] if device.process_index == cluster.process_index() else result[:0]
            result[rows] = cluster.gather(own)[device.process_index]
    return result


def _copies(vector: Any, target: np.ndarray) -> list[Callable[[], None]]:
    if not _is_staged(vector):
        return [partial(np.copyto, target, vector)]
    size = min((tuning.current().stage_bytes or 0) // vector.itemsize, len(vector))
    # Commit the array to its device, or it would move to each thread's default device.
    source = jax.device_put(vector, vector.sharding)
    pinned = vector.sharding.with_memory_kind("pinned_host")

    def copy(start: int) -> None:
        block = source if size == len(vector) else _block(source, start, size)
        target[start : start + size] = jax.device_put(block, pinned)

    # All blocks have the same size, so the last block overlaps the previous one.
    starts = *range(0, len(vector) - size, size), len(vector) - size
    return [partial(copy, start) for start in starts]


def _can_stay(stream: Any, alphabet: Alphabet) -> bool:
    return (
        isinstance(stream, jax.Array)
        and not is_traced(stream)
        and (stream.ndim, stream.dtype, stream.devices()) == (1, np.int32, {devices.current()})
        and bool(_in_range(stream, alphabet.size))
    )


def _is_staged(vector: Array | np.ndarray) -> bool:
    if not (isinstance(vector, jax.Array) and vector.ndim == 1 and len(vector.devices()) == 1):
        return False
    tuned = tuning.current()
    return tuned.stage_bytes is not None and vector.nbytes > tuned.direct_bytes


@jax.jit
def _in_range(stream: Array, size: int | Array) -> Array:
    highest = stream.max(initial=PAD)
    return (stream.min(initial=PAD) >= PAD) & (highest > PAD) & (highest < size)


@jax.jit(static_argnums=2)
def _block(vector: Array, start: int | Array, size: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(vector, start, size)
