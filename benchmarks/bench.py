"""What a study is given: the run's settings and corpus, and a way to race variants."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from benchmarks.budget import Budget
from benchmarks.corpus import Corpus
from benchmarks.results import (
    FAILED,
    FAILURES,
    NOT_MEASURED,
    OK,
    OUT_OF_MEMORY,
    REHEARSAL,
    Measurement,
)
from benchmarks.variants import Absent, Trial, Variant, check_same, flatten

T = TypeVar("T")
_load = lru_cache(2)(Corpus.load)

# A race with enough samples takes no further round after this many seconds.
_RACE_SECONDS, _RACE_SECONDS_IN_A_BUDGET = 15, 1
# Under a budget, a variant that takes longer than this gets one sample.
_SLOW_SECONDS = 30
# Once a race has taken that long, a further sample may take only this share of the time left.
_SHARE_OF_THE_REST = 1 / 6
_EXHAUSTED = re.compile("out of memory|resource_exhausted|bad_alloc|cannot allocate", re.I)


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

    def afresh(self) -> "Bench":
        """Return a bench that repeats the races of earlier runs, which dependent races need."""
        return replace(self, budget=self.budget and replace(self.budget, earlier={}))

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
            self.record(_failure(Measurement(self.study, work, "", self.place), error))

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
        blank.baseline = baseline or next(iter(variants))
        if self.budget and _is_complete(found := self.budget.earlier.get(blank.race, {}), variants):
            if any(isinstance(variant, Absent) for variant in variants.values()):
                self.announce(NOT_MEASURED, None)
        elif self.budget and self.budget.is_too_short_for(blank.race):
            self.announce("skipped", None)
            found = {}
        else:
            self.announce("race", blank.race)
            try:
                found = self._measure(blank, variants, tolerance, details)
                for result in found.values():
                    self.record(result)
            finally:
                self.announce("raced", None)
        return {name: result for name, result in found.items() if result.status == OK}

    def _measure(
        self,
        blank: Measurement,
        variants: Mapping[str, Variant | Absent],
        tolerance: float,
        details: dict[str, Any],
    ) -> dict[str, Measurement]:
        start = time.perf_counter()
        found = {name: replace(blank, system=name) for name in variants}
        trials = {}
        for name, variant in variants.items():
            if isinstance(variant, Absent):
                found[name] = replace(found[name], status=NOT_MEASURED, reason=variant.reason)
            else:
                trials[name] = Trial(variant, self.device)

        def each(action: Callable[[Trial], object]) -> None:
            for name, trial in [*trials.items()]:
                if self._is_pointless(trial, found):
                    reason = "jaxlm failed, and the next run repeats the whole race"
                    found[name] = replace(found[name], status=NOT_MEASURED, reason=reason)
                    del trials[name]
                    continue
                try:
                    with jax.profiler.TraceAnnotation(name):
                        action(trial)
                except Exception as error:
                    found[name] = _failure(found[name], error)
                    del trials[name]

        answers: list[np.ndarray] = []
        each(lambda trial: _check(trial, answers, tolerance))
        answers.clear()
        if self.device == "cpu" and not self.budget:
            each(Trial.weigh)
        least = self.pick(1, 2, -(-3 // self.processes))
        deadline = time.perf_counter() + (
            _RACE_SECONDS_IN_A_BUDGET if self.budget else _RACE_SECONDS
        )
        for taken in range(self.pick(1, 3, 7 if self.processes == 1 else 4)):
            if taken < least or time.perf_counter() < deadline:
                each(partial(self._sample, taken, taken < least, start))
        if self.trace and self.process == 0:
            name = re.sub(r"\W+", "-", f"{blank.work} {blank.size or ''}").strip("-")
            with jax.profiler.trace(self.trace / self.study / self.place / name):
                each(lambda trial: trial.variant.cold or trial.once())

        for name, trial in trials.items():
            variant, result = trial.variant, found[name]
            result.items, result.calls = trial.items, variant.calls
            result.padded, result.floor = variant.padded, variant.floor
            result.details, result.processes = details | variant.details, [trial.process]
        return found

    def _is_pointless(self, trial: Trial, found: Mapping[str, Measurement]) -> bool:
        """A budget is not spent on a peer's whole process when there can be no ratio."""
        failed = "jaxlm" in found and found["jaxlm"].status in FAILURES
        return bool(self.budget) and failed and trial.variant.cold and not trial.process.samples

    def _sample(self, taken: int, needed: bool, start: float, trial: Trial) -> None:
        """Sample in rounds. A variant skips the rounds that its first runs have already covered."""
        samples = trial.process.samples
        if len(samples) > taken or (trial.variant.cold and not needed):
            return
        if self.budget and samples:
            # Being cut off would lose the whole race, so a long one settles for fewer samples.
            is_long = time.perf_counter() - start > _SLOW_SECONDS
            affordable = _SHARE_OF_THE_REST * self.budget.left if is_long else _SLOW_SECONDS
            if samples[-1] > min(affordable, _SLOW_SECONDS):
                return
        trial.sample(self.pick(0, 0.02, 0.05))


def _is_complete(
    earlier: Mapping[str, Measurement], variants: Mapping[str, Variant | Absent]
) -> bool:
    """Whether an earlier race measured every variant that can be measured now."""
    return all(
        name in earlier and (earlier[name].status == OK or isinstance(variant, Absent))
        for name, variant in variants.items()
    )


def _check(trial: Trial, answers: list[np.ndarray], tolerance: float) -> None:
    answer = trial.start()
    if trial.variant.expected is not None:
        check_same(answer, flatten(trial.variant.expected), tolerance)
        return
    if answers:
        longest = max(answers, key=len)
        check_same(answer[: len(longest)], longest[: len(answer)], tolerance)
    answers.append(answer)


def _failure(result: Measurement, error: Exception) -> Measurement:
    exhausted = isinstance(error, MemoryError) or _EXHAUSTED.search(str(error))
    reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
    return replace(result, status=OUT_OF_MEMORY if exhausted else FAILED, reason=reason)
