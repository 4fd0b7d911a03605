"""Where text comes from: files, folders, tables, standard input and Python strings."""

import codecs
import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxlm.errors import InputError, check_choice
from jaxlm.text import decoding, formats, tables
from jaxlm.text.arrays import load_array
from jaxlm.text.documents import Document, Records, Rejects
from jaxlm.text.sources import files_of, open_source
from jaxlm.text.spans import Span
from jaxlm.text.tables import File, Row

# What a part holds. Rows count for more than their text, because each is a Python object.
_PART_BYTES = 1 << 22
_ROW_BYTES = 128


@dataclass(frozen=True)
class Text:
    """One or more documents, one sentence a line, as `read_text` and `split_text` return them."""

    _documents: tuple[Document, ...] = dataclasses.field(repr=False)

    def lines(self) -> list[str]:
        """Every line, decoded and without its end."""
        decoded = (decoding.decode(document).decode() for document in self._documents)
        return [line for text in decoded for line in text.split("\n")[:-1]]

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(document.origin for document in self._documents))


# A `str` is always the text itself, never a file's name. An iterable holds one line an item.
TextLike = Text | Path | str | bytes | Iterable[str] | np.ndarray


class Part(NamedTuple):
    """Some of a file. If that is a table, `rows` are the records whose text the document holds."""

    document: Document
    rows: list[Row] | None = None


def read_text(
    *paths: str | os.PathLike[str],
    encoding: str | None = None,
    field: str | None = None,
    format: str | None = None,
    skip_bad: bool = False,
) -> Text:
    """Read files and folders, compressed or not, with `-` for standard input.

    A byte order mark selects the encoding. Without one it is `encoding`, by default UTF-8. Of a
    table, the `field` of each record is read. A `.npy` file is mapped, and taken as ids.
    """
    rejects = Rejects(skip_bad)
    found: list[Document] = []
    for file, folder in _open(paths, encoding, field, format, rejects):
        if file.format in formats.TABLES:
            some = []
            for part in _record_parts(file, keep_rows=False):
                some.append(part.document)
                file.source.require(2 * _PART_BYTES * (len(some) > 1))
        else:
            some = [_whole(file)]
        found += [document._replace(folder=folder) for document in some]
    rejects.report()
    return Text(tuple(found))


def read_parts(
    path: str,
    encoding: str | None,
    field: str | None,
    format: str | None,
    rejects: Rejects,
    raw: bool,
) -> Iterator[Part]:
    """`read_text` in constant memory. Plain text is left undecoded if it is wanted `raw`."""
    for file, _ in _open([path], encoding, field, format, rejects):
        source = file.source
        if file.format in formats.TABLES:
            yield from _record_parts(file, keep_rows=True)
        elif file.format == formats.IDS:
            yield Part(_whole(file))
        else:
            if encoding is None and not raw:
                decoding.check_looks_like_text(source.name, source.head)
            for data, line in decoding.blocks(source, encoding, _PART_BYTES, raw):
                yield Part(Document(source.name, data, "utf-8", first_line=line))


