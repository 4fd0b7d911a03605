"""Files, folders and standard input as streams of bytes, unpacked if they are compressed."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from jaxlm import memory
from jaxlm.errors import InputError
from jaxlm.text import compression, signatures
from jaxlm.text.signatures import Kind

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
            raise _unreadable(error) from None
        yield Source(path, file, path)


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def size_of(path: str) -> int:
    """In bytes, as it lies on the disk. Of a stream, 0."""
    try:
        return 0 if path == "-" else os.path.getsize(path)
    except OSError as error:
        raise _unreadable(error) from None


def kind_of(path: str, kinds: Iterable[Kind] = signatures.OUTPUTS) -> Kind | None:
    """Return the first of the kinds that a regular file has. A stream is never opened."""
    if path == "-" or not os.path.isfile(path):
        return None
    head = b""
    # If the file is damaged or unreadable, whoever reads it will report the cause.
    with contextlib.suppress(InputError), open_source(path) as source:
        head = source.head
    return next((kind for kind in kinds if kind.matches(head, path)), None)


def files_of(path: str) -> list[str]:
    """Return a file, or the corpus under a folder in order of the files' names.

    A folder's corpus is its text, without anything that jaxlm wrote there. Only in a folder that
    has no text is it the count files.
    """
    if path == "-" or not os.path.isdir(path):
        return [path]
    kinds = {file: kind_of(file) for file in walk(path) if not _is_being_printed_to(file)}
    wanted = signatures.COUNTS if is_folder_of_counts(path) else None
    found = [file for file, kind in kinds.items() if kind in (None, wanted)]
    if not found:
        but = " but jaxlm's own outputs" if kinds else ""
        raise InputError(f"The folder {path} holds no files{but}; give one that holds a corpus.")
    # The other outputs could not be read as a corpus anyway.
    readable = {signatures.COUNTS, signatures.CLASSES} - {wanted}
    if passed := [file for file, kind in kinds.items() if kind in readable]:
        warnings.warn(
            f"Passed over what jaxlm wrote in {path}: {', '.join(passed):.200}. To add such a file "
            "to the corpus, name it as well as the folder.",
            stacklevel=2,
        )
    return found


def is_folder_of_counts(path: str) -> bool:
    """Return whether a folder holds count files and no text, apart from a README or a licence."""
    found = False
    for file in walk(path) if os.path.isdir(path) else ():
        kind = kind_of(file)
        is_note = os.path.basename(file).upper().startswith(("README", "LICENSE", "LICENCE"))
        if kind is None and size_of(file) and not (is_note or _is_being_printed_to(file)):
            return False
        found |= kind is signatures.COUNTS
    return found


def walk(folder: str, entered: set[str] | None = None) -> Iterator[str]:
    """Yield the files under a folder, and add the real path of each folder to `entered`."""
    entered = set() if entered is None else entered
    if (real := os.path.realpath(folder)) in entered:  # links may run in a circle
        return
    entered.add(real)
    try:
        names = sorted(name for name in os.listdir(folder) if not is_hidden(name))
    except OSError as error:
        raise _unreadable(error) from None
    for path in (os.path.join(folder, name) for name in names):
        if os.path.isdir(path):
            yield from walk(path, entered)
        else:
            yield path


def is_hidden(name: str) -> bool:
    """As in Spark's and Arrow's data sets, a folder's corpus leaves out the names that start with
    `.` or `_`. It also leaves out checkpoints.
    """
    return name.startswith((".", "_", "jaxlm-step-", "jaxlm-unfinished"))


def _is_being_printed_to(path: str) -> bool:
    """The shell makes the file of `> corpus/log.txt` before the command lists the folder."""
    with contextlib.suppress(OSError):
        return any(os.path.samestat(os.stat(path), os.fstat(stream)) for stream in (1, 2))
    return False


def _unreadable(error: OSError) -> InputError:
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
