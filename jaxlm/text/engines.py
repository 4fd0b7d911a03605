"""The two subword libraries behind one interface. Both are optional."""

import importlib
import json
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

from jaxlm.errors import InputError

# What tokenizers call the end of a text, in order of preference.
_END_NAMES = "</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]", "[SEP]"


@runtime_checkable
class Engine(Protocol):
    def encode(self, lines: list[str], spell_special: bool = False) -> list[list[int]]:
        """No token is added at either end."""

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
        tokenizers, settings = library("tokenizers"), json.loads(file)
        # Every line is cut whole, and in the same way each time.
        settings |= {"padding": None, "truncation": None}
        self._model = settings["model"]
        if self._model.get("dropout"):
            self._model["dropout"] = None
        self._load = lambda: tokenizers.Tokenizer.from_str(json.dumps(settings))
        self._tokenizer, self._speller = self._load(), None
        self._compiled = hasattr(self._tokenizer, "compile")  # from version 1.0 on
        if self._compiled:
            self._tokenizer = self._tokenizer.compile()

    def encode(self, lines: list[str], spell_special: bool = False) -> list[list[int]]:
        tokenizer, options = self._tokenizer, {"add_special_tokens": False}
        if spell_special and self._compiled:
            options["encode_special_tokens"] = True
        elif spell_special:
            tokenizer = self._speller or self._load()
            tokenizer.encode_special_tokens, self._speller = True, tokenizer
        try:
            return [encoding.ids for encoding in tokenizer.encode_batch(lines, **options)]
        except Exception as error:  # it raises the bare class
            raise InputError(f"The tokenizer fails ({error!s:.200}); use another.") from None

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def vocabulary(self) -> tuple[list[str | None], int | None, int | None]:
        ids = self._tokenizer.get_vocab()
        names: list[str | None] = [None] * (max(ids.values()) + 1)
        for name, n in ids.items():
            names[n] = name
        end = next((ids[name] for name in _END_NAMES if name in ids), None)
        return names, end, ids.get(self._model.get("unk_token"), self._model.get("unk_id"))


class SentencePiece:
    """From the content of a `.model` file."""

    def __init__(self, file: bytes) -> None:
        self._processor = library("sentencepiece").SentencePieceProcessor(model_proto=file)

    def encode(self, lines: list[str], spell_special: bool = False) -> list[list[int]]:
        """It always spells its control tokens out."""
        return self._processor.encode(lines, num_threads=1) if lines else []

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
