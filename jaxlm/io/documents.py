"""The documents that the reader yields, and their decoding into UTF-8 lines that end with LF."""

import codecs
import io
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxlm import errors
from jaxlm.errors import InputError
from jaxlm.io.sources import BOMS, Source, preview, split_bom

_PRINTABLE = bytes([*b"\t\n\v\f\r\x1b", *range(32, 256)])
# Files that were joined with `cat` keep their byte order marks.
_LINE_BOMS = re.compile(b"\n(?:%b)+" % codecs.BOM_UTF8)
_UNDECODED_LINE = re.compile("^[^\n\udc80-\udcff]*+[\udc80-\udcff].*", re.MULTILINE)
_UNDECODABLE = "not valid in its encoding (`encoding` names another one)"
_RAW_BYTES = 'To model raw bytes, train with `unit="byte"`.'
_READ_BYTES = 1 << 24
_CR = ord("\r")  # `in` finds an integer in short bytes several times faster than it finds bytes.


@dataclass
class Rejects:
    """Refuses bad lines and records, or with `skip` counts them for a later warning."""

    skip: bool = False
    # The number of skipped items, a description of the first, and whether it is a line or a record.
    count: int = 0
    first: str = ""
    noun: str = "record"
    # The number of lines that were kept despite a misplaced <s> or </s>, and where the first is.
    marked: int = 0
    first_marked: str = ""

    def add(self, where: str, cause: str, remedy: str = "Fix it", noun: str = "record") -> None:
        if not self.skip:
            raise InputError(f"{where}: {cause}. {remedy}, or pass `skip_bad=True`.")
        if not self.count:
            self.first, self.noun = f"{where}: {cause}", noun
        self.count += 1

    def add_marked(self, where: str, count: int) -> None:
        self.marked, self.first_marked = self.marked + count, self.first_marked or where

    def report(self) -> None:
        """Warn about everything that was counted since the last report."""
        if self.count:
            noun = self.noun if self.count == 1 else f"{self.noun}s"
            warnings.warn(f"Skipped {self.count:,} bad {noun}, from {self.first}.", stacklevel=3)
        if self.marked:
            more = f", as in {self.marked - 1:,} more" if self.marked > 1 else ""
            message = f"{self.first_marked}: a misplaced <s> or </s> is read as an unknown word"
            warnings.warn(f"{message}{more}.", stacklevel=3)
        self.count, self.first, self.marked, self.first_marked = 0, "", 0, ""


class Row(NamedTuple):
    """A record of a table."""

    # The line on which the record starts, or its row number in Parquet.
    place: int
    fields: dict[str, Any]
    # Roughly how many bytes the fields take.
    size: int
    # The record as it was written, if the table is JSON Lines.
    line: str | None = None


class Records(NamedTuple):
    """The records of a table in a document's data. Each record's text ends with LF."""

    # The byte offset at which each record ends.
    ends: Int[np.ndarray, " records"]
    # The number of each record in its file, and what that number counts, such as "line" or "row".
    places: list[int]
    noun: str
    # The size of each record without an LF that was added to it. None means that none was added.
    sizes: Int[np.ndarray, " records"] | None = None


class Document(NamedTuple):
    """A file, or some whole lines or records of one. The tokenizer decodes it if its unit needs."""

    name: str
    data: bytes
    encoding: str | None
    # The folder through which the file was found, if the user did not name the file itself.
    folder: str | None = None
    first_line: int = 1
    # The layout of a table's records in `data`, and all their fields if the reader kept them.
    records: Records | None = None
    rows: list[Row] | None = None
    # The array, if the file holds ids instead of text.
    ids: np.ndarray | None = None
    # Where bad lines and records are counted. If this is None, they are errors.
    rejects: Rejects | None = None
    # Training refuses a misplaced <s> or </s>, whereas scoring reads it as an unknown word.
    for_training: bool = False

    @property
    def skips_bad(self) -> bool:
        return self.rejects is not None and self.rejects.skip

    @property
    def origin(self) -> str:
        """The file or folder as the user named it."""
        return self.folder or self.name

    @property
    def continues(self) -> bool:
        """Whether this continues the previous document, so that no padding separates them."""
        return self.first_line > 1

    @property
    def starts_file(self) -> bool:
        """Whether this is plain text from the start of a file, where a byte order mark may be."""
        return self.first_line == 1 and not self.records

    def first_lines(self, raw: bool = False) -> Int[np.ndarray, " records"]:
        """Return the index of each record's first line. With `raw`, only LF ends a line."""
        assert self.records
        codes = np.frombuffer(self.data, np.uint8)
        ends = codes == ord("\n")
        if not raw and b"\r" in self.data:
            ends[:-1] |= (codes[:-1] == ord("\r")) & ~ends[1:]
        return np.searchsorted(np.flatnonzero(ends), np.append(np.int64(0), self.records.ends)[:-1])


