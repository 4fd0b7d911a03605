"""How a tokenizer's ids are spelt in an ARPA file.

A word is itself. In any other unit, a blank, a control character or a byte above 127 is written
`\\xHH`, and so are a backslash before an `x` and the `<` of a token that only looks like a marker.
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


def spell(tokenizer: Tokenizer) -> pa.Array:
    """The name of each id, with `</s>` for the boundary."""
    alphabet = tokenizer.alphabet
    if tokenizer.unit == "word":
        return tokenizer._tokens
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


def positions(names: pa.Array, among: pa.Array) -> np.ndarray:
    """Where each name is, or -1."""
    return pc.index_in(names, among).fill_null(-1).to_numpy().copy()
