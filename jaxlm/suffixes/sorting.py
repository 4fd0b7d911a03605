"""Sort the suffixes of a stream by prefix doubling (Manber and Myers 1993).

Input: a checked stream. Output: its `Suffixes`, on the device.

Suffixes that agree on their first `depth` tokens form a group, and their *rank* is the group's
first slot. Sorting each group by the ranks that lie `depth` tokens further on doubles the depth. A
suffix that is alone in its group has its final rank, and leaves the work.
"""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxlm.model import Ids
from jaxlm.ngram import segments
from jaxlm.ngram.columns import MISSING, cumulative, take
from jaxlm.ngram.counting import partition
from jaxlm.ngram.counting.kernel import sort_groups
from jaxlm.runtime import devices, threads, tuning
from jaxlm.runtime.transfers import adoptable, padded, tree_to_device
from jaxlm.streams import PAD
from jaxlm.suffixes.search import END, Suffixes, bisect

# An accelerator's arrays shrink by this factor at a time, because each size needs a compilation.
_SHRINK = 4
# The peak memory for each token in a CPU's arrays, for each token that a round's program holds, and
# for each id of the vocabulary.
_BYTES_ON_HOST, _BYTES_AT_ONCE, _BYTES_FOR_ID = 20, 60, 32


class Groups(NamedTuple):
    """The suffixes that are still being sorted. The members of a group are adjacent."""

    positions: Int[Array | np.ndarray, " slots"]
    ranks: Int[Array | np.ndarray, " slots"]

    def part(self, slots: slice) -> "Groups":
        return Groups(self.positions[slots], self.ranks[slots])


def planned_bytes(tokens: int, vocabulary: int, in_blocks: int = 0) -> int:
    """Estimate the peak memory of a sort. A CPU holds `in_blocks` tokens in blocks at a time."""
    size = tokens * _BYTES_AT_ONCE
    if tuning.current().host_memory:
        size = tokens * _BYTES_ON_HOST + in_blocks * _BYTES_AT_ONCE
    return size + vocabulary * _BYTES_FOR_ID


def require_memory(
    tokens: int, vocabulary: int = 0, in_blocks: int = 0, *, is_estimate: bool = False
) -> None:
    """Refuse a stream that is too long to sort on the current device.

    A length that is only an estimate is refused if even half of it is too long.
    """
    size, on_host = planned_bytes(tokens, vocabulary, in_blocks), tuning.current().host_memory
    if is_estimate and size // 2 <= devices.free_memory():
        return
    remedy = "Index the corpus in several parts, whose counts add up, or "
    remedy += "use a larger machine." if on_host else 'pass `device="cpu"`.'
    length = f"about {tokens:,}" if is_estimate else f"{tokens:,}"
    devices.require_memory(size, f"indexing {length} tokens", remedy)


def sort_suffixes(stream: Ids, vocabulary: int) -> Suffixes:
    """Sort the suffixes of a stream whose ids are below `vocabulary`, if that fits in memory."""
    require_memory(np.size(stream), vocabulary)
    if tuning.current().host_memory:
        return tree_to_device(_in_blocks(np.asarray(stream), vocabulary))
    return _at_once(stream, vocabulary)


@jax.jit
def _split(groups: Groups, keys: Int[Array, " slots"]) -> tuple[Groups, Int[Array, ""]]:
    """Sort each group by its keys, and split it wherever they differ.

    The suffixes that are still tied with another come first in the result, and their number is
    returned too. A slot whose rank is `MISSING` is padding.
    """
    slots = jnp.arange(len(keys), dtype=jnp.int32)
    opens = (slots == 0) | (groups.ranks != jnp.roll(groups.ranks, 1)) | (groups.ranks == MISSING)
    first = _last_flagged(opens)
    stop = len(keys) - _last_flagged(jnp.roll(opens, -1)[::-1])[::-1]
    source = sort_groups(first, stop - first, keys.astype(jnp.uint32))
    positions, keys = take(groups.positions, source), take(keys, source)

    opens |= keys != jnp.roll(keys, 1)
    ranks = groups.ranks + _last_flagged(opens) - first
    tied = ~(opens & jnp.roll(opens, -1))
    ties = cumulative(tied.astype(jnp.int32))
    places = jnp.where(tied, ties - 1, ties[-1] + slots - ties)
    return Groups(_moved(positions, places), _moved(ranks, places)), ties[-1]


def _last_flagged(flags: Bool[Array, " slots"]) -> Int[Array, " slots"]:
    """Return the last slot up to each slot whose flag is set."""

    def loop(slots: Array) -> Array:
        return lax.scan(lambda last, x: (jnp.maximum(last, x),) * 2, slots[0], slots)[1]

    slots = jnp.where(flags, jnp.arange(len(flags), dtype=jnp.int32), 0)
    return tuning.select(attrgetter("serial_sums"), loop, lax.cummax, slots)


def _moved(values: Array, places: Array) -> Array:
    """Move each value to its place, given a permutation."""
    moved = jnp.empty_like(values).at[places]
    return moved.set(values, mode="drop", unique_indices=True, wrap_negative_indices=False)


