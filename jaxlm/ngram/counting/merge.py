"""The interface that `corpus.CorpusCounts` replaces, until its last caller has moved."""

from typing import Any, NamedTuple

from jaxlm.ngram.counting.accumulator import ACCUMULATOR_BYTES, CountAccumulator
from jaxlm.ngram.counting.counts import MODEL_BYTES, link_runs  # noqa

TALLY_BYTES, __all__ = ACCUMULATOR_BYTES, ["MODEL_BYTES"]


class Tally(NamedTuple):
    unigrams: Any
    runs: Any

    @property
    def sizes(self) -> list[int]:
        return [len(self.unigrams), *(run.size for run in self.runs)]


def total(tallies: Any) -> Tally:
    import numpy as np

    result = CountAccumulator(np.zeros(0))
    for tally in tallies:
        result.add_unigrams(tally.unigrams)
        result.add_runs(tally.runs)
    return Tally(result.unigrams, result.total())


def relabelled(tally: Tally, ids: Any, size: int) -> Tally:
    (result := CountAccumulator(*tally)).relabel(ids, size)
    return Tally(result.unigrams, result.total())


def counts_of(tally: Tally, alphabet: Any) -> Any:
    return link_runs(*tally, alphabet)
