"""Arrays of ids on disk: `.npy` files, and a growing array that spills to a file."""

import contextlib
import io
import math
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxlm.errors import InputError
from jaxlm.io.sources import Source
from jaxlm.runtime import memory
from jaxlm.streams import PAD, Alphabet, check_ids, slabs

# An array that grows at its end: in memory while it is small, and then in a file.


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


# Ids in a `.npy` file: a vector, or a matrix each of whose rows is a document.


def load_array(source: Source, beside: str | None = None, room: int = 1 << 24) -> np.ndarray:
    """Mapped if it can be. What is piped or compressed goes through a `Spool`."""
    data = source.path or _spooled(source, beside, room)
    try:
        return np.load(data, mmap_mode="r") if isinstance(data, str) else _view(data, source.head)
    except Exception as error:  # its header is parsed as Python, with errors of many kinds
        raise InputError(
            f"{source.name} is not a sound array ({error!s:.100}); write it with numpy.save."
        ) from None


def check_array(name: str, ids: np.ndarray, alphabet: Alphabet) -> None:
    if ids.ndim not in (1, 2) or ids.dtype.kind not in "iu":
        raise InputError(
            f"{name} holds {ids.dtype} of shape {ids.shape}; save a vector or a matrix of integers."
        )
    try:
        check_ids(ids, alphabet)
    except InputError as error:
        raise InputError(f"{name}: {error} In training, --vocab-size sets the ids.") from None


def largest_id(ids: np.ndarray) -> int:
    """0 if it holds none."""
    some = slabs(ids) if ids.ndim and ids.dtype.kind in "iu" else ()
    return max((int(slab.max(initial=0)) for slab in some), default=0)


def flat_ids(name: str, ids: np.ndarray, alphabet: Alphabet) -> Int[np.ndarray, " tokens"]:
    """`as_stream` for the array in a file."""
    check_array(name, ids, alphabet)
    stream = np.asarray(ids).astype(np.int32, copy=False)
    return stream if ids.ndim == 1 else _ended(stream)


def flat_parts(ids: np.ndarray) -> Iterator[Int[np.ndarray, " _tokens"]]:
    """`flat_ids` of a checked array, in bounded memory. No part is a view of it."""
    done = 0
    for slab in slabs(ids):
        part, done = slab.astype(np.int32), done + slab.size
        ends_row = ids.ndim == 2 and done % max(ids.shape[1], 1) == 0
        yield _ended(np.atleast_2d(part)) if ends_row else part


def _ended(rows: Int[np.ndarray, "rows width"]) -> Int[np.ndarray, " tokens"]:
    return np.pad(rows, [(0, 0), (0, 1)], constant_values=PAD).ravel()


def _spooled(source: Source, beside: str | None, room: int) -> np.ndarray:
    with Spool(beside, room, np.uint8) as spool:
        for part in source.parts(room):
            spool.append(np.frombuffer(part, np.uint8))
        return spool.array()


def _view(data: np.ndarray, start: bytes) -> np.ndarray:
    """`np.load` without a copy, which NumPy does only for a file with a name."""
    npy, head = np.lib.format, io.BytesIO(start)
    old = npy.read_magic(head) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(head)
    values = data[head.tell() :][: math.prod(shape) * dtype.itemsize].view(dtype)
    return values.reshape(shape, order="F" if fortran else "C")
