"""gzip, bzip2, xz and zstd: known by their first bytes if read, and by their suffix if written."""

import bz2
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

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
