"""Ids in a `.npy` file: a vector, or a matrix each of whose rows is a document."""

import io
import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from jaxlm.errors import InputError
from jaxlm.text.sources import Source
from jaxlm.text.spool import Spool
from jaxlm.text.streams import PAD, Alphabet, check_ids, slabs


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
