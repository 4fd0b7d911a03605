"""Add up counts, by way of tallies of sorted runs."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxlm.errors import InputError
from jaxlm.model import is_traced
from jaxlm.ngram.counting.counts import CARRY_BITS, Counts, Level, Linked, assemble, histogram, link
from jaxlm.ngram.counting.kernel import Rows
from jaxlm.ngram.counting.runs import (
    REMEDY,
    DeviceRun,
    Run,
    can_merge,
    keys_of,
    merge_on_device,
    merge_on_host,
    on_device,
    on_host,
    relabel,
    trimmed,
)
from jaxlm.ngram.index import MISSING, Index, capacity, take
from jaxlm.ngram.tables import Table, index_of, suffix_rows
from jaxlm.runtime import devices, forks, memory, tuning
from jaxlm.runtime.transfers import to_device, to_host, tree_to_device
from jaxlm.streams import Alphabet

# Counts as sorted runs, which can be added up and renumbered.
#
# An accelerator does that work while an order fits its memory, and the host does it otherwise.

# The peak on the host for each n-gram, while two tallies merge.
TALLY_BYTES = 28


class Tally(NamedTuple):
    """The count of each id, and a run for each order from 2 up. The unigrams of a corpus in chunks
    are counted apart, so those of a chunk's own tally are zeros.
    """

    unigrams: Int[np.ndarray, " vocabulary"]
    runs: list[Run | DeviceRun]

    @property
    def sizes(self) -> list[int]:
        return [len(self.unigrams), *(run.size for run in self.runs)]

    def move_to_host(self) -> None:
        for n, run in enumerate(self.runs):
            self.runs[n] = on_host(run)


class Total:
    """A running sum of tallies, which are used up.

    Tallies wait on a stack, and merge when they are of like size. So a row is copied only a
    logarithmic number of times, and the stack holds at most twice the distinct n-grams.
    """

    def __init__(self) -> None:
        self.stack: list[Tally] = []

    def add(self, tally: Tally) -> None:
        stack = self.stack
        stack.append(tally)
        while len(stack) > 1 and 2 * sum(stack[-1].sizes) >= sum(stack[-2].sizes):
            stack[-2:] = [merged(stack[-2:])]


def total(tallies: Iterable[Tally]) -> Tally:
    """The sum of one or more tallies, which are used up."""
    running = Total()
    for tally in tallies:
        running.add(tally)
    return merged(running.stack)


def merged(tallies: Sequence[Tally]) -> Tally:
    """Their sum, over the largest vocabulary. Each gives up its runs as they are merged."""
    if len(tallies) == 1:
        return tallies[0]
    unigrams = np.zeros(max(len(tally.unigrams) for tally in tallies), np.int64)
    for tally in tallies:
        unigrams[: len(tally.unigrams)] += tally.unigrams
    return _summed(tallies, unigrams, None)


def relabelled(tally: Tally, ids: Int[np.ndarray, " old"], size: int) -> Tally:
    """The tally, which is used up, with `ids[t]` for each token `t`. Tokens may share an id."""
    unigrams = np.zeros(size, np.int64)
    np.add.at(unigrams, ids, tally.unigrams)
    if np.array_equal(ids, np.arange(len(ids))):
        return Tally(unigrams, tally.runs)
    return _summed([tally], unigrams, ids)


def _summed(tallies: Sequence[Tally], unigrams: np.ndarray, ids: np.ndarray | None) -> Tally:
    """Merge order by order. Each order's new rows are the contexts of the next."""
    first = np.arange(len(unigrams), dtype=np.int32) if ids is None else ids
    result, moved = Tally(unigrams, []), [first] * len(tallies)
    while tallies[0].runs:
        run, moved = _order([tally.runs.pop(0) for tally in tallies], moved, ids)
        result.runs.append(run)
        memory.release()
    return result


def _order(
    runs: list[Run | DeviceRun], contexts: list[Any], ids: np.ndarray | None
) -> tuple[Run | DeviceRun, list[Any]]:
    if can_merge(runs):
        with devices.unless_exhausted():
            return merge_on_device(runs, contexts, ids)
    held, contexts = [on_host(run) for run in runs], [to_host(rows) for rows in contexts]
    if ids is None:
        return merge_on_host(held, contexts)
    run, moved = relabel(held[0], contexts[0], ids)
    return run, [moved]


# Between the linked counts that smoothing reads and the tallies that can be added up.

# The peak for each n-gram, from linking the counts to saving their model.
MODEL_BYTES = 48


@forks.checked
def merge(counts: Any, *others: Any) -> Counts:
    """The counts of all their corpora together. They must share an alphabet and an order."""
    for each in counts, *others:
        if not isinstance(each, Counts) or is_traced(each) or np.ndim(each.levels[0].counts) != 1:
            raise InputError("merge takes what count returns, one argument each, and not in jit.")
        if (each.alphabet, each.order) != (counts.alphabet, counts.order):
            raise InputError(
                f"Counts of order {counts.order} over {counts.alphabet} cannot merge with those of "
                f"order {each.order} over {each.alphabet}; count with one tokenizer and one order."
            )
    with jax.set_mesh(None):  # one that the caller has set would clash with work on one device
        return counts_of(total(map(tally_of, (counts, *others))), counts.alphabet)


