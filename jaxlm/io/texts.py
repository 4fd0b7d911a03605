"""Make documents of the strings, lists and arrays that a caller has in memory."""

import os
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxlm.errors import InputError
from jaxlm.io.documents import Document, Rejects, join_records
from jaxlm.io.reader import Text, read_text

# A `str` is the text itself, and is refused if it names a file. An iterable has one line per item.
TextLike = Text | os.PathLike[str] | str | bytes | Iterable[str] | np.ndarray

_LONGEST_PATH = 4096


def as_text(text: TextLike, whole: bool = False) -> Text:
    """Convert any of the accepted forms of text to a `Text`.

    `whole` is for a tokenizer of whole documents: a string, or each item, then becomes a record.
    """
    if isinstance(text, Text):
        return text
    if isinstance(text, str):
        check_not_path(text)
        return records_of("the text", [text], [1], "item", Rejects()) if whole else _of_string(text)
    if isinstance(text, os.PathLike):
        return read_text(text)
    if isinstance(text, bytes):
        return Text((Document("the text", text, None, rejects=Rejects()),))
    if isinstance(text, np.ndarray) and text.dtype.kind in "iu":
        return Text((Document("the array", b"", None, ids=text),))
    return as_records(text) if whole else _of_string(_join_lines(text))


def check_not_path(text: str) -> None:
    if _is_path(text, folders="/" in text or os.sep in text):
        raise _path_is_not_text(text)


def _of_string(string: str) -> Text:
    try:
        data = string.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        line = string.count("\n", 0, error.start) + 1
        raise InputError(f"The text, line {line}: a lone surrogate; remove it.") from None
    return Text((Document("the text", data, "utf-8", rejects=Rejects()),))


def documents(text: TextLike, whole: bool = False) -> tuple[Document, ...]:
    return as_text(text, whole).documents


def as_corpus(text: TextLike, whole: bool = False) -> Text:
    """Like `as_text`, but also refuse a folder's bare name and a list of file names."""
    names = [text] if isinstance(text, str) else text if isinstance(text, list | tuple) else []
    if names and all(isinstance(name, str) and _is_path(name, folders=True) for name in names):
        raise _path_is_not_text(names[0])
    return as_text(text, whole)


def as_records(texts: TextLike) -> Text:
    """Like `as_text`, but each item of an iterable is a record, which may have several lines."""
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        return as_text(texts)
    items = list(texts)
    return records_of("the texts", items, range(1, len(items) + 1), "item", Rejects())


def as_documents(texts: Iterable[str]) -> Text:
    """Like `as_records`, but refuse anything whose rows would not be the caller's documents."""
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise InputError(
            f"`texts` is a {type(texts).__name__}; give a list with one string for each document, "
            "or use `score` for the lines or records of one text."
        )
    return as_records(texts)


def records_of(
    name: str, texts: Sequence[object], places: Iterable[int], noun: str, rejects: Rejects
) -> Text:
    """Make a record of each string. Errors locate a record by `noun` and place, as in "line 3"."""
    encoded, places = [], list(places)
    for place, text in zip(places, texts, strict=True):
        if not isinstance(text, str):
            kind = type(text).__name__
            raise InputError(f"{name}, {noun} {place}: {kind} is not str; give text.")
        try:
            encoded.append(text.encode(errors="surrogateescape"))
        except UnicodeEncodeError:
            raise InputError(f"{name}, {noun} {place}: a lone surrogate; remove it.") from None
    return Text((join_records(name, encoded, places, noun, rejects),))


def _join_lines(items: Iterable[str]) -> str:
    """Join the items, which must be one line each so that results line up with them."""
    lines = []
    for number, item in enumerate(items, 1):
        if not isinstance(item, str):
            raise InputError(
                f"Item {number} of the text is {type(item).__name__}, not str; pass lines of "
                "text, or read files with read_text."
            )
        line = item.removesuffix("\n")
        if "\n" in line or "\r" in line[:-1]:
            raise InputError(
                f"Item {number} of the text holds a line break; give one line each. To score "
                "documents of several lines, call `score_documents`."
            )
        lines.append(line + "\n")
    return "".join(lines)


def _is_path(text: str, folders: bool) -> bool:
    """Return whether a string names a file, or a folder. Mere punctuation such as "." does not."""
    if len(text) > _LONGEST_PATH or "\n" in text or not text.strip("./\\~"):
        return False
    path = os.path.expanduser(text) if text[0] == "~" else text
    try:  # Unlike `os.path.exists`, this raises and catches no error for ordinary text.
        return os.access(path, os.F_OK) and (folders or os.path.isfile(path))
    except ValueError:
        return False


def _path_is_not_text(name: str) -> InputError:
    return InputError(
        f"{name!r} is the name of a file or folder, but a string is taken as the text itself. To "
        f"read it, pass jaxlm.read_text({name!r}). If it really is the text, end it with a line "
        f"break: {name + chr(10)!r}."
    )
