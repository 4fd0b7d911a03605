"""The lines of a section as arrays: a probability, words, and perhaps a back-off weight."""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int

from jaxlm.storage.arpa.sections import bad_line, shown
from jaxlm.text.decoding import Block
from jaxlm.text.units import Chunk, Fields, fields

# IRSTLM rounds a certain word's log10 probability to just above 0.
_ROUNDING = 1e-4
# Sums of weights must stay finite in float32.
_LARGEST = 1e30


class Entries(NamedTuple):
    """Weights are natural logs."""

    lines: Int[np.ndarray, " rows"]
    log_probs: Float[np.ndarray, " rows"]
    log_backoffs: Float[np.ndarray, " rows"]


def parse(name: str, order: int, block: Block) -> tuple[Entries, Fields]:
    """Also the words: the first of every entry, then the second, and so on."""
    found, widths = fields(Chunk(block.data, 0, len(block.data)))
    filled = np.flatnonzero(widths)
    widths = widths.take(filled)
    first, lines = np.cumsum(widths) - widths, filled + block.first_line
    if (wrong := (widths <= order) | (widths > order + 2)).any():
        row = wrong.argmax()
        text = shown(block.data.split(b"\n")[filled[row]])
        cause = f"{text} is not a probability, a {order}-gram and perhaps a back-off weight"
        raise bad_line(name, lines[row], cause)

    probs = _numbers(found.only(first))
    if (wrong := ~(probs <= _ROUNDING)).any():
        text = _text(found, first[wrong.argmax()])
        raise bad_line(name, lines[wrong.argmax()], f"{text} is not a log10 probability")
    backoffs, backed = np.zeros_like(probs), np.flatnonzero(widths == order + 2)
    backoffs[backed] = _numbers(found.only(first.take(backed) + order + 1))
    if (wrong := ~(np.abs(backoffs) < _LARGEST)).any():
        text = _text(found, first[wrong.argmax()] + order + 1)
        cause = f"{text} follows a {order}-gram, and is not a finite back-off weight"
        raise bad_line(name, lines[wrong.argmax()], cause)
    probs = np.where(probs < -_LARGEST, -np.inf, np.minimum(probs, 0))
    words = found.only((np.arange(1, order + 1)[:, None] + first).ravel())
    return Entries(lines, probs * math.log(10), backoffs * math.log(10)), words


def _numbers(found: Fields) -> Float[np.ndarray, " fields"]:
    """NaN from the first field that is not a number."""
    texts = found.spaced()

    def convert(start: int, stop: int) -> np.ndarray:
        try:
            numbers = texts[2 * start : 2 * stop].cast(pa.float32())
            return np.frombuffer(numbers.buffers()[1], np.float32, len(numbers))[::2]
        except (pa.ArrowInvalid, UnicodeError):  # its message quotes the field
            middle = (start + stop) // 2
            head = convert(start, middle) if middle > start else np.full(1, np.nan, np.float32)
            if np.isnan(head).any():
                return np.pad(head, (0, stop - start - len(head)), constant_values=np.nan)
            return np.concatenate([head, convert(middle, stop)])

    return convert(0, len(found.starts))


def _text(found: Fields, n: int | np.integer) -> str:
    return shown(found.data[found.starts[n] : found.stops[n]].tobytes())
