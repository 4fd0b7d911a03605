"""The two subword libraries behind one interface. Both are optional."""

import importlib
import json
from collections.abc import Callable
from functools import cached_property
from itertools import groupby
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

from jaxlm.errors import InputError

# What tokenizers call the end of a text, in order of preference.
_END_NAMES = "</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]", "[SEP]"
# No line holds a line break, so no text matches a token whose name ends with this.
_HIDDEN = "\n\ufdd0"


@runtime_checkable
class Engine(Protocol):
    def encode(self, lines: list[str]) -> list[list[int]]:
        """No token is added at either end, and the name of a special token is ordinary text."""

    def unknown_pieces(self, lines: list[str]) -> list[list[str]]:
        """The text that each unknown token of each line stands for, as SentencePiece reports it.
        A tokenizer that is not a SentencePiece model reports none.
        """

    def decode(self, ids: list[int]) -> str: ...

    def vocabulary(self) -> tuple[list[str | None], int | None, int | None]:
        """The name of each id, the id that ends a text, and the unknown id."""


def library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"This tokenizer needs a library; run: pip install {name}") from None


class HuggingFace:
    """From the content of a `tokenizer.json`."""

    def __init__(self, file: bytes) -> None:
        self._file, settings = file, _settings(file)
        self._tokenizer, model = _load(settings), settings["model"]
        self._unknown_name, self._unknown_id = model.get("unk_token"), model.get("unk_id")
        # Only a Unigram model, which is what SentencePiece's are converted to, has an `unk_id`.
        self._has_unknown_pieces = self._unknown_id is not None and not model.get("byte_fallback")

    def encode(self, lines: list[str]) -> list[list[int]]:
        return _encode(self._tokenizer, lines)

    def unknown_pieces(self, lines: list[str]) -> list[list[str]]:
        if not self._has_unknown_pieces:
            return [[] for _ in lines]
        tokenizer, first = self._with_bytes
        rows = (groupby(row, lambda n: 0 <= n - first < 256) for row in _encode(tokenizer, lines))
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
        """The library does not report what text was unknown, but this variant of the tokenizer
        spells that text in bytes. Also the id of the first byte.
        """
        settings = _settings(self._file)
        model, pieces = settings["model"], settings["model"]["vocab"]
        first, lowest = len(pieces), min(score for _, score in pieces)
        pieces += [[f"<0x{byte:02X}>", lowest] for byte in range(256)]
        for token in settings.get("added_tokens", []):
            token["id"] += 256 if token["id"] >= first else 0
        model["byte_fallback"] = True
        return _load(settings), first


def _settings(file: bytes) -> dict[str, Any]:
    """Change a `tokenizer.json` so that every line is cut whole, and in the same way each time."""
    settings = json.loads(file) | {"padding": None, "truncation": None, "post_processor": None}
    model = settings["model"]
    if model.get("dropout"):
        model["dropout"] = None
    if "merges" in model:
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


def _load(settings: dict[str, Any]) -> Any:
    tokenizer = library("tokenizers").Tokenizer.from_str(json.dumps(settings))
    if hasattr(tokenizer, "compile"):  # from version 1.0 on
        return tokenizer.compile()
    tokenizer.encode_special_tokens = True
    return tokenizer


def _encode(tokenizer: Any, lines: list[str]) -> list[list[int]]:
    # Spelling special tokens out is an attribute before version 1.0, and then an argument.
    options = {} if hasattr(tokenizer, "encode_special_tokens") else {"encode_special_tokens": True}
    try:
        encodings = tokenizer.encode_batch(lines, add_special_tokens=False, **options)
    except Exception as error:  # it raises the bare class
        raise InputError(f"The tokenizer fails ({error!s:.200}); use another.") from None
    return [encoding.ids for encoding in encodings]


class SentencePiece:
    """From the content of a `.model` file."""

    def __init__(self, file: bytes) -> None:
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


ENGINES: dict[str, Callable[[bytes], Engine]] = {
    "huggingface": HuggingFace,
    "sentencepiece": SentencePiece,
}
