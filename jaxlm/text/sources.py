"""Files, folders and standard input as streams of bytes, unpacked if they are compressed."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

from jaxlm import memory
from jaxlm.errors import InputError
from jaxlm.text import compression

_HEAD_BYTES = 1 << 16


class Source:
    """Bytes that can be read once. Their `head` can be looked at before that."""

    def __init__(self, name: str, file: Any, path: str | None) -> None:
        self.name, self._file, self._codec = name, file, None
        self._stop: int | None = None
        self.head = self._read(_HEAD_BYTES)
        if codec := compression.by_content(self.head):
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
        except compression.ERRORS as error:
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
