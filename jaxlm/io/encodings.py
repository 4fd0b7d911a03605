"""Bytes to clean UTF-8 lines: a whole document, or a source block by block."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxlm import errors
from jaxlm.errors import InputError
from jaxlm.io.documents import Document
from jaxlm.io.sources import Source

# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x1a\x1c-\x1f]")
# Files that were joined with `cat` keep their byte order marks.
_JOINED_MARKS = re.compile(b"\n(?:%b)+" % codecs.BOM_UTF8)
_UNDECODED_LINE = re.compile("^[^\n\udc80-\udcff]*+[\udc80-\udcff].*", re.MULTILINE)
_UNDECODABLE = "not valid in its encoding (--encoding names another one)"
_READ_BYTES = 1 << 24


class Block(NamedTuple):
    """Whole lines, each ending with LF."""

    data: bytes
    first_line: int


def decode(document: Document) -> bytes:
    """Return UTF-8 without byte order marks, in which LF ends every line.

    If the document skips bad lines, those that cannot be decoded are left blank.
    """
    data = _transcoded(document)
    if document.skips_bad and not data.isascii():
        return _UNDECODED_LINE.sub("", data.decode(errors="surrogateescape")).encode()
    return data


def skip_undecodable(document: Document) -> list[int]:
    """Count the lines that `decode` leaves blank as skipped, and return their indices."""
    if not (document.rejects and document.skips_bad) or document.records:
        return []
    data = _transcoded(document)
    text = "" if data.isascii() else data.decode(errors="surrogateescape")
    lines, line, start = [], 0, 0
    for match in _UNDECODED_LINE.finditer(text):
        line, start = line + text.count("\n", start, match.start()), match.start()
        where = f"{document.name}, line {document.first_line + line}"
        document.rejects.add(where, _UNDECODABLE, noun="line")
        lines.append(line)
    return lines


def read_whole(source: Source) -> bytes:
    """Return all the bytes of a text, but stop reading at a line that is over the limit."""
    if source.path:
        if (size := os.path.getsize(source.path)) <= errors.MAX_LINE_BYTES:
            return source.whole()
        source.require(size)
    data, unended = io.BytesIO(), 0
    for part in source.parts(min(_READ_BYTES, errors.MAX_LINE_BYTES)):
        source.require(len(part))
        ends = [n for end in b"\n\r" for n in (part.find(end), part.rfind(end)) if n >= 0]
        if (length := unended + min(ends, default=len(part))) > errors.MAX_LINE_BYTES:
            errors.check_line(length, source.name, 1 + count_lines(iter([data.getvalue()])))
        unended = len(part) - max(ends) - 1 if ends else length
        data.write(part)
    return data.getvalue()


def raw_bytes(document: Document) -> bytes:
    if document.ids is not None:
        raise not_text(document.name)
    return document.data


def not_text(name: str) -> InputError:
    return InputError(f"{name} holds ids, where text is needed; give text alone.")


def blocks(
    source: Source,
    encoding: str | None,
    size: int,
    raw: bool = False,
    line: int = 1,
    lenient: bool = False,
) -> Iterator[Block]:
    """About `size` bytes at a time, as `decode` gives them unless they are wanted `raw`.

    What should be UTF-8 already is passed on unchecked, for the caller to judge line by line.
    If `lenient`, what another encoding cannot decode is passed on as invalid UTF-8 too.
    A source that starts at a later `line` is taken for UTF-8, and has no mark.
    """
    parts = source.parts(min(size, errors.MAX_LINE_BYTES))
    if not raw:
        parts = _unified(_as_utf8(source.name, parts, encoding, lenient) if line == 1 else parts)
    waiting: list[bytes | memoryview] = []
    unended = 0
    for part in parts:
        stop = part.rfind(b"\n") + 1
        errors.check_line(unended + (part.find(b"\n") if stop else len(part)), source.name, line)
        if stop:
            data = b"".join([*waiting, memoryview(part)[:stop]])
            yield Block(data if raw else _without_marks(data), line)
            line += _line_feeds(data)
            waiting, unended = [], 0
        else:  # working on a long line takes several times its size
            source.require(8 * unended)
        waiting.append(part[stop:])
        unended += len(part) - stop
    if rest := b"".join(waiting):
        yield Block(rest + b"\n" if raw else _without_marks(rest + b"\n"), line)


def count_lines(parts: Iterator[bytes]) -> int:
    """How many lines end in these parts of UTF-8."""
    return sum(map(_line_feeds, _unified(parts)))


def is_utf8(head: bytes, encoding: str | None) -> bool:
    """Whether a file that starts so is read as UTF-8."""
    return _unmarked(head, encoding)[1] in (None, "utf-8")


def preview(head: bytes, encoding: str | None) -> str:
    """The start of a file as text, whatever is wrong with it."""
    data, encoding = _unmarked(head, encoding)
    try:
        return re.sub("\r\n?", "\n", data.decode(encoding or "utf-8", "replace"))
    except UnicodeError:  # some codecs cannot replace
        return ""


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
    """Refuse what may be valid UTF-8 and would still give a model of nonsense."""
    head = data[:8192]
    if head.startswith(tuple(_MARKS)):
        return
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) >= max(8, 0.45 * len(head)) and min(even, odd) <= 0.05 * len(head):
        raise InputError(
            f"{name}, line 1: every other byte is NUL, as in UTF-16 without a byte order mark. "
            f"Pass --encoding utf-16-{'le' if odd > even else 'be'}."
        )
    if len(_CONTROL.findall(head)) + head.count(b"\0\0") > 3 + 0.03 * len(head):
        raise InputError(
            f"{name} looks like a binary file, not text. Unpack it if it is an archive, name its "
            "encoding with --encoding, or train on raw bytes with --unit byte."
        )


def _transcoded(document: Document) -> bytes:
    """`decode`, except that the lines which it would leave blank are invalid UTF-8."""
    name, data, encoding = document.name, raw_bytes(document), document.encoding
    is_whole = document.first_line == 1 and not document.records
    if is_whole:
        data, encoding = _unmarked(data, encoding)
    if encoding is None:
        check_looks_like_text(name, data)
    encoding = encoding or "utf-8"
    try:
        if encoding != "utf-8":
            text = data.decode(encoding, "replace" if document.skips_bad else "strict")
            data = _encoded(text, document.skips_bad)
        elif not (document.skips_bad or data.isascii()):
            data.decode()
    except UnicodeError as error:
        raise _undecodable(name, document.first_line, data, error, encoding) from None
    data = end_last_line(_unify_line_ends(data))
    return _without_marks(data) if is_whole else data


def _encoded(text: str, lenient: bool) -> bytes:
    """If `lenient`, the decoder's replacement characters become bytes that are not UTF-8."""
    return text.encode().replace("\ufffd".encode(), b"\xff") if lenient else text.encode()


