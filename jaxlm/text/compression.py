"""gzip, bzip2, xz and zstd: known by their first bytes if read, and by their suffix if written."""

import bz2
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# What a damaged or cut stream raises.
ERRORS = OSError, EOFError, zlib.error, lzma.LZMAError, ValueError


class Codec(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    signature: bytes
    reader: Callable[[Any], Any]
    # Each format allows streams to be joined, so blocks are packed apart, on all cores.
    pack: Callable[[Any], bytes]


_CODECS = (
    Codec("gzip", (".gz",), rb"\x1f\x8b\x08", gzip.open, lambda x: gzip.compress(x, 4, mtime=0)),
    Codec("bzip2", (".bz2",), rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open, bz2.compress),
    Codec("xz", (".xz",), rb"\xfd7zXZ\0", lzma.open, lambda x: lzma.compress(x, preset=2)),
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
