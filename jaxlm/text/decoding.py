"""Bytes to clean UTF-8 lines: a whole document, or a source block by block."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxlm.errors import InputError
from jaxlm.text.documents import Document
from jaxlm.text.sources import Source

# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x1a\x1c-\x1f]")


class Block(NamedTuple):
    """Whole lines, each ending with LF."""

    data: bytes
    first_line: int


def decode(document: Document) -> bytes:
    """UTF-8 without a byte order mark, in which LF ends every line."""
    name, data, encoding = document.name, raw_bytes(document), document.encoding
    if document.first_line == 1 and not document.records:
        data, encoding = _unmarked(data, encoding)
    if encoding is None:
        check_looks_like_text(name, data)
    encoding = encoding or "utf-8"
    try:
        if encoding != "utf-8" or not data.isascii():
            data = data.decode(encoding).encode()
    except UnicodeError as error:
        raise _undecodable(name, document.first_line, data, error, encoding) from None
    return end_last_line(_unify_line_ends(data))


def raw_bytes(document: Document) -> bytes:
    if document.ids is not None:
        raise not_text(document.name)
    return document.data


def not_text(name: str) -> InputError:
    return InputError(f"{name} holds ids, where text is needed; give text alone.")


def blocks(
    source: Source, encoding: str | None, size: int, raw: bool = False, line: int = 1
) -> Iterator[Block]:
    """About `size` bytes at a time, as `decode` gives them unless they are wanted `raw`.

    What should be UTF-8 already is passed on unchecked, for the caller to judge line by line.
    A source that starts at a later `line` is taken for UTF-8, and has no mark.
    """
    parts = source.parts(size)
    if not raw:
        parts = _unified(_as_utf8(source.name, parts, encoding) if line == 1 else parts)
    waiting: list[bytes | memoryview] = []
    for part in parts:
        if stop := part.rfind(b"\n") + 1:
            data = b"".join([*waiting, memoryview(part)[:stop]])
            yield Block(data, line)
            line += _line_feeds(data)
            waiting = []
        else:  # a line can be as long as it likes, and working on it takes several times that
            source.require(8 * sum(map(len, waiting)))
        waiting.append(part[stop:])
    if rest := b"".join(waiting):
        yield Block(rest + b"\n", line)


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


def _unmarked(data: bytes, encoding: str | None) -> tuple[bytes, str | None]:
    mark = next(filter(data.startswith, _MARKS), None)
    if mark:
        return data[len(mark) :], _MARKS[mark]
    name = encoding and codecs.lookup(encoding).name
    if name in ("utf-16", "utf-32"):
        return data, f"{name}-le"  # piece by piece, these two insist on a mark
    return data, "utf-8" if name in ("utf-8", "utf-8-sig") else encoding


def _as_utf8(name: str, parts: Iterator[bytes], encoding: str | None) -> Iterator[bytes]:
    part, encoding = _unmarked(next(parts, b""), encoding)
    if encoding is None or encoding == "utf-8":
        yield part
        yield from parts
        return
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    while True:
        following, unread = next(parts, b""), decoder.getstate()[0]
        try:
            data = decoder.decode(part, final=not following).encode()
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
        "--encoding (cp1252, for example), or train on raw bytes with --unit byte."
    )
