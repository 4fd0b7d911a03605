"""Race several ways of doing one piece of work: check that they agree, then time them in turns."""

import math
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import jax

from jaxlm.bench.answers import Answer
from jaxlm.bench.limits import Limits
from jaxlm.bench.results import FAILED, NOT_MEASURED, OUT_OF_MEMORY, Measurement
from jaxlm.bench.variants import Absent, Trial, Variant
from jaxlm.errors import InputError, check_integer, check_interval

_EXHAUSTED = re.compile("out of memory|resource_exhausted|bad_alloc|cannot allocate", re.I)


@dataclass(frozen=True)
class Effort:
    """How long a race measures. The variants take one sample each in every round.

    Attributes:
        min_samples: The rounds that every race takes.
        max_samples: The most rounds that a race takes.
        race_seconds: No round beyond `min_samples` starts after this many seconds of sampling.
        sample_seconds: A sample is the mean of as many runs as take this long.
        memory: Whether one more run of each variant measures its peak memory on a CPU.
    """

    min_samples: int = 3
    max_samples: int = 7
    race_seconds: float = 15
    sample_seconds: float = 0.05
    memory: bool = True

    def __post_init__(self) -> None:
        check_integer("`min_samples`", self.min_samples, 1)
        check_integer("`max_samples`", self.max_samples, 1)
        check_interval("`race_seconds`", self.race_seconds, 0, math.inf, "[]")
        check_interval("`sample_seconds`", self.sample_seconds, 0, math.inf, "[)")

    def can_afford(self, last_sample: float, elapsed: float) -> bool:
        """Whether a variant gets another sample, in a race that has run for `elapsed` seconds."""
        return True

    def reason_to_drop(self, trial: Trial, found: Mapping[str, Measurement]) -> str | None:
        """Why a variant is not worth running, given what has become of the others."""
        return None


def measure(
    blanks: Mapping[str, Measurement],
    variants: Mapping[str, Variant | Absent],
    platform: str,
    effort: Effort,
    tolerance: float,
    trace: Path | None = None,
) -> dict[str, Measurement]:
    """Return a copy of each variant's blank, with its samples or with the reason for none."""
    start = time.perf_counter()
    found = {name: replace(blanks[name]) for name in variants}
    trials = {}
    for name, variant in variants.items():
        if isinstance(variant, Absent):
            found[name] = replace(found[name], status=NOT_MEASURED, reason=variant.reason)
        else:
            trials[name] = Trial(variant, platform)

    def each(action: Callable[[Trial], object]) -> None:
        for name, trial in [*trials.items()]:
            if reason := effort.reason_to_drop(trial, found):
                found[name] = replace(found[name], status=NOT_MEASURED, reason=reason)
                del trials[name]
                continue
            try:
                with jax.profiler.TraceAnnotation(name):
                    action(trial)
            except Exception as error:
                found[name] = failure(found[name], error)
                del trials[name]

    def sample(taken: int, trial: Trial) -> None:
        """A variant skips the rounds that its first runs have already covered."""
        samples = trial.process.samples
        if len(samples) > taken or (trial.variant.cold and taken >= effort.min_samples):
            return
        if not samples or effort.can_afford(samples[-1], time.perf_counter() - start):
            trial.sample(effort.sample_seconds)

    each(partial(_check, [], tolerance))
    if platform == "cpu" and effort.memory:
        each(Trial.weigh)
    limits = Limits([(t.cost, t.waits) for t in trials.values() if t.cost], platform)
    limits.sample()
    deadline = time.perf_counter() + effort.race_seconds
    for taken in range(max(effort.max_samples, effort.min_samples)):
        if taken < effort.min_samples or time.perf_counter() < deadline:
            each(partial(sample, taken))
            limits.sample()
    if trace:
        with jax.profiler.trace(trace):
            each(lambda trial: trial.variant.cold or trial.once())

    for name, trial in trials.items():
        variant, result = trial.variant, found[name]
        result.items, result.calls, result.padded = trial.items, variant.calls, variant.padded
        result.details, result.processes = result.details | variant.details, [trial.process]
        result.floor = variant.floor
        fastest = min(result.samples) / result.calls
        if roofline := trial.cost and limits.roofline(trial.cost, trial.waits, fastest):
            result.floor = roofline.floors[roofline.limit] * result.calls / result.items
            result.details |= {"roofline": asdict(roofline), "limit": roofline.limit}
    return found


def failure(result: Measurement, error: Exception) -> Measurement:
    exhausted = isinstance(error, MemoryError) or _EXHAUSTED.search(str(error))
    said = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    reason = " ".join(said.removeprefix("Out of memory: ").split())[:400]
    return replace(result, status=OUT_OF_MEMORY if exhausted else FAILED, reason=reason)


def _check(earlier: list[tuple[Answer, int]], tolerance: float, trial: Trial) -> None:
    """Start a trial, and compare its answer with the expected one or with the longest so far."""
    variant = trial.variant
    answer = Answer.of(trial.start(), tolerance if variant.tolerance is None else variant.tolerance)
    if variant.expected is not None:
        answer.check(Answer.of(variant.expected, 0))
    elif variant.compare:
        if earlier:
            longest, items = max(earlier, key=lambda pair: len(pair[0].values))
            if items == trial.items:
                answer.check(longest)
            else:
                answer.start(len(longest.values)).check(longest.start(len(answer.values)))
        earlier.append((answer, trial.items))
