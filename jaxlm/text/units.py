"""Cut text into words, characters or bytes, with Arrow kernels on all cores."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int, Integer

from jaxlm import memory
from jaxlm.errors import InputError
from jaxlm.limits import check_tokens
from jaxlm.text.decoding import Document, decode, end_last_line

Unit = Literal["word", "char", "byte"]
UNITS: tuple[str, ...] = get_args(Unit)
BLANKS = " \t\0"

_CHUNK_BYTES = 8 << 20
# The memory that encoding takes, for each byte of English text.
_PEAK_BYTES = {"word": 5, "char": 21, "byte": 14}
_BLANKS_TO_SPACES = bytes.maketrans(BLANKS.encode(), b" " * len(BLANKS))


class Pieces(NamedTuple):
    """The tokens of some lines, without boundaries. `codes` index the distinct `types`."""

    types: pa.Array
    codes: Integer[np.ndarray, " tokens"]
    line_tokens: Int[np.ndarray, " lines"]
    line_bytes: Int[np.ndarray, " lines"]


class _Chunk(NamedTuple):
    """The whole lines `data[start:stop]` of the document `name`."""

    name: str
    data: bytes
    start: int
    stop: int


def cut(document: Document, unit: str) -> Pieces:
    """Split a document. Types come in the order of their first use, however it is chunked."""
    size = len(document.data)
    if unit == "byte":
        check_tokens(size)
    memory.require(size * _PEAK_BYTES[unit], f"tokenizing {document.name}", "Use a part of it.")
    if unit == "byte":
        return _bytes(document.data)
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        chunks = _chunks(document.name, decode(document))
        parts = list(pool.map(_words if unit == "word" else _characters, chunks))
    if len(parts) == 1:
        return parts[0]
    check_tokens(sum(len(part.codes) + len(part.line_tokens) for part in parts))
    types, codes = unify(parts)
    return Pieces(
        types,
        np.concatenate(codes),
        np.concatenate([part.line_tokens for part in parts]),
        np.concatenate([part.line_bytes for part in parts]),
    )


def unify(parts: list[Pieces]) -> tuple[pa.Array, list[Integer[np.ndarray, " _"]]]:
    """The types of all parts, and each part's codes into them."""
    if len(parts) == 1:
        return parts[0].types, [parts[0].codes]
    merged = pa.concat_arrays([part.types for part in parts]).dictionary_encode()
    tables = np.split(merged.indices.to_numpy(), np.cumsum([len(p.types) for p in parts[:-1]]))
    return merged.dictionary, [t.take(p.codes) for t, p in zip(tables, parts, strict=True)]


def split_lines(data: bytes) -> pa.Array:
    """The lines of decoded text, without their ends."""
    return pc.split_pattern(strings(data, np.array([0, len(data)])), "\n").values[:-1]


def _chunks(name: str, data: bytes) -> Iterator[_Chunk]:
    start = 0
    while (stop := data.find(b"\n", start + _CHUNK_BYTES, -1) + 1) > 0:
        yield _Chunk(name, data, start, stop)
        start = stop
    yield _Chunk(name, data, start, len(data))


def _words(chunk: _Chunk) -> Pieces:
    data = chunk.data[chunk.start : chunk.stop].translate(_BLANKS_TO_SPACES)
    lines = split_lines(data)
    if b"<s>" in data or b"</s>" in data:
        lines = _unwrap(lines, chunk)
    fields = pc.split_pattern(lines, " ")
    words, offsets = fields.values, fields.offsets.to_numpy()
    filled = _lengths(words) > 0
    if not filled.all():
        words = words.filter(filled)
        offsets = offsets - np.searchsorted(np.flatnonzero(~filled), offsets)
    return _pieces(words, np.diff(offsets), lines)


def _unwrap(lines: pa.Array, chunk: _Chunk) -> pa.Array:
    bare = pc.replace_substring_regex(lines, r"^ *<s> (?:(.*) )?</s> *$", r"\1")
    stray = pc.index(pc.match_substring_regex(bare, r"(^| )</?s>( |$)"), True).as_py()
    if stray >= 0:
        line = chunk.data.count(b"\n", 0, chunk.start) + stray + 1
        raise InputError(
            f"{chunk.name}, line {line}: <s> and </s> may only wrap a whole line, as a pair. "
            "Remove them, or put each sentence on a line of its own."
        )
    return bare


def _characters(chunk: _Chunk) -> Pieces:
    lines = split_lines(chunk.data[chunk.start : chunk.stop])
    trimmed = pc.ascii_trim(lines, BLANKS)
    data = np.frombuffer(trimmed.buffers()[2] or b"", np.uint8, _lengths(trimmed).sum())
    starts = np.flatnonzero(data & 0xC0 != 0x80)  # all but UTF-8's continuation bytes
    characters = strings(data, np.append(starts, len(data)))
    return _pieces(characters, pc.utf8_length(trimmed).to_numpy(), lines)


def _bytes(data: bytes) -> Pieces:
    codes = np.frombuffer(end_last_line(data), np.uint8)
    ends = codes == ord("\n")
    line_bytes = np.diff(np.flatnonzero(ends), prepend=-1)
    return Pieces(
        pa.array(np.arange(256, dtype=np.int32)), codes[~ends], line_bytes - 1, line_bytes
    )


def _pieces(tokens: pa.Array, line_tokens: np.ndarray, lines: pa.Array) -> Pieces:
    coded = tokens.dictionary_encode()
    return Pieces(coded.dictionary, coded.indices.to_numpy(), line_tokens, _lengths(lines) + 1)


def strings(data: bytes | np.ndarray, offsets: np.ndarray) -> pa.Array:
    """The pieces of UTF-8 `data` between consecutive offsets, without a copy."""
    buffers = pa.py_buffer(offsets.astype(np.int64, copy=False)), pa.py_buffer(data)
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers)


def _lengths(values: pa.Array) -> np.ndarray:
    return pc.binary_length(values).to_numpy()
