"""Cut the files of a corpus into one run for each process, of about the same size on the disk."""

import json
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from jaxlm.errors import InputError
from jaxlm.io import encodings
from jaxlm.io.sources import Source, open_source, size_of
from jaxlm.runtime import cluster

_BLOCK_BYTES = 1 << 20


class Span(NamedTuple):
    """The whole lines between two bytes of a file, which is given by its place in the corpus."""

    file: int
    start: int = 0
    stop: int | None = None
    first_line: int = 1


def own_spans(paths: list[str], can_cut: Callable[[int], bool]) -> list[Span]:
    """This process's run. It ends at a file's end, or at a line's in a file that one `can_cut`."""
    sizes, index = [size_of(path) for path in paths], cluster.index()
    if cluster.process_count() == 1:
        return [Span(file) for file in range(len(paths))]
    if any(others != sizes for others in from_all(sizes)):
        raise InputError(
            "The processes see different files under the corpus's names; give each the same files."
        )
    cuts = [*from_all(_own_cut(paths, sizes, can_cut)), [len(paths), 0]]
    (first, start), (last, stop) = cuts[index : index + 2]
    spans = [Span(file, start * (file == first)) for file in range(first, last)]
    lines = 0
    if stop and cuts[index] != cuts[index + 1]:
        spans.append(Span(last, start * (last == first), stop))
        lines = _count_lines(paths[last], spans[-1])
    # An error names its line, so the lines that other processes have of a file are counted.
    before = sum(n for file, n in from_all([last, lines])[:index] if file == first)
    return [span._replace(first_line=1 + before) if span.start else span for span in spans]


def from_all(value: Any) -> list[Any]:
    """Every process's value, in order, as JSON carries it."""
    own = np.frombuffer(json.dumps(value).encode(), np.uint8)
    return [json.loads(data.tobytes()) for data in cluster.gather(own)]


def _own_cut(paths: list[str], sizes: list[int], can_cut: Callable[[int], bool]) -> list[int]:
    """The file and the byte at which this process starts."""
    starts = [0, *accumulate(size + 1 for size in sizes)]  # an empty file has a place too
    point = starts[-1] * cluster.index() // cluster.process_count()
    file = bisect_right(starts, point) - 1
    offset, size = point - starts[file], sizes[file]
    if not (offset and can_cut(file)):
        return [file + (2 * offset > size), 0]
    with open_source(paths[file]) as source:
        offset = _next_line(source, offset)
    return [file, offset] if offset < size else [file + 1, 0]


def _next_line(source: Source, offset: int) -> int:
    """The first byte from `offset` on that follows LF, or else the end."""
    source.narrow(place := offset - 1, None)
    for part in source.parts(_BLOCK_BYTES):
        if found := part.find(b"\n") + 1:
            return place + found
        place += len(part)
    return place


def _count_lines(path: str, span: Span) -> int:
    with open_source(path) as source:
        source.narrow(span.start, span.stop)
        return encodings.count_lines(source.parts(_BLOCK_BYTES))
