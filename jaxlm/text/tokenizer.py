"""Text to ids and back."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int

from jaxlm.errors import InputError, check_choice
from jaxlm.io.arrays import flat_ids
from jaxlm.io.documents import Document, report_skipped
from jaxlm.io.reader import TextLike, documents
from jaxlm.runtime import memory
from jaxlm.streams import PAD, Alphabet, as_stream, is_unknown, sentence_spans
from jaxlm.text import encode
from jaxlm.text import vocabulary as vocabularies
from jaxlm.text.encode import Coded, Rules, assemble, join
from jaxlm.text.normalization import Normalizer
from jaxlm.text.vocabulary import BOUNDARY, UNKNOWN
from jaxlm.text.words import LINE_END, UNITS, Lexicon, split_characters, split_words

# Text to ids and back.

Stream = Int[np.ndarray, " _tokens"]

_BYTE_NAMES = [chr(byte) if 32 <= byte < 127 else f"<0x{byte:02X}>" for byte in range(256)]


class Tokenizer:
    """A unit and a vocabulary. `tokenize` makes one from a corpus.

    Words and characters are numbered from 2, after `</s>` and `<unk>`. A byte is its own id, and
    LF is the boundary. Every text is first put in the Unicode form `normalize`, and in lower case.
    With `split_punctuation`, each punctuation mark or symbol is a word of its own.
    """

    def __init__(
        self,
        unit: str,
        vocabulary: Iterable[str] | None = None,
        *,
        lowercase: bool = False,
        normalize: str | None = None,
        split_punctuation: bool = False,
    ) -> None:
        check_choice("The unit", unit, UNITS)
        if (unit == "byte") != (vocabulary is None):
            raise InputError("Give a vocabulary for words or characters, and none for bytes.")
        self._unit, self.normalizer = unit, Normalizer(lowercase, normalize, split_punctuation)
        self.normalizer.check_unit(unit)
        if vocabulary is not None:
            self.token_strings = vocabularies.from_list(vocabulary, unit, self.normalizer)
        else:
            self.token_strings = pa.array(_BYTE_NAMES, pa.large_string())

    @classmethod
    def from_strings(cls, unit: str, tokens: pa.Array, normalizer: Normalizer) -> "Tokenizer":
        """Adopt a vocabulary that is already numbered and checked."""
        tokenizer = cls.__new__(cls)
        tokenizer._unit, tokenizer.token_strings, tokenizer.normalizer = unit, tokens, normalizer
        return tokenizer

    def __repr__(self) -> str:
        return f"<Tokenizer of {self.alphabet.size:,} {self.unit}s>"

    @property
    def unit(self) -> str:
        return self._unit

    @property
    def alphabet(self) -> Alphabet:
        if self.unit == "byte":
            return Alphabet(256, boundary=ord("\n"))
        return Alphabet(len(self.token_strings), BOUNDARY, UNKNOWN)

    def encode(self, text: TextLike, *, keep_blank: bool = False) -> Stream:
        """The stream of a text. Blank lines are skipped unless kept, or the unit is the byte."""
        stream = self.encode_documents(found := documents(text), keep_blank).stream
        report_skipped(found)
        return stream

    def encode_prompt(self, text: str) -> Stream:
        """The ids of a sentence's beginning: no boundary follows, and a last blank is kept."""
        if "\n" in text or ("\r" in text and self.unit != "byte"):
            raise InputError("The prompt holds a line break; give the start of one sentence.")
        return self._encode_prompt(text)

    def decode(self, ids: Any) -> list[str]:
        """The sentences of a stream, or of a padded batch's ids, as text.

        Bytes that are not UTF-8 become lone surrogates, which `encode` turns back.
        """
        rows = np.atleast_2d(ids)
        stream = as_stream(rows.ravel(), self.alphabet)
        stream = np.pad(stream.reshape(rows.shape), [(0, 0), (0, 1)], constant_values=PAD).ravel()
        real = stream != PAD
        stream = stream[real | np.roll(real, 1)]  # one PAD is enough to end a sentence
        boundary = self.alphabet.boundary
        starts, stops = sentence_spans(stream, boundary)
        return self._spell(stream, [*map(slice, starts, stops - (stream[stops - 1] == boundary))])

    def tokens(self, ids: Any) -> list[str]:
        """The name of each id, and an empty string for padding."""
        stream = as_stream(ids, self.alphabet)
        return (
            self.token_strings.take(pa.array(stream, mask=stream == PAD)).fill_null("").to_pylist()
        )

    def encode_documents(self, found: Sequence[Document], keep_blank: bool) -> Coded:
        """Files of ids are taken as they are."""
        arrays = [(document.name, document.ids) for document in found if document.ids is not None]
        if not found or len(arrays) < len(found):
            return self._encode_text(found, keep_blank)
        streams = [flat_ids(name, ids, self.alphabet) for name, ids in arrays]
        stream = streams[0] if len(streams) == 1 else join([[ids] for ids in streams])
        return Coded(stream, [int(np.count_nonzero(ids != PAD)) for ids in streams])

    def encode_marking_unknown(
        self, found: Sequence[Document], keep_blank: bool
    ) -> tuple[Coded, Bool[np.ndarray, " _tokens"]]:
        """Encode, and mark the tokens that stand for text outside the vocabulary. A literal `<unk>`
        does not, and neither does the unknown id among ids.
        """
        numbered = self.unit == "id" or any(document.ids is not None for document in found)
        if numbered or self.unit != "word":
            coded = self.encode_documents(found, keep_blank)
            return coded, is_unknown(coded.stream, self.alphabet) & (not numbered)
        coded = self._look_up(found, keep_blank, missing=self.alphabet.size)
        unknown = coded.stream == self.alphabet.size
        coded.stream[unknown] = UNKNOWN
        return coded, unknown

    def _encode_text(self, found: Sequence[Document], keep_blank: bool) -> Coded:
        if self.unit == "byte":
            return assemble(found, encode.cut_bytes(found), Rules(keep_blank, raw=True))
        return self._look_up(found, keep_blank, missing=UNKNOWN)

    def _look_up(self, found: Sequence[Document], keep_blank: bool, missing: int) -> Coded:
        """Encode words or characters. Those that the vocabulary lacks get the id `missing`."""
        words = self.unit == "word"
        split = partial(split_words, lexicon=self._lexicon) if words else split_characters
        pieces = encode.cut(found, self.unit, self.normalizer, split)
        look_up = partial(vocabularies.look_up, vocabulary=self.token_strings, missing=missing)
        encode.resolve([piece for some in pieces for piece in some], look_up)
        return assemble(found, pieces, Rules(keep_blank))

    def _encode_prompt(self, text: str) -> Stream:
        if self.unit == "char":
            return self.encode([text + "."])[:-2]  # less the full stop and the boundary
        if self.unit != "byte":
            text = (text + " ").removeprefix("<s> ")
        return self.encode([text], keep_blank=True)[:-1]

    def _spell(self, stream: Stream, spans: list[slice]) -> list[str]:
        if self.unit == "byte":
            data = stream.astype(np.uint8).tobytes()
            return [data[span].decode(errors="surrogateescape") for span in spans]
        tokens, separator = self.tokens(stream), "" if self.unit == "char" else " "
        return [separator.join(tokens[span]) for span in spans]

    def complete(self, prompt: str, rows: np.ndarray) -> list[str]:
        """A prompt with each of the rows of ids after it."""
        if self.unit in ("char", "byte"):
            return [prompt + ending for ending in self.decode(rows)]
        return [f"{prompt.strip(' ')} {ending}".strip(" ") for ending in self.decode(rows)]

    @cached_property
    def _lexicon(self) -> Lexicon:
        return Lexicon(self.token_strings)


# Tokens that are nothing but their numbers.


def id_tokenizer(alphabet: Alphabet) -> Tokenizer:
    """For a model of the caller's own ids. Its text is numbers with blanks between them."""
    return IdTokenizer(alphabet)


class IdTokenizer(Tokenizer):
    def __init__(self, alphabet: Alphabet) -> None:
        self._unit, self.normalizer, self._alphabet = "id", Normalizer(), alphabet

    @property
    def alphabet(self) -> Alphabet:
        return self._alphabet

    @cached_property
    def token_strings(self) -> pa.Array:
        size = self.alphabet.size
        memory.require(32 * size, f"naming {size:,} ids", "Number the tokens without gaps.")
        return pa.array(np.arange(size)).cast(pa.large_string())

    def _encode_text(self, found: Sequence[Document], keep_blank: bool) -> Coded:
        types, pieces = encode.discover(found, "word", self.normalizer)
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
        encode.renumber(coded.stream, ids)
        return coded


def parse_ids(names: pa.Array) -> Int[np.ndarray, " names"]:
    """The number that each name is, or -1."""
    numbers = pc.if_else(pc.match_substring_regex(names, r"^(0|1?\d{1,9})$"), names, "-1")
    return numbers.cast(pa.int32()).to_numpy().copy()
