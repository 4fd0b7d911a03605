"""The outline of an ARPA file: its counts, a section for each order, and its end."""

import re
from collections.abc import Iterator
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from jaxlm.errors import InputError
from jaxlm.limits import MAX_ORDER
from jaxlm.text.decoding import Block, blocks
from jaxlm.text.sources import Source

# With smaller blocks, the threads lose more in passing the GIL than they gain from the cache.
_BLOCK_BYTES = 1 << 21
_MARK = re.compile(rb"[ \t]*(\\.*)\n")
_COUNT = re.compile(rb"\s*ngram\s+(\d{1,9})\s*=\s*(\d{1,30})\s*")


class Section(NamedTuple):
    """The entries of one order, which must be read before the next section is asked for."""

    order: int
    line: int
    declared: int
    blocks: Iterator[Block]


class _Mark(NamedTuple):
    text: bytes
    line: int


def bad_line(
    name: str, line: int | np.integer, cause: str, remedy: str = "Mend the line"
) -> InputError:
    return InputError(f"{name}, line {line}: {cause}. {remedy}, or write the ARPA file again.")


def shown(text: bytes) -> str:
    return f"{text[:80].decode(errors='replace').strip()!r}"


def sections(source: Source, encoding: str | None) -> Iterator[Section]:
    """No declared size is trusted with memory: the reader compares it with what it finds."""
    name = source.name
    parts = groupby(_marked(source, encoding), lambda pair: pair[0])
    for mark, part in parts:
        if mark.text == b"\\data\\":
            counts = _counts(name, mark.line, (block for _, block in part))
            break
    else:
        raise InputError(f"{name} has no \\data\\ line, so it is not an ARPA file; give one.")

    def enter(expected: str) -> tuple[int, Iterator[Block]]:
        mark, part = next(parts)
        if mark.text == expected.encode():
            return mark.line, (block for _, block in part)
        if mark.text:
            raise bad_line(name, mark.line, f"{shown(mark.text)} where {expected} should be")
        raise bad_line(name, mark.line, f"the file is cut short before {expected}", "Copy it again")

    for order, declared in enumerate(counts, 1):
        line, entries = enter(f"\\{order}-grams:")
        yield Section(order, line, declared, entries)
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
    mark, last = _Mark(b"preamble", 0), 1
    for data, first in blocks(source, encoding, _BLOCK_BYTES):
        codes = np.frombuffer(data, np.uint8)
        starts = np.append(0, np.flatnonzero(codes[:-1] == ord("\n")) + 1)
        initials = codes.take(starts)
        start, line, last = 0, first, first + len(starts) - 1
        suspects = (initials == ord("\\")) | (initials == ord(" ")) | (initials == ord("\t"))
        for n in np.flatnonzero(suspects).tolist():
            if found := _MARK.match(data, starts[n]):
                yield mark, Block(data[start : found.start()], line)
                mark, start, line = _Mark(found[1].strip(), first + n), found.end(), first + n + 1
        yield mark, Block(data[start:], line)
    yield _Mark(b"", last), Block(b"", last)
