"""How a tokenizer's ids are spelt in an ARPA file.

A word is itself, but `<byte HH>` in its name is a raw byte in the file. In any other unit, a blank,
a control character or a byte above 127 is written `\\xHH`, and so are a backslash before an `x` and
the `<` of a token that only looks like a marker.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlm.text.tokenizer import Tokenizer

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
# KenLM reads this as the unknown word too.
UPPER_UNKNOWN = "<UNK>"

_UNSAFE = re.compile(r"[\x00-\x20\x7f]|\\(?=x)|\A<(?=(s|/s|unk|UNK)>\Z)")
_ESCAPE = re.compile(r"\\x([0-7][0-9A-Fa-f])")
_RAW_BYTE = re.compile(rb"<byte ([0-9A-F]{2})>")


def spell(tokenizer: Tokenizer) -> pa.Array:
    """The name of each id, with `</s>` for the boundary."""
    alphabet = tokenizer.alphabet
    if tokenizer.unit == "word":
        return _with_raw_bytes(tokenizer._tokens)
    if tokenizer.unit == "byte":
        names = [escape(chr(byte)) if byte < 128 else f"\\x{byte:02X}" for byte in range(256)]
    else:
        names = [escape(name) for name in tokenizer._tokens.to_pylist()]
    names[alphabet.boundary] = END
    if alphabet.unknown is not None:
        names[alphabet.unknown] = UNKNOWN
    return pa.array(names, pa.large_string())


def escape(token: str) -> str:
    return _UNSAFE.sub(lambda found: f"\\x{ord(found[0]):02X}", token)


def unescape(name: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), name)


def name_of(word: bytes) -> str:
    """With a blank in the name of each byte that is not UTF-8, so that no text can match it."""
    text = word.decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda found: f"<byte {ord(found[0]) & 0xFF:02X}>", text)


def as_byte(name: str) -> str:
    """A byte in the spelling of `spell`, if it is raw or in lower-case hexadecimal."""
    found = re.fullmatch(r"\\x([0-9A-Fa-f]{2})|<byte (..)>", name)
    return f"\\x{(found[1] or found[2]).upper()}" if found else name


def positions(names: pa.Array, among: pa.Array) -> np.ndarray:
    """Where each name is, or -1."""
    return pc.index_in(names, among).fill_null(-1).to_numpy().copy()


def _with_raw_bytes(names: pa.Array) -> pa.Array:
    if not pc.any(pc.match_substring(names, " ")).as_py():
        return names
    words = names.view(pa.large_binary()).to_pylist()
    words = [_RAW_BYTE.sub(lambda found: bytes([int(found[1], 16)]), word) for word in words]
    return pa.array(words, pa.large_binary()).view(pa.large_string())
