"""Counts as sorted runs, which can be added up and renumbered.

An accelerator does that work while an order fits its memory, and the host does it otherwise.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxlm import devices, memory
from jaxlm.ngram import device_runs, host_runs
from jaxlm.ngram.device_runs import DeviceRun, on_host
from jaxlm.ngram.host_runs import Run
from jaxlm.transfers import to_host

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
    if device_runs.can_merge(runs):
        with devices.unless_exhausted():
            return device_runs.merge(runs, contexts, ids)
    held, contexts = [on_host(run) for run in runs], [to_host(rows) for rows in contexts]
    if ids is None:
        return host_runs.merge(held, contexts)
    run, moved = host_runs.relabel(held[0], contexts[0], ids)
    return run, [moved]
