"""Read documents from files, folders, tables, standard input and Python strings."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxlm.errors import InputError, check_choice
from jaxlm.io import encodings, formats, rows
from jaxlm.io.arrays import load_array
from jaxlm.io.documents import Document, Records, Rejects, report_skipped
from jaxlm.io.formats import files_of
from jaxlm.io.rows import File, Row
from jaxlm.io.shards import ByteRange as Span
from jaxlm.io.sources import inner_suffix, open_source

# Where text comes from: files, folders, tables, standard input and Python strings.

# What a part holds. Rows count for more than their text, because each is a Python object.
_PART_BYTES = 1 << 22
_ROW_BYTES = 128
_LONGEST_PATH = 4096


@dataclass(frozen=True)
class Text:
    """One or more documents, one sentence a line, as `read_text` and `split_text` return them."""

    _documents: tuple[Document, ...] = dataclasses.field(repr=False)

    def lines(self) -> list[str]:
        """Every line, decoded and without its end. A line that is skipped as bad is blank."""
        for document in self._documents:
            encodings.skip_undecodable(document)
        report_skipped(self._documents)
        decoded = (encodings.decode(document).decode() for document in self._documents)
        return [line for text in decoded for line in text.split("\n")[:-1]]

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(document.origin for document in self._documents))


# A `str` is the text itself, and is refused if it names a file. An iterable has one line an item.
TextLike = Text | os.PathLike[str] | str | bytes | Iterable[str] | np.ndarray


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
    table, the `field` of each record is read. A `.npy` file is mapped, and taken as ids. With
    `skip_bad`, bad lines and records are left out and counted in a warning.
    """
    rejects = Rejects(skip_bad)
    found: list[Document] = []
    for file, folder in _open(paths, encoding, field, format, rejects):
        if file.is_table:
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
        if file.is_table:
            yield from _record_parts(file, keep_rows=True)
        elif file.format == formats.IDS:
            yield Part(_whole(file))
        else:
            yield from map(Part, _line_parts(file, Span(0), _PART_BYTES, raw))