def join_records(
    name: str, texts: list[bytes], places: list[int], noun: str, rejects: Rejects
) -> Document:
    """Make a document of records, and end the text of each with LF if it has none."""
    ended = [text if text.endswith(b"\n") else text + b"\n" for text in texts]
    ends = np.fromiter(accumulate(map(len, ended)), np.int64)
    records = Records(ends, places, noun, np.fromiter(map(len, texts), np.int64))
    return Document(name, b"".join(ended), "utf-8", records=records, rejects=rejects)


def as_record(document: Document) -> Document:
    """Make one record of a whole file of plain text, for a tokenizer that encodes files whole.

    The text is what Python's `open` reads, without a byte order mark at its start and without the
    lines that are skipped as bad. Tables and arrays are returned as they are.
    """
    if document.records or document.ids is not None:
        return document
    check_whole_size(len(document.data), document.name)
    data = _as_utf8(document)
    if skip_undecodable(document):
        text = data.decode(errors="surrogateescape")
        data = re.sub(f"(?m){_UNDECODED_LINE.pattern}\n?", "", text).encode()
    record = join_records(document.name, [data], [1], "line", document.rejects or Rejects())
    return record._replace(folder=document.folder)


def record_texts(document: Document) -> list[str]:
    """Return the exact text of each record. A whole file of plain text is one record."""
    document = as_record(document)
    data, records = raw_bytes(document), document.records
    assert records
    starts = np.append(0, records.ends)[:-1]
    stops = records.ends if records.sizes is None else starts + records.sizes
    try:
        data.decode()
    except UnicodeDecodeError as error:  # Only a caller's string can get here, with surrogates.
        place = records.places[records.ends.searchsorted(error.start, "right")]
        raise InputError(
            f"{document.name}, {records.noun} {place}: a lone surrogate; remove it."
        ) from None
    return [data[a:b].decode() for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]


def check_whole_size(size: int, name: str) -> None:
    """Refuse a file that is too long to be one record."""
    if size > errors.MAX_LINE_BYTES:
        raise InputError(
            f"{name} is longer than the limit of {errors.MAX_LINE_BYTES >> 20} MiB for a document "
            "that is encoded whole. Divide it into several files, or into the records of a table."
        )


def report_skipped(documents: Iterable[Document]) -> None:
    for document in documents:
        if document.rejects:
            document.rejects.report()


class Block(NamedTuple):
    """Whole lines, each ending with LF."""

    data: bytes
    first_line: int


def decode(document: Document) -> bytes:
    """Return a document as UTF-8 without byte order marks, in which LF ends every line.

    If the document skips bad lines, the lines that cannot be decoded are left blank.
    """
    data = document.data
    if document.encoding == "utf-8" and data.isascii() and _CR not in data:
        return end_last_line(data)
    data = _document_as_utf8(document)
    if document.skips_bad and not data.isascii():
        return _UNDECODED_LINE.sub("", data.decode(errors="surrogateescape")).encode()
    return data


def decode_lines(document: Document) -> list[str]:
    """Return a document's lines. Those that are skipped as bad are counted, and left blank."""
    skip_undecodable(document)
    return decode(document).decode().split("\n")[:-1]


def skip_undecodable(document: Document) -> list[int]:
    """Count the lines that `decode` leaves blank as skipped, and return their indices."""
    if not (document.rejects and document.skips_bad) or document.records:
        return []
    data = _document_as_utf8(document)
    text = "" if data.isascii() else data.decode(errors="surrogateescape")
    lines, line, start = [], 0, 0
    for match in _UNDECODED_LINE.finditer(text):
        line, start = line + text.count("\n", start, match.start()), match.start()
        where = f"{document.name}, line {document.first_line + line}"
        document.rejects.add(where, _UNDECODABLE, noun="line")
        lines.append(line)
    return lines


