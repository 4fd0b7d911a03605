"""The processes of a `jax.distributed` job. All must make the same calls, in the same order."""

import itertools
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlm.errors import InputError

# A command's process posts its status under this key and its number, when it is done.
ENDED = "jaxlm/ended/"
# A vector up to this size goes through the coordinator, which needs no compilation.
_NOTE_BYTES = 1 << 16
# What crosses the devices in one step: the first of these that holds the vector, or the last.
_BLOCK_BYTES = 1 << 21, 1 << 25
_REMEDY = "Give all the same command and the same files."
_rounds = itertools.count()


def process_count() -> int:
    """Without importing JAX: a process that has not done so has joined no job."""
    joined = getattr(sys.modules.get("jax.distributed"), "is_initialized", bool)()
    return sys.modules["jax"].process_count() if joined else 1


def index() -> int:
    return sys.modules["jax"].process_index() if process_count() > 1 else 0


def is_first() -> bool:
    """Whether this is the process that writes files and prints results."""
    return index() == 0


def coordinator() -> Any:
    """JAX's client of the job's key-value store. It has no public name; orbax uses this one."""
    from jax._src.distributed import global_state

    return global_state.client


def wait() -> None:
    """Until every process has come here, however long that takes. Call it after uneven work:
    CPUs give up on their first collective if one is 30 seconds late.
    """
    gather(np.zeros(0, np.uint8))


def check_same(what: str, *values: Any) -> None:
    """Refuse arrays, or values with an exact `repr`, that differ between the processes."""
    digest = 0
    for value in values:
        data = (
            np.ascontiguousarray(value) if isinstance(value, np.ndarray) else repr(value).encode()
        )
        digest = zlib.crc32(memoryview(data), digest)
    digests = np.concatenate(gather(np.array([digest], np.uint32)))
    if len(others := np.flatnonzero(digests != digests[0])):
        raise InputError(f"Processes 0 and {others[0]} have different {what}. {_REMEDY}")


def gather(own: np.ndarray) -> list[np.ndarray]:
    """Every process's vector, in order. Their lengths may differ, but not their type."""
    if process_count() == 1:
        return [own]
    parts: list[list[np.ndarray]] = [[own[:0]] for _ in range(process_count())]
    for process, block in exchange(own):
        parts[process].append(block)
    return [np.concatenate(blocks) for blocks in parts]


def exchange(own: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """`gather` in constant memory: blocks of each process's vector, process after process."""
    if process_count() == 1:
        yield from [(0, own)] * bool(len(own))
        return
    from jax.experimental.multihost_utils import broadcast_one_to_all

    # As bytes, because JAX would narrow 64-bit numbers.
    data = np.ascontiguousarray(own).view(np.uint8)
    notes = _post(len(data).to_bytes(8) + (data.tobytes() if len(data) <= _NOTE_BYTES else b""))
    for process, note in enumerate(notes):
        size = int.from_bytes(note[:8])
        if size <= _NOTE_BYTES:
            yield from [(process, np.frombuffer(note[8:], own.dtype))] * bool(size)
            continue
        block = np.zeros(_BLOCK_BYTES[size > _BLOCK_BYTES[0]], np.uint8)
        for start in range(0, size, len(block)):
            real = min(len(block), size - start)
            if process == index():
                block[:real] = data[start : start + real]
            words = broadcast_one_to_all(block.view(np.uint32), process == index())
            yield process, np.asarray(words).view(np.uint8)[:real].view(own.dtype)


def _post(note: bytes) -> list[bytes]:
    """Leave a note with the coordinator, and wait for everyone's."""
    number = next(_rounds)
    coordinator().key_value_set_bytes(f"jaxlm/{number}/{index()}", note)
    notes = [_read(number, process) for process in range(process_count())]
    if number:  # whoever has written in this round has read the last
        coordinator().key_value_delete(f"jaxlm/{number - 1}/{index()}")
    return notes


def _read(number: int, process: int) -> bytes:
    finished = False
    while True:  # a second at a time, so that Python hears signals
        try:
            return coordinator().blocking_key_value_get_bytes(f"jaxlm/{number}/{process}", 1000)
        except RuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
        if finished:
            raise InputError(f"Process {process} finished, and {index()} has work left. {_REMEDY}")
        finished = (f"{ENDED}{process}", "0 ") in coordinator().key_value_dir_get(ENDED)
