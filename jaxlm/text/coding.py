"""Turn documents into one stream of codes, a chunk at a time on all cores."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from jaxlm import memory
from jaxlm.limits import check_tokens
from jaxlm.text import units
from jaxlm.text.decoding import Document, decode, end_last_line
from jaxlm.text.lexicon import Lexicon
from jaxlm.text.streams import PAD
from jaxlm.text.units import Chunk, Piece
from jaxlm.text.vocabulary import RESERVED, look_up

# The memory that encoding takes, for each byte of English text.
_PEAK_BYTES = {"word": 3, "char": 10, "byte": 10}
# Each wave of chunks is this much longer than the one before.
_GROWTH = 4


class Coded(NamedTuple):
    """Documents as one stream, with `PAD` between them, and how many bytes of each are in it."""

    stream: Int[np.ndarray, " tokens"]
    sizes: list[int]


def encode_bytes(documents: Sequence[Document]) -> Coded:
    check_tokens(sum(len(document.data) for document in documents))
    _require_memory(documents, "byte")
    data = [np.frombuffer(end_last_line(document.data), np.uint8) for document in documents]
    return Coded(_join([[codes] for codes in data]), [len(codes) for codes in data])


def encode(
    documents: Sequence[Document], vocabulary: pa.Array, lexicon: Lexicon | None, keep_blank: bool
) -> Coded:
    """The ids of words, given the vocabulary's lexicon, or else of characters."""
    chunks = _chunks(documents, "word" if lexicon else "char")
    pieces = _cut([chunk for some in chunks for chunk in some], lexicon, keep_blank)
    if fresh := [piece.fresh for piece in pieces if len(piece.fresh)]:
        merged = pa.concat_arrays(fresh).dictionary_encode()
        _settle(pieces, look_up(merged.dictionary, vocabulary).take(merged.indices.to_numpy()))
    return _assemble(chunks, pieces)


def discover(documents: Sequence[Document], unit: str) -> tuple[pa.Array, Coded]:
    """The boundary, then the types of a text in order of first use; and codes into those.

    Merging types is serial work. Chunks go in growing waves, so that nearly all words are known
    from the waves before, and few are left to merge.
    """
    chunks = _chunks(documents, unit)
    waiting = (chunk for some in chunks for chunk in some)
    types, size = pa.array(RESERVED[:1], pa.large_string()), 2
    pieces: list[Piece] = []
    while wave := list(islice(waiting, size := size * _GROWTH)):
        new = _cut(wave, Lexicon(types) if unit == "word" else None, keep_blank=False)
        merged = pa.concat_arrays([types, *(piece.fresh for piece in new)]).dictionary_encode()
        _settle(new, merged.indices.to_numpy()[len(types) :])
        types = merged.dictionary
        pieces += new
    return types, _assemble(chunks, pieces)


def histogram(codes: Int[np.ndarray, " tokens"], size: int) -> Int[np.ndarray, " size"]:
    def count(part: np.ndarray) -> np.ndarray:
        return np.bincount(part - PAD, minlength=size + 1)[1:]

    return np.sum(_map(count, _shares(codes)), axis=0)


def renumber(codes: Int[np.ndarray, " tokens"], ids: Int[np.ndarray, " types"]) -> None:
    """Replace each code by its id, in place."""
    table = np.append(ids, np.int32(PAD))
    _map(lambda part: table.take(part, out=part, mode="wrap"), _shares(codes))


def _chunks(documents: Sequence[Document], unit: str) -> list[list[Chunk]]:
    _require_memory(documents, unit)
    return [list(units.chunks(document.name, decode(document))) for document in documents]


def _cut(chunks: list[Chunk], lexicon: Lexicon | None, keep_blank: bool) -> list[Piece]:
    split = partial(units.words, lexicon=lexicon) if lexicon else units.characters
    return _map(lambda chunk: split(chunk, keep_blank=keep_blank), chunks)


def _settle(pieces: list[Piece], codes: np.ndarray) -> None:
    """Give fresh tokens their codes, which are listed piece after piece."""

    def settle(piece: Piece, table: np.ndarray) -> None:
        places = np.flatnonzero(piece.codes < 0)
        piece.codes[places] = table.take(~piece.codes[places])

    _map(settle, pieces, np.split(codes, np.cumsum([len(piece.fresh) for piece in pieces])[:-1]))


def _assemble(chunks: list[list[Chunk]], pieces: list[Piece]) -> Coded:
    check_tokens(sum(len(piece.codes) for piece in pieces))
    rest = iter(pieces)
    documents = [list(islice(rest, len(some))) for some in chunks]
    return Coded(
        _join([[piece.codes for piece in some] for some in documents]),
        [sum(piece.num_bytes for piece in some) for some in documents],
    )


def _join(documents: list[list[np.ndarray]]) -> Int[np.ndarray, " tokens"]:
    parts = [part for some in documents for part in (*some, np.array([PAD]))]
    return np.concatenate(parts[:-1] or [np.zeros(0, np.int32)], dtype=np.int32)


def _require_memory(documents: Sequence[Document], unit: str) -> None:
    size = sum(len(document.data) for document in documents) * _PEAK_BYTES[unit]
    names = ", ".join(document.name for document in documents)
    memory.require(size, f"tokenizing {names:.200}", "Use a part of it.")


def _shares(codes: np.ndarray) -> list[np.ndarray]:
    """Pieces small enough that widening those in progress to 64 bits takes little memory."""
    return np.array_split(codes, 1 + (len(codes) >> 22))


def _map(function: Callable[..., Any], items: Sequence[Any], *others: Iterable[Any]) -> list[Any]:
    if len(items) < 2:
        return list(map(function, items, *others))
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, items, *others))
