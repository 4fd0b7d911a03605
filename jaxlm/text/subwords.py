"""Subwords, cut by Hugging Face's `tokenizers` or by SentencePiece, in their own numbering."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa

from jaxlm.text import coding, units
from jaxlm.text.assembly import Coded, Rules, assemble
from jaxlm.text.decoding import decode
from jaxlm.text.documents import Document
from jaxlm.text.engines import ENGINES, Engine
from jaxlm.text.normalization import Normalizer
from jaxlm.text.reading import documents
from jaxlm.text.streams import Alphabet
from jaxlm.text.tokenizer import Stream, Tokenizer
from jaxlm.text.units import BLANKS, Chunk, Piece


class SubwordTokenizer(Tokenizer):
    """It holds the engine's own file, and starts the engine only once there is text to cut."""

    def __init__(
        self,
        kind: str,
        file: bytes,
        tokens: pa.Array,
        alphabet: Alphabet,
        normalizer: Normalizer,
        engine: Engine | None = None,
    ) -> None:
        self._unit, self._tokens, self._normalizer = "subword", tokens, normalizer
        self._kind, self._file, self._alphabet = kind, file, alphabet
        if engine:
            self._engine = engine

    @property
    def alphabet(self) -> Alphabet:
        return self._alphabet

    @cached_property
    def _engine(self) -> Engine:
        return ENGINES[self._kind](self._file)

    def _encode_text(self, found: Sequence[Document], keep_blank: bool) -> Coded:
        self._engine.encode([])  # starts it, before the threads each would
        (name,) = self.tokens([self.alphabet.boundary])
        rules = Rules(keep_blank, stray=f"the token {name!r} is the boundary between sentences")
        return assemble(found, coding.cut(found, self.unit, self._normalizer, self._cut), rules)

    def _cut(self, chunk: Chunk) -> Piece:
        lines, boundary = units.trimmed_lines(chunk), self.alphabet.boundary
        rows = self._ids(lines.to_pylist())
        line_tokens = np.fromiter(map(len, rows), np.int64, len(rows))
        codes = np.fromiter(chain.from_iterable(rows), np.int32, line_tokens.sum())
        piece = units.of_lines(lines, codes, line_tokens, boundary)
        places = np.flatnonzero(codes == boundary)
        piece.strays[np.searchsorted(np.cumsum(line_tokens), places, "right")] = True
        return piece

    def _ids(self, lines: list[str]) -> list[list[int]]:
        """A line that quotes the boundary's name has it spelt out, and stays one sentence."""
        rows, boundary = self._engine.encode(lines), self.alphabet.boundary
        if quoting := [n for n, row in enumerate(rows) if boundary in row]:
            spelt = self._engine.encode([lines[n] for n in quoting], spell_special=True)
            for n, row in zip(quoting, spelt, strict=True):
                rows[n] = row
        return rows

    def _encode_prompt(self, text: str) -> Stream:
        line = self._normalizer.apply(decode(*documents([text]))).decode()
        return np.array(self._ids([line[:-1].lstrip(BLANKS)])[0], np.int32)

    def _spell(self, stream: Stream, spans: list[slice]) -> list[str]:
        return [self._engine.decode(stream[span].tolist()) for span in spans]

    def _complete(self, prompt: str, rows: np.ndarray) -> list[str]:
        """Only the engine knows whether a blank goes between two subwords. What it would lose of
        the prompt, such as case or an unknown character, is put back.
        """
        ids = self.encode_prompt(prompt)
        spelt = self._engine.decode(ids.tolist())
        whole = self.decode(np.concatenate([np.tile(ids, (len(rows), 1)), rows], axis=1))
        if prompt.strip(BLANKS) == spelt.strip(BLANKS):
            return whole
        start = prompt.strip(BLANKS)
        return [start + text[len(spelt) :] if text.startswith(spelt) else text for text in whole]
