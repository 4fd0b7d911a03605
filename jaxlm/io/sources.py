"""Open a file or standard input as a stream of bytes, and decompress it if necessary.

The command line imports this module to start up, so it does not load NumPy or PyArrow.
"""

import bz2
import codecs
import contextlib
import errno
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.errors import InputError
from jaxlm.runtime import memory

# UTF-32 comes first because its little-endian byte order mark starts with that of UTF-16.
BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_HEAD_BYTES = 1 << 16


class Source:
    """A stream of decompressed bytes that can be read once.

    Attributes:
        name: What messages call the source.
        head: The first bytes, which can be inspected without consuming them.
        path: The path if the source is an uncompressed regular file, which can be memory-mapped
            or read in any order.
    """

    def __init__(self, name: str, file: Any, path: str | None) -> None:
        self.name, self._file, self._compression = name, file, None
        self._stop: int | None = None
        self.head = self._read(_HEAD_BYTES)
        if found := next((c for c in _COMPRESSIONS if re.match(c.signature, self.head)), None):
            self._compression = found
            self._file = found.open(io.BufferedReader(_Replay(self.head, file)))
            self.head = self._read(_HEAD_BYTES)
        self.path = path if path and not found and os.path.isfile(path) else None

    def narrow(self, start: int, stop: int | None) -> None:
        """Limit `parts` to a byte range. The source must have a `path`."""
        self._file.seek(start)
        self._stop = stop
        self.head = self._read(_HEAD_BYTES)

    def parts(self, size: int) -> Iterator[bytes]:
        """Yield the bytes, about `size` at a time."""
        part = self.head + self._read(max(size - len(self.head), 0))
        while part:
            yield part
            part = self._read(size)

    def whole(self) -> bytes:
        if self.path:
            self.require(os.path.getsize(self.path))
            self._file.seek(0)
            return self._read(-1)
        parts = []
        for part in self.parts(1 << 24):
            parts.append(part)
            self.require(sum(map(len, parts)))  # Joining the parts copies them.
        return b"".join(parts)

    def require(self, size: int) -> None:
        """Raise an error unless `size` more bytes fit in memory."""
        if size > _HEAD_BYTES:
            memory.require(size, f"reading {self.name}", "Use a part of it.")

    def _read(self, size: int) -> bytes:
        if self._stop is not None:
            size = min(size, self._stop - self._file.tell())
        try:
            return self._file.read(size)
        except (OSError, EOFError, zlib.error, lzma.LZMAError, ValueError) as error:
            used = self._compression
            cause = f"its {used.name} data is damaged or cut short" if used else error
            raise InputError(f"Cannot read {self.name}: {cause}. Copy the file again.") from None


@contextlib.contextmanager
def open_source(path: str) -> Iterator[Source]:
    """Open a file, or standard input if `path` is "-"."""
    if path == "-":
        if sys.stdin is None:
            raise InputError("Standard input is closed; give the name of a file.")
        yield Source(name_of(path), sys.stdin.buffer, None)
        return
    with contextlib.ExitStack() as files:
        try:
            file = files.enter_context(open(path, "rb"))
        except OSError as error:
            raise unreadable(error) from None
        yield Source(path, file, path)


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def is_regular(path: str) -> bool:
    """Return whether a path names a regular file, which can be opened more than once."""
    return path != "-" and os.path.isfile(path)


def size_of(path: str) -> int:
    """Return a file's size on the disk, which is 0 for a pipe."""
    try:
        return 0 if path == "-" else os.path.getsize(path)
    except OSError as error:
        raise unreadable(error) from None


def unreadable(error: OSError) -> InputError:
    name = str(error.filename)
    if "\n" in name or error.errno == errno.ENAMETOOLONG:  # It is probably a text, and not a name.
        name = f"{name[:60]!r}{'...' if name[60:] else ''}"
    return InputError(f"Cannot read {name}: {error.strerror}. Give the path of a readable file.")


def split_bom(data: bytes, encoding: str | None) -> tuple[bytes, str | None]:
    """Remove a byte order mark, and return the rest with its encoding. The mark takes priority."""
    if bom := next(filter(data.startswith, BOMS), None):
        return data[len(bom) :], BOMS[bom]
    name = encoding and codecs.lookup(encoding).name
    if name in ("utf-16", "utf-32"):  # Their incremental decoders would insist on a mark.
        return data, f"{name}-le"
    return data, "utf-8" if name in ("utf-8", "utf-8-sig") else encoding


def preview(head: bytes, encoding: str | None) -> str:
    """Decode the start of a file for inspection, tolerating invalid bytes."""
    data, encoding = split_bom(head, encoding)
    try:
        return re.sub("\r\n?", "\n", data.decode(encoding or "utf-8", "replace"))
    except UnicodeError:  # Some codecs do not support "replace".
        return ""


class Compression(NamedTuple):
    """A compression format. It is chosen by signature for reading, and by suffix for writing.

    Every format allows concatenated streams, so a writer can compress its blocks in parallel.
    """

    name: str
    suffixes: tuple[str, ...]
    signature: bytes
    open: Callable[[Any], Any]
    compress: Callable[[Any], bytes]


_COMPRESSIONS = (
    Compression(
        "gzip", (".gz",), rb"\x1f\x8b\x08", gzip.open, lambda data: gzip.compress(data, 4, mtime=0)
    ),
    Compression(
        "bzip2",
        (".bz2",),
        rb"BZh[1-9](1AY&SY|\x17rE8P)",
        lambda file: io.BufferedReader(_Concatenated(bz2.BZ2Decompressor, file)),
        bz2.compress,
    ),
    Compression(
        "xz",
        (".xz",),
        rb"\xfd7zXZ\0",
        lambda file: io.BufferedReader(_Concatenated(lzma.LZMADecompressor, file)),
        lambda data: lzma.compress(data, preset=2),
    ),
    Compression(
        "zstd",
        (".zst", ".zstd"),
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        lambda file: _arrow().CompressedInputStream(file, "zstd"),
        lambda data: _arrow().Codec("zstd", 3).compress(data, asbytes=True),
    ),
)


def compression_for(path: str | os.PathLike[str]) -> Compression | None:
    """Return the compression that a file's name asks for."""
    return next((c for c in _COMPRESSIONS if Path(path).suffix.lower() in c.suffixes), None)


def inner_suffix(path: str | os.PathLike[str]) -> str:
    """Return a file's suffix in lower case, ignoring a compression suffix such as ".gz"."""
    return Path(Path(path).stem if compression_for(path) else path).suffix.lower()


def _arrow() -> Any:
    """Import PyArrow, because the standard library has no zstd before Python 3.14."""
    import pyarrow

    return pyarrow


class _Concatenated(io.RawIOBase):
    """Decompresses concatenated streams, which may have NUL padding between them.

    `bz2.open` and `lzma.open` would silently take a damaged later stream for the end of the file.
    """

    def __init__(self, decompressor: Callable[[], Any], file: Any) -> None:
        self._new, self._file, self._stream = decompressor, file, decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            packed = b""
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(b"\0")):
                    if not (packed := self._file.read(_HEAD_BYTES)):
                        return 0
                self._stream = self._new()
            elif self._stream.needs_input and not (packed := self._file.read(_HEAD_BYTES)):
                raise EOFError
            if data := self._stream.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)


class _Replay(io.RawIOBase):
    """A file with its first bytes put back in front, because a pipe cannot seek."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._rest.readinto(buffer)
