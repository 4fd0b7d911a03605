"""Subwords, cut by Hugging Face's `tokenizers` or by SentencePiece, in their own numbering."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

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
    """It holds the engine's own file, and starts the engine only once there is text to cut.

    A model from an ARPA file may know runs of characters that are unknown to the engine. These
    unknown pieces have ids of their own, after the engine's.
    """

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

    def __getstate__(self) -> dict[str, Any]:
        """An engine cannot be pickled, so a copy starts its own."""
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    @property
    def alphabet(self) -> Alphabet:
        return self._alphabet

    @cached_property
    def _engine(self) -> Engine:
        return ENGINES[self._kind](self._file)

    @cached_property
    def _unknown_pieces(self) -> dict[str, int]:
        first, boundary = len(self._engine.vocabulary()[0]), self.alphabet.boundary
        names = enumerate(self._tokens[first:].to_pylist(), first)
        return {name: n for n, name in names if n != boundary}

    def _with_unknown_pieces(self, names: list[str]) -> "SubwordTokenizer":
        """Give new ids to those of `names` that the engine would report as unknown pieces."""
        known = set(self._tokens.to_pylist())
        pieces = [name for name in names if known.isdisjoint(name)]
        if not any(map(any, self._engine.unknown_pieces(pieces[:100]))):
            return self  # for example because it spells unknown characters in bytes
        tokens = pa.concat_arrays([self._tokens, pa.array(pieces, self._tokens.type)])
        alphabet = replace(self.alphabet, size=len(tokens))
        return type(self)(self._kind, self._file, tokens, alphabet, self._normalizer, self._engine)

    def _encode_text(self, found: Sequence[Document], keep_blank: bool) -> Coded:
        self._ids([])  # starts the engine, before the threads each would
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
        rows, unknown = self._engine.encode(lines), self.alphabet.unknown
        if unknown is None or not self._unknown_pieces:
            return rows
        affected = [n for n, row in enumerate(rows) if unknown in row]
        found = self._engine.unknown_pieces([lines[n] for n in affected])
        for n, pieces in zip(affected, found, strict=True):
            ids = (self._unknown_pieces.get(piece, unknown) for piece in pieces)
            rows[n] = [next(ids, unknown) if token == unknown else token for token in rows[n]]
        return rows

    def _encode_prompt(self, text: str) -> Stream:
        line = self._normalizer.apply(decode(*documents([text]))).decode()
        return np.array(self._ids([line[:-1].lstrip(BLANKS)])[0], np.int32)

    def _spell(self, stream: Stream, spans: list[slice]) -> list[str]:
        return [self._decode(stream[span].tolist()) for span in spans]

    def _decode(self, ids: list[int]) -> str:
        """The engine decodes an unknown piece as the unknown token, which is then replaced."""
        engine, unknown = self._engine, self.alphabet.unknown
        if unknown is None or not self._unknown_pieces:
            return engine.decode(ids)
        first = min(self._unknown_pieces.values())
        plain = [unknown if n >= first else n for n in ids]
        text, width = engine.decode(plain), len(engine.decode([unknown]))
        for place in np.flatnonzero(np.array(ids) >= first)[::-1]:
            stop = len(engine.decode(plain[: place + 1]))
            text = text[: stop - width] + self._tokens[ids[place]].as_py() + text[stop:]
        return text

    def _complete(self, prompt: str, rows: np.ndarray) -> list[str]:
        """Only the engine knows whether a blank goes between two subwords. What it would lose of
        the prompt, such as case or an unknown character, is put back.
        """
        ids = self.encode_prompt(prompt)
        spelt = self._decode(ids.tolist())
        whole = self.decode(np.concatenate([np.tile(ids, (len(rows), 1)), rows], axis=1))
        if prompt.strip(BLANKS) == spelt.strip(BLANKS):
            return whole
        start = prompt.strip(BLANKS)
        return [start + text[len(spelt) :] if text.startswith(spelt) else text for text in whole]
