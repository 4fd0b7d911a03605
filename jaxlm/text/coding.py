"""Turn documents into codes, a chunk at a time on all cores."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from jaxlm import memory, threads
from jaxlm.text import units
from jaxlm.text.decoding import decode, end_last_line, raw_bytes
from jaxlm.text.documents import Document
from jaxlm.text.lexicon import Lexicon
from jaxlm.text.normalization import Normalizer
from jaxlm.text.streams import PAD, PART, drop_pages
from jaxlm.text.units import Chunk, Piece
from jaxlm.text.vocabulary import RESERVED

# The memory that encoding takes, for each byte of English text.
_PEAK_BYTES = {"word": 3, "char": 10, "byte": 10, "subword": 5}
# Each wave of chunks is this much longer than the one before.
_GROWTH = 4
# How many codes a thread counts or renumbers at a time.
_SHARE = PART // 8

# For each document, the pieces of its chunks.
Pieces = list[list[Piece]]


def cut_bytes(documents: Sequence[Document]) -> Pieces:
    _require_memory(documents, "byte")
    return [[units.raw(end_last_line(raw_bytes(document)))] for document in documents]


def cut(
    documents: Sequence[Document],
    unit: str,
    normalizer: Normalizer,
    split: Callable[[Chunk], Piece],
) -> Pieces:
    chunks = _chunks(documents, unit, normalizer)
    return _regroup(threads.each(split, [chunk for some in chunks for chunk in some]), chunks)


def discover(
    documents: Sequence[Document], unit: str, normalizer: Normalizer
) -> tuple[pa.Array, Pieces]:
    """The boundary, then the types of a text in order of first use; and codes into those.

    Merging types is serial work. Chunks go in growing waves, so that nearly all words are known
    from the waves before, and few are left to merge.
    """
    chunks = _chunks(documents, unit, normalizer)
    waiting = (chunk for some in chunks for chunk in some)
    types, size = pa.array(RESERVED[:1], pa.large_string()), 2
    pieces: list[Piece] = []
    while wave := list(islice(waiting, size := size * _GROWTH)):
        split = units.characters if unit == "char" else partial(units.words, lexicon=Lexicon(types))
        new = threads.each(split, wave)
        merged = pa.concat_arrays([types, *(piece.fresh for piece in new)]).dictionary_encode()
        _settle(new, merged.indices.to_numpy()[len(types) :])
        types = merged.dictionary
        pieces += new
    return types, _regroup(pieces, chunks)


def resolve(pieces: Sequence[Piece], look_up: Callable[[pa.Array], np.ndarray]) -> None:
    """Give fresh tokens the ids that `look_up` has for their distinct types, in place."""
    if fresh := [piece.fresh for piece in pieces if len(piece.fresh)]:
        merged = pa.concat_arrays(fresh).dictionary_encode()
        _settle(pieces, look_up(merged.dictionary).take(merged.indices.to_numpy()))


def histogram(codes: Int[np.ndarray, " tokens"], size: int) -> Int[np.ndarray, " size"]:
    def count(part: np.ndarray) -> np.ndarray:
        counts = np.bincount(part - PAD, minlength=size + 1)[1:]
        drop_pages(part)
        return counts

    # A share costs at least `size`, however short it is.
    shares = _shares(codes, max(_SHARE, size))
    return sum(threads.streamed(count, shares), np.zeros(size, np.int64))


def renumber(codes: Int[np.ndarray, " tokens"], ids: Int[np.ndarray, " types"]) -> None:
    """Replace each code by its id, in place."""
    table = np.append(ids, np.int32(PAD))
    threads.each(lambda part: table.take(part, out=part, mode="wrap"), _shares(codes))


def _chunks(documents: Sequence[Document], unit: str, normalizer: Normalizer) -> list[list[Chunk]]:
    def normal(chunk: Chunk) -> Chunk:
        data = normalizer.apply(chunk.data[chunk.start : chunk.stop])
        return Chunk(data, 0, len(data))

    _require_memory(documents, unit)
    found = (units.chunks(decode(document)) for document in documents)
    return [list(map(normal, some) if normalizer.settings else some) for some in found]


def _regroup(pieces: list[Piece], chunks: list[list[Chunk]]) -> Pieces:
    rest = iter(pieces)
    return [list(islice(rest, len(some))) for some in chunks]


def _settle(pieces: Sequence[Piece], codes: np.ndarray) -> None:
    """Give fresh tokens their codes, which are listed piece after piece."""

    def settle(piece: Piece, table: np.ndarray) -> None:
        places = np.flatnonzero(piece.codes < 0)
        piece.codes[places] = table.take(~piece.codes[places])

    ends = np.cumsum([len(piece.fresh) for piece in pieces])
    threads.each(settle, pieces, np.split(codes, ends[:-1]))


def _require_memory(documents: Sequence[Document], unit: str) -> None:
    size = sum(len(document.data) for document in documents) * _PEAK_BYTES[unit]
    names = ", ".join(dict.fromkeys(document.origin for document in documents))
    memory.require(size, f"tokenizing {names:.200}", "Use a part of it.")


def _shares(codes: np.ndarray, most: int = _SHARE) -> list[np.ndarray]:
    """Pieces small enough that widening those in progress to 64 bits takes little memory."""
    return np.array_split(codes, 1 + len(codes) // most)