def blocks(
    source: Source,
    encoding: str | None,
    size: int,
    raw: bool = False,
    line: int = 1,
    lenient: bool = False,
) -> Iterator[Block]:
    """Yield blocks of about `size` bytes in the form that `decode` returns, or unchanged if `raw`.

    UTF-8 input is not validated, so that the caller can reject single lines. If `lenient`, bytes
    that another encoding cannot decode are passed on as invalid UTF-8 too. A source that starts
    at a `line` after the first must be UTF-8.
    """
    parts = source.parts(min(size, errors.MAX_LINE_BYTES))
    if line == 1 and not raw:
        first, encoding = split_bom(next(parts, b""), encoding)
        parts = chain([first], parts)
        if encoding and encoding != "utf-8":
            parts = _transcode(parts, encoding, lenient)
    pending: list[bytes | memoryview] = []
    pending_size = 0
    try:
        for part in parts if raw else _with_line_feeds(parts):
            stop = part.rfind(b"\n") + 1
            length = pending_size + (part.find(b"\n") if stop else len(part))
            errors.check_line(length, source.name, line)
            if stop:
                data = b"".join([*pending, memoryview(part)[:stop]])
                yield Block(data if raw else _without_boms(data), line)
                line += _count_line_feeds(data)
                pending, pending_size = [], 0
            else:  # Processing a long line takes several times its size.
                source.require(8 * pending_size)
            pending.append(part[stop:])
            pending_size += len(part) - stop
    except UnicodeError:
        raise _undecodable(source.name, line, encoding) from None
    if rest := b"".join(pending):
        yield Block(rest + b"\n" if raw else _without_boms(rest + b"\n"), line)


class Lines(Iterator[str]):
    """The lines of a table. Invalid bytes become surrogates, so that only their record is bad."""

    def __init__(self, source: Source, encoding: str | None, size: int, lenient: bool) -> None:
        self._source, self._blocks = source, self._read(source, encoding, size, lenient)
        self._waiting: list[str] = []  # The next line is the last.

    def __next__(self) -> str:
        if not self._waiting:
            text = next(self._blocks).data.decode(errors="surrogateescape")
            self._waiting = text.split("\n")[-2::-1]
        return self._waiting.pop()

    def put_back(self, lines: list[str]) -> None:
        self._waiting += reversed(lines)

    def is_paused(self) -> bool:
        """Return whether every line that has arrived was read, so that the next one would wait."""
        return self._source.paused and not self._waiting

    def awaits_answer(self) -> bool:
        """Return whether the writer may be waiting. One that paused inside a line is only slow."""
        return self.is_paused() and not self._source.mid_line

    @staticmethod
    def _read(source: Source, encoding: str | None, size: int, lenient: bool) -> Iterator[Block]:
        if encoding is None:
            check_looks_like_text(source.name, source.head)
        yield from blocks(source, encoding, size, lenient=lenient)


def read_whole(source: Source) -> bytes:
    """Return all the bytes of a text, but stop reading at a line that is over the limit."""
    if source.path:
        if (size := source.size) <= errors.MAX_LINE_BYTES:
            return source.whole()
        source.require(size)
    data, pending_size = io.BytesIO(), 0
    for part in source.parts(min(_READ_BYTES, errors.MAX_LINE_BYTES)):
        source.require(len(part))
        ends = [n for end in b"\n\r" for n in (part.find(end), part.rfind(end)) if n >= 0]
        if (length := pending_size + min(ends, default=len(part))) > errors.MAX_LINE_BYTES:
            errors.check_line(length, source.name, 1 + count_lines([data.getvalue()]))
        pending_size = len(part) - max(ends) - 1 if ends else length
        data.write(part)
    return data.getvalue()


def read_record(source: Source) -> bytes:
    """Return all the bytes of a text that is one record, but stop reading if it is too long."""
    if source.path:
        check_whole_size(source.size, source.name)
        return source.whole()
    data = io.BytesIO()
    for part in source.parts(_READ_BYTES):
        data.write(part)
        check_whole_size(data.tell(), source.name)
    return data.getvalue()


def raw_bytes(document: Document) -> bytes:
    """Return a document's bytes as they were read, and refuse a document of ids."""
    if document.ids is not None:
        raise not_text(document.name)
    return document.data


