"""Cut a chunk of text into words or characters. Every pass is vectorised, and frees the GIL."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int

from jaxlm.errors import InputError
from jaxlm.text.lexicon import KEY_BYTES, LINE_END, Lexicon, is_word, keys_of

UNITS = ("word", "char", "byte")
BLANKS = " \t\0"

# Small enough that a chunk's arrays stay in the cache.
_CHUNK_BYTES = 1 << 19


class Chunk(NamedTuple):
    """The whole lines `data[start:stop]` of the decoded document `name`."""

    name: str
    data: bytes
    start: int
    stop: int


class Piece(NamedTuple):
    """A chunk's tokens, with `LINE_END` after each line. The code `~n` stands for `fresh[n]`."""

    codes: Int[np.ndarray, " tokens"]
    fresh: pa.Array
    num_bytes: int


def chunks(name: str, data: bytes) -> Iterator[Chunk]:
    start = 0
    while (stop := data.find(b"\n", start + _CHUNK_BYTES, -1) + 1) > 0:
        yield Chunk(name, data, start, stop)
        start = stop
    yield Chunk(name, data, start, len(data))


def words(chunk: Chunk, lexicon: Lexicon, keep_blank: bool) -> Piece:
    """The words that the lexicon holds get its codes. The others are fresh."""
    data = np.pad(np.frombuffer(chunk.data, np.uint8)[chunk.start : chunk.stop], (1, KEY_BYTES))
    ends = data == ord("\n")
    inside = ~(ends | (data == ord(" ")) | (data == ord("\t")) | (data == 0))
    apart = ~(inside[1:] & inside[:-1])
    filled = inside | ends  # a line's end is a token too
    starts = np.flatnonzero(filled[1:] & apart) + 1
    stops = np.flatnonzero(filled[:-1] & apart) + 1
    keys = keys_of(data, starts, stops)

    last = np.flatnonzero(ends.take(starts))
    line_tokens, line_bytes = np.diff(last, prepend=-1) - 1, np.diff(stops[last], prepend=1)
    dropped = is_word(keys, "<s>") | (closes := is_word(keys, "</s>"))
    if dropped.any():
        wrapped = _wrapped_lines(chunk, dropped & ~closes, closes, last)
        inner = starts[closes] - stops[dropped & ~closes]
        line_tokens[wrapped] -= 2
        line_bytes[wrapped] = np.maximum(inner - 1, 1)
    kept = keep_blank | (line_tokens > 0)
    dropped[last[~kept]] = True

    codes = lexicon.find(keys)
    missed = np.flatnonzero((codes < 0) & ~dropped)
    bounds = np.append(np.stack([starts[missed], stops[missed]], axis=1), len(data))
    fresh = strings(data, bounds).take(np.arange(0, len(bounds) - 1, 2)).dictionary_encode()
    codes[missed] = ~fresh.indices.to_numpy()
    codes = codes[~dropped] if dropped.any() else codes
    return Piece(codes, fresh.dictionary, int(line_bytes[kept].sum()))


def characters(chunk: Chunk, keep_blank: bool) -> Piece:
    """Every character is fresh."""
    lines = split_lines(chunk.data[chunk.start : chunk.stop])
    trimmed = pc.ascii_trim(lines, BLANKS)
    data = np.frombuffer(trimmed.buffers()[2] or b"", np.uint8, _lengths(trimmed).sum())
    starts = np.flatnonzero(data & 0xC0 != 0x80)  # all but UTF-8's continuation bytes
    fresh = strings(data, np.append(starts, len(data))).dictionary_encode()
    line_tokens = pc.utf8_length(trimmed).to_numpy()
    kept = keep_blank | (line_tokens > 0)
    codes = np.insert(~fresh.indices.to_numpy(), np.cumsum(line_tokens[kept]), LINE_END)
    return Piece(codes, fresh.dictionary, int((_lengths(lines) + 1)[kept].sum()))


def split_lines(data: bytes) -> pa.Array:
    """The lines of decoded text, without their ends."""
    return pc.split_pattern(strings(data, np.array([0, len(data)])), "\n").values[:-1]


def strings(data: bytes | np.ndarray, offsets: np.ndarray) -> pa.Array:
    """The pieces of UTF-8 `data` between consecutive offsets, without a copy."""
    buffers = pa.py_buffer(offsets.astype(np.int64, copy=False)), pa.py_buffer(data)
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers)


def _wrapped_lines(
    chunk: Chunk,
    opens: Bool[np.ndarray, " tokens"],
    closes: Bool[np.ndarray, " tokens"],
    last: Int[np.ndarray, " lines"],
) -> Bool[np.ndarray, " lines"]:
    """Which lines `<s>` opens and `</s>` closes. A marker anywhere else is an error."""
    first = np.append(0, last[:-1] + 1)
    wrapped = opens[first] & closes[last - 1]
    stray = np.add.reduceat(opens | closes, first, dtype=np.int64) != 2 * wrapped
    if stray.any():
        line = chunk.data.count(b"\n", 0, chunk.start) + int(stray.argmax()) + 1
        raise InputError(
            f"{chunk.name}, line {line}: <s> and </s> may only wrap a whole line, as a pair. "
            "Remove them, or put each sentence on a line of its own."
        )
    return wrapped


def _lengths(values: pa.Array) -> np.ndarray:
    return pc.binary_length(values).to_numpy()
