"""Subword tokenizers, backed by Hugging Face's `tokenizers` or by SentencePiece."""

import importlib
import io
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from jaxlm.errors import InputError, check_integer
from jaxlm.io.documents import Document, decode, record_texts
from jaxlm.io.texts import TextLike, as_corpus, documents
from jaxlm.runtime import memory, threads
from jaxlm.streams import Alphabet, sentence_spans
from jaxlm.text import encode, whole, words
from jaxlm.text.assembly import EncodedText, LineRules, assemble
from jaxlm.text.tokenizer import Stream, Tokenizer
from jaxlm.text.vocabulary import BOUNDARY, UNKNOWN
from jaxlm.text.words import BLANKS, Normalizer, Passage, Piece

# These are the usual names of the end-of-text token, in order of preference.
_END_NAMES = "</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]", "[SEP]"
# No line holds a line break, so no text matches a token whose name ends with this.
_HIDDEN = "\n\ufdd0"
# SentencePiece's trainer records local paths in these fields.
_PATH_FIELDS = "input", "model_prefix", "seed_sentencepieces_file", "normalization_rule_tsv"

# From this vocabulary size on, 256 ids are bytes that spell unseen characters.
_BYTE_FALLBACK_SIZE = 1000
# The BPE trainer skips long lines, so they are cut between words. No subword spans two words.
_SEGMENT = re.compile(r"[^ \t\0\n](?:[^\n]{0,999}(?=[ \t\0\n])|[^\n]{999})")
# The BPE trainer needs about this much memory for each byte of text.
_PEAK_BYTES = 12


@runtime_checkable
class Engine(Protocol):
    """The interface to a subword library. Both libraries are optional dependencies."""

    # The memory that the library takes for each byte of one long text.
    peak_bytes: int

    def encode(self, lines: list[str]) -> list[list[int]]:
        """Encode texts without adding tokens.

        The name of a special token is ordinary text, unless the engine was started for whole
        documents. It then does whatever its library does by default.
        """

    def unknown_pieces(self, lines: list[str]) -> list[list[str]]:
        """Return the text behind each line's unknown tokens. Only SentencePiece models have any."""

    def decode(self, ids: list[int]) -> str: ...

    def vocabulary(self) -> tuple[list[str | None], int | None, int | None]:
        """Return the name of each id, the end-of-text id and the unknown id."""