def not_text(name: str) -> InputError:
    return InputError(f"{name} holds ids, where text is needed; give text alone.")


def count_lines(parts: Iterable[bytes]) -> int:
    """Count the line ends in consecutive parts of UTF-8 text."""
    return sum(map(_count_line_feeds, _with_line_feeds(parts)))


def end_last_line(data: bytes) -> bytes:
    return data + b"\n" if data and not data.endswith(b"\n") else data


def check_encoding(encoding: str | None) -> None:
    try:
        b"\0\0\0\0".decode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise InputError(
            f"{encoding!r} is not a text encoding; give one such as utf-8, utf-16 or cp1252."
        ) from None


def check_looks_like_text(name: str, data: bytes) -> None:
    """Refuse binary data and unmarked UTF-16, which can both be valid UTF-8 by accident."""
    head = data[:8192]
    controls = head.translate(None, _PRINTABLE)
    if not controls or head.startswith(tuple(BOMS)):
        return
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) >= max(8, 0.45 * len(head)) and min(even, odd) <= 0.05 * len(head):
        raise InputError(
            f"{name}, line 1: every other byte is NUL, as in UTF-16 without a byte order mark. "
            f'Pass `encoding="utf-16-{"le" if odd > even else "be"}"`.'
        )
    if len(controls) - even - odd + head.count(b"\0\0") > 3 + 0.03 * len(head):
        raise InputError(
            f"{name} looks like a binary file, not text. Unpack it if it is an archive. If it is "
            f"text, name its encoding with `encoding`. {_RAW_BYTES}"
        )


def _document_as_utf8(document: Document) -> bytes:
    """Do what `decode` does, but leave a skipped line as invalid UTF-8 and not blank."""
    data = end_last_line(_as_utf8(document))
    return _without_boms(data) if document.starts_file else data


def _as_utf8(document: Document) -> bytes:
    """Convert a document's encoding to UTF-8, and its line breaks to LF."""
    name, data, encoding = document.name, raw_bytes(document), document.encoding
    if document.starts_file:
        data, encoding = split_bom(data, encoding)
    if encoding is None:
        check_looks_like_text(name, data)
    try:
        if encoding and encoding != "utf-8":
            text = data.decode(encoding, "replace" if document.skips_bad else "strict")
            data = _encode(text, document.skips_bad)
        elif not (document.skips_bad or data.isascii()):
            data.decode()
    except UnicodeError as error:
        before = data[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        line = document.first_line + preview(before, encoding).count("\n")
        raise _undecodable(name, line, encoding) from None
    return _line_feeds(data)


def _transcode(parts: Iterable[bytes], encoding: str, lenient: bool) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(parts, encoding, "replace" if lenient else "strict"):
            yield _encode(text, lenient)
    except UnicodeDecodeError as error:
        # The valid text goes first, so that the caller's line count reaches the invalid byte.
        yield error.object[: error.start].decode(encoding, "replace").encode()
        raise


def _encode(text: str, lenient: bool) -> bytes:
    """Encode as UTF-8. If `lenient`, each replacement character becomes the invalid byte FF."""
    return text.encode().replace("\ufffd".encode(), b"\xff") if lenient else text.encode()


def _without_boms(lines: bytes) -> bytes:
    if 0xEF not in lines or codecs.BOM_UTF8 not in lines:  # One byte is much faster to find.
        return lines
    return _LINE_BOMS.sub(b"\n", b"\n" + lines)[1:]


def _with_line_feeds(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Turn CR and CRLF into LF, even where a CRLF is split between two parts."""
    after_return = False
    for part in filter(None, parts):
        yield _line_feeds(part.removeprefix(b"\n") if after_return else part)
        after_return = part.endswith(b"\r")


def _line_feeds(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if _CR in data else data


def _count_line_feeds(data: bytes) -> int:
    if len(data) < 4096:  # NumPy counts faster, but takes longer to start.
        return data.count(b"\n")
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def _undecodable(name: str, line: int, encoding: str | None) -> InputError:
    return InputError(
        f"{name}, line {line}: not valid {(encoding or 'utf-8').upper()}. If it has another "
        "encoding, name that with `encoding` (cp1252, for example). To skip such lines, pass "
        f"`skip_bad=True`. {_RAW_BYTES}"
    )
