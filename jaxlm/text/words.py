"""Normalize text, and split passages of it into words, characters or bytes.

Splitting is vectorized and releases the GIL, so that passages can be split on many threads.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int, UInt8, UInt64

from jaxlm.errors import InputError, check_choice
from jaxlm.runtime import threads

UNITS = ("word", "char", "byte")
FORMS = ("NFC", "NFD", "NFKC", "NFKD")
BLANKS = " \t\0"
# The first entry of every list of types stands for the end of a line.
LINE_END = 0
INITIAL_TYPES = pa.array(["</s>"], pa.large_string())
NOTHING = pa.array([], pa.large_string())

# This matches a marker such as <unk>, or a character that may be punctuation. An apostrophe between
# two letters is part of its word, and an emoji keeps the selectors and joiners that follow it.
_MARK = re.compile(r"(?<!\S)<(?:/?s|unk)>(?!\S)|(?!(?<=\w)['\u2019]\w)(?:[^\w\s]|_)[\ufe0f\u200d]*")

# A passage is small enough that its arrays stay in the CPU's cache.
_PASSAGE_BYTES = 1 << 20
# From this many tokens on, `distinct` divides them into shards.
_SHARDED_TOKENS, _SHARDS = 1 << 17, 8

# The key of a word is its bytes, padded to this size and read as two integers.
KEY_BYTES = 16
Keys = UInt64[np.ndarray, "words 2"]

# For each length, the mask of the bytes that belong to the word. NUL is a blank, so padding with it
# keeps words distinct. A word that is too long has an empty mask, and so no key.
_MASKS = np.pad(255 * np.tri(KEY_BYTES, dtype=np.uint8), [(1, 1), (0, 0)]).view(np.uint64)
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)


@dataclass(frozen=True)
class Normalizer:
    """Applies a Unicode form, converts to lower case, and splits punctuation from words.

    The first two give the same results as Python's `unicodedata.normalize` and `str.lower`.
    With `documents`, files and records are not first cut into lines and trimmed. These fields are
    the settings that model files, count files, ARPA files and saved tokenizers record.
    """

    lowercase: bool = False
    normalize: str | None = None
    split_punctuation: bool = False
    documents: bool = False

    def __post_init__(self) -> None:
        if self.normalize is not None:
            check_choice("`normalize`", str(self.normalize).upper(), FORMS)
            object.__setattr__(self, "normalize", self.normalize.upper())

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value}

    def check_unit(self, unit: str) -> None:
        if self.split_punctuation and unit != "word":
            raise InputError(f"`split_punctuation` applies only to words, and the unit is {unit}.")
        if self.documents and unit != "subword":
            raise InputError(
                f"`documents` applies only to subwords, and the unit is {unit}; give a language "
                "model's `tokenizer`, such as openai-community/gpt2."
            )
        if self.settings and unit == "byte":
            raise InputError("Bytes are never decoded; leave out `lowercase` and `normalize`.")

    def apply(self, data: bytes) -> bytes:
        """Normalize valid UTF-8, without changing the number of lines."""
        if not (self.lowercase or self.normalize or self.split_punctuation):
            return data
        if data.isascii() and not self.split_punctuation:
            return data.lower() if self.lowercase else data
        return self.apply_to_str(data.decode()).encode()

    def apply_to_str(self, text: str) -> str:
        # A compatibility form can produce capitals, and lower-casing can undo any form.
        text = self._normal(text)
        text = self._normal(text.lower()) if self.lowercase else text
        return _MARK.sub(_set_apart, text) if self.split_punctuation else text

    def _normal(self, text: str) -> str:
        form: Any = self.normalize
        return unicodedata.normalize(form, text) if form else text


def _set_apart(match: re.Match[str]) -> str:
    """Put spaces around punctuation and symbols, but not around combining marks."""
    return f" {match[0]} " if unicodedata.category(match[0][0])[0] in "PS" else match[0]


class Lexicon:
    """A direct-mapped cache from the keys of words to their indices in a list of types.

    If two types share a slot, only the earlier one is stored, so a lookup may miss. Whole keys are
    compared, so a lookup never finds the wrong word. This is several times faster than hashing
    strings and, unlike Arrow's hash tables, can be kept between calls and shared by threads.
    """

    def __init__(self, types: pa.Array) -> None:
        _, offsets, data = types.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(types) + 1)
        text = np.frombuffer(data, np.uint8, bounds[-1])
        self._bits = len(types).bit_length() + 2
        self._keys = np.empty((len(types), 2), np.uint64)
        self._codes = np.zeros(1 << self._bits, np.int32)
        # After freeing large temporary arrays, the allocator would keep that much memory for good.
        for part in reversed(threads.slices(len(types))):
            own = bounds[part.start : part.stop + 1]
            words = np.pad(text[own[0] : own[-1]], (0, KEY_BYTES))
            self._keys[part] = keys = keys_of(words, own[:-1] - own[0], own[1:] - own[0])
            codes = np.flatnonzero(keys[:, 0])[::-1]
            self._codes[self._slots(keys)[codes]] = codes + part.start
        self._keys[0, 0] = self._keys[0, 0] or ord("\n")  # Empty slots point to this key.

    def find(self, keys: Keys) -> Int[np.ndarray, " words"]:
        """Return each word's index among the types, or -1."""
        codes = self._codes.take(self._slots(keys), mode="clip")
        halves_differ = self._keys.take(codes, axis=0, mode="clip") != keys
        codes |= -(halves_differ.view(np.uint16)[:, 0] != 0).view(np.int8)
        return codes

    def missed(self) -> Int[np.ndarray, " _types"]:
        """Return the indices of the types that `find` may miss."""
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
    """Return the keys of spans of `data`, which must extend `KEY_BYTES` past the last span."""
    windows = np.ndarray(len(data) - KEY_BYTES + 1, f"V{KEY_BYTES}", data, strides=(1,))
    keys = windows[starts].view(np.uint64).reshape(-1, 2)
    keys &= _MASKS.take(stops - starts, axis=0, mode="clip")
    return keys