class SubwordTokenizer(Tokenizer):
    """A tokenizer that holds an engine's own file, and starts the engine when it is first used.

    A model from an ARPA file may know runs of characters that are unknown to the engine. These
    unknown pieces have ids of their own, after the engine's.
    """

    unit = "subword"

    def __init__(
        self,
        engine_name: str,
        file: bytes,
        tokens: pa.Array,
        alphabet: Alphabet,
        normalizer: Normalizer,
        engine: Engine | None = None,
    ) -> None:
        self.token_strings, self.normalizer = tokens, normalizer
        self.engine_name, self.engine_file, self.alphabet = engine_name, file, alphabet
        if engine:
            self.engine = engine

    @classmethod
    def from_file(
        cls, engine_name: str, file: bytes, normalizer: Normalizer, end: int | str | None
    ) -> Tokenizer:
        """Load an engine's own file. `end` is the boundary's id, or its likely name."""
        engine = ENGINES[engine_name](file, normalizer.documents)
        file = without_paths(engine_name, file)
        names, boundary, unknown = engine.vocabulary()
        if isinstance(end, str):
            boundary = names.index(end) if end in names else boundary
        elif end is not None:
            boundary = end
        if boundary is None:
            names, boundary = [*names, "</s>"], len(names)
        distinct: dict[str, None] = {}
        for n, name in enumerate(names):
            distinct[name if name and name not in distinct else f"<id:{n}>"] = None
        alphabet = Alphabet(len(names), boundary, None if unknown == boundary else unknown)
        tokens = pa.array(list(distinct), pa.large_string())
        return cls(engine_name, file, tokens, alphabet, normalizer, engine)

    def __getstate__(self) -> dict[str, Any]:
        """An engine cannot be pickled, so a copy starts its own."""
        return {name: value for name, value in vars(self).items() if name != "engine"}

    @cached_property
    def engine(self) -> Engine:
        return ENGINES[self.engine_name](self.engine_file, self.documents)

    def keeps_line_breaks(self) -> bool:
        """Return whether the tokenizer can spell a line break, as those of language models can."""
        return "\n" in self.engine.decode(self.engine.encode(["a\nb"])[0])

    @cached_property
    def _unknown_pieces(self) -> dict[str, int]:
        first, boundary = len(self.engine.vocabulary()[0]), self.alphabet.boundary
        names = enumerate(self.token_strings[first:].to_pylist(), first)
        return {name: n for n, name in names if n != boundary}

    def with_unknown_pieces(self, names: list[str]) -> "SubwordTokenizer":
        """Give new ids to those of `names` that the engine would report as unknown pieces."""
        known = set(self.token_strings.to_pylist())
        pieces = [name for name in names if known.isdisjoint(name)]
        if not any(map(any, self.engine.unknown_pieces(pieces[:100]))):
            return self  # For example, the engine may spell unknown characters in bytes.
        tokens = pa.concat_arrays([self.token_strings, pa.array(pieces, self.token_strings.type)])
        alphabet = replace(self.alphabet, size=len(tokens))
        return type(self)(
            self.engine_name, self.engine_file, tokens, alphabet, self.normalizer, self.engine
        )

    def _encode_text(self, found: Sequence[Document], keep_blank: bool) -> EncodedText:
        self._ids([])  # Start the engine here, or every thread would start its own.
        if self.documents:
            boundary, peak = self.alphabet.boundary, self.engine.peak_bytes
            return whole.encode(found, self.normalizer, self._ids, boundary, peak, keep_blank)
        (name,) = self.tokens([self.alphabet.boundary])
        rules = LineRules(keep_blank, stray=f"the token {name!r} is the boundary between sentences")
        return assemble(
            found, encode.cut(found, self.unit, self.normalizer, self._encode_passage), rules
        )

    def _encode_passage(self, passage: Passage) -> Piece:
        lines, boundary = words.trimmed_lines(passage), self.alphabet.boundary
        rows = self._ids(lines.to_pylist())
        line_tokens = np.fromiter(map(len, rows), np.int64, len(rows))
        codes = np.fromiter(chain.from_iterable(rows), np.int32, line_tokens.sum())
        piece = words.of_lines(lines, codes, line_tokens, boundary)
        places = np.flatnonzero(codes == boundary)
        piece.bad_lines[np.searchsorted(np.cumsum(line_tokens), places, "right")] = True
        return piece

    def _ids(self, lines: list[str]) -> list[list[int]]:
        rows, unknown = self.engine.encode(lines), self.alphabet.unknown
        if unknown is None or not self._unknown_pieces:
            return rows
        affected = [n for n, row in enumerate(rows) if unknown in row]
        found = self.engine.unknown_pieces([lines[n] for n in affected])
        for n, pieces in zip(affected, found, strict=True):
            ids = (self._unknown_pieces.get(piece, unknown) for piece in pieces)
            rows[n] = [next(ids, unknown) if token == unknown else token for token in rows[n]]
        return rows

    def _encode_prompt(self, text: str) -> Stream:
        (document,) = documents([text], self.documents)
        if self.documents:
            prompt = self.normalizer.apply_to_str(*record_texts(document))
        else:
            prompt = self.normalizer.apply(decode(document)).decode()[:-1].lstrip(BLANKS)
        return np.array(self._ids([prompt])[0], np.int32)

    def _decode_spans(self, stream: Stream, spans: list[slice]) -> list[str]:
        return [self._decode(stream[span].tolist()) for span in spans]

    def _decode(self, ids: list[int]) -> str:
        """Decode each unknown piece as the unknown token, and then put its text in that place."""
        engine, unknown = self.engine, self.alphabet.unknown
        if unknown is None or not self._unknown_pieces:
            return engine.decode(ids)
        first = min(self._unknown_pieces.values())
        plain = [unknown if n >= first else n for n in ids]
        text, width = engine.decode(plain), len(engine.decode([unknown]))
        for place in np.flatnonzero(np.array(ids) >= first)[::-1]:
            stop = len(engine.decode(plain[: place + 1]))
            text = text[: stop - width] + self.token_strings[ids[place]].as_py() + text[stop:]
        return text

    def complete(self, prompt: str, stream: np.ndarray) -> list[str]:
        """Return the prompt followed by each sentence of a stream. This method runs on the host.

        The prompt is decoded too, because only the engine knows whether a space separates two
        subwords. Whatever that loses, such as case or an unknown character, is put back.
        """
        ids, boundary = self.encode_prompt(prompt), self.alphabet.boundary
        if self.documents:  # The prompt may name the boundary, at which `decode` would cut it.
            ids = np.split(ids, 1 + np.flatnonzero(ids == boundary))[-1]
        decoded = self._decode(ids.tolist())
        starts, _ = sentence_spans(stream, boundary)
        texts = self.decode(np.insert(stream, starts.repeat(len(ids)), np.tile(ids, len(starts))))
        start = prompt if self.documents else prompt.strip(BLANKS)
        if not self.documents and start == decoded.strip(BLANKS):
            return texts
        return [
            start + text[len(decoded) :] if text.startswith(decoded) else text for text in texts
        ]


