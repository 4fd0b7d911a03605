"""Code many pieces of data side by side, in calls of one shape.

A lane that its code would not shorten is kept as it is, and is known by its length.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxlm import tuning
from jaxlm.inference import range_coder
from jaxlm.inference.range_coder import MAX_DIGITS, UNKNOWN, WORD, Predictor, State, Steps

Advance = Callable[[State | None, np.ndarray, np.ndarray], tuple[State, Steps]]
# Hears how many lanes are done, and how many there are.
Progress = Callable[[int, int], None]

_STEPS = 256
_WINDOW = MAX_DIGITS * _STEPS + WORD


class AstrayError(ValueError):
    """A lane read past the end of its code, which was thus made with other frequencies."""


def batch_size(predictor: Predictor, lanes: int) -> int:
    """How many lanes a call takes: a power of 4, so that few shapes are compiled."""
    tuned = tuning.current()
    few, many = tuned.coder_lanes
    most = many if lanes >= 2 * many * tuned.threads else few
    most = min(most, tuned.working_set // (256 * max(predictor.context_size, 1)))
    size = 1
    while size < lanes and 4 * size <= most:
        size *= 4
    return size


def encode(
    predictor: Predictor, batch: int, pieces: Sequence[bytes], progress: Progress | None = None
) -> list[bytes]:
    """The code of each piece. None may be empty."""

    def work(advance: Advance, lanes: slice) -> list[bytes]:
        given = _matrix(pieces[lanes], batch, max(map(len, pieces[lanes]))).astype(np.int16)
        state, taken = None, []
        for first in range(0, given.shape[1], _STEPS):
            state, steps = advance(state, given[:, first:], np.zeros((batch, _WINDOW), np.uint8))
            taken.append(steps)
        _, rises, digits = (np.hstack(column) for column in zip(*taken, strict=True))
        return [
            min(piece, range_coder.code_of(rise[: len(piece)], count[: len(piece)]), key=len)
            for piece, rise, count in zip(pieces[lanes], rises, digits, strict=False)
        ]

    return _in_batches(predictor, batch, len(pieces), work, progress)


def decode(
    predictor: Predictor,
    batch: int,
    codes: Sequence[bytes],
    lengths: Sequence[int],
    progress: Progress | None = None,
) -> list[bytes]:
    """The pieces of these lengths. Unless the predictor is exact, `batch` must be the encoder's."""

    def work(advance: Advance, lanes: slice) -> list[bytes]:
        some, span = codes[lanes], max(lengths[lanes])
        sizes, wanted = np.pad(
            [[*map(len, some)], lengths[lanes]], [(0, 0), (0, batch - len(some))]
        )
        digits = _matrix(some, batch, span + _WINDOW)
        unknown = (sizes < wanted)[:, None] & (np.arange(span) < wanted[:, None])
        given = np.where(unknown, np.int16(UNKNOWN), digits[:, :span])
        windows = sliding_window_view(digits, _WINDOW, axis=1)
        state, positions = None, np.zeros(batch, np.int64)
        for first in range(0, span if unknown.any() else 0, _STEPS):
            part, reading = given[:, first : first + _STEPS], unknown[:, first : first + _STEPS]
            state, steps = advance(state, part, windows[np.arange(batch), positions])
            part[:] = steps.byte[:, : part.shape[1]]
            positions += np.sum(steps.digits[:, : part.shape[1]], 1, np.int64, where=reading)
            if np.any(positions >= np.maximum(sizes, 1)):
                raise AstrayError
        rows = given.astype(np.uint8)
        return [row[:length].tobytes() for row, length in zip(rows, lengths[lanes], strict=False)]

    return _in_batches(predictor, batch, len(codes), work, progress)


def _in_batches(
    predictor: Predictor,
    batch: int,
    lanes: int,
    work: Callable[[Advance, slice], list[bytes]],
    progress: Progress | None,
) -> list[bytes]:
    """Each thread takes whole batches. An error or Ctrl-C stops all at their next call."""
    if not lanes:
        return []
    start, stopped = range_coder.start(batch, predictor.context_size), threading.Event()
    blank = np.zeros((batch, _STEPS), np.int16), np.zeros((batch, _WINDOW), np.uint8)
    # Compiled here, because JAX's settings, the default device among them, belong to one thread.
    signature = hash(jax.tree.structure(predictor))  # see `jaxlm.model.signature`
    compiled = range_coder.advance.lower(signature, predictor, start, *blank).compile()

    def advance(state: State | None, given: np.ndarray, codes: np.ndarray) -> tuple[State, Steps]:
        if stopped.is_set():
            raise CancelledError
        given = np.pad(given[:, :_STEPS], [(0, 0), (0, max(_STEPS - given.shape[1], 0))])
        state, steps = compiled(predictor, state or start, given, codes)
        return state, jax.device_get(steps)

    results: list[bytes] = []
    with ThreadPoolExecutor(tuning.current().threads) as pool:
        try:
            for some in pool.map(
                lambda n: work(advance, slice(n, n + batch)), range(0, lanes, batch)
            ):
                results += some
                if progress:
                    progress(len(results), lanes)
        finally:
            stopped.set()
    return results


def _matrix(rows: Sequence[bytes], height: int, width: int) -> np.ndarray:
    """Padded with zeros."""
    padded = b"".join(row.ljust(width, b"\0") for row in rows).ljust(height * width, b"\0")
    return np.frombuffer(padded, np.uint8).reshape(height, width)
