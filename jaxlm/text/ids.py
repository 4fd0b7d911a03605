"""Tokens that are nothing but their numbers."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from jaxlm import memory
from jaxlm.text import coding
from jaxlm.text.assembly import Coded, Rules, assemble
from jaxlm.text.documents import Document
from jaxlm.text.normalization import Normalizer
from jaxlm.text.streams import Alphabet
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.units import LINE_END


def id_tokenizer(alphabet: Alphabet) -> Tokenizer:
    """For a model of the caller's own ids. Its text is numbers with blanks between them."""
    return IdTokenizer(alphabet)


class IdTokenizer(Tokenizer):
    def __init__(self, alphabet: Alphabet) -> None:
        self._unit, self._normalizer, self._alphabet = "id", Normalizer(), alphabet

    @property
    def alphabet(self) -> Alphabet:
        return self._alphabet

    @cached_property
    def _tokens(self) -> pa.Array:
        size = self.alphabet.size
        memory.require(32 * size, f"naming {size:,} ids", "Number the tokens without gaps.")
        return pa.array(np.arange(size)).cast(pa.large_string())

    def _encode_text(self, found: Sequence[Document], keep_blank: bool) -> Coded:
        types, pieces = coding.discover(found, "word", self._normalizer)
        ids, (size, boundary, _) = parse_ids(types), astuple(self.alphabet)
        bad = (ids < 0) | (ids >= size) | (ids == boundary)
        ids[LINE_END], bad[LINE_END] = boundary, False
        for piece in (piece for some in pieces for piece in some):
            ends = np.cumsum(piece.line_tokens + 1)
            piece.strays[np.searchsorted(ends, np.flatnonzero(bad[piece.codes]), "right")] = True
        cause = f"the model's tokens are the ids below {size}, of which {boundary} ends a line"
        rules = Rules(
            keep_blank, stray=cause, remedy="Give a .npy file, or such ids between blanks"
        )
        coded = assemble(found, pieces, rules)
        coding.renumber(coded.stream, ids)
        return coded


def parse_ids(names: pa.Array) -> Int[np.ndarray, " names"]:
    """The number that each name is, or -1."""
    numbers = pc.if_else(pc.match_substring_regex(names, r"^(0|1?\d{1,9})$"), names, "-1")
    return numbers.cast(pa.int32()).to_numpy().copy()