def train_bpe(
    text: TextLike, size: int, *, lowercase: bool = False, normalize: str | None = None
) -> Tokenizer:
    """Learn a byte-pair encoding (Sennrich et al. 2016) with SentencePiece's trainer.

    It needs the `subwords` extra. This function runs on the host, and holds the text in memory.

    Args:
        text: The text to learn from.
        size: The number of ids, including `</s>` and `<unk>`. A short text may give fewer. From
            1,000 on, 256 of the ids are bytes that spell unseen characters.
        lowercase: Whether to put text in lower case before it is split.
        normalize: A Unicode normal form for the text: "NFC", "NFD", "NFKC" or "NFKD".

    Returns:
        A tokenizer whose unit is "subword".
    """
    check_integer("`size`", size, 4, 10**7)
    trainer, normalizer = library("sentencepiece"), Normalizer(lowercase, normalize)
    text = as_corpus(text)
    needed = _PEAK_BYTES * sum(len(document.data) for document in text.documents)
    memory.require(needed, f"learning subwords from {text}", "Learn them from a part of it.")
    decoded = (normalizer.apply(decode(document)).decode() for document in text.documents)
    segments = [segment for lines in decoded for segment in _SEGMENT.findall(lines)]
    if not segments:
        raise InputError(f"There is no text in {text} to learn subwords from; give some.")
    file = io.BytesIO()
    try:
        trainer.SentencePieceTrainer.train(
            sentence_iterator=iter(segments),
            model_writer=file,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=size >= _BYTE_FALLBACK_SIZE,
            character_coverage=1.0,
            normalization_rule_name="identity",
            eos_id=BOUNDARY,
            unk_id=UNKNOWN,
            bos_id=-1,
            num_threads=threads.cores(),
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        least = re.search(r"\d+ vs (\d+)", str(error))
        cause = f"its characters alone take {least[1]}" if least else f"{error!s:.200}"
        raise InputError(
            f"Cannot learn {size} subwords from {text}: {cause}. Ask for more, or give other text."
        ) from None
    return SubwordTokenizer.from_file("sentencepiece", file.getvalue(), normalizer, None)


def without_paths(engine_name: str, file: bytes) -> bytes:
    """Remove the paths that SentencePiece's trainer records, so that no saved file holds them."""
    if engine_name != "sentencepiece":
        return file
    schema = library("sentencepiece.sentencepiece_model_pb2", "sentencepiece protobuf")
    model = schema.ModelProto.FromString(file)
    for spec in model.trainer_spec, model.normalizer_spec, model.denormalizer_spec:
        for field, _ in spec.ListFields():
            if field.name in _PATH_FIELDS:
                spec.ClearField(field.name)
    return model.SerializeToString()


def library(name: str, packages: str = "") -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(
            f"This tokenizer needs a library; run: pip install {packages or name}"
        ) from None


class HuggingFace:
    """The engine for the content of a `tokenizer.json`."""

    def __init__(self, file: bytes, documents: bool) -> None:
        self._file, self._hides_special = file, not documents
        self._is_version_0 = library("tokenizers").__version__.startswith("0.")
        self.peak_bytes = 180 if self._is_version_0 else 25
        settings = _settings(file, self._hides_special)
        self._tokenizer, model = self._load(settings), settings["model"]
        self._unknown_name, self._unknown_id = model.get("unk_token"), model.get("unk_id")
        # Only a Unigram model, which is what SentencePiece's are converted to, has an `unk_id`.
        self._has_unknown_pieces = self._unknown_id is not None and not model.get("byte_fallback")

    def encode(self, lines: list[str]) -> list[list[int]]:
        return self._encode(self._tokenizer, lines)

    def unknown_pieces(self, lines: list[str]) -> list[list[str]]:
        if not self._has_unknown_pieces:
            return [[] for _ in lines]
        tokenizer, first = self._with_bytes
        encoded = self._encode(tokenizer, lines)
        rows = (groupby(row, lambda n: 0 <= n - first < 256) for row in encoded)
        return [
            [bytes(n - first for n in run).decode(errors="replace") for raw, run in runs if raw]
            for runs in rows
        ]

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False).replace(_HIDDEN, "")

    def vocabulary(self) -> tuple[list[str | None], int | None, int | None]:
        ids = {name.removesuffix(_HIDDEN): n for name, n in self._tokenizer.get_vocab().items()}
        names: list[str | None] = [None] * (max(ids.values()) + 1)
        for name, n in ids.items():
            names[n] = name
        end = next((ids[name] for name in _END_NAMES if name in ids), None)
        return names, end, ids.get(self._unknown_name, self._unknown_id)

    @cached_property
    def _with_bytes(self) -> tuple[Any, int]:
        """Return a variant that spells unknown text in bytes, and the id of the first byte.

        The library has no other way to report which text was unknown.
        """
        settings = _settings(self._file, self._hides_special)
        model, pieces = settings["model"], settings["model"]["vocab"]
        first, lowest = len(pieces), min(score for _, score in pieces)
        pieces += [[f"<0x{byte:02X}>", lowest] for byte in range(256)]
        for token in settings.get("added_tokens", []):
            token["id"] += 256 if token["id"] >= first else 0
        model["byte_fallback"] = True
        return self._load(settings), first

    def _load(self, settings: dict[str, Any]) -> Any:
        tokenizer = library("tokenizers").Tokenizer.from_str(json.dumps(settings))
        if not self._is_version_0:
            return tokenizer.compile()
        # From version 1.0 on, this is an argument.
        tokenizer.encode_special_tokens = self._hides_special
        return tokenizer

    def _encode(self, tokenizer: Any, lines: list[str]) -> list[list[int]]:
        options = {} if self._is_version_0 else {"encode_special_tokens": self._hides_special}
        try:
            encodings = tokenizer.encode_batch(lines, add_special_tokens=False, **options)
        except Exception as error:  # The library raises a bare Exception.
            raise InputError(f"The tokenizer fails ({error!s:.200}); use another.") from None
        return [encoding.ids for encoding in encodings]


