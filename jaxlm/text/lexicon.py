"""Look words up by their bytes, read as two integers. That is several times faster than hashing
them as strings, and unlike Arrow's hash tables this one outlives a call and serves many threads.
"""

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Int, UInt8, UInt64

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