def _at_once(stream: Ids, vocabulary: int) -> Suffixes:
    """Run each round as one program. Only the number of ties returns to the host."""
    stream = jax.device_put(stream)
    groups, ranks = _begin(stream)
    depth, ties, least = 0, len(ranks), tuning.current().block_rows // _SHRINK**2
    while ties:
        if max(ties, least) <= (size := len(groups.ranks) // _SHRINK):
            groups = groups.part(slice(size))
        groups, ranks, ties = _round(groups, ranks, depth)
        depth, ties = max(2 * depth, 1), int(ties)
    positions, starts = _finish(stream, ranks, vocabulary)
    return Suffixes(positions, ranks, starts)


@jax.jit
def _begin(stream: Array) -> tuple[Groups, Array]:
    """Put all suffixes in one group, which a round of depth 0 sorts by their first symbols."""
    symbols = _framed(stream) - END
    return Groups(jnp.arange(len(symbols), dtype=jnp.int32), jnp.zeros_like(symbols)), symbols


@jax.jit(donate_argnums=(0, 1))
def _round(groups: Groups, ranks: Array, depth: int | Array) -> tuple[Groups, Array, Array]:
    groups, ties = _split(groups, take(ranks, groups.positions + depth))
    return groups, ranks.at[groups.positions].set(groups.ranks, unique_indices=True), ties


@jax.jit(static_argnums=2)
def _finish(stream: Array, ranks: Array, vocabulary: int) -> tuple[Array, Array]:
    """Invert the ranks, and search for each id's slots. Counting them would contend for atomics."""
    positions, text = _moved(jnp.arange(len(ranks), dtype=jnp.int32), ranks), _framed(stream)
    ids, size = jnp.arange(vocabulary + 1, dtype=jnp.int32), len(ranks)
    low, high = jnp.zeros_like(ids), jnp.full_like(ids, size)
    return positions, bisect(low, high, size, lambda slot: take(text, take(positions, slot)) < ids)


def _framed(stream: Array) -> Array:
    return jnp.pad(stream, 1, constant_values=(PAD, END))


def _in_blocks(stream: np.ndarray, vocabulary: int) -> Suffixes:
    """Run each round on blocks of whole groups, one on each core."""
    ranks = padded(stream, len(stream) + 2, PAD, before=1)
    ranks[-1] = END
    ranks -= END
    common = segments.common_size([len(ranks)])
    everything, starts = _by_symbol(ranks, vocabulary - END, common)
    groups, depth = everything, 1
    while len(groups.ranks):
        groups, depth = _round_in_blocks(groups, ranks, depth, common), 2 * depth

    def invert(part: slice) -> None:
        everything.positions[ranks[part]] = np.arange(part.start, part.stop, dtype=np.int32)

    threads.each(invert, threads.slices(len(ranks)))
    return Suffixes(everything.positions, ranks, starts[-END:])


def _by_symbol(symbols: np.ndarray, size: int, common: int) -> tuple[Groups, np.ndarray]:
    """Group the positions by symbol, and overwrite each symbol with the rank of its group."""
    sizes = np.bincount(symbols, minlength=size)
    # A block holds whole groups, so the commonest ids decide how much memory the cores need.
    require_memory(len(symbols) - 2, 0, int(np.sort(sizes)[-threads.cores() :].sum()))
    starts = np.pad(sizes, (1, 0)).cumsum(dtype=np.int32)
    groups = Groups(adoptable(len(symbols), np.int32), adoptable(len(symbols), np.int32))

    def gather(block: segments.Block, pieces: partition.Positions) -> None:
        positions = np.concatenate(pieces, dtype=np.int64)
        if block.segments.stop - block.segments.start > 1:
            positions |= symbols.take(positions).astype(np.int64) << 32
            positions.sort()
        groups.positions[block.rows] = positions  # This keeps the low 32 bits.
        groups.ranks[block.rows] = starts[block.segments].repeat(sizes[block.segments])

    def rank(part: slice) -> None:
        symbols[part] = starts.take(symbols[part])

    threads.each(gather, *partition.by_id(symbols, sizes, common))
    threads.each(rank, threads.slices(len(symbols)))
    return groups, starts


def _round_in_blocks(groups: Groups, ranks: np.ndarray, depth: int, common: int) -> Groups:
    """Update the ranks, and return the groups that are left. They overwrite the given ones."""

    def split(block: Groups) -> Groups:
        positions, old, count = *map(np.asarray, block), len(block.ranks)
        size, keys = segments.block_size(count, common), ranks[depth:].take(positions, mode="clip")
        whole = Groups(padded(positions, size, 0), padded(old, size, MISSING))
        found, ties = _split(whole, padded(keys, size, 0))
        positions[:], old[:] = (np.asarray(column)[:count] for column in found)
        return block.part(slice(int(ties)))

    def publish(block: Groups) -> None:
        ranks[block.positions] = block.ranks

    blocks = [*map(groups.part, _whole_groups(groups.ranks, segments.usual_size(common)))]
    tied, kept = segments.each(split, blocks), 0
    threads.each(publish, blocks)  # Every block had to read the old ranks first.
    for block in tied:
        slots = slice(kept, kept := kept + len(block.ranks))
        groups.positions[slots], groups.ranks[slots] = block
    return groups.part(slice(kept))


def _whole_groups(ranks: Any, size: int) -> Iterator[slice]:
    """Cut sorted ranks into slices of up to `size`. A larger group gets a slice to itself."""
    start = 0
    while start + size < len(ranks):
        rank = ranks[start + size]
        stop = ranks.searchsorted(rank, "right" if rank == ranks[start] else "left")
        yield slice(start, start := int(stop))
    yield slice(start, len(ranks))