def is_word(keys: Keys, word: str) -> Bool[np.ndarray, " words"]:
    """Return which keys are the key of `word`, which must be shorter than eight bytes."""
    return keys[:, 0] == np.frombuffer(word.encode().ljust(8, b"\0"), np.uint64)[0]


class Passage(NamedTuple):
    """The whole lines `data[start:stop]`, which one thread splits into tokens."""

    data: bytes
    start: int
    stop: int


class Piece(NamedTuple):
    """A passage that has been split into tokens."""

    # The code of each token and of each line's end, even a blank line's. `~n` stands for
    # `fresh[n]`, a token that has no code yet.
    codes: Int[np.ndarray, " tokens"]
    fresh: pa.Array
    line_tokens: Int[np.ndarray, " lines"]
    # The size of each line without the blanks and markers at its ends, plus one for its break.
    line_bytes: Int[np.ndarray, " lines"]
    # Which lines are bad, for example because a sentence marker is misplaced.
    bad_lines: Bool[np.ndarray, " lines"]


class Fields(NamedTuple):
    """The blank-separated fields of some lines. `data` extends `KEY_BYTES` past the last one."""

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
        """Return the fields without a copy, each followed by a null in place of its separator."""
        size = len(self.starts)
        buffers = self._bounds(), self.data, np.full(size // 4 + 1, 0b01010101, np.uint8)
        return pa.LargeStringArray.from_buffers(2 * size, *map(pa.py_buffer, buffers), size)

    def _bounds(self) -> Int[np.ndarray, " bounds"]:
        bounds = np.empty(2 * len(self.starts) + 1, np.int64)
        bounds[:-1:2], bounds[1::2], bounds[-1] = self.starts, self.stops, len(self.data)
        return bounds


def passages(data: bytes) -> Iterator[Passage]:
    start = 0
    while (stop := data.find(b"\n", start + _PASSAGE_BYTES, -1) + 1) > 0:
        yield Passage(data, start, stop)
        start = stop
    yield Passage(data, start, len(data))


def fields(passage: Passage) -> tuple[Fields, Int[np.ndarray, " lines"]]:
    """Return the fields of a passage, and the number of fields on each line."""
    size = passage.stop - passage.start
    data = np.empty(size + KEY_BYTES, np.uint8)
    data[:size] = np.frombuffer(passage.data, np.uint8, size, passage.start)
    stops = np.flatnonzero(data[:size] <= ord(" "))
    marks = data.take(stops)
    separates = (marks == ord(" ")) | (marks == ord("\n")) | (marks == ord("\t")) | (marks == 0)
    if not separates.all():
        stops, marks = stops[separates], marks[separates]
    starts = np.empty_like(stops)
    starts[:1] = 0
    np.add(stops[:-1], 1, out=starts[1:])
    found, ends = Fields(data, starts, stops), np.flatnonzero(marks == ord("\n")) + 1
    if not (filled := starts < stops).all():
        places = np.flatnonzero(filled)
        found, ends = found.only(places), np.searchsorted(places, ends)
    return found, np.diff(ends, prepend=0)


def splitter(unit: str, lexicon: Lexicon) -> Callable[[Passage], Piece]:
    return split_characters if unit == "char" else partial(split_words, lexicon=lexicon)


def split_words(passage: Passage, lexicon: Lexicon) -> Piece:
    found, line_tokens = fields(passage)
    keys, after = found.keys(), np.cumsum(line_tokens)
    codes = lexicon.find(keys)
    missed = np.flatnonzero(codes < 0)
    distinct = found.only(missed).strings().dictionary_encode()
    codes[missed], fresh = ~distinct.indices.to_numpy(), distinct.dictionary
    first, bad_lines = after - line_tokens, np.zeros(len(after), bool)
    opens, closes = is_word(keys, "<s>"), is_word(keys, "</s>")
    if (markers := opens | closes).any():
        wrapped = (line_tokens > 1) & opens.take(first, mode="clip") & closes.take(after - 1)
        line_markers = np.diff(np.searchsorted(np.flatnonzero(markers), after), prepend=0)
        bad_lines = line_markers != 2 * wrapped
        if bad_lines.any():  # No vocabulary holds "<s>", so a misplaced marker is an unknown word.
            codes[markers] = ~len(fresh)
            fresh = pa.concat_arrays([fresh, pa.array(["<s>"], fresh.type)])
        codes = np.delete(codes, np.append(first[wrapped], after[wrapped] - 1))
        first, after, line_tokens = first + wrapped, after - wrapped, line_tokens - 2 * wrapped
    line_bytes, filled = np.ones_like(after), np.flatnonzero(line_tokens)
    line_bytes[filled] += found.stops[after[filled] - 1] - found.starts[first[filled]]
    codes = np.insert(codes, np.cumsum(line_tokens), LINE_END)
    return Piece(codes, fresh, line_tokens, line_bytes, bad_lines)


def split_characters(passage: Passage) -> Piece:
    """Split a passage into code points, all of which are fresh."""
    lines = trimmed_lines(passage)
    data = np.frombuffer(lines.buffers()[2] or b"", np.uint8, _lengths(lines).sum())
    starts = np.flatnonzero(data & 0xC0 != 0x80)  # Skip UTF-8's continuation bytes.
    fresh = strings(data, np.append(starts, np.int64(len(data)))).dictionary_encode()
    codes, line_tokens = ~fresh.indices.to_numpy(), pc.utf8_length(lines).to_numpy()
    return of_lines(lines, codes, line_tokens, LINE_END)._replace(fresh=fresh.dictionary)


def split_bytes(data: memoryview) -> Piece:
    """Split text into bytes, each of which is its own code."""
    codes = np.frombuffer(data, np.uint8)
    line_bytes = np.diff(np.flatnonzero(codes == ord("\n")), prepend=-1)
    return Piece(codes, NOTHING, line_bytes - 1, line_bytes, np.zeros(len(line_bytes), bool))


def of_lines(lines: pa.Array, codes: np.ndarray, line_tokens: np.ndarray, end: int) -> Piece:
    """Make a piece from the codes of the lines' tokens, by adding the code `end` to each line."""
    codes = np.insert(codes, np.cumsum(line_tokens), end)
    return Piece(codes, NOTHING, line_tokens, _lengths(lines) + 1, np.zeros(len(lines), bool))


def trimmed_lines(passage: Passage) -> pa.Array:
    return pc.ascii_trim(split_lines(passage.data[passage.start : passage.stop]), BLANKS)


def split_lines(data: bytes) -> pa.Array:
    """Return the lines of decoded text, without their line breaks."""
    return pc.split_pattern(strings(data, np.array([0, len(data)])), "\n").values[:-1]


def strings(data: bytes | np.ndarray, offsets: np.ndarray) -> pa.Array:
    """Return the strings between consecutive offsets of UTF-8 `data`, without a copy."""
    buffers = pa.py_buffer(offsets.astype(np.int64, copy=False)), pa.py_buffer(data)
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers)


