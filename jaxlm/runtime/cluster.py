"""Exchange host data between the processes of a `jax.distributed` job.

All processes must make the same calls in the same order. A process that has joined no job is a job
of one, and then nothing here imports JAX.

`multihost_utils.process_allgather` cannot replace `gather`: it needs equal lengths, compiles a
program for each length, and on CPUs fails if one process arrives 30 seconds late.
"""

import itertools
import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlm.errors import InputError
from jaxlm.runtime import internals

# A vector of up to this size goes through the coordinator, which needs no compilation.
_MESSAGE_BYTES = 1 << 16
# A larger vector crosses the devices in blocks. Having two sizes limits the compilations.
_SMALL_BLOCK_BYTES, _LARGE_BLOCK_BYTES = 1 << 21, 1 << 25
_OUTCOMES = "jaxlm/outcomes/"
_REMEDY = "Give all the processes the same command and the same files."
_rounds = itertools.count()


class Outcome(NamedTuple):
    """How a process ended: its exit status, and the cause if that is not 0."""

    status: int
    cause: str = ""


def process_count() -> int:
    jax = internals.imported_jax()
    return jax.process_count() if jax and jax.distributed.is_initialized() else 1


def process_index() -> int:
    jax = internals.imported_jax()
    return jax.process_index() if jax and jax.distributed.is_initialized() else 0


def is_first() -> bool:
    """Return whether this is the process that writes files and prints results."""
    return process_index() == 0


def wait() -> None:
    """Wait for every process to get here, however long that takes.

    Call this after uneven work, because CPUs give up on their first collective operation if one
    process is 30 seconds late.
    """
    gather(np.zeros(0, np.uint8))


def check_same(what: str, *values: Any) -> None:
    """Refuse arrays, or values with an exact `repr`, that differ between the processes."""
    digest = 0
    for value in values:
        is_array = isinstance(value, np.ndarray)
        data = np.ascontiguousarray(value) if is_array else repr(value).encode()
        digest = zlib.crc32(memoryview(data), digest)
    digests = np.concatenate(gather(np.array([digest], np.uint32)))
    if len(others := np.flatnonzero(digests != digests[0])):
        raise InputError(f"Processes 0 and {others[0]} have different {what}. {_REMEDY}")


def gather(own: np.ndarray) -> list[np.ndarray]:
    """Return every process's vector, in order. Their lengths may differ, but not their dtypes."""
    if process_count() == 1:
        return [own]
    parts: list[list[np.ndarray]] = [[own[:0]] for _ in range(process_count())]
    for process, block in exchange(own):
        parts[process].append(block)
    return [np.concatenate(blocks) for blocks in parts]


def gather_json(value: Any) -> list[Any]:
    """Return the value of every process, in order. Values travel as JSON."""
    own = np.frombuffer(json.dumps(value).encode(), np.uint8)
    return [json.loads(data.tobytes()) for data in gather(own)]


def exchange(own: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Gather in constant memory: yield each process's index with each block of its vector."""
    if process_count() == 1:
        if len(own):
            yield 0, own
        return
    data = np.ascontiguousarray(own).view(np.uint8)  # JAX would narrow 64-bit numbers.
    inline = data.tobytes() if len(data) <= _MESSAGE_BYTES else b""
    for process, message in enumerate(_swap_messages(len(data).to_bytes(8) + inline)):
        size = int.from_bytes(message[:8])
        if size > _MESSAGE_BYTES:
            for block in _broadcast(data, size, is_source=process == process_index()):
                yield process, block.view(own.dtype)
        elif size:
            yield process, np.frombuffer(message[8:], own.dtype)


def post_outcome(process: int, outcome: Outcome) -> None:
    """Tell the other processes that this one has ended."""
    value = f"{outcome.status} {outcome.cause}"
    internals.coordinator().key_value_set(f"{_OUTCOMES}{process}", value, True)


def outcomes() -> dict[int, Outcome]:
    """Return the outcomes that have been posted so far, by process."""
    posted = {}
    for key, value in internals.coordinator().key_value_dir_get(_OUTCOMES):
        status, _, cause = value.partition(" ")
        posted[int(key.rpartition("/")[2])] = Outcome(int(status), cause)
    return posted


def _broadcast(data: np.ndarray, size: int, is_source: bool) -> Iterator[np.ndarray]:
    """Yield the `size` bytes of the source's `data` in every process, a block at a time."""
    from jax.experimental.multihost_utils import broadcast_one_to_all

    step = _SMALL_BLOCK_BYTES if size <= _SMALL_BLOCK_BYTES else _LARGE_BLOCK_BYTES
    block = np.zeros(step, np.uint8)
    for start in range(0, size, step):
        filled = min(step, size - start)
        if is_source:
            block[:filled] = data[start : start + filled]
        words = broadcast_one_to_all(block.view(np.uint32), is_source)
        yield np.asarray(words).view(np.uint8)[:filled]


def _swap_messages(own: bytes) -> list[bytes]:
    """Leave a message with the coordinator, and return the messages of all processes."""
    number, coordinator = next(_rounds), internals.coordinator()
    coordinator.key_value_set_bytes(f"jaxlm/{number}/{process_index()}", own)
    messages = [_await_message(number, process) for process in range(process_count())]
    if number:  # Every process that has written in this round has read the previous one.
        coordinator.key_value_delete(f"jaxlm/{number - 1}/{process_index()}")
    return messages


def _await_message(number: int, process: int) -> bytes:
    coordinator, finished = internals.coordinator(), False
    while True:  # Waiting a second at a time lets Python handle signals.
        try:
            return coordinator.blocking_key_value_get_bytes(f"jaxlm/{number}/{process}", 1000)
        except RuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
        if finished:
            raise InputError(
                f"Process {process} finished, and {process_index()} has work left. {_REMEDY}"
            )
        finished = outcomes().get(process) == Outcome(0)
