"""A document's bytes to clean UTF-8 lines."""

import codecs
import re
from typing import NamedTuple

from jaxlm.errors import InputError

# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x1a\x1c-\x1f]")


class Document(NamedTuple):
    """Bytes as they were read. The unit decides later whether they are decoded."""

    name: str
    data: bytes
    encoding: str | None


def decode(document: Document) -> bytes:
    """UTF-8 without a byte order mark, in which LF ends every line."""
    name, data, encoding = document
    if mark := next(filter(data.startswith, _MARKS), None):
        data, encoding = data[len(mark) :], _MARKS[mark]
    if encoding is None:
        _check_looks_like_text(name, data[:8192])
    encoding = encoding or "utf-8"
    try:
        if encoding != "utf-8" or not data.isascii():
            data = data.decode(encoding).encode()
    except UnicodeError as error:
        before = data[: getattr(error, "start", 0)].decode(encoding, "replace")
        line = _unify_line_ends(before.encode(errors="replace")).count(b"\n") + 1
        raise InputError(
            f"{name}, line {line}: not valid {encoding.upper()}. Name the file's encoding with "
            "--encoding (cp1252, for example), or train on raw bytes with --unit byte."
        ) from None
    return end_last_line(_unify_line_ends(data))


def end_last_line(data: bytes) -> bytes:
    return data + b"\n" if data and not data.endswith(b"\n") else data


def _unify_line_ends(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def _check_looks_like_text(name: str, head: bytes) -> None:
    """Refuse what may be valid UTF-8 and would still give a model of nonsense."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) >= max(8, 0.45 * len(head)) and min(even, odd) <= 0.05 * len(head):
        raise InputError(
            f"{name}, line 1: every other byte is NUL, as in UTF-16 without a byte order mark. "
            f"Pass --encoding utf-16-{'le' if odd > even else 'be'}."
        )
    if len(_CONTROL.findall(head)) + head.count(b"\0\0") > 3 + 0.03 * len(head):
        raise InputError(
            f"{name} looks like a binary file, not text. Unpack it if it is compressed, name its "
            "encoding with --encoding, or train on raw bytes with --unit byte."
        )
