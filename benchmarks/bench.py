"""What a study is given: the run's settings and corpus, and a way to race variants."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from benchmarks.corpus import Corpus
from benchmarks.results import FAILED, NOT_MEASURED, OK, OUT_OF_MEMORY, Measurement
from benchmarks.variants import Absent, Trial, Variant, check_same, flatten

T = TypeVar("T")

# A race with enough samples takes no further round after this many seconds.
_BUDGET = 15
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

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus.load(self.folder / "corpus.npz")

    @cached_property
    def sampling_corpus(self) -> Corpus:
        return Corpus.load(self.folder / "sampling.npz")

    def pick(self, tiny: T, quick: T, full: T, accelerator: T | None = None) -> T:
        """The value for this run's scale. A full run on an accelerator may have its own."""
        if self.device != "cpu" and accelerator is not None:
            full = accelerator
        return {"tiny": tiny, "quick": quick, "full": full}[self.scale]

    @contextlib.contextmanager
    def part(self, work: str) -> Iterator[None]:
        """Record a failure in preparing some work, and go on to the rest of the study."""
        try:
            yield
        except Exception as error:
            self.record(_failure(Measurement(self.study, work, "", self.device), error))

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
        `details` are JSON, such as shapes and the dtype.
        """
        axis, size = at or (None, None)
        blank = Measurement(self.study, work, "", self.device, axis=axis, size=size, unit=unit)
        blank.baseline = baseline or next(iter(variants))
        found = {name: replace(blank, system=name) for name in variants}
        trials = {}
        for name, variant in variants.items():
            if isinstance(variant, Absent):
                found[name] = replace(found[name], status=NOT_MEASURED, reason=variant.reason)
            else:
                trials[name] = Trial(variant, self.device)

        def each(action: Callable[[Trial], object]) -> None:
            for name, trial in [*trials.items()]:
                try:
                    with jax.profiler.TraceAnnotation(name):
                        action(trial)
                except Exception as error:
                    found[name] = _failure(found[name], error)
                    del trials[name]

        answers: list[np.ndarray] = []
        each(lambda trial: _check(trial, answers, tolerance))
        answers.clear()
        if self.device == "cpu":
            each(Trial.weigh)
        least = self.pick(1, 2, -(-3 // self.processes))
        deadline = time.perf_counter() + _BUDGET
        for taken in range(self.pick(1, 3, 7 if self.processes == 1 else 4)):
            if taken < least or time.perf_counter() < deadline:
                each(partial(self._sample, taken, taken < least))
        if self.trace and self.process == 0:
            name = re.sub(r"\W+", "-", f"{work} {size or ''}").strip("-")
            with jax.profiler.trace(self.trace / self.study / self.device / name):
                each(lambda trial: trial.variant.cold or trial.once())

        for name, trial in trials.items():
            variant, result = trial.variant, found[name]
            result.items, result.calls = trial.items, variant.calls
            result.padded, result.floor = variant.padded, variant.floor
            result.details, result.processes = details | variant.details, [trial.process]
        for result in found.values():
            self.record(result)
        return {name: result for name, result in found.items() if result.status == OK}

    def _sample(self, taken: int, needed: bool, trial: Trial) -> None:
        """A variant sits out a round that it already has a sample for; a cold one, all it can."""
        if len(trial.process.samples) <= taken and (needed or not trial.variant.cold):
            trial.sample(self.pick(0, 0.02, 0.05))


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
