"""Add up the counts of many parts of a corpus.

Input: for each part, its unigram counts and one run for each order from 2. Output: their sum in
the same form. Runs are in index order, on the host or on an accelerator.

Runs travel between the stages of counting as iterators, lowest order first. The receiver is then a
run's only owner, and frees it as soon as it has been merged, linked or copied.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Int

from jaxlm.ngram.counting.runs import Run, merge_runs, on_host
from jaxlm.runtime import memory

# The peak host memory for each n-gram while parts are merged.
ACCUMULATOR_BYTES = 28


class CountAccumulator:
    """A running sum of counts, which owns its runs.

    Parts wait on a stack and are merged when they have similar sizes. A row is therefore copied
    only a logarithmic number of times, and a stack holds at most twice the distinct n-grams.
    Threads may add runs at the same time if each uses its own stack.
    """

    def __init__(self, unigrams: Int[np.ndarray, " vocabulary"], runs: Iterable[Run] = ()) -> None:
        self.unigrams = unigrams.astype(np.int64)
        self._stacks: defaultdict[int, list[list[Run]]] = defaultdict(list)
        self.add_runs(runs)

    def add_unigrams(self, counts: Int[np.ndarray, " vocabulary"]) -> None:
        """Add the count of each id. The vocabulary grows if these have more ids."""
        if (extra := len(counts) - len(self.unigrams)) > 0:
            self.unigrams = np.pad(self.unigrams, (0, extra))
        self.unigrams[: len(counts)] += counts

    def add_runs(self, runs: Iterable[Run], stack: int = 0) -> None:
        """Add the orders from 2 of one part, whose ids must be in the vocabulary already."""
        parts = self._stacks[stack]
        if part := list(runs):
            parts.append(part)
        while len(parts) > 1 and 2 * self._rows(parts[-1]) >= self._rows(parts[-2]):
            parts[-2:] = [self._merged(parts[-2:])]

    def move_to_host(self, stack: int = 0) -> None:
        for part in self._stacks[stack]:
            for n in range(len(part)):
                part[n] = on_host(part[n])

    def total(self) -> tuple[Run, ...]:
        """Merge all the parts into one, and return its runs."""
        parts = [part for stack in sorted(self._stacks) for part in self._stacks[stack]]
        if len(parts) > 1:
            parts = [self._merged(parts)]
        self._stacks = defaultdict(list, {0: parts})
        return tuple(parts[0]) if parts else ()

    def relabel(self, ids: Int[np.ndarray, " old"], size: int) -> None:
        """Give each token `t` the id `ids[t]` out of `size` ids. Tokens may share an id."""
        if self.total() and not np.array_equal(ids, np.arange(len(ids))):
            self._stacks[0] = [self._merged(self._stacks[0], ids)]
        old, self.unigrams = self.unigrams, np.zeros(size, np.int64)
        np.add.at(self.unigrams, ids, old)

    def pop_runs(self) -> Iterator[Run]:
        """Remove the runs of the sum and hand them over. The unigram counts stay."""
        runs = list(self.total())
        self._stacks.clear()
        return (runs.pop(0) for _ in range(len(runs)))

    def _rows(self, part: list[Run]) -> int:
        return len(self.unigrams) + sum(run.size for run in part)

    def _merged(self, parts: list[list[Run]], ids: np.ndarray | None = None) -> list[Run]:
        """Merge some of this object's parts order by order, freeing their runs on the way."""
        first = np.arange(len(self.unigrams), dtype=np.int32) if ids is None else ids
        merged, contexts = [], [first] * len(parts)
        while parts[0]:
            run, contexts = merge_runs([part.pop(0) for part in parts], contexts, ids)
            merged.append(run)
            memory.release()
        return merged
