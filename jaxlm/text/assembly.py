"""Join the pieces of documents into one stream, less the lines that do not count."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxlm.limits import check_tokens
from jaxlm.text.decoding import skip_undecodable
from jaxlm.text.documents import Document, Rejects
from jaxlm.text.streams import PAD
from jaxlm.text.units import Piece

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
