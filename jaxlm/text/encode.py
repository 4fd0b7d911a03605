"""Encode documents in passages on all cores, and assemble the passages into one stream.

A code is an index into some list of token types. It becomes an id when that list is the vocabulary.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Int, Integer

from jaxlm.errors import check_tokens
from jaxlm.io.documents import Document, Rejects, decode, end_last_line, raw_bytes, skip_undecodable
from jaxlm.runtime import memory, threads
from jaxlm.streams import PAD, PART, drop_pages
from jaxlm.text import words
from jaxlm.text.words import Lexicon, Normalizer, Passage, Piece

# The peak memory of encoding, for each byte of English text.
_PEAK_BYTES = {"word": 3, "char": 10, "byte": 10, "subword": 5}
# `discover` takes this many times more passages in each round than in the previous round.
_GROWTH = 4
# The number of codes that a thread counts or renumbers at a time.
_BLOCK_CODES = PART // 8

_MISPLACED = "<s> and </s> may only wrap a whole line, as a pair"

# The encoded passages of each document.
Pieces = list[list[Piece]]


def cut_bytes(documents: Sequence[Document]) -> Pieces:
    _require_memory(documents, "byte")
    return [[words.split_bytes(end_last_line(raw_bytes(document)))] for document in documents]


def cut(
    documents: Sequence[Document],
    unit: str,
    normalizer: Normalizer,
    split: Callable[[Passage], Piece],
) -> Pieces:
    """Decode and normalize documents, and apply `split` to each of their passages."""
    passages = _passages(documents, unit, normalizer)
    return _regroup(
        threads.each(split, [passage for some in passages for passage in some]), passages
    )


def discover(
    documents: Sequence[Document], unit: str, normalizer: Normalizer
) -> tuple[pa.Array, Pieces]:
    """Return the line end and the types in order of first occurrence, and the codes into them.

    Merging types cannot run in parallel. So the passages are split in rounds of growing size, in
    which nearly all words are known from earlier rounds and few are left to merge.
    """
    passages = _passages(documents, unit, normalizer)
    waiting = (passage for some in passages for passage in some)
    types, size = words.INITIAL_TYPES, 2
    pieces: list[Piece] = []
    while group := list(islice(waiting, size := size * _GROWTH)):
        new = threads.each(words.splitter(unit, Lexicon(types)), group)
        merged = pa.concat_arrays([types, *(piece.fresh for piece in new)]).dictionary_encode()
        _assign_codes(new, merged.indices.to_numpy()[len(types) :])
        types = merged.dictionary
        pieces += new
    return types, _regroup(pieces, passages)


def cut_and_look_up(
    documents: Sequence[Document],
    unit: str,
    normalizer: Normalizer,
    lexicon: Lexicon,
    look_up: Callable[[pa.Array], np.ndarray],
) -> Pieces:
    """Cut words or characters. `look_up` gives the codes of the types that `lexicon` misses."""
    pieces = cut(documents, unit, normalizer, words.splitter(unit, lexicon))
    if missed := [piece for some in pieces for piece in some if len(piece.fresh)]:
        merged = pa.concat_arrays([piece.fresh for piece in missed]).dictionary_encode()
        _assign_codes(missed, look_up(merged.dictionary).take(merged.indices.to_numpy()))
    return pieces


def histogram(codes: Integer[np.ndarray, " tokens"], size: int) -> Int[np.ndarray, " size"]:
    """Count each code below `size`, ignoring padding, on all cores and in bounded memory."""

    def count(part: np.ndarray) -> np.ndarray:
        counts = np.bincount(np.subtract(part, PAD, dtype=np.intp), minlength=size + 1)[1:]
        drop_pages(part)
        return counts

    # Counting a block takes time proportional to `size`, however short the block is.
    blocks = _blocks(codes, max(_BLOCK_CODES, size))
    each = threads.streamed if len(blocks) > 1 else map  # Starting threads slows a short stream.
    return sum(each(count, blocks), np.zeros(size, np.int64))


def renumber(codes: Int[np.ndarray, " tokens"], ids: Int[np.ndarray, " types"]) -> None:
    """Replace each code by its id, in place."""
    table = np.append(ids, np.int32(PAD))
    threads.each(lambda part: table.take(part, out=part, mode="wrap"), _blocks(codes))


def _passages(
    documents: Sequence[Document], unit: str, normalizer: Normalizer
) -> list[list[Passage]]:
    def normal(passage: Passage) -> Passage:
        data = normalizer.apply(passage.data[passage.start : passage.stop])
        return Passage(data, 0, len(data))

    _require_memory(documents, unit)
    found = (words.passages(decode(document)) for document in documents)
    return [list(map(normal, some) if normalizer.settings else some) for some in found]


def _regroup(pieces: list[Piece], passages: list[list[Passage]]) -> Pieces:
    rest = iter(pieces)
    return [list(islice(rest, len(some))) for some in passages]


def _assign_codes(pieces: Sequence[Piece], codes: np.ndarray) -> None:
    """Give the fresh tokens of the pieces their `codes`, which are concatenated in that order."""

    def assign(piece: Piece, table: np.ndarray) -> None:
        places = np.flatnonzero(piece.codes < 0)
        piece.codes[places] = table.take(~piece.codes[places])

    ends = np.cumsum([len(piece.fresh) for piece in pieces])
    threads.each(assign, pieces, np.split(codes, ends[:-1]))


def _require_memory(documents: Sequence[Document], unit: str) -> None:
    size = sum(len(document.data) for document in documents) * _PEAK_BYTES[unit]
    names = ", ".join(dict.fromkeys(document.origin for document in documents))
    memory.require(size, f"tokenizing {names:.200}", "Use a part of it.")


def _blocks(codes: np.ndarray, most: int = _BLOCK_CODES) -> list[np.ndarray]:
    """Split codes into blocks so small that NumPy needs little memory to widen them to int64."""
    return np.array_split(codes, 1 + len(codes) // most)


class EncodedText(NamedTuple):
    """Documents as one stream, with `PAD` between files and between records."""

    stream: Int[np.ndarray, " tokens"]
    # The number of bytes of each document that are in the stream, or of ids if it is an array.
    sizes: list[int]
    # The number of sentences from each line or record, which is 0 if it was skipped. This is None
    # if there are no records and no line was skipped.
    sentences: Int[np.ndarray, " rows"] | None = None


class LineRules(NamedTuple):
    """Which lines `assemble` keeps, and how it describes the bad ones."""

    # Keep a sentence for every line of plain text, and at least one for every record.
    keep_blank: bool
    # Keep every line, and let only LF end a line.
    raw: bool = False
    # What is wrong with a flagged line. The default is a misplaced sentence marker.
    stray: str | None = None
    remedy: str = "Remove it"


class _Kept(NamedTuple):
    """The lines of one document that go into the stream."""

    codes: list[np.ndarray]
    size: int
    sentences: Int[np.ndarray, " rows"]


def assemble(documents: Sequence[Document], pieces: Pieces, rules: LineRules) -> EncodedText:
    """Join the pieces of documents into one stream, without the blank and the skipped lines."""
    check_tokens(sum(len(piece.codes) for some in pieces for piece in some))
    kept = [
        (_keep_records if document.records else _keep_lines)(document, some, rules)
        for document, some in zip(documents, pieces, strict=True)
    ]
    grouped = any(d.records for d in documents) or not all(each.sentences.all() for each in kept)
    sentences = np.concatenate([each.sentences for each in kept]) if grouped else None
    files: list[list[np.ndarray]] = []
    for document, each in zip(documents, kept, strict=True):
        if not (files and document.continues):
            files.append([])
        files[-1] += each.codes
    return EncodedText(join(files), [each.size for each in kept], sentences)


def join(documents: list[list[np.ndarray]]) -> Int[np.ndarray, " tokens"]:
    """Concatenate the arrays of all documents, with `PAD` between documents."""
    parts = [part for some in documents for part in (*some, np.array([PAD]))]
    return np.concatenate(parts[:-1] or [np.zeros(0, np.int32)], dtype=np.int32, casting="unsafe")


def _keep_lines(document: Document, pieces: list[Piece], rules: LineRules) -> _Kept:
    line_tokens, line_bytes, bad_lines = _by_line(pieces)
    kept = (line_tokens > 0) | rules.raw | rules.keep_blank
    undecodable = [] if rules.raw else skip_undecodable(document)
    flagged = np.flatnonzero(bad_lines)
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


def _keep_records(document: Document, pieces: list[Piece], rules: LineRules) -> _Kept:
    records = document.records
    assert records
    line_tokens, line_bytes, bad_lines = _by_line(pieces)
    firsts = document.first_lines(rules.raw)
    bad = np.logical_or.reduceat(bad_lines, firsts)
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


def _reject(document: Document, noun: str, places: list[int], rules: LineRules) -> bool:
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
    columns = ((piece.line_tokens, piece.line_bytes, piece.bad_lines) for piece in pieces)
    return [np.concatenate(column) for column in zip(*columns, strict=True)]


def _kept_codes(piece: Piece, kept: np.ndarray) -> np.ndarray:
    if piece.line_tokens[~kept].any():
        return piece.codes[np.repeat(kept, piece.line_tokens + 1)]
    # Deleting the ends of blank lines is faster than masking every token.
    return np.delete(piece.codes, (np.cumsum(piece.line_tokens + 1) - 1)[~kept])
