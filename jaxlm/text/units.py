"""Cut a chunk of text into tokens. Every pass is vectorised, and frees the GIL."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int, UInt8

from jaxlm.text.lexicon import KEY_BYTES, LINE_END, Keys, Lexicon, is_word, keys_of

UNITS = ("word", "char", "byte")
BLANKS = " \t\0"
NOTHING = pa.array([], pa.large_string())

# Small enough that a chunk's arrays stay in the cache.
_CHUNK_BYTES = 1 << 19


class Chunk(NamedTuple):
    """The whole lines `data[start:stop]`."""

    data: bytes
    start: int
    stop: int


class Piece(NamedTuple):
    """A chunk's tokens, and the end of each line, blank or not. `~n` stands for `fresh[n]`."""

    codes: Int[np.ndarray, " tokens"]
    fresh: pa.Array
    line_tokens: Int[np.ndarray, " lines"]
    # Less the blanks and markers at its ends, and plus one.
    line_bytes: Int[np.ndarray, " lines"]
    # The lines with a sentence marker out of place.
    strays: Bool[np.ndarray, " lines"]


class Fields(NamedTuple):
    """The runs between blanks in some padded `data`. A line's end is one too."""

    data: UInt8[np.ndarray, " bytes"]
    starts: Int[np.ndarray, " fields"]
    stops: Int[np.ndarray, " fields"]

    def keys(self) -> Keys:
        return keys_of(*self)

    def only(self, which: np.ndarray) -> "Fields":
        return Fields(self.data, self.starts.take(which), self.stops.take(which))

    def strings(self) -> pa.Array:
        bounds = np.full(2 * len(self.starts) + 1, len(self.data))
        bounds[:-1:2], bounds[1::2] = self.starts, self.stops
        return strings(self.data, bounds).take(np.arange(0, len(bounds) - 1, 2))


def chunks(data: bytes) -> Iterator[Chunk]:
    start = 0
    while (stop := data.find(b"\n", start + _CHUNK_BYTES, -1) + 1) > 0:
        yield Chunk(data, start, stop)
        start = stop
    yield Chunk(data, start, len(data))


def fields(chunk: Chunk) -> tuple[Fields, Int[np.ndarray, " lines"]]:
    """Also which of them end the lines."""
    data = np.pad(np.frombuffer(chunk.data, np.uint8)[chunk.start : chunk.stop], (1, KEY_BYTES))
    ends = data == ord("\n")
    inside = ~(ends | (data == ord(" ")) | (data == ord("\t")) | (data == 0))
    apart = ~(inside[1:] & inside[:-1])
    filled = inside | ends
    starts = np.flatnonzero(filled[1:] & apart) + 1
    stops = np.flatnonzero(filled[:-1] & apart) + 1
    return Fields(data, starts, stops), np.flatnonzero(ends.take(starts))


def find_words(
    found: Fields, keys: Keys, lexicon: Lexicon
) -> tuple[Int[np.ndarray, " fields"], pa.Array]:
    """The words that the lexicon holds get its codes. The others are fresh."""
    codes = lexicon.find(keys)
    missed = np.flatnonzero(codes < 0)
    fresh = found.only(missed).strings().dictionary_encode()
    codes[missed] = ~fresh.indices.to_numpy()
    return codes, fresh.dictionary


def words(chunk: Chunk, lexicon: Lexicon) -> Piece:
    found, last = fields(chunk)
    keys, first = found.keys(), np.append(0, last + 1)[:-1]
    codes, fresh = find_words(found, keys, lexicon)
    opens, closes = is_word(keys, "<s>"), is_word(keys, "</s>")
    strays = np.zeros(len(last), bool)
    if (markers := opens | closes).any():
        wrapped = opens[first] & closes[last - 1]
        line_markers = np.add.reduceat(markers, first, dtype=np.int64)
        strays, codes = line_markers != 2 * wrapped, codes[~markers]
        line_tokens = last - first - line_markers
        first, last = first + wrapped, last - wrapped
    else:
        line_tokens = last - first
    line_bytes = np.where(line_tokens > 0, found.stops[last - 1] - found.starts[first], 0) + 1
    return Piece(codes, fresh, line_tokens, line_bytes, strays)


def characters(chunk: Chunk) -> Piece:
    """Every character is fresh."""
    lines = trimmed_lines(chunk)
    data = np.frombuffer(lines.buffers()[2] or b"", np.uint8, _lengths(lines).sum())
    starts = np.flatnonzero(data & 0xC0 != 0x80)  # all but UTF-8's continuation bytes
    fresh = strings(data, np.append(starts, len(data))).dictionary_encode()
    codes, line_tokens = ~fresh.indices.to_numpy(), pc.utf8_length(lines).to_numpy()
    return of_lines(lines, codes, line_tokens, LINE_END)._replace(fresh=fresh.dictionary)


def raw(data: bytes) -> Piece:
    """Every byte is its own code."""
    codes = np.frombuffer(data, np.uint8)
    line_bytes = np.diff(np.flatnonzero(codes == ord("\n")), prepend=-1)
    return Piece(codes, NOTHING, line_bytes - 1, line_bytes, np.zeros(len(line_bytes), bool))


def of_lines(lines: pa.Array, codes: np.ndarray, line_tokens: np.ndarray, end: int) -> Piece:
    """From the codes of the lines' tokens alone."""
    codes = np.insert(codes, np.cumsum(line_tokens), end)
    return Piece(codes, NOTHING, line_tokens, _lengths(lines) + 1, np.zeros(len(lines), bool))


def trimmed_lines(chunk: Chunk) -> pa.Array:
    return pc.ascii_trim(split_lines(chunk.data[chunk.start : chunk.stop]), BLANKS)


def split_lines(data: bytes) -> pa.Array:
    """The lines of decoded text, without their ends."""
    return pc.split_pattern(strings(data, np.array([0, len(data)])), "\n").values[:-1]


def strings(data: bytes | np.ndarray, offsets: np.ndarray) -> pa.Array:
    """The pieces of UTF-8 `data` between consecutive offsets, without a copy."""
    buffers = pa.py_buffer(offsets.astype(np.int64, copy=False)), pa.py_buffer(data)
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers)


def _lengths(values: pa.Array) -> np.ndarray:
    return pc.binary_length(values).to_numpy()
