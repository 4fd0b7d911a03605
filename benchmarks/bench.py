"""What a study is given: the run's settings and corpus, and a way to race variants."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.budget import Budget
from jaxlm.bench.corpus import Corpus
from jaxlm.bench.results import (
    FAILURES,
    NOT_MEASURED,
    OK,
    REHEARSAL,
    Measurement,
)
from jaxlm.bench.timing import Effort, failure, measure
from jaxlm.bench.variants import Absent, Trial, Variant

T = TypeVar("T")
_load = lru_cache(2)(Corpus.load)

# Under a budget, a variant that takes longer than this gets one sample.
_SLOW_SECONDS = 30
# Once a race has taken that long, a further sample may take only this share of the time left.
_SHARE_OF_THE_REST = 1 / 6


@dataclass(frozen=True)
class Bench:
    study: str
    device: str
    scale: str
    # Holds the corpora, and outlives this process: number `process` of `processes`.
    folder: Path
    record: Callable[[Measurement], object]
    process: int = 0
    processes: int = 1
    trace: Path | None = None
    # The folder of public corpora.
    data: Path | None = None
    # Whether the CPU stands in for an accelerator.
    rehearsal: bool = False
    budget: Budget | None = None
    # Tells the runner of an event, such as the start or end of a race.
    announce: Callable[[str, Any], object] = lambda event, value: None

    @property
    def corpus(self) -> Corpus:
        return _load(self.folder / "corpus.npz")

    @property
    def sampling_corpus(self) -> Corpus:
        return _load(self.folder / "sampling.npz")

    @property
    def accelerated(self) -> bool:
        """Whether to work as on an accelerator."""
        return self.device != "cpu" or self.rehearsal

    @property
    def place(self) -> str:
        """The device under which results are recorded."""
        return REHEARSAL if self.rehearsal else self.device

    @property
    def outline(self) -> bool:
        """Whether to leave out the variants and sizes that matter least, until a later step."""
        return self.budget is not None and self.budget.outline

    def has_time(self, seconds: float) -> bool:
        """Whether to start work that should take `seconds`. If not, the step is put off."""
        if self.budget is None or self.budget.insist or seconds < self.budget.left:
            return True
        self.announce("postponed", None)
        return False

    def pick(self, tiny: T, quick: T, full: T, accelerator: T | None = None) -> T:
        """The value for this run's scale. A full run on an accelerator may have its own."""
        if self.accelerated and accelerator is not None:
            full = accelerator
        return {"tiny": tiny, "quick": quick, "full": full}[self.scale]

    @contextlib.contextmanager
    def part(self, work: str) -> Iterator[None]:
        """Record a failure in preparing some work, and go on to the rest of the study."""
        try:
            yield
        except Exception as error:
            self.record(failure(Measurement(self.study, work, "", self.place), error))

    def run_parts(self, parts: Mapping[str, Callable[["Bench"], object]]) -> None:
        for name, part in parts.items():
            with self.part(name):
                part(self)

    def race(
        self,
        work: str,
        variants: Mapping[str, Variant | Absent],
        *,
        unit: str = "token",
        at: tuple[str, int] | None = None,
        baseline: str | None = None,
        tolerance: float = 1e-4,
        **details: Any,
    ) -> dict[str, Measurement]:
        """Check that the variants agree, then time them in turns.

        `at` makes the race a point of a curve. The baseline is by default the first variant.
        `details` are JSON, such as shapes and the dtype. Under a budget, a race that the result
        file has is not run again, and neither is one that is known to need more time than is left.
        """
        axis, size = at or (None, None)
        blank = Measurement(self.study, work, "", self.place, axis=axis, size=size, unit=unit)
        blank.baseline, blank.details = baseline or next(iter(variants)), details
        if self.budget and _is_complete(found := self.budget.earlier.get(blank.race, {}), variants):
            if any(isinstance(variant, Absent) for variant in variants.values()):
                self.announce(NOT_MEASURED, None)
        elif self.budget and self.budget.is_too_short_for(blank.race):
            self.announce("skipped", None)
            found = {}
        else:
            self.announce("race", blank.race)
            try:
                effort, trace = self._effort(), self._trace_of(blank)
                blanks = {name: replace(blank, system=name) for name in variants}
                found = measure(blanks, variants, self.device, effort, tolerance, trace)
                for result in found.values():
                    self.record(result)
            finally:
                self.announce("raced", None)
        return {name: result for name, result in found.items() if result.status == OK}

    def _effort(self) -> Effort:
        samples = self.pick(1, 2, -(-3 // self.processes))
        most = self.pick(1, 3, 7 if self.processes == 1 else 4)
        seconds = self.pick(0, 0.02, 0.05)
        if self.budget is None:
            return Effort(samples, most, sample_seconds=seconds)
        return _Thrift(samples, most, 1, seconds, memory=False, budget=self.budget)

    def _trace_of(self, blank: Measurement) -> Path | None:
        name = re.sub(r"\W+", "-", f"{blank.work} {blank.size or ''}").strip("-")
        if self.trace is None or self.process > 0:
            return None
        return self.trace / self.study / self.place / name


@dataclass(frozen=True, kw_only=True)
class _Thrift(Effort):
    """The effort of a race under a budget."""

    budget: Budget

    def can_afford(self, last_sample: float, elapsed: float) -> bool:
        # Being cut off would lose the whole race, so a long one settles for fewer samples.
        is_long = elapsed > _SLOW_SECONDS
        affordable = _SHARE_OF_THE_REST * self.budget.left if is_long else _SLOW_SECONDS
        return last_sample <= min(affordable, _SLOW_SECONDS)

    def reason_to_drop(self, trial: Trial, found: Mapping[str, Measurement]) -> str | None:
        """A budget is not spent on a peer's whole process when there can be no ratio."""
        failed = "jaxlm" in found and found["jaxlm"].status in FAILURES
        if failed and trial.variant.cold and not trial.process.samples:
            return "jaxlm failed, and the next run repeats the whole race"
        return None


def _is_complete(
    earlier: Mapping[str, Measurement], variants: Mapping[str, Variant | Absent]
) -> bool:
    """Whether an earlier race measured every variant that can be measured now."""
    return all(
        name in earlier and (earlier[name].status == OK or isinstance(variant, Absent))
        for name, variant in variants.items()
    )
