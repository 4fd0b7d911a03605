"""Cut a table into blocks of whole segments, so that a CPU can work on them with all its cores.

A segment is a group of adjacent rows that a kernel must see together, such as the n-grams of one
context. An accelerator runs each kernel on a whole table. A CPU runs the same kernel on blocks,
which stay in its cache and need little temporary memory. Blocks also have fixed sizes, so one
compiled program serves every order, and every corpus of a similar size.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlm.errors import MAX_ROWS
from jaxlm.ngram.index import capacity
from jaxlm.runtime import memory, threads, tuning
from jaxlm.runtime.transfers import padded

_LEAST_SIZE = 1024
_LARGEST_SIZE = capacity(MAX_ROWS)
# A table of up to this size is one block, because starting threads would cost more than it saves.
_UNDIVIDED_SIZE = 1 << 14


class Block(NamedTuple):
    """Some consecutive segments and their rows. Neither are more than `size`."""

    segments: slice
    rows: slice
    size: int

    def read(self, column: np.ndarray, padding: Any) -> np.ndarray:
        """Return this block's rows of a column, padded to `size`."""
        return padded(column[self.rows], self.size, padding)

    def read_segments(self, segments: np.ndarray) -> np.ndarray:
        """Return the segment of each row, counted from this block's first. Padding is negative."""
        ids = self.read(segments, -1)
        ids -= self.segments.start
        return ids


def common_size(sizes: Iterable[int]) -> int:
    """Return the one size to which a block's kernel sees all the whole columns of a table padded.

    It is a power of two. The sizes of small tables are even further apart, because their padding
    costs less than compiling again.
    """
    bits = (max(_LEAST_SIZE, *sizes) - 1).bit_length()
    return min(1 << (bits + bits % 2 if is_coarse(1 << bits) else bits), _LARGEST_SIZE)


def likely_size(tokens: int) -> int:
    """Guess the `common_size` of a corpus's n-grams. Most long n-grams of a text are distinct."""
    return common_size([tokens * 3 // 4])


def is_coarse(size: int) -> bool:
    """Return whether a table is so small that compiling takes longer than working on it."""
    return size <= tuning.current().coarse_size


def usual_size(common: int) -> int:
    """Return the size of a block. Only a longer segment gets a larger block, to itself."""
    rows = tuning.current().block_rows
    if not is_coarse(common):
        return rows
    return min(rows // 2, common if common <= _UNDIVIDED_SIZE else common // 4)


def block_size(rows: int, common: int) -> int:
    """Return the size of the block that holds these rows."""
    rounded = 1 << (rows - 1).bit_length() if is_coarse(rows) else capacity(rows)
    return max(usual_size(common), rounded)


def cut(count: int, first_row: Callable[[int], int], common: int) -> list[Block]:
    """Cut `count` segments into blocks. `first_row(count)` is the number of all their rows."""
    blocks, start, usual = [], 0, usual_size(common)
    while start < count:
        first, stops = first_row(start), range(start + 1, min(start + usual, count) + 1)
        stop = start + max(bisect_right(stops, first + usual, key=first_row), 1)
        rows = slice(first, first_row(stop))
        blocks.append(Block(slice(start, stop), rows, block_size(rows.stop - first, common)))
        start = stop
    return blocks


def each(function: Callable[[Any], Any], blocks: list[Any]) -> list[Any]:
    """Call `function` on the blocks in threads, with this thread's device."""
    return threads.each(tuning.carried(without_mesh(function)), blocks)


def without_mesh(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that it runs under `jax.set_mesh(None)`, as all work on blocks does.

    JAX 0.10 tells this state from that of a new thread, and would compile a program for each.
    """

    def call(*arguments: Any) -> Any:
        with jax.core.eval_context(), jax.set_mesh(None):
            return function(*arguments)

    return call


def release(common: int) -> None:
    """Return the threads' freed memory to the system, unless the table is too small to matter."""
    if not is_coarse(common):
        memory.release()


def compacted(column: Any) -> np.ndarray:
    """Copy a short column out of the much longer `adoptable` array that it would keep alive.

    Unwritten padding is free only in fresh pages, and small allocations reuse freed memory.
    """
    is_wasteful = is_coarse(len(column)) and 2 * column.nbytes < column.base.nbytes
    return padded(column, len(column), 0) if is_wasteful else column


def write(column: np.ndarray, part: slice, values: Any, offset: int = 0) -> None:
    """Fill `column[part]` with the first of a block's results, plus `offset`."""
    target = column[part]
    np.add(np.asarray(values)[: len(target)], offset, out=target)
