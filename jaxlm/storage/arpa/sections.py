"""The outline of an ARPA file: its preamble, its counts, a section for each order, and its end."""

import os
import re
from collections.abc import Iterator
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from jaxlm.errors import MAX_ORDER, InputError
from jaxlm.io.encodings import Block, blocks
from jaxlm.io.sources import Source, open_source, preview

# What begins the line of the preamble that says what the tokens are.
COMMENT = "# jaxlm:"

# With smaller blocks, the threads lose more in passing the GIL than they gain from the cache.
_BLOCK_BYTES = 1 << 22
_MARK = re.compile(rb"[ \t]*(\\.*)\n")
_COMMENT = re.compile(rb"^[ \t]*%b(.*)" % COMMENT.encode(), re.MULTILINE)
_COUNT = re.compile(rb"\s*ngram\s+(\d{1,9})\s*=\s*(\d{1,30})\s*")


class Section(NamedTuple):
    """The entries of one order, which must be read before the next section is asked for."""

    order: int
    line: int
    declared: int
    is_top: bool
    blocks: Iterator[Block]


class Comment(NamedTuple):
    """What follows `COMMENT` on its line."""

    text: bytes
    line: int


class _Mark(NamedTuple):
    text: bytes
    line: int


_Parts = Iterator[tuple[_Mark, Iterator[tuple[_Mark, Block]]]]


def bad_line(
    name: str, line: int | np.integer, cause: str, remedy: str = "Mend the line"
) -> InputError:
    return InputError(f"{name}, line {line}: {cause}. {remedy}, or write the ARPA file again.")


def shown(text: bytes) -> str:
    return f"{text[:80].decode(errors='replace').strip()!r}"


def outline(source: Source, encoding: str | None) -> tuple[Comment | None, Iterator[Section]]:
    """Read up to the first section, and return jaxlm's comment, if any, and the sections.

    No declared size is trusted with memory: the reader compares it with what it finds.
    """
    name, comment = source.name, None
    parts = groupby(_marked(source, encoding), lambda pair: pair[0])
    for mark, part in parts:
        text = (block for _, block in part)
        if mark.text == b"\\data\\":
            return comment, _sections(name, _counts(name, mark.line, text), parts)
        for data, line in text:
            if found := _COMMENT.search(data):
                comment = Comment(found[1], line + data.count(b"\n", 0, found.start()))
    raise InputError(f"{name} has no \\data\\ line, so it is not an ARPA file; give one.")


def has_comment(path: str) -> bool:
    """Whether a file says what its tokens are. A pipe is left unread, and counts as not saying."""
    if not os.path.isfile(path):
        return False
    with open_source(path) as source:
        return bool(_COMMENT.search(preview(source.head, None).encode()))


def _sections(name: str, counts: list[int], parts: _Parts) -> Iterator[Section]:
    def enter(expected: str) -> tuple[int, Iterator[Block]]:
        mark, part = next(parts)
        if mark.text == expected.encode():
            return mark.line, (block for _, block in part)
        if mark.text:
            raise bad_line(name, mark.line, f"{shown(mark.text)} where {expected} should be")
        raise bad_line(name, mark.line, f"the file is cut short before {expected}", "Copy it again")

    for order, declared in enumerate(counts, 1):
        line, entries = enter(f"\\{order}-grams:")
        yield Section(order, line, declared, order == len(counts), entries)
    # Reading to the very end also has a compressed file's checksum verified.
    _, rest = enter("\\end\\")
    marks = ((mark.line, mark.text) for mark, _ in parts if mark.text)
    for line, _ in chain(_filled_lines(rest), marks):
        raise bad_line(name, line, "there is text after \\end\\", "Remove it")


def _counts(name: str, line: int, header: Iterator[Block]) -> list[int]:
    counts: list[int] = []
    for line, text in _filled_lines(header):
        if not (found := _COUNT.fullmatch(text)) or int(found[1]) != len(counts) + 1:
            raise bad_line(name, line, f"{shown(text)} is not `ngram {len(counts) + 1}=COUNT`")
        if len(counts) == MAX_ORDER:
            raise bad_line(name, line, f"orders go up to {MAX_ORDER}", "Drop the higher ones")
        counts.append(int(found[2]))
    if not counts:
        raise bad_line(name, line, "no `ngram 1=COUNT` follows \\data\\", "Add the counts")
    return counts


def _filled_lines(some: Iterator[Block]) -> Iterator[tuple[int, bytes]]:
    for data, first in some:
        yield from ((n, line) for n, line in enumerate(data.split(b"\n"), first) if line.strip())


def _marked(source: Source, encoding: str | None) -> Iterator[tuple[_Mark, Block]]:
    """Blocks under the last line that began with a backslash. An empty mark ends the file."""
    mark, rest = _Mark(b"preamble", 0), Block(b"", 1)
    for data, line in blocks(source, encoding, _BLOCK_BYTES):
        start = 0
        for found in _marks(data):
            before = data[start : found.start()]
            yield mark, Block(before, line)
            mark = _Mark(found[1].strip(), line + before.count(b"\n"))
            start, line = found.end(), mark.line + 1
        yield mark, (rest := Block(data[start:], line))
    last = max(rest.first_line + rest.data.count(b"\n") - 1, 1)
    yield _Mark(b"", last), Block(b"", last)


def _marks(data: bytes) -> Iterator[re.Match[bytes]]:
    """The two bytes before a backslash rule out nearly all that are part of a word."""
    codes = np.frombuffer(data, np.uint8)
    places = np.flatnonzero(codes == ord("\\"))
    # What is before the block's start wraps around to its final line end.
    last, earlier = (codes.take(places - n, mode="wrap") for n in (1, 2))
    suspects, stop = (last == ord("\n")) | (np.maximum(last, earlier) <= ord(" ")), 0
    for place in places[suspects].tolist():
        if place >= stop:
            start, stop = data.rfind(b"\n", 0, place) + 1, data.find(b"\n", place)
            if found := _MARK.match(data, start):
                yield found