def documents_of(
    file: File, span: Span, size: int, raw: bool, beside: str | None
) -> Iterator[Document]:
    """What `read_text` makes of a file, but plain text of more than `size` bytes comes in parts."""
    source, whole = file.source, span == Span(span.file)
    if file.is_table:
        yield from (part.document for part in _record_parts(file, keep_rows=False))
    elif file.format == formats.IDS:
        yield Document(source.name, b"", None, ids=load_array(source, beside, size))
    elif whole and source.path and os.path.getsize(source.path) <= size:
        yield _whole(file)
    else:
        parts = _line_parts(file, span, min(size // 4, _PART_BYTES), raw)
        yield next(parts, Document(source.name, b"", "utf-8", first_line=span.first_line))
        yield from parts


def check_options(encoding: str | None, format: str | None) -> None:
    encodings.check_encoding(encoding)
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
    """With a field, a file is a table. Plain text may still accompany one, as a `.txt` file or as
    a folder's README. The latter is not part of the corpus, and is `None`.
    """
    with open_source(path) as source:
        found = format or formats.detect(source, encoding, field)
        if field is not None and found == "text" and not format:
            may_be_text = folder or inner_suffix(path) == ".txt"
            if not may_be_text or rows.has_columns(source, encoding, field, bool(folder)):
                found = formats.DELIMITED
            elif folder:
                yield None
                return
        yield File(source, found, field, encoding, rejects)


@contextlib.contextmanager
def open_table(
    path: str, encoding: str | None, field: str | None, format: str | None, rejects: Rejects
) -> Iterator[File]:
    """Open a file that must be a table, whatever its name: labelled texts, or questions."""
    check_options(encoding, format)
    with open_source(path) as source:
        found = formats.detect(source, encoding, field) if format is None else format
        if found == formats.IDS:
            raise encodings.not_text(source.name)
        found = formats.DELIMITED if found == "text" and format is None else found
        yield File(source, found, field, encoding, rejects)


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
    if isinstance(text, os.PathLike):
        return read_text(text)
    if isinstance(text, bytes):
        return Text((Document("the text", text, None, rejects=Rejects()),))
    if isinstance(text, np.ndarray) and text.dtype.kind in "iu":
        return Text((Document("the array", b"", None, ids=text),))
    if isinstance(text, str) and _names_file(text, folders="/" in text or os.sep in text):
        raise _not_text(text)
    string = text if isinstance(text, str) else _join(text)
    try:
        data = string.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        line = string.count("\n", 0, error.start) + 1
        raise InputError(f"The text, line {line}: a lone surrogate; remove it.") from None
    return Text((Document("the text", data, "utf-8", rejects=Rejects()),))


def as_corpus(text: TextLike, for_training: bool = False) -> Text:
    """`as_text` for a whole corpus, which is never a folder's name or a list of file names."""
    names = [text] if isinstance(text, str) else text if isinstance(text, list | tuple) else []
    if names and all(isinstance(name, str) and _names_file(name, folders=True) for name in names):
        raise _not_text(names[0])
    found = documents(text)
    return Text(tuple(d._replace(for_training=True) for d in found) if for_training else found)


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
    data = encodings.read_whole(file.source)
    return Document(file.source.name, data, file.encoding, rejects=file.rejects)


def _line_parts(file: File, span: Span, size: int, raw: bool) -> Iterator[Document]:
    """Yield a span of plain text, about `size` bytes at a time."""
    source, rejects = file.source, file.rejects
    if file.encoding is None and not raw:
        encodings.check_looks_like_text(source.name, source.head)
    if span != Span(span.file):
        source.narrow(span.start, span.stop)
    blocks = encodings.blocks(source, file.encoding, size, raw, span.first_line, rejects.skip)
    for data, line in blocks:
        yield Document(source.name, data, "utf-8", first_line=line, rejects=rejects)


def _record_parts(table: File, keep_rows: bool) -> Iterator[Part]:
    """At least one, though it be empty."""

    def part(records: list[tuple[Row, bytes]]) -> Part:
        texts = [text if text.endswith(b"\n") else text + b"\n" for _, text in records]
        ends = np.cumsum([len(text) for text in texts], dtype=np.int64)
        layout = Records(ends, [row.place for row, _ in records], table.noun)
        name, data = table.source.name, b"".join(texts)
        document = Document(name, data, "utf-8", records=layout, rejects=table.rejects)
        return Part(document, [row for row, _ in records] if keep_rows else None)

    size = 0
    waiting: list[tuple[Row, bytes]] = []
    for row, text in rows.records(table, keep_rows):
        if size >= _PART_BYTES:
            yield part(waiting)
            waiting, size = [], 0
        waiting.append((row, text))
        size += row.size + _ROW_BYTES
    yield part(waiting)


def _names_file(text: str, folders: bool) -> bool:
    """Punctuation such as "." or "/" does not count as the name of a folder."""
    if len(text) > _LONGEST_PATH or "\n" in text or not text.strip("./\\~"):
        return False
    return (os.path.exists if folders else os.path.isfile)(os.path.expanduser(text))


def _not_text(name: str) -> InputError:
    return InputError(
        f"{name!r} is the name of a file or folder, but a string is taken as the text itself. To "
        f"read it, pass jaxlm.read_text({name!r}). If it really is the text, end it with a line "
        f"break: {name + chr(10)!r}."
    )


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


# Strings as records, each of which may have several lines.


def as_records(texts: TextLike) -> Text:
    """`as_text`, but an item of a list may hold line breaks."""
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        return as_text(texts)
    items = list(texts)
    return records_of("the texts", items, range(1, len(items) + 1), "item", Rejects())


def records_of(
    name: str, texts: Sequence[object], places: Iterable[int], noun: str, rejects: Rejects
) -> Text:
    """An error names a text by its `noun` and its place, as in "line 3"."""
    encoded, places = [], list(places)
    for place, text in zip(places, texts, strict=True):
        where = f"{name}, {noun} {place}"
        if not isinstance(text, str):
            raise InputError(f"{where}: {type(text).__name__} is not str; give text.")
        try:
            encoded.append(text.removesuffix("\n").encode(errors="surrogateescape") + b"\n")
        except UnicodeEncodeError:
            raise InputError(f"{where}: a lone surrogate; remove it.") from None
    ends = np.cumsum([len(text) for text in encoded], dtype=np.int64)
    layout = Records(ends, places, noun) if encoded else None
    return Text((Document(name, b"".join(encoded), "utf-8", records=layout, rejects=rejects),))
