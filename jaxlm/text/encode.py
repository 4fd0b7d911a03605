"""Turn documents into codes, and join the codes into one stream."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from jaxlm.errors import check_tokens
from jaxlm.io.documents import Document, Rejects
from jaxlm.io.encodings import decode, end_last_line, raw_bytes, skip_undecodable
from jaxlm.runtime import memory, threads
from jaxlm.streams import PAD, PART, drop_pages
from jaxlm.text import words
from jaxlm.text.normalization import Normalizer
from jaxlm.text.words import Chunk, Lexicon, Piece

# Turn documents into codes, a chunk at a time on all cores.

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
    return [[words.raw(end_last_line(raw_bytes(document)))] for document in documents]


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
    types, size = words.INITIAL_TYPES, 2
    pieces: list[Piece] = []
    while wave := list(islice(waiting, size := size * _GROWTH)):
        split = (
            words.split_characters
            if unit == "char"
            else partial(words.split_words, lexicon=Lexicon(types))
        )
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
    found = (words.chunks(decode(document)) for document in documents)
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


# Join the pieces of documents into one stream, less the lines that do not count.

_MISPLACED = "<s> and </s> may only wrap a whole line, as a pair"


class Coded(NamedTuple):
    """Documents as one stream, with `PAD` between files and between records."""

    stream: Int[np.ndarray, " tokens"]
    # For each document, how many of its bytes are in the stream; of ids, how many ids.
    sizes: list[int]
    # How many sentences each line or record gave. A skipped one gave none. `None` if all are
    # lines, and none was skipped.
    sentences: Int[np.ndarray, " rows"] | None = None


class Rules(NamedTuple):
    """`keep_blank` keeps a sentence for each line of plain text, and one at least for each record.
    `raw` keeps every line, and has only LF end one. `stray` says what is wrong with a line that a
    piece flags, unless that is a misplaced sentence marker.
    """

    keep_blank: bool
    raw: bool = False
    stray: str | None = None
    remedy: str = "Remove it"


class _Kept(NamedTuple):
    """One document's share of `Coded`."""

    codes: list[np.ndarray]
    size: int
    sentences: Int[np.ndarray, " rows"]


def assemble(documents: Sequence[Document], pieces: list[list[Piece]], rules: Rules) -> Coded:
    check_tokens(sum(len(piece.codes) for some in pieces for piece in some))
    kept = [
        (_of_records if document.records else _of_lines)(document, some, rules)
        for document, some in zip(documents, pieces, strict=True)
    ]
    grouped = any(d.records for d in documents) or not all(each.sentences.all() for each in kept)
    sentences = np.concatenate([each.sentences for each in kept]) if grouped else None
    files: list[list[np.ndarray]] = []
    for document, each in zip(documents, kept, strict=True):
        if not (files and document.continues):
            files.append([])
        files[-1] += each.codes
    return Coded(join(files), [each.size for each in kept], sentences)


def join(documents: list[list[np.ndarray]]) -> Int[np.ndarray, " tokens"]:
    parts = [part for some in documents for part in (*some, np.array([PAD]))]
    return np.concatenate(parts[:-1] or [np.zeros(0, np.int32)], dtype=np.int32, casting="unsafe")


def _of_lines(document: Document, pieces: list[Piece], rules: Rules) -> _Kept:
    line_tokens, line_bytes, strays = _by_line(pieces)
    kept = (line_tokens > 0) | rules.raw | rules.keep_blank
    undecodable = [] if rules.raw else skip_undecodable(document)
    flagged = np.flatnonzero(strays)
    places = (document.first_line + flagged).tolist()
    bad = np.zeros(len(kept), bool)
    bad[undecodable], bad[flagged] = True, _reject(document, "line", places, rules)
    sentences = (~bad[kept | bad]).astype(np.int64)
    kept &= ~bad
    if kept.all():
        codes = [piece.codes for piece in pieces]
    else:
        ends = np.cumsum([len(piece.line_tokens) for piece in pieces])
        codes = list(map(_kept_codes, pieces, np.split(kept, ends[:-1])))
    return _Kept(codes, int(line_bytes.sum(where=kept)), sentences)


def _of_records(document: Document, pieces: list[Piece], rules: Rules) -> _Kept:
    records = document.records
    assert records
    line_tokens, line_bytes, strays = _by_line(pieces)
    firsts = document.first_lines(rules.raw)
    bad = np.logical_or.reduceat(strays, firsts)
    bad &= _reject(document, records.noun, [records.places[n] for n in np.flatnonzero(bad)], rules)
    kept = (line_tokens > 0) | rules.raw
    kept[firsts] |= rules.keep_blank & ~np.logical_or.reduceat(kept, firsts)
    kept &= ~np.repeat(bad, np.diff(firsts, append=len(kept)))

    tokens = np.add.reduceat(kept * (line_tokens + 1), firsts)
    codes = np.concatenate([piece.codes for piece in pieces], dtype=np.int32)
    codes = codes[np.repeat(kept, line_tokens + 1)]
    codes = np.insert(codes, np.cumsum(tokens[tokens > 0])[:-1], PAD)
    sentences = np.add.reduceat(kept, firsts, dtype=np.int64)
    return _Kept([codes], int(line_bytes.sum(where=kept)), sentences)


def _reject(document: Document, noun: str, places: list[int], rules: Rules) -> bool:
    """Refuse or count the flagged lines or records, and return whether they are left out."""
    rejects = document.rejects or Rejects()
    if places and not (rules.stray or rejects.skip or document.for_training):
        rejects.add_marked(f"{document.name}, {noun} {places[0]}", len(places))
        return False
    cause, kind = rules.stray or _MISPLACED, "record" if document.records else "line"
    for place in places:
        rejects.add(f"{document.name}, {noun} {place}", cause, rules.remedy, kind)
    return True


def _by_line(pieces: list[Piece]) -> list[np.ndarray]:
    columns = ((piece.line_tokens, piece.line_bytes, piece.strays) for piece in pieces)
    return [np.concatenate(column) for column in zip(*columns, strict=True)]


def _kept_codes(piece: Piece, kept: np.ndarray) -> np.ndarray:
    if piece.line_tokens[~kept].any():
        return piece.codes[np.repeat(kept, piece.line_tokens + 1)]
    # Deleting the ends of blank lines is faster than masking every token.
    return np.delete(piece.codes, (np.cumsum(piece.line_tokens + 1) - 1)[~kept])
