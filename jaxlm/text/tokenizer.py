"""Text to ids and back."""

import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from jaxlm.errors import InputError, check_choice, check_integer
from jaxlm.limits import MAX_VOCABULARY
from jaxlm.text import coding
from jaxlm.text import vocabulary as vocabularies
from jaxlm.text.lexicon import Lexicon
from jaxlm.text.reading import Text, TextLike, as_text, documents
from jaxlm.text.streams import PAD, Alphabet, as_stream, is_unknown, sentence_spans
from jaxlm.text.units import UNITS
from jaxlm.text.vocabulary import BOUNDARY, RESERVED, UNKNOWN

Stream = Int[np.ndarray, " _tokens"]

_BYTE_NAMES = [chr(byte) if 32 <= byte < 127 else f"<0x{byte:02X}>" for byte in range(256)]


class Tokenizer:
    """A unit and a vocabulary. `tokenize` makes one from a corpus.

    Words and characters are numbered from 2, after `</s>` and `<unk>`. A byte is its own id, and
    LF is the boundary.
    """

    def __init__(self, unit: str, vocabulary: Iterable[str] | None = None) -> None:
        check_choice("The unit", unit, UNITS)
        if (unit == "byte") != (vocabulary is None):
            raise InputError("Give a vocabulary for words or characters, and none for bytes.")
        self._unit = unit
        self._tokens = (
            pa.array(_BYTE_NAMES, pa.large_string())
            if vocabulary is None
            else vocabularies.from_list(vocabulary, unit)
        )

    @classmethod
    def _of(cls, unit: str, tokens: pa.Array) -> "Tokenizer":
        """Adopt a vocabulary that is already numbered and checked."""
        tokenizer = cls.__new__(cls)
        tokenizer._unit, tokenizer._tokens = unit, tokens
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
        return Alphabet(len(self._tokens), BOUNDARY, UNKNOWN)

    def encode(self, text: TextLike, *, keep_blank: bool = False) -> Stream:
        """The stream of a text. Blank lines are skipped unless kept, or the unit is the byte."""
        return self._encode(text, keep_blank).stream

    def encode_prompt(self, text: str) -> Stream:
        """The ids of a sentence's beginning: no boundary follows, and a last blank is kept."""
        if "\n" in text or ("\r" in text and self.unit != "byte"):
            raise InputError("The prompt holds a line break; give the start of one sentence.")
        if self.unit == "word":
            text = (text + " ").removeprefix("<s> ")
        return self.encode(text + ".")[:-2]  # less the full stop and the boundary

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
        spans = zip(starts, stops - (stream[stops - 1] == boundary), strict=True)
        if self.unit == "byte":
            data = stream.astype(np.uint8).tobytes()
            return [data[start:stop].decode(errors="surrogateescape") for start, stop in spans]
        tokens, separator = self.tokens(stream), " " if self.unit == "word" else ""
        return [separator.join(tokens[start:stop]) for start, stop in spans]

    def tokens(self, ids: Any) -> list[str]:
        """The name of each id, and an empty string for padding."""
        stream = as_stream(ids, self.alphabet)
        return self._tokens.take(pa.array(stream, mask=stream == PAD)).fill_null("").to_pylist()

    def _encode(self, text: TextLike, keep_blank: bool) -> coding.Coded:
        if self.unit == "byte":
            return coding.encode_bytes(documents(text))
        return coding.encode(documents(text), self._tokens, self._lexicon, keep_blank)

    @cached_property
    def _lexicon(self) -> Lexicon | None:
        return Lexicon(self._tokens) if self.unit == "word" else None


def tokenize(
    text: TextLike,
    *,
    unit: str = "word",
    min_count: int = 1,
    max_size: int | None = None,
    vocabulary: Iterable[str] | None = None,
) -> tuple[Tokenizer, Stream]:
    """Choose a vocabulary and encode a training text, in one pass over it.

    The vocabulary holds the tokens seen `min_count` times or more, at most `max_size` of them
    with `</s>` and `<unk>`; or else it is the given list. Other tokens become `<unk>`.
    """
    check_choice("The unit", unit, UNITS)
    check_integer("The minimum count", min_count, 1)
    if max_size is not None:
        check_integer("The maximum vocabulary size", max_size, len(RESERVED) + 1, MAX_VOCABULARY)
    text = as_text(text)
    if unit == "byte" or vocabulary is not None:
        if min_count != 1 or max_size is not None:
            raise InputError(
                "Bytes and a given list are fixed vocabularies; leave out the minimum count and "
                "the maximum size."
            )
        tokenizer = Tokenizer(unit, vocabulary)
        return tokenizer, encode_corpus(tokenizer, text)[0]
    types, (stream, sizes) = coding.discover(documents(text), unit)
    _check_filled(text, sizes)
    counts = coding.histogram(stream, len(types))
    tokens, ids = vocabularies.most_frequent(types, counts, min_count, max_size)
    coding.renumber(stream, ids)
    tokenizer = Tokenizer._of(unit, tokens)
    warn_if_unknown(stream, tokenizer.alphabet, str(text))
    return tokenizer, stream


def encode_corpus(tokenizer: Tokenizer, text: TextLike) -> tuple[Stream, int]:
    """The stream of a text to train or evaluate on, and the number of bytes that it covers."""
    text = as_text(text)
    stream, sizes = tokenizer._encode(text, keep_blank=False)
    _check_filled(text, sizes)
    warn_if_unknown(stream, tokenizer.alphabet, str(text))
    return stream, sum(sizes)


def encode_lines(tokenizer: Tokenizer, text: TextLike) -> Stream:
    """The stream of a text to score line by line, with a sentence for each blank line too."""
    text = as_text(text)
    stream = tokenizer.encode(text, keep_blank=True)
    warn_if_unknown(stream, tokenizer.alphabet, str(text))
    return stream


def warn_if_unknown(stream: Stream, alphabet: Alphabet, name: str) -> None:
    unknown = np.count_nonzero(is_unknown(stream, alphabet))
    tokens = np.count_nonzero((stream != PAD) & (stream != alphabet.boundary))
    if 2 * unknown > tokens:
        warnings.warn(
            f"{unknown / tokens:.0%} of the tokens in {name} are unknown to the model; check the "
            "text's language, case and spacing, and the vocabulary's size.",
            stacklevel=3,
        )


def _check_filled(text: Text, sizes: list[int]) -> None:
    empty = [document.name for document, n in zip(documents(text), sizes, strict=True) if n == 0]
    if empty or not sizes:
        name = empty[0] if empty else "the list of files"
        raise InputError(
            f"There are no tokens in {name}: it is empty or blank. Give one sentence a line."
        )