def distinct(arrays: Sequence[pa.Array]) -> tuple[pa.Array, Int[np.ndarray, " tokens"]]:
    """Return the distinct tokens of some arrays in order of first use, and each token's index.

    Arrow's hash table uses one core, so many tokens are first sharded by two of their bytes.
    """
    tokens = pa.concat_arrays(arrays)
    if len(tokens) < _SHARDED_TOKENS:
        encoded = tokens.dictionary_encode()
        return encoded.dictionary, encoded.indices.to_numpy()
    _, offsets, text = tokens.buffers()
    bounds, data = np.frombuffer(offsets, np.int64, len(tokens) + 1), np.frombuffer(text, np.uint8)
    middles = (bounds[:-1] + bounds[1:]) >> 1
    shards = (data.take(bounds[:-1], mode="clip") + data.take(middles, mode="clip")) % _SHARDS
    shards[bounds[:-1] == bounds[1:]] = 0  # An empty token has no bytes of its own.
    firsts = np.empty(len(tokens), np.int32)

    def find_firsts(shard: int) -> None:
        places = np.flatnonzero(shards == shard)
        codes = tokens.take(places).dictionary_encode().indices.to_numpy()
        is_new = np.diff(np.maximum.accumulate(codes), prepend=-1) > 0
        firsts[places] = places[is_new].take(codes)

    threads.each(find_firsts, range(_SHARDS))
    is_first = firsts == np.arange(len(tokens), dtype=np.int32)
    return tokens.filter(is_first), (np.cumsum(is_first, dtype=np.int32) - 1).take(firsts)


def _lengths(values: pa.Array) -> np.ndarray:
    return pc.binary_length(values).to_numpy()
