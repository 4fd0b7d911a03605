"""Cut text into tokens, and look words up by their bytes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int, UInt8, UInt64

# Look words up by their bytes, read as two integers. That is several times faster than hashing
# them as strings, and unlike Arrow's hash tables this one outlives a call and serves many threads.

KEY_BYTES = 16

Keys = UInt64[np.ndarray, "words 2"]

# By length, the bytes that belong to a word. NUL is a blank, so padding with it confuses no two
# words. A longer word keeps none, and has no key.
_MASKS = np.pad(255 * np.tri(KEY_BYTES, dtype=np.uint8), [(1, 1), (0, 0)]).view(np.uint64)
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)


class Lexicon:
    """A direct-mapped cache of word types. Where two share a slot the earlier stays, so it may
    miss a word that it was given. It compares whole keys, so it never mistakes one.
    """

    def __init__(self, types: pa.Array) -> None:
        _, offsets, data = types.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(types) + 1)
        text = np.pad(np.frombuffer(data, np.uint8, bounds[-1]), (0, KEY_BYTES))
        self._keys = keys_of(text, bounds[:-1], bounds[1:])
        self._keys[0, 0] = self._keys[0, 0] or ord("\n")  # an empty slot leads here
        self._bits = len(types).bit_length() + 2
        self._codes = np.zeros(1 << self._bits, np.int32)
        codes = np.flatnonzero(self._keys[:, 0])[::-1]
        self._codes[self._slots(self._keys)[codes]] = codes

    def find(self, keys: Keys) -> Int[np.ndarray, " words"]:
        """Each word's place among the types, or -1."""
        codes = self._codes.take(self._slots(keys), mode="clip")
        halves_differ = self._keys.take(codes, axis=0, mode="clip") != keys
        codes |= -(halves_differ.view(np.uint16)[:, 0] != 0).view(np.int8)
        return codes

    def missed(self) -> Int[np.ndarray, " _types"]:
        """The types that it may not find."""
        return np.flatnonzero((self.find(self._keys) < 0) | is_word(self._keys, "\n"))

    def _slots(self, keys: Keys) -> Int[np.ndarray, " words"]:
        hashes = keys[:, 0] * _MULTIPLIERS[0]
        hashes += keys[:, 1] * _MULTIPLIERS[1]
        hashes >>= 64 - self._bits
        return hashes.view(np.int64)


def keys_of(
    data: UInt8[np.ndarray, " bytes"],
    starts: Int[np.ndarray, " words"],
    stops: Int[np.ndarray, " words"],
) -> Keys:
    """The keys of spans of `data`, which goes on for `KEY_BYTES` after the last."""
    windows = np.ndarray(len(data) - KEY_BYTES + 1, f"V{KEY_BYTES}", data, strides=(1,))
    keys = windows[starts].view(np.uint64).reshape(-1, 2)
    keys &= _MASKS.take(stops - starts, axis=0, mode="clip")
    return keys


def is_word(keys: Keys, word: str) -> Bool[np.ndarray, " words"]:
    """Which keys are those of a word shorter than eight bytes."""
    return keys[:, 0] == _key(word)[0]


def _key(word: str) -> UInt64[np.ndarray, "2"]:
    return np.frombuffer(word.encode().ljust(KEY_BYTES, b"\0"), np.uint64)


# Cut a chunk of text into tokens. Every pass is vectorised, and frees the GIL.

# The first of any list of types stands for the end of a line.
LINE_END = 0
INITIAL_TYPES = pa.array(["</s>"], pa.large_string())
UNITS = ("word", "char", "byte")
BLANKS = " \t\0"
NOTHING = pa.array([], pa.large_string())