def documents_of(
    file: File, span: Span, size: int, raw: bool, beside: str | None
) -> Iterator[Document]:
    """What `read_text` makes of a file, but plain text of more than `size` bytes comes in parts."""
    source, whole = file.source, span == Span(span.file)
    if file.format in formats.TABLES:
        yield from (part.document for part in _record_parts(file, keep_rows=False))
    elif file.format == formats.IDS:
        yield Document(source.name, b"", None, ids=load_array(source, beside, size))
    elif whole and source.path and os.path.getsize(source.path) <= size:
        yield _whole(file)
    else:
        if file.encoding is None and not raw:
            decoding.check_looks_like_text(source.name, source.head)
        if not whole:
            source.narrow(span.start, span.stop)
        size = min(size // 4, _PART_BYTES)
        blocks = decoding.blocks(source, file.encoding, size, raw, span.first_line)
        for data, line in chain([next(blocks, decoding.Block(b"", span.first_line))], blocks):
            # Decoding takes a mark off a first part, and this one has lost its own.
            mark = codecs.BOM_UTF8 if line == 1 and not raw else b""
            yield Document(source.name, mark + data, "utf-8", first_line=line)


def check_options(encoding: str | None, format: str | None) -> None:
    decoding.check_encoding(encoding)
    if format is not None:
        check_choice("The format", format, formats.FORMATS)


@contextlib.contextmanager
def open_file(
    path: str,
    folder: str | None,
    encoding: str | None,
    field: str | None,
    format: str | None,
    rejects: Rejects,
) -> Iterator[File | None]:
    """With a field, a folder's plain text is taken for its README or licence, and is `None`."""
    with open_source(path) as source:
        guess = field is not None and folder is None
        found = format or formats.detect(source, encoding, field, guess)
        passed = field is not None and found == "text" and folder and not format
        yield None if passed else File(source, found, field, encoding, rejects)


def warn_of_plain_text(name: str) -> None:
    warnings.warn(f"{name} is plain text, so has no --field.", stacklevel=4)


def report_passed(named: str, inside: list[str], passed: list[str]) -> None:
    if passed == inside:
        raise InputError(f"Found no table in {named}; leave out --field, or name the --format.")
    if passed:
        message = f"Passed over what is not a table in {named}: {', '.join(passed):.200}."
        warnings.warn(message, stacklevel=4)


def as_text(text: TextLike) -> Text:
    if isinstance(text, Text):
        return text
    if isinstance(text, Path):
        return read_text(text)
    if isinstance(text, bytes):
        return Text((Document("the text", text, None),))
    if isinstance(text, np.ndarray) and text.dtype.kind in "iu":
        return Text((Document("the array", b"", None, ids=text),))
    string = text if isinstance(text, str) else _join(text)
    try:
        data = string.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        line = string.count("\n", 0, error.start) + 1
        raise InputError(f"The text, line {line}: a lone surrogate; remove it.") from None
    return Text((Document("the text", data, "utf-8"),))


def documents(text: TextLike) -> tuple[Document, ...]:
    return as_text(text)._documents


def _open(
    paths: Iterable[str | os.PathLike[str]],
    encoding: str | None,
    field: str | None,
    format: str | None,
    rejects: Rejects,
) -> Iterator[tuple[File, str | None]]:
    """Each file in turn with its format, and the folder that was named for it."""
    check_options(encoding, format)
    for named in (os.fspath(path) for path in paths):
        inside, passed = files_of(named), []
        for path in inside:
            folder = None if path == named else named
            with open_file(path, folder, encoding, field, format, rejects) as file:
                if file is None:
                    passed.append(path)
                    continue
                if file.lacks_field:
                    warn_of_plain_text(file.source.name)
                yield file, folder
        report_passed(named, inside, passed)


def _whole(file: File) -> Document:
    if file.format == formats.IDS:
        return Document(file.source.name, b"", None, ids=load_array(file.source))
    return Document(file.source.name, file.source.whole(), file.encoding)


def _record_parts(table: File, keep_rows: bool) -> Iterator[Part]:
    """At least one, though it be empty."""

    def part(records: list[tuple[Row, bytes]]) -> Part:
        texts = [text if text.endswith(b"\n") else text + b"\n" for _, text in records]
        ends = np.cumsum([len(text) for text in texts], dtype=np.int64)
        layout = Records(ends, [row.place for row, _ in records], table.noun, table.rejects)
        document = Document(table.source.name, b"".join(texts), "utf-8", records=layout)
        return Part(document, [row for row, _ in records] if keep_rows else None)

    size = 0
    waiting: list[tuple[Row, bytes]] = []
    for row, text in tables.records(table, keep_rows):
        if size >= _PART_BYTES:
            yield part(waiting)
            waiting, size = [], 0
        waiting.append((row, text))
        size += row.size + _ROW_BYTES
    yield part(waiting)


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
