"""Where text comes from: files, standard input and Python strings."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from jaxlm import memory
from jaxlm.errors import InputError
from jaxlm.text.decoding import Document, decode


@dataclass(frozen=True)
class Text:
    """One or more documents, one sentence a line, as `read_text` and `split_text` return them."""

    _documents: tuple[Document, ...] = field(repr=False)

    def lines(self) -> list[str]:
        """Every line, decoded and without its end."""
        return [line for doc in self._documents for line in decode(doc).decode().split("\n")[:-1]]

    def __str__(self) -> str:
        return ", ".join(document.name for document in self._documents)


# A `str` is always the text itself, never a file's name. An iterable holds one line an item.
TextLike = Text | Path | str | bytes | Iterable[str]


def read_text(*paths: str | os.PathLike[str], encoding: str | None = None) -> Text:
    """Read files, with `-` for standard input.

    A byte order mark selects the encoding. Without one it is `encoding`, by default UTF-8.
    """
    try:
        b"\0\0\0\0".decode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise InputError(
            f"{encoding!r} is not a text encoding; give one such as utf-8, utf-16 or cp1252."
        ) from None
    return Text(tuple(_read(os.fspath(path), encoding) for path in paths))


def as_text(text: TextLike) -> Text:
    if isinstance(text, Text):
        return text
    if isinstance(text, Path):
        return read_text(text)
    if isinstance(text, bytes):
        return Text((Document("the text", text, None),))
    string = text if isinstance(text, str) else _join(text)
    try:
        data = string.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        line = string.count("\n", 0, error.start) + 1
        raise InputError(f"The text, line {line}: a lone surrogate; remove it.") from None
    return Text((Document("the text", data, "utf-8"),))


def documents(text: TextLike) -> tuple[Document, ...]:
    return as_text(text)._documents


def _read(path: str, encoding: str | None) -> Document:
    if path == "-":
        if sys.stdin is None:
            raise InputError("Standard input is closed; give the name of a file.")
        return Document("standard input", sys.stdin.buffer.read(), encoding)
    try:
        memory.require(os.path.getsize(path), f"reading {path}", "Use a part of it.")
        return Document(path, Path(path).read_bytes(), encoding)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Give the path of a readable text file."
        ) from None


def _join(items: Iterable[str]) -> str:
    """Keep one line an item, so that results line up with the items."""
    lines = []
    for number, item in enumerate(items, 1):
        if not isinstance(item, str):
            raise InputError(
                f"Item {number} of the text is {type(item).__name__}, not str; pass lines of "
                "text, or read files with read_text."
            )
        line = item.removesuffix("\n")
        if "\n" in line or "\r" in line[:-1]:
            raise InputError(f"Item {number} of the text holds a line break; give one line each.")
        lines.append(line + "\n")
    return "".join(lines)
