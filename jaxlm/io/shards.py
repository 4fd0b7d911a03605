"""Divide the files of a corpus among the processes of a job, in shards of about equal size.

A shard is a list of byte ranges. Concatenated in the order of the processes, the shards are the
corpus.
"""

import json
import os
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from jaxlm.errors import InputError
from jaxlm.io import encodings
from jaxlm.io.sources import Source, name_of, open_source, size_of
from jaxlm.runtime import cluster

_BLOCK_BYTES = 1 << 20


class ByteRange(NamedTuple):
    """The whole lines from `start` to `stop` in a file, which is given by its index."""

    file: int
    start: int = 0
    stop: int | None = None
    first_line: int = 1

    @property
    def is_whole_file(self) -> bool:
        return self.start == 0 and self.stop is None


def own_ranges(paths: list[str], can_split: Callable[[int], bool]) -> list[ByteRange]:
    """Return the byte ranges that this process reads.

    A range ends at a file boundary, or at a line boundary in a file whose index `can_split`
    accepts.
    """
    sizes, index = [size_of(path) for path in paths], cluster.process_index()
    if any(others != sizes for others in gather_json(sizes)):
        raise InputError(
            "The processes see different files under the corpus's names; give each the same files."
        )
    starts = [*gather_json(_own_start(paths, sizes, can_split)), [len(paths), 0]]
    (first, start), (last, stop) = starts[index : index + 2]
    ranges = [ByteRange(file, start if file == first else 0) for file in range(first, last)]
    lines = 0
    if stop and starts[index] != starts[index + 1]:
        ranges.append(ByteRange(last, start if last == first else 0, stop))
        lines = _count_lines(paths[last], ranges[-1])
    # Errors give line numbers, so add up the lines that earlier processes have of the first file.
    before = sum(count for file, count in gather_json([last, lines])[:index] if file == first)
    return [each._replace(first_line=1 + before) if each.start else each for each in ranges]


def check_shared(*paths: str) -> None:
    """Refuse standard input and pipes if several processes have to read them."""
    for path in paths if cluster.process_count() > 1 else ():
        is_stored = os.path.isfile(path) or os.path.isdir(path)
        if path == "-" or (os.path.exists(path) and not is_stored):
            raise InputError(
                f"Many processes cannot share {name_of(path)}; give files that all can read."
            )


def gather_json(value: Any) -> list[Any]:
    """Return the value of every process, in order. Values travel as JSON."""
    own = np.frombuffer(json.dumps(value).encode(), np.uint8)
    return [json.loads(data.tobytes()) for data in cluster.gather(own)]


def _own_start(paths: list[str], sizes: list[int], can_split: Callable[[int], bool]) -> list[int]:
    """Return the file and the byte offset at which this process's shard starts."""
    if cluster.process_index() == 0:
        return [0, 0]
    starts = [0, *accumulate(size + 1 for size in sizes)]  # An empty file needs a position too.
    target = starts[-1] * cluster.process_index() // cluster.process_count()
    file = bisect_right(starts, target) - 1
    offset, size = target - starts[file], sizes[file]
    if not (offset and can_split(file)):
        return [file + 1, 0] if 2 * offset > size else [file, 0]
    with open_source(paths[file]) as source:
        offset = _next_line(source, offset)
    return [file, offset] if offset < size else [file + 1, 0]


def _next_line(source: Source, offset: int) -> int:
    """Return the start of the first line at or after `offset`, or else the size of the file."""
    source.narrow(position := offset - 1, None)
    for part in source.parts(_BLOCK_BYTES):
        if found := part.find(b"\n") + 1:
            return position + found
        position += len(part)
    return position


def _count_lines(path: str, byte_range: ByteRange) -> int:
    with open_source(path) as source:
        source.narrow(byte_range.start, byte_range.stop)
        return encodings.count_lines(source.parts(_BLOCK_BYTES))
