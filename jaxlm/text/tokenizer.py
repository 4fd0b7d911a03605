"""Convert text to ids, and ids back to text."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int

from jaxlm.errors import MAX_VOCABULARY, InputError, check_choice
from jaxlm.io.arrays import check_array, join_rows
from jaxlm.io.documents import Document, report_skipped
from jaxlm.io.texts import TextLike, documents
from jaxlm.runtime import memory
from jaxlm.streams import (
    PAD,
    Alphabet,
    as_stream,
    check_alphabet,
    host_ids,
    is_unknown,
    sentence_spans,
)
from jaxlm.text import encode
from jaxlm.text import vocabulary as vocabularies
from jaxlm.text.assembly import EncodedText, LineRules, assemble, join
from jaxlm.text.lookup import Encoder
from jaxlm.text.vocabulary import BOUNDARY, UNKNOWN
from jaxlm.text.words import LINE_END, UNITS, Normalizer

Stream = Int[np.ndarray, " _tokens"]

_BYTE_NAMES = [chr(byte) if 32 <= byte < 127 else f"<0x{byte:02X}>" for byte in range(256)]


class Tokenizer:
    """Converts text to ids and back, on the host. `tokenize` builds one from a corpus.

    Words and characters are numbered from 2, after `</s>` and `<unk>`. A byte is its own id, and
    LF is the boundary.

    Args:
        unit: What a token is: `"word"`, `"char"` or `"byte"`.
        vocabulary: The words or characters, in the order of their ids. Leave it out for bytes.
        lowercase: Whether to convert all text to lower case.
        normalize: The Unicode form to convert all text to: `"NFC"`, `"NFD"`, `"NFKC"` or `"NFKD"`.
        split_punctuation: Whether each punctuation mark or symbol is a word of its own.

    Attributes:
        unit: `"word"`, `"char"`, `"byte"`, `"subword"` or `"id"`.

    Examples:
        >>> tokenizer = jaxlm.Tokenizer("word", ["the", "cat"])
        >>> tokenizer.encode("the dog").tolist()
        [2, 1, 0]
        >>> tokenizer.decode([2, 3, 0])
        ['the cat']
    """

    # `token_strings`, `normalizer`, `from_strings`, `encode_documents`, `encode_marking_unknown`,
    # `encode_sentence` and `complete` are internal to the package. A subclass may override
    # `complete`, `_encode_text`, `_encode_prompt` and `_decode_spans`.

    def __init__(
        self,
        unit: str,
        vocabulary: Iterable[str] | None = None,
        *,
        lowercase: bool = False,
        normalize: str | None = None,
        split_punctuation: bool = False,
    ) -> None:
        check_choice("`unit`", unit, UNITS)
        if (unit == "byte") != (vocabulary is None):
            raise InputError("Give a `vocabulary` for words or characters, and none for bytes.")
        self.unit, self.normalizer = unit, Normalizer(lowercase, normalize, split_punctuation)
        self.normalizer.check_unit(unit)
        if vocabulary is not None:
            self.token_strings = vocabularies.from_list(vocabulary, unit, self.normalizer)
        else:
            self.token_strings = pa.array(_BYTE_NAMES, pa.large_string())

    @classmethod
    def from_strings(cls, unit: str, tokens: pa.Array, normalizer: Normalizer) -> "Tokenizer":
        """Make a tokenizer from a vocabulary that is already numbered and checked."""
        tokenizer = cls.__new__(cls)
        tokenizer.unit, tokenizer.token_strings, tokenizer.normalizer = unit, tokens, normalizer
        return tokenizer

    def __repr__(self) -> str:
        whole = ", for whole documents" if self.documents else ""
        return f"<Tokenizer of {self.alphabet.size:,} {self.unit}s{whole}>"

    def __getstate__(self) -> dict[str, Any]:
        """Leave the encoder out of copies. Its hash table is valid only in this process."""
        return {name: value for name, value in vars(self).items() if name != "_encoder"}

    @cached_property
    def alphabet(self) -> Alphabet:
        """The number of ids, the boundary id and the unknown id."""
        if self.unit == "byte":
            return Alphabet(256, boundary=ord("\n"))
        return Alphabet(len(self.token_strings), BOUNDARY, UNKNOWN)

    @property
    def documents(self) -> bool:
        """Whether each file, record or string is encoded whole, instead of line by line."""
        return self.normalizer.documents

    def encode(self, text: TextLike, *, keep_blank: bool = False) -> Stream:
        """Encode a text. This method runs on the host.

        Args:
            text: The text, with one sentence on each line. For a tokenizer of whole `documents`,
                each file, record or string is one sentence.
            keep_blank: Whether a blank line becomes an empty sentence instead of being skipped.
                A byte tokenizer always keeps blank lines.

        Returns:
            An int32 stream of shape `[tokens]`, in which the boundary id ends each sentence.
        """
        found = documents(text, self.documents)
        stream = self.encode_documents(found, keep_blank).stream
        report_skipped(found)
        return stream

    def encode_prompt(self, text: str) -> Stream:
        """Encode the beginning of a sentence. This method runs on the host.

        Args:
            text: Part of one line. A trailing space is kept if spaces are tokens. For a tokenizer
                of whole `documents`, any text.

        Returns:
            The ids, of shape `[tokens]`, without a final boundary.
        """
        if not self.documents and ("\n" in text or ("\r" in text and self.unit != "byte")):
            raise InputError("The prompt holds a line break; give the start of one sentence.")
        return self._encode_prompt(text)

    def decode(self, ids: Any) -> list[str]:
        """Convert ids to sentences. This method runs on the host.

        Args:
            ids: A stream of shape `[tokens]`, or a padded batch of shape `[sentences, length]`.

        Returns:
            The text of each sentence. Bytes that are not valid UTF-8 become lone surrogates, which
            `encode` converts back.
        """
        rows = np.atleast_2d(host_ids(ids))
        stream = join_rows(as_stream(rows.ravel(), self.alphabet).reshape(rows.shape))
        real = stream != PAD
        stream = stream[real | np.roll(real, 1)]  # One PAD is enough to end a sentence.
        boundary = self.alphabet.boundary
        starts, stops = sentence_spans(stream, boundary)
        return self._decode_spans(
            stream, [*map(slice, starts, stops - (stream[stops - 1] == boundary))]
        )

    def tokens(self, ids: Any) -> list[str]:
        """Look up the token of each id. This method runs on the host.

        Args:
            ids: The ids, of shape `[tokens]`.

        Returns:
            One string for each id, which is empty for padding.
        """
        stream = as_stream(ids, self.alphabet)
        indices = pa.array(stream, mask=stream == PAD)
        return self.token_strings.take(indices).fill_null("").to_pylist()

    def encode_documents(self, found: Sequence[Document], keep_blank: bool) -> EncodedText:
        """Encode documents as one stream. Arrays of ids are checked and passed through."""
        arrays = [(document.name, document.ids) for document in found if document.ids is not None]
        if not found or len(arrays) < len(found):
            return self._encode_text(found, keep_blank)
        streams = []
        for name, ids in arrays:
            check_array(name, ids, self.alphabet)
            ids = np.asarray(ids).astype(np.int32, copy=False)
            streams.append(ids if ids.ndim == 1 else join_rows(ids))
        stream = streams[0] if len(streams) == 1 else join(streams)
        return EncodedText(stream, [int(np.count_nonzero(ids != PAD)) for ids in streams])

    def encode_marking_unknown(
        self, found: Sequence[Document], keep_blank: bool
    ) -> tuple[EncodedText, Bool[np.ndarray, " _tokens"]]:
        """Encode documents, and mark the tokens that replace text outside the vocabulary.

        A literal `<unk>` is not marked, and neither is the unknown id in a corpus of ids.
        """
        numbered = self.unit == "id" or any(document.ids is not None for document in found)
        if numbered or self.unit != "word":
            coded = self.encode_documents(found, keep_blank)
            return coded, is_unknown(coded.stream, self.alphabet) & (not numbered)
        coded = self._encoder.encode(found, keep_blank, missing=self.alphabet.size)
        unknown = coded.stream == self.alphabet.size
        coded.stream[unknown] = UNKNOWN
        return coded, unknown

    def encode_sentence(self, text: str) -> tuple[list[int], list[int]] | None:
        """Return the ids of one ordinary short line, and the places of those that would be marked.

        The result is None for any other text, and for units other than words and characters.
        """
        if self.unit not in ("word", "char"):
            return None
        if (ids := self._encoder.encode_sentence(text, missing=PAD)) is None:
            return None
        places = [n for n, found in enumerate(ids) if found == PAD] if PAD in ids else []
        for place in places:
            ids[place] = UNKNOWN
        return ids, places

    def _encode_text(self, found: Sequence[Document], keep_blank: bool) -> EncodedText:
        if self.unit == "byte":
            return assemble(found, encode.cut_bytes(found), LineRules(keep_blank, raw=True))
        return self._encoder.encode(found, keep_blank, missing=UNKNOWN)

    def _encode_prompt(self, text: str) -> Stream:
        if self.unit == "char":
            return self.encode([text + "."])[:-2]  # The full stop protects a trailing space.
        if self.unit != "byte":
            text = (text + " ").removeprefix("<s> ")
        return self.encode([text], keep_blank=True)[:-1]

    def _decode_spans(self, stream: Stream, spans: list[slice]) -> list[str]:
        if self.unit == "byte":
            data = stream.astype(np.uint8).tobytes()
            return [data[span].decode(errors="surrogateescape") for span in spans]
        tokens, separator = self.tokens(stream), "" if self.unit == "char" else " "
        return [separator.join(tokens[span]) for span in spans]

    def complete(self, prompt: str, stream: np.ndarray) -> list[str]:
        """Return the prompt followed by each sentence of a stream that has one `PAD` after each."""
        if self.unit in ("char", "byte"):
            return [prompt + ending for ending in self.decode(stream)]
        return [f"{prompt.strip(' ')} {ending}".strip(" ") for ending in self.decode(stream)]

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.unit, self.token_strings, self.normalizer)


def for_documents(tokenizer: Tokenizer) -> Tokenizer:
    """Return a copy that encodes whole documents, or refuse if the unit cannot."""
    tokenizer = copy.copy(tokenizer)  # A copy starts its own engine, with the new setting.
    tokenizer.normalizer = replace(tokenizer.normalizer, documents=True)
    tokenizer.normalizer.check_unit(tokenizer.unit)
    return tokenizer


def id_tokenizer(alphabet: Alphabet) -> Tokenizer:
    """Make a tokenizer for ids that have no text of their own. This function runs on the host.

    Args:
        alphabet: The number of ids, and the special ones.

    Returns:
        A tokenizer that reads arrays of ids, or lines of decimal ids separated by spaces.
    """
    check_alphabet(alphabet)
    return IdTokenizer(alphabet)


class IdTokenizer(Tokenizer):
    """A tokenizer whose tokens are the decimal numbers of their ids."""

    def __init__(self, alphabet: Alphabet) -> None:
        self.unit, self.normalizer, self.alphabet = "id", Normalizer(), alphabet

    @cached_property
    def token_strings(self) -> pa.Array:
        size = self.alphabet.size
        memory.require(32 * size, f"naming {size:,} ids", "Number the tokens without gaps.")
        return pa.array(np.arange(size)).cast(pa.large_string())

    def _encode_text(self, found: Sequence[Document], keep_blank: bool) -> EncodedText:
        types, pieces = encode.discover(found, "word", self.normalizer)
        ids, (size, boundary, _) = parse_ids(types), astuple(self.alphabet)
        bad = (ids < 0) | (ids >= size) | (ids == boundary)
        ids[LINE_END], bad[LINE_END] = boundary, False
        for piece in pieces.passages:
            ends = np.cumsum(piece.line_tokens + 1)
            piece.bad_lines[np.searchsorted(ends, np.flatnonzero(bad[piece.codes]), "right")] = True
        limit = f" below {size}" if size < MAX_VOCABULARY else ""  # The size may be inferred later.
        cause = f"the model's tokens are the ids{limit}, of which {boundary} ends a line"
        rules = LineRules(
            keep_blank, stray=cause, remedy="Give a .npy file, or such ids between blanks"
        )
        coded = assemble(found, pieces, rules)
        encode.renumber(coded.stream, ids)
        return coded


def parse_ids(names: pa.Array) -> Int[np.ndarray, " names"]:
    """Return the number that each string spells, or -1 if it is not a valid id."""
    numbers = pc.if_else(pc.match_substring_regex(names, r"^(0|1?\d{1,9})$"), names, "-1")
    return numbers.cast(pa.int32()).to_numpy().copy()
