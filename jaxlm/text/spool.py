"""An array that grows at its end: in memory while it is small, and then in a file."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlm import memory
from jaxlm.errors import InputError


class Spool:
    """Past `room` bytes it moves to the folder of the path `beside`, if there is one. Its file has
    no name, so nothing is left however the process ends.

    The file is written by system calls, because a write to a map on a full disk is a crash.
    """

    def __init__(self, beside: str | None, room: int, dtype: type = np.int32) -> None:
        self._folder = None if beside is None else os.path.dirname(os.path.realpath(beside))
        self._room, self._dtype, self._length = room, np.dtype(dtype), 0
        self._held: list[np.ndarray] = []
        self._file: Any = None

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def __len__(self) -> int:
        return self._length

    def append(self, values: np.ndarray) -> None:
        """It may keep `values`, and change them."""
        self._held.append(np.ascontiguousarray(values, self._dtype))
        self._length += len(values)
        # The ids of `room` bytes of text stay, if they come at once.
        room = self._room * (self._dtype.itemsize if len(self._held) == 1 else 1)
        if self._folder is None:
            memory.require(self._bytes, "holding the corpus", "Use a part of it.")
        elif self._file or self._bytes > room:
            with self._on_disk() as file:
                file.seek(0, os.SEEK_END)
                while self._held:
                    _write(file, self._held.pop(0))

    def edit(self, start: int, size: int) -> Iterator[np.ndarray]:
        """The values from `start` on, to be changed in place. Of a file, `size` at a time."""
        if not self._file:
            for values in self._held:
                if start < len(values):
                    yield values[max(start, 0) :]
                start -= len(values)
            return
        for first in range(start, self._length, size):
            with self._on_disk() as file:
                file.seek(first * self._dtype.itemsize)
                values = np.fromfile(file, self._dtype, min(size, self._length - first))
                yield values
                file.seek(first * self._dtype.itemsize)
                _write(file, values)

    def array(self) -> np.ndarray:
        """All the values. Of a file, a read-only map that outlives the spool."""
        if self._file:
            with self._on_disk() as file:
                return np.memmap(file, self._dtype, "r", shape=self._length)
        if len(self._held) != 1:
            self._held = [np.concatenate([np.zeros(0, self._dtype), *self._held])]
        return self._held[0]

    @property
    def _bytes(self) -> int:
        return self._length * self._dtype.itemsize

    @contextlib.contextmanager
    def _on_disk(self) -> Iterator[Any]:
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            yield self._file
        except OSError as error:
            raise InputError(
                f"Cannot keep the corpus in {self._folder}: {error.strerror or error}. It takes 4 "
                "bytes a token there while the command runs; put the output in a folder that "
                "exists, is writable and has room."
            ) from None


def _write(file: Any, values: np.ndarray) -> None:
    data = values.view(np.uint8)
    while len(data):
        data = data[file.write(data) :]