def _settings(file: bytes, hide_special: bool) -> dict[str, Any]:
    """Parse a `tokenizer.json`, and turn off padding, truncation, added tokens and dropout."""
    settings = json.loads(file) | {"padding": None, "truncation": None, "post_processor": None}
    model = settings["model"]
    if model.get("dropout"):
        model["dropout"] = None
    if "merges" in model or not hide_special:
        return settings
    # Every model but BPE would find a special token in the text, as an entry of its vocabulary.
    special = [token for token in settings.get("added_tokens", []) if token.get("special")]
    hidden = {token["content"]: token["content"] + _HIDDEN for token in special}
    hidden.pop(model.get("unk_token"), None)
    for token in special:
        token["content"] = hidden.get(token["content"], token["content"])
    entries = model["vocab"]
    pairs = entries.items() if isinstance(entries, dict) else entries
    model["vocab"] = type(entries)((hidden.get(name, name), value) for name, value in pairs)
    return settings


class SentencePiece:
    """The engine for the content of a SentencePiece `.model` file."""

    peak_bytes = 60

    def __init__(self, file: bytes, documents: bool) -> None:
        del documents  # The library never finds a control token, such as </s>, in a text.
        self._processor = library("sentencepiece").SentencePieceProcessor(model_proto=file)

    def encode(self, lines: list[str]) -> list[list[int]]:
        return self._processor.encode(lines, num_threads=1) if lines else []

    def unknown_pieces(self, lines: list[str]) -> list[list[str]]:
        processor = self._processor
        rows = (processor.encode(line, out_type=str) for line in lines)
        unknown = processor.unk_id()
        return [[piece for piece in row if processor.piece_to_id(piece) == unknown] for row in rows]

    def decode(self, ids: list[int]) -> str:
        return self._processor.decode(ids)

    def vocabulary(self) -> tuple[list[str | None], int | None, int | None]:
        processor: Any = self._processor
        names = processor.id_to_piece(list(range(processor.get_piece_size())))
        return names, processor.eos_id() if processor.eos_id() >= 0 else None, processor.unk_id()


ENGINES: dict[str, Callable[[bytes, bool], Engine]] = {
    "huggingface": HuggingFace,
    "sentencepiece": SentencePiece,
}
