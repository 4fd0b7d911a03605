"""Token streams: the ids in them, their sentences, and padded views of them.

A stream is one flat int32 array. Each sentence ends with the boundary id, and none leads the
stream. `PAD` scores zero, separates documents, and reads as a boundary in a context.
"""

import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from numpy.lib.array_utils import byte_bounds

from jaxlm.errors import MAX_VOCABULARY, InputError, check_integer

PAD = -1
# The ids that a pass over a mapped stream holds at once.
PART = 1 << 22
# Reading one page of a map may bring in its neighbours, as far as a huge page reaches.
_HUGE_PAGE = 1 << 21


@dataclass(frozen=True)
class Alphabet:
    """The ids that a model predicts: `0 <= id < size`, two of them with a special meaning."""

    size: int
    boundary: int = 0
    unknown: int | None = None

    def __post_init__(self) -> None:
        check_integer("The vocabulary size", self.size, 1, MAX_VOCABULARY)
        check_integer("The boundary id", self.boundary, 0, int(self.size) - 1)
        if self.unknown is not None:
            check_integer("The unknown id", self.unknown, 0, int(self.size) - 1)
        if self.unknown == self.boundary:
            raise InputError("The unknown id is the boundary id; give another, or None.")
        for name, value in vars(self).items():  # a NumPy integer would leak its width
            object.__setattr__(self, name, None if value is None else int(value))


class Batch(NamedTuple):
    """One sentence a row, its boundary included. `mask` is false where `ids` is `PAD`."""

    ids: Int[np.ndarray, "sentences length"]
    mask: Bool[np.ndarray, "sentences length"]


def is_mapped(array: np.ndarray) -> bool:
    """Whether this is a view of a file, which holds all that the view does."""
    return _map_of(array) is not None


def drop_pages(array: np.ndarray) -> None:
    """Give back the memory under a view of a file. The view stays valid, and is read again.

    Any other array is left alone, as is a copy-on-write map, whose changes would be lost.
    """
    mapped = _map_of(array)
    if mapped is not None and array.size and hasattr(mmap, "MADV_DONTNEED"):
        origin = byte_bounds(np.frombuffer(mapped, np.uint8))[0]
        low, high = byte_bounds(array)
        start = max(low - low % _HUGE_PAGE - origin, 0)
        mapped.madvise(mmap.MADV_DONTNEED, start, high - origin - start + _HUGE_PAGE)


def slabs(array: np.ndarray, size: int | None = None) -> Iterator[np.ndarray]:
    """Views of at most `size` values, in order. A map's pages are dropped behind them."""
    size, width = size or PART, math.prod(array.shape[1:])
    if width > size:
        for row in array:
            yield from slabs(row, size)
        return
    step = size // max(width, 1)
    for start in range(0, len(array), step):
        slab = np.asarray(array[start : start + step])
        try:
            yield slab
        finally:
            drop_pages(slab)


def parts(stream: np.ndarray, size: int = PART) -> Iterator[tuple[int, Int[np.ndarray, " _ids"]]]:
    """Each run of `size` ids as int32, with its start. A map's pages are dropped behind it."""
    for n, slab in enumerate(slabs(stream, size)):
        yield n * size, slab.astype(np.int32, copy=False)


def check_ids(ids: np.ndarray, alphabet: Alphabet) -> None:
    """On the host, because a device silently clamps an index that is out of range."""
    start = 0
    for slab in slabs(ids):
        if slab.size and (slab.min() < PAD or slab.max() >= alphabet.size):
            place = int(np.argmax((slab < PAD) | (slab >= alphabet.size)))
            raise InputError(
                f"The id {slab.flat[place]} at position {start + place} is outside 0 to "
                f"{alphabet.size - 1}; encode the text with the model's own tokenizer."
            )
        start += slab.size


def has_tokens(ids: np.ndarray) -> bool:
    return any(slab.size and slab.max() > PAD for slab in slabs(ids))


def count_tokens(stream: np.ndarray) -> int:
    """All but the padding."""
    return sum(int(np.count_nonzero(slab != PAD)) for slab in slabs(stream))


def as_stream(ids: Any, alphabet: Alphabet) -> Int[np.ndarray, " tokens"]:
    """Checked ids. A map of int32 stays a map, and is checked in bounded memory."""
    stream = np.asarray(ids)
    if stream.ndim != 1 or (stream.size and stream.dtype.kind not in "iu"):
        raise InputError(
            f"A stream is a flat array of integer ids, not {stream.dtype} of shape "
            f"{stream.shape}; encode text with a Tokenizer, and flatten a batch."
        )
    check_ids(stream, alphabet)
    return stream.astype(np.int32, copy=False)


def as_corpus(ids: Any, alphabet: Alphabet) -> Int[np.ndarray, " tokens"]:
    """`as_stream`, for work that needs at least one token."""
    return check_has_tokens(as_stream(ids, alphabet))


def check_has_tokens(stream: np.ndarray) -> np.ndarray:
    if not has_tokens(stream):
        raise InputError("The stream holds no tokens; give at least one sentence.")
    return stream


def is_unknown(stream: np.ndarray, alphabet: Alphabet) -> np.ndarray:
    return stream == (alphabet.size if alphabet.unknown is None else alphabet.unknown)


def sentence_spans(
    stream: Int[np.ndarray, " tokens"], boundary: int
) -> tuple[Int[np.ndarray, " sentences"], Int[np.ndarray, " sentences"]]:
    """Where each sentence starts and stops. Padding or the end may cut one short."""
    real = stream != PAD
    if len(stream) and stream[-1] == boundary and real.all():
        stops = np.flatnonzero(stream == boundary) + 1
        return np.append(0, stops[:-1]), stops
    last = real & ((stream == boundary) | np.append(~real[1:], True))
    first = real & np.roll(last | ~real, 1)
    return np.flatnonzero(first), np.flatnonzero(last) + 1


def batches(
    stream: Any, alphabet: Alphabet, batch_size: int, *, length: int | None = None
) -> Iterator[Batch]:
    """The sentences of a stream, in order, as padded batches of `batch_size` rows.

    Without `length`, a batch is as wide as the power of two that holds its longest sentence, so
    that few shapes are compiled. Rows of padding fill the last batch.
    """
    check_integer("The batch size", batch_size, 1)
    stream = as_stream(stream, alphabet)
    starts, stops = sentence_spans(stream, alphabet.boundary)
    if length is not None:
        check_integer("The batch length", length, int(np.max(stops - starts, initial=1)))
    spans = np.pad([starts, stops], [(0, 0), (0, -len(starts) % batch_size)])
    for start, stop in spans.reshape(2, -1, batch_size, 1).swapaxes(0, 1):
        positions = start + np.arange(length or 1 << int(np.max(stop - start) - 1).bit_length())
        mask = positions < stop
        yield Batch(np.where(mask, stream.take(positions, mode="clip"), PAD), mask)


def _map_of(array: np.ndarray) -> mmap.mmap | None:
    while isinstance(array.base, np.ndarray):
        array = array.base
    shared = isinstance(array, np.memmap) and array.mode != "c"
    return array.base if shared and isinstance(array.base, mmap.mmap) else None
