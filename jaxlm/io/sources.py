"""Files, folders and standard input as streams of bytes, and their compression formats."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.errors import InputError
from jaxlm.runtime import memory

# gzip, bzip2, xz and zstd: known by their first bytes if read, and by their suffix if written.

# What a damaged or cut stream raises.
ERRORS = OSError, EOFError, zlib.error, lzma.LZMAError, ValueError
_READ_BYTES = 1 << 16


class Codec(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    signature: bytes
    reader: Callable[[Any], Any]
    # Each format allows streams to be joined, so blocks are packed apart, on all cores.
    pack: Callable[[Any], bytes]


class _Streams(io.RawIOBase):
    """Streams one after another, with any NULs between. The standard library's readers would take
    a damaged later stream for the end of the file.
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
                    if not (packed := self._file.read(_READ_BYTES)):
                        return 0
                self._stream = self._new()
            elif self._stream.needs_input and not (packed := self._file.read(_READ_BYTES)):
                raise EOFError
            if data := self._stream.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)


def _streams(decompressor: Callable[[], Any], file: Any) -> io.BufferedReader:
    return io.BufferedReader(_Streams(decompressor, file))


_CODECS = (
    Codec("gzip", (".gz",), rb"\x1f\x8b\x08", gzip.open, lambda x: gzip.compress(x, 4, mtime=0)),
    Codec(
        "bzip2",
        (".bz2",),
        rb"BZh[1-9](1AY&SY|\x17rE8P)",
        partial(_streams, bz2.BZ2Decompressor),
        bz2.compress,
    ),
    Codec(
        "xz",
        (".xz",),
        rb"\xfd7zXZ\0",
        partial(_streams, lzma.LZMADecompressor),
        lambda x: lzma.compress(x, preset=2),
    ),
    Codec(
        "zstd",
        (".zst", ".zstd"),
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        lambda file: _arrow().CompressedInputStream(file, "zstd"),
        lambda x: _arrow().Codec("zstd", 3).compress(x, asbytes=True),
    ),
)


def by_content(head: bytes) -> Codec | None:
    return next((codec for codec in _CODECS if re.match(codec.signature, head)), None)


def by_name(path: str | os.PathLike[str]) -> Codec | None:
    return next((codec for codec in _CODECS if Path(path).suffix.lower() in codec.suffixes), None)


def inner_suffix(path: str | os.PathLike[str]) -> str:
    """The suffix before that of any compression, in lower case."""
    return Path(Path(path).stem if by_name(path) else path).suffix.lower()


def _arrow() -> Any:
    """Python has no zstd of its own before 3.14. The command line's help need not wait for it."""
    import pyarrow

    return pyarrow


# Files, folders and standard input as streams of bytes, unpacked if they are compressed.

_HEAD_BYTES = 1 << 16


class Source:
    """Bytes that can be read once. Their `head` can be looked at before that."""

    def __init__(self, name: str, file: Any, path: str | None) -> None:
        self.name, self._file, self._codec = name, file, None
        self._stop: int | None = None
        self.head = self._read(_HEAD_BYTES)
        if codec := by_content(self.head):
            self._codec = codec
            self._file = codec.reader(io.BufferedReader(_Replay(self.head, file)))
            self.head = self._read(_HEAD_BYTES)
        # Where the bytes lie as they are, to be mapped or read in any order.
        self.path = path if path and not codec and os.path.isfile(path) else None

    def narrow(self, start: int, stop: int | None) -> None:
        """Have the `parts` of a source with a `path` be these bytes alone."""
        self._file.seek(start)
        self._stop = stop
        self.head = self._read(_HEAD_BYTES)

    def parts(self, size: int) -> Iterator[bytes]:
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
            self.require(sum(map(len, parts)))  # to join them
        return b"".join(parts)

    def require(self, size: int) -> None:
        if size > _HEAD_BYTES:
            memory.require(size, f"reading {self.name}", "Use a part of it.")

    def _read(self, size: int) -> bytes:
        if self._stop is not None:
            size = min(size, self._stop - self._file.tell())
        try:
            return self._file.read(size)
        except ERRORS as error:
            cause = f"its {self._codec.name} data is damaged or cut short" if self._codec else error
            raise InputError(f"Cannot read {self.name}: {cause}. Copy the file again.") from None


@contextlib.contextmanager
def open_source(path: str) -> Iterator[Source]:
    """`-` is standard input."""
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


def size_of(path: str) -> int:
    """In bytes, as it lies on the disk. Of a stream, 0."""
    try:
        return 0 if path == "-" else os.path.getsize(path)
    except OSError as error:
        raise unreadable(error) from None


def unreadable(error: OSError) -> InputError:
    return InputError(
        f"Cannot read {error.filename}: {error.strerror}. Give the path of a readable file."
    )


class _Replay(io.RawIOBase):
    """A file with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._rest.readinto(buffer)
