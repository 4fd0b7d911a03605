"""The processes of a `jax.distributed` job. All must make the same calls, in the same order."""

import sys
from collections.abc import Iterator

import numpy as np

# What crosses the devices in one step.
_BLOCK_BYTES = 1 << 25


def count() -> int:
    """Without importing JAX: a process that has not done so has joined no job."""
    joined = getattr(sys.modules.get("jax.distributed"), "is_initialized", bool)()
    return sys.modules["jax"].process_count() if joined else 1


def index() -> int:
    return sys.modules["jax"].process_index() if count() > 1 else 0


def is_first() -> bool:
    """Whether this is the process that writes files and prints results."""
    return index() == 0


def gather(own: np.ndarray) -> list[np.ndarray]:
    """Every process's vector, in order. Their lengths may differ, but not their type."""
    if count() == 1:
        return [own]
    parts: list[list[np.ndarray]] = [[own[:0]] for _ in range(count())]
    for process, block in exchange(own):
        parts[process].append(block)
    return [np.concatenate(blocks) for blocks in parts]


def exchange(own: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """`gather` in constant memory: blocks of each process's vector, process after process."""
    from jax.experimental.multihost_utils import broadcast_one_to_all, process_allgather

    # As bytes, because JAX would narrow 64-bit numbers.
    data = np.ascontiguousarray(own).view(np.uint8)
    sizes = process_allgather(np.array([len(data)], np.int64).view(np.uint8)).view(np.int64)
    for process, size in enumerate(sizes.ravel().tolist()):
        block = np.zeros(_BLOCK_BYTES if size > 1 << 16 else 1 << 16, np.uint8)
        for start in range(0, size, len(block)):
            real = min(len(block), size - start)
            if process == index():
                block[:real] = data[start : start + real]
            words = broadcast_one_to_all(block.view(np.uint32), process == index())
            yield process, np.asarray(words).view(np.uint8)[:real].view(own.dtype)
