"""Run the counting kernel on all the cores of a CPU, by partitioning the n-grams by first token.

Input: ids on the host. Output: `SortedNgrams` without suffixes for each order from 2, on the
host and in index order.

All the n-grams that start with a range of ids are adjacent in index order, at every order, and so
are their contexts. Each range is therefore counted alone, and the results are only concatenated.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxlm.errors import MAX_ORDER
from jaxlm.ngram import segments
from jaxlm.ngram.columns import MISSING
from jaxlm.ngram.counting import kernel
from jaxlm.ngram.counting.kernel import PADDING, PositionGroups, SortedNgrams
from jaxlm.ngram.index import capacity
from jaxlm.ngram.segments import Block
from jaxlm.ngram.tables import scrambled
from jaxlm.runtime import threads, tuning
from jaxlm.runtime.transfers import adoptable, padded
from jaxlm.streams import PAD

# Positions are dealt out in this many pieces, unless those would be shorter than a block.
_PIECES = 128
# An id that is too common for one block is divided by this many bits of the next scrambled token.
_HASH_BITS = 12

# The positions of one block in increasing order, in pieces.
Positions = tuple[Int[np.ndarray, " _positions"], ...]


def sort_stream(
    stream: Int[np.ndarray, " tokens"],
    unigrams: Int[np.ndarray, " vocabulary"],
    boundary: int,
    order: int,
) -> list[SortedNgrams]:
    """Apply `sort_ngrams` to a whole stream, whose first n-grams start at padding before it."""
    size = len(stream) + order
    return sort_ngrams(padded(stream, size, PAD, before=1), unigrams, boundary, order)


def sort_ngrams(
    ids: Int[np.ndarray, " ids"], firsts: Int[np.ndarray, " vocabulary"], boundary: int, order: int
) -> list[SortedNgrams]:
    """Return the distinct n-grams of each order from 2, each padded to its `capacity`.

    N-grams start at all but the last `order - 1` ids. `firsts` counts each id at those positions.
    """
    if order == 1:
        return []
    length = len(ids) - order + 1
    segments.release(common := segments.common_size([length]))
    work = _partition(ids, length, firsts, boundary, common)

    # The system provides only the pages that are written, so unused rows cost no memory.
    tables = [[adoptable(capacity(length), np.int32) for _ in range(3)] for _ in range(order - 1)]
    sizes = [0] * (order - 1)
    count = tuning.carried(partial(_count_block, ids, boundary, order))
    for found in threads.streamed(count, (work.pop(0) for _ in range(len(work)))):
        below = 0
        for n, (table, columns) in enumerate(zip(tables, found, strict=True)):
            rows = slice(sizes[n], sizes[n] + len(columns[0]))
            for column, values, offset in zip(table, columns, (below, 0, 0), strict=True):
                segments.write(column, rows, values, offset)
            below, sizes[n] = rows.start, rows.stop
    del ids, count
    segments.release(common)
    return list(map(_trimmed, tables, sizes))


def programs(tokens: int) -> list[Callable[[], Any]]:
    """Return a function that lowers the program that `sort_ngrams` needs for so many tokens."""
    size = segments.usual_size(segments.common_size([tokens + 1]))
    column: Any = jax.ShapeDtypeStruct((size,), np.int32)
    ids = jax.ShapeDtypeStruct((size + MAX_ORDER,), np.int32)
    return [partial(kernel.extend.lower, PositionGroups(*[column] * 4), None, ids, 0, False)]


def by_id(
    ids: np.ndarray, sizes: np.ndarray, common: int, padding: int = 0
) -> tuple[list[Block], list[Positions]]:
    """Divide positions among blocks, each of which takes a range of ids.

    `sizes` counts each id, and `PAD` counts as the id `padding`.
    """
    blocks, owners = _blocks(sizes, common)
    owners = np.append(owners, owners[padding])  # The last entry is that of `PAD`.
    step = max(len(ids) // _PIECES, segments.usual_size(common))

    def deal(start: int) -> list[np.ndarray]:
        positions = np.arange(start, stop := min(start + step, len(ids)), dtype=np.int32)
        return _deal(positions, owners.take(ids[start:stop], mode="wrap"), len(blocks))

    return blocks, [*zip(*threads.each(deal, range(0, len(ids), step)), strict=True)]


def _partition(
    ids: np.ndarray, length: int, firsts: np.ndarray, boundary: int, common: int
) -> list[tuple[int, Positions]]:
    """Divide the first `length` positions among blocks. Return each block's size and positions."""
    sizes = firsts.copy()
    sizes[boundary] += length - sizes.sum()  # An n-gram that starts at padding starts a sentence.
    blocks, dealt = by_id(ids[:length], sizes, common, padding=boundary)

    def by_second_token(block: Block, pieces: Positions) -> list[tuple[int, Positions]]:
        if block.size == segments.usual_size(common):
            return [(block.size, pieces)]
        positions = np.concatenate(pieces)
        hashes = scrambled(ids[1:].take(positions)) >> 32 - _HASH_BITS
        parts, owners = _blocks(np.bincount(hashes), common)
        dealt = _deal(positions, owners.take(hashes), len(parts))
        return [(part.size, (own,)) for part, own in zip(parts, dealt, strict=True)]

    divided = chain(*threads.each(tuning.carried(by_second_token), blocks, dealt))
    return [(size, pieces) for size, pieces in divided if any(map(len, pieces))]