# Small enough that a chunk's arrays stay in the cache.
_CHUNK_BYTES = 1 << 20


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
    """The runs between blanks in some lines. `data` goes on for `KEY_BYTES` after them."""

    data: UInt8[np.ndarray, " bytes"]
    starts: Int[np.ndarray, " fields"]
    stops: Int[np.ndarray, " fields"]

    def keys(self) -> Keys:
        return keys_of(*self)

    def only(self, which: np.ndarray) -> "Fields":
        return Fields(self.data, *(x.take(which, mode="clip") for x in self[1:]))

    def strings(self) -> pa.Array:
        return strings(self.data, self._bounds()).take(np.arange(0, 2 * len(self.starts), 2))

    def spaced(self) -> pa.Array:
        """Without a copy: each field, and a null for what lies between it and the next."""
        size = len(self.starts)
        buffers = self._bounds(), self.data, np.full(size // 4 + 1, 0b01010101, np.uint8)
        return pa.LargeStringArray.from_buffers(2 * size, *map(pa.py_buffer, buffers), size)

    def _bounds(self) -> Int[np.ndarray, " bounds"]:
        bounds = np.empty(2 * len(self.starts) + 1, np.int64)
        bounds[:-1:2], bounds[1::2], bounds[-1] = self.starts, self.stops, len(self.data)
        return bounds


def chunks(data: bytes) -> Iterator[Chunk]:
    start = 0
    while (stop := data.find(b"\n", start + _CHUNK_BYTES, -1) + 1) > 0:
        yield Chunk(data, start, stop)
        start = stop
    yield Chunk(data, start, len(data))


def fields(chunk: Chunk) -> tuple[Fields, Int[np.ndarray, " lines"]]:
    """Also how many each line has."""
    size = chunk.stop - chunk.start
    data = np.empty(size + KEY_BYTES, np.uint8)
    data[:size] = np.frombuffer(chunk.data, np.uint8, size, chunk.start)
    stops = np.flatnonzero(data[:size] <= ord(" "))
    marks = data.take(stops)
    parting = (marks == ord(" ")) | (marks == ord("\n")) | (marks == ord("\t")) | (marks == 0)
    if not parting.all():
        stops, marks = stops[parting], marks[parting]
    starts = np.empty_like(stops)
    starts[:1] = 0
    np.add(stops[:-1], 1, out=starts[1:])
    found, ends = Fields(data, starts, stops), np.flatnonzero(marks == ord("\n")) + 1
    if not (filled := starts < stops).all():
        places = np.flatnonzero(filled)
        found, ends = found.only(places), np.searchsorted(places, ends)
    return found, np.diff(ends, prepend=0)


def find_words(
    found: Fields, keys: Keys, lexicon: Lexicon
) -> tuple[Int[np.ndarray, " fields"], pa.Array]:
    """The words that the lexicon holds get its codes. The others are fresh."""
    codes = lexicon.find(keys)
    missed = np.flatnonzero(codes < 0)
    fresh = found.only(missed).strings().dictionary_encode()
    codes[missed] = ~fresh.indices.to_numpy()
    return codes, fresh.dictionary


def splitter(unit: str, lexicon: Lexicon) -> Callable[[Chunk], Piece]:
    return split_characters if unit == "char" else partial(split_words, lexicon=lexicon)


def split_words(chunk: Chunk, lexicon: Lexicon) -> Piece:
    found, line_tokens = fields(chunk)
    keys, after = found.keys(), np.cumsum(line_tokens)
    codes, fresh = find_words(found, keys, lexicon)
    first, strays = after - line_tokens, np.zeros(len(after), bool)
    opens, closes = is_word(keys, "<s>"), is_word(keys, "</s>")
    if (markers := opens | closes).any():
        wrapped = (line_tokens > 1) & opens.take(first, mode="clip") & closes.take(after - 1)
        line_markers = np.diff(np.searchsorted(np.flatnonzero(markers), after), prepend=0)
        strays = line_markers != 2 * wrapped
        if strays.any():  # no vocabulary holds "<s>", so a misplaced marker is an unknown word
            codes[markers] = ~len(fresh)
            fresh = pa.concat_arrays([fresh, pa.array(["<s>"], fresh.type)])
        codes = np.delete(codes, np.append(first[wrapped], after[wrapped] - 1))
        first, after, line_tokens = first + wrapped, after - wrapped, line_tokens - 2 * wrapped
    line_bytes, filled = np.ones_like(after), np.flatnonzero(line_tokens)
    line_bytes[filled] += found.stops[after[filled] - 1] - found.starts[first[filled]]
    codes = np.insert(codes, np.cumsum(line_tokens), LINE_END)
    return Piece(codes, fresh, line_tokens, line_bytes, strays)


def split_characters(chunk: Chunk) -> Piece:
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
