"""Join the pieces of documents into one stream, less the lines that do not count."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxlm.errors import InputError
from jaxlm.limits import check_tokens
from jaxlm.text.documents import Document, Records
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


def assemble(documents: Sequence[Document], pieces: list[list[Piece]], rules: Rules) -> Coded:
    check_tokens(sum(len(piece.codes) for some in pieces for piece in some))
    parts, sizes, sentences = [], [], []
    for document, some in zip(documents, pieces, strict=True):
        codes, _, *by_line = map(list, zip(*some, strict=True))
        line_tokens, line_bytes, strays = map(np.concatenate, by_line)
        kept = (line_tokens > 0) | rules.raw
        if document.records:
            firsts = _first_lines(document.data, document.records, rules.raw)
            kept = _kept_of_records(document.name, document.records, firsts, kept, strays, rules)
            sentences.append(np.add.reduceat(kept, firsts, dtype=np.int64))
            tokens = np.add.reduceat(kept * (line_tokens + 1), firsts)
            stream = np.concatenate(codes, dtype=np.int32)[np.repeat(kept, line_tokens + 1)]
            codes = [np.insert(stream, np.cumsum(tokens[tokens > 0])[:-1], PAD)]
        else:
            if strays.any():
                raise InputError(
                    f"{document.name}, line {document.first_line + strays.argmax()}: "
                    f"{rules.stray}. Remove it, or put each sentence on a line of its own."
                )
            kept |= rules.keep_blank
            sentences.append(np.ones(np.count_nonzero(kept), np.int64))
            codes = codes if kept.all() else [_without_blank_lines(piece) for piece in some]
        parts.append(codes)
        sizes.append(int(line_bytes.sum(where=kept)))
    grouped = any(document.records for document in documents)
    return Coded(join(parts), sizes, np.concatenate(sentences) if grouped else None)


def join(documents: list[list[np.ndarray]]) -> Int[np.ndarray, " tokens"]:
    parts = [part for some in documents for part in (*some, np.array([PAD]))]
    return np.concatenate(parts[:-1] or [np.zeros(0, np.int32)], dtype=np.int32, casting="unsafe")


def _without_blank_lines(piece: Piece) -> np.ndarray:
    ends = np.cumsum(piece.line_tokens + 1) - 1
    return np.delete(piece.codes, ends[piece.line_tokens == 0])


def _first_lines(data: bytes, records: Records, raw: bool) -> Int[np.ndarray, " records"]:
    codes = np.frombuffer(data, np.uint8)
    ends = codes == ord("\n")
    if not raw and b"\r" in data:
        ends[:-1] |= (codes[:-1] == ord("\r")) & ~ends[1:]
    return np.searchsorted(np.flatnonzero(ends), np.append(0, records.ends)[:-1])


def _kept_of_records(
    name: str,
    records: Records,
    firsts: Int[np.ndarray, " records"],
    filled: Bool[np.ndarray, " lines"],
    strays: Bool[np.ndarray, " lines"],
    rules: Rules,
) -> Bool[np.ndarray, " lines"]:
    bad = np.logical_or.reduceat(strays, firsts)
    for record in np.flatnonzero(bad):
        records.rejects.add(f"{name}, {records.noun} {records.places[record]}", rules.stray)
    kept = filled.copy()
    kept[firsts] |= rules.keep_blank & ~np.logical_or.reduceat(filled, firsts)
    return kept & ~np.repeat(bad, np.diff(firsts, append=len(kept)))
