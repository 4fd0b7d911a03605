"""Join the pieces of documents into one stream, less the lines that do not count."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxlm.errors import InputError
from jaxlm.limits import check_tokens
from jaxlm.text.documents import Document
from jaxlm.text.streams import PAD
from jaxlm.text.units import Piece


class Coded(NamedTuple):
    """Documents as one stream, with `PAD` between files and between records."""

    stream: Int[np.ndarray, " tokens"]
    # For each document, how many of its bytes are in the stream; of ids, how many ids.
    sizes: list[int]
    # How many sentences each line or record gave. `None` if no record gave other than one.
    sentences: Int[np.ndarray, " rows"] | None = None


class Rules(NamedTuple):
    """`keep_blank` keeps a sentence for each line of plain text, and one at least for each record.
    `raw` keeps every line, and has only LF end one. `stray` says what is wrong with such a line.
    """

    keep_blank: bool
    raw: bool = False
    stray: str = "<s> and </s> may only wrap a whole line, as a pair"
    remedy: str = "Remove it, or put each sentence on a line of its own"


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
    grouped = any(document.records for document in documents)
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
    if strays.any():
        raise InputError(
            f"{document.name}, line {document.first_line + strays.argmax()}: "
            f"{rules.stray}. {rules.remedy}."
        )
    kept = (line_tokens > 0) | rules.raw | rules.keep_blank
    whole = kept.all()
    codes = [piece.codes if whole else _without_blank_lines(piece) for piece in pieces]
    return _Kept(codes, int(line_bytes.sum(where=kept)), np.ones(np.count_nonzero(kept), np.int64))


def _of_records(document: Document, pieces: list[Piece], rules: Rules) -> _Kept:
    records = document.records
    assert records
    line_tokens, line_bytes, strays = _by_line(pieces)
    firsts = document.first_lines(rules.raw)
    bad = np.logical_or.reduceat(strays, firsts)
    for n in np.flatnonzero(bad):
        records.rejects.add(f"{document.name}, {records.noun} {records.places[n]}", rules.stray)
    kept = (line_tokens > 0) | rules.raw
    kept[firsts] |= rules.keep_blank & ~np.logical_or.reduceat(kept, firsts)
    kept &= ~np.repeat(bad, np.diff(firsts, append=len(kept)))

    tokens = np.add.reduceat(kept * (line_tokens + 1), firsts)
    codes = np.concatenate([piece.codes for piece in pieces], dtype=np.int32)
    codes = codes[np.repeat(kept, line_tokens + 1)]
    codes = np.insert(codes, np.cumsum(tokens[tokens > 0])[:-1], PAD)
    sentences = np.add.reduceat(kept, firsts, dtype=np.int64)
    return _Kept([codes], int(line_bytes.sum(where=kept)), sentences)


def _by_line(pieces: list[Piece]) -> list[np.ndarray]:
    columns = ((piece.line_tokens, piece.line_bytes, piece.strays) for piece in pieces)
    return [np.concatenate(column) for column in zip(*columns, strict=True)]


def _without_blank_lines(piece: Piece) -> np.ndarray:
    ends = np.cumsum(piece.line_tokens + 1) - 1
    return np.delete(piece.codes, ends[piece.line_tokens == 0])