def tally_of(counts: Counts) -> Tally:
    runs: list[Run | DeviceRun] = []
    for level, index in zip(counts.levels[1:], counts.indexes, strict=True):
        size = int(index.size)
        if level.carries is None and tuning.current().merges_on_device:
            rows = Rows(level.contexts, index.tokens, level.counts, None)
            runs.append(trimmed(rows, size))
        else:
            keys = keys_of(to_host(level.contexts)[:size], to_host(index.tokens)[:size])
            runs.append(Run(keys, _whole(level)[:size]))
    return Tally(_whole(counts.levels[0]).astype(np.int64), runs)


def counts_of(tally: Tally, alphabet: Alphabet) -> Counts:
    """Index and link a tally, which is used up. Counts too large for an accelerator to smooth are
    left with the host's CPU.
    """
    rows, wide = sum(tally.sizes), tally.unigrams.sum() >= 2**31
    size = rows * (MODEL_BYTES + 16 * bool(wide))
    carries = _split_off_carries(tally) if wide else None
    fits = size <= devices.free_memory() + _held(tally, DeviceRun)
    if tuning.current().merges_on_device and fits:
        with devices.unless_exhausted():
            return _assembled(tally, _link_on_device(tally, alphabet), carries, alphabet)
    tally.move_to_host()
    with jax.default_device(home := _home_of_large_counts()):
        held = _held(tally, Run) if tuning.current().host_memory else 0
        memory.require(size, f"a model of {rows:,} n-grams", REMEDY, devices.free_memory() + held)
        counts = _assembled(tally, [*_link_on_host(tally, alphabet)], carries, alphabet)
    return counts if home == devices.current() else jax.device_put(counts, home)


def _home_of_large_counts() -> jax.Device:
    """The device for counts that the host indexes: the CPU, if JAX may use it."""
    if not tuning.current().host_memory:
        with contextlib.suppress(InputError):
            return devices.find("cpu")
    return devices.current()


def _assembled(
    tally: Tally, orders: list[Linked], carries: list[np.ndarray] | None, alphabet: Alphabet
) -> Counts:
    """The tally is emptied only now, when nothing more can fail for lack of memory."""
    counts = assemble(to_device(_remainders(tally.unigrams), alphabet.size, 0), orders, alphabet)
    if carries is not None:
        levels = (
            level._replace(carries=to_device(own, len(level.counts), 0))
            for level, own in zip(counts.levels, carries, strict=True)
        )
        counts = replace(counts, levels=tuple(levels))
    jax.block_until_ready(counts)
    tally.runs.clear()
    memory.release()
    return counts


def _held(tally: Tally, kind: type) -> int:
    """The bytes of the runs of one kind, which are free again before smoothing."""
    return sum(12 * run.size for run in tally.runs if isinstance(run, kind))


def _link_on_device(tally: Tally, alphabet: Alphabet) -> list[Linked]:
    """This leaves the tally whole, for the host to take over if the device runs out of memory."""
    orders: list[Linked] = []
    for n, run in enumerate(tally.runs, 1):
        rows, below = on_device(run), orders[-1] if orders else None
        top = n == len(tally.runs)
        orders.append(_link(rows, below, capacity(run.size), alphabet.size, top))
    return orders


@jax.jit(static_argnums=(2, 3, 4))
def _link(rows: Rows, below: Linked | None, size: int, vocabulary: int, top: bool) -> Linked:
    """An n-gram's suffix is its context's suffix with the same last token."""
    rows = rows.resized(size)
    if below is None:
        return link(rows._replace(suffixes=rows.tokens), vocabulary, vocabulary, top)
    shorter = jnp.where(rows.counts > 0, take(below.level.suffixes, rows.contexts), MISSING)
    rows = rows._replace(suffixes=below.index.find(shorter, rows.tokens))
    return link(rows, len(below.level.counts), vocabulary, top)


def _link_on_host(tally: Tally, alphabet: Alphabet) -> Iterator[Linked]:
    indexes: list[Index] = []
    suffixes, below = np.zeros(0, np.int32), alphabet.size
    while tally.runs:
        contexts, tokens, counts = tally.runs.pop(0).columns()
        memory.release()
        suffixes = suffix_rows(indexes[-1] if indexes else None, suffixes, contexts, tokens)
        no_weights = np.broadcast_to(np.float32(0), len(tokens))
        indexes.append(index_of(Table(contexts, tokens, no_weights, no_weights), indexes, alphabet))
        size = len(indexes[-1].tokens)
        level = Level(
            to_device(_remainders(counts), size, 0),
            jnp.zeros(0 if tally.runs else size, jnp.int32),
            to_device(contexts, size, MISSING),
            to_device(suffixes, size, MISSING),
        )
        yield Linked(histogram(level.suffixes, below), level, tree_to_device(indexes[-1]), None)
        below = size


def _split_off_carries(tally: Tally) -> list[np.ndarray]:
    """Each order's carries. The runs keep what remains, which fits 32 bits."""
    carries = [_carries(tally.unigrams)]
    for n, run in enumerate(tally.runs):
        carries.append(_carries(run.counts) if isinstance(run, Run) else np.zeros(0, np.int32))
        if isinstance(run, Run):
            tally.runs[n] = run._replace(counts=_remainders(run.counts))
    return carries


def _carries(counts: np.ndarray) -> np.ndarray:
    return np.maximum((counts >> CARRY_BITS) - 1, 0).astype(np.int32)


def _remainders(counts: np.ndarray) -> np.ndarray:
    if counts.dtype == np.int32:
        return counts
    return (counts - (_carries(counts).astype(np.int64) << CARRY_BITS)).astype(np.int32)


def _whole(level: Level) -> np.ndarray:
    if level.carries is None:
        return to_host(level.counts)
    return to_host(level.counts) + (to_host(level.carries).astype(np.int64) << CARRY_BITS)