def _blocks(sizes: np.ndarray, common: int) -> tuple[list[Block], np.ndarray]:
    """Cut segments of these sizes into blocks. Also return the number of each segment's block."""
    blocks = segments.cut(len(sizes), np.cumsum(np.append(0, sizes)).item, common)
    numbers = np.arange(len(blocks), dtype=np.min_scalar_type(len(blocks)))
    return blocks, numbers.repeat([each.segments.stop - each.segments.start for each in blocks])


def _deal(positions: np.ndarray, owners: np.ndarray, count: int) -> list[np.ndarray]:
    """Return the positions of each of `count` owners."""
    cuts = np.bincount(owners, minlength=count).cumsum()[:-1]
    return np.split(positions.take(owners.argsort(kind="stable")), cuts)


def _count_block(
    ids: np.ndarray, boundary: int, order: int, work: tuple[int, Positions]
) -> list[list[np.ndarray]]:
    """Return the contexts, tokens and counts of each order. Rows count from the block's first."""
    size, positions = work[0], np.concatenate(work[1], dtype=np.intp)
    # The kernel numbers these positions from 0, and sees only the tokens that it needs next.
    zeros = np.zeros(size, np.int32)
    contexts = padded(zeros[: len(positions)], size, MISSING)
    empty: Any = np.arange(-1, size - 1, dtype=np.int32), contexts, zeros, zeros + len(positions)
    groups, found = PositionGroups(*empty), []
    # Reading each window of `order` tokens as one item costs only one cache miss.
    windows = np.ndarray(len(ids) - order + 1, f"V{order * ids.itemsize}", ids, strides=ids.strides)
    for n, column in enumerate(windows[positions].view(np.int32).reshape(-1, order).T):
        tokens = padded(column, size + MAX_ORDER, PAD, before=n)
        groups, rows, real = kernel.extend(groups, None, tokens, boundary, n == 0)
        found.append([np.asarray(column)[: int(real)] for column in rows[:3]])
    (_, first_ids, _), *found = found
    found[0][0] = first_ids.take(found[0][0])
    return found


def _trimmed(table: list[np.ndarray], size: int) -> SortedNgrams:
    columns: list[Any] = [column[: capacity(size)] for column in table]
    for column, padding in zip(columns, PADDING, strict=False):
        column[size:] = padding
    return SortedNgrams(*columns)