def _without_marks(lines: bytes) -> bytes:
    if b"\xef" not in lines or codecs.BOM_UTF8 not in lines:  # one byte is much faster to find
        return lines
    return _JOINED_MARKS.sub(b"\n", b"\n" + lines)[1:]


def _unmarked(data: bytes, encoding: str | None) -> tuple[bytes, str | None]:
    mark = next(filter(data.startswith, _MARKS), None)
    if mark:
        return data[len(mark) :], _MARKS[mark]
    name = encoding and codecs.lookup(encoding).name
    if name in ("utf-16", "utf-32"):
        return data, f"{name}-le"  # piece by piece, these two insist on a mark
    return data, "utf-8" if name in ("utf-8", "utf-8-sig") else encoding


def _as_utf8(
    name: str, parts: Iterator[bytes], encoding: str | None, lenient: bool
) -> Iterator[bytes]:
    part, encoding = _unmarked(next(parts, b""), encoding)
    if encoding is None or encoding == "utf-8":
        yield part
        yield from parts
        return
    decoder, line = codecs.getincrementaldecoder(encoding)("replace" if lenient else "strict"), 1
    while True:
        following, unread = next(parts, b""), decoder.getstate()[0]
        try:
            data = _encoded(decoder.decode(part, final=not following), lenient)
        except UnicodeError as error:
            raise _undecodable(name, line, unread + part, error, encoding) from None
        yield data
        line += _line_feeds(_unify_line_ends(data))
        if data.endswith(b"\r"):  # the next part may have the other half of this line's end
            line -= (decoder.getstate()[0] + following).startswith("\n".encode(encoding))
        if not (part := following):
            return


def _unified(parts: Iterator[bytes]) -> Iterator[bytes]:
    after_return = False
    for part in filter(None, parts):
        yield _unify_line_ends(part.removeprefix(b"\n") if after_return else part)
        after_return = part.endswith(b"\r")


def _unify_line_ends(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def _line_feeds(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def _undecodable(
    name: str, first_line: int, data: bytes, error: UnicodeError, encoding: str
) -> InputError:
    line = first_line + preview(data[: getattr(error, "start", 0)], encoding).count("\n")
    return InputError(
        f"{name}, line {line}: not valid {encoding.upper()}. Name the file's encoding with "
        "--encoding (cp1252, for example), skip such lines with --skip-bad, or train on raw bytes "
        "with --unit byte."
    )
