"""One way of doing a piece of work, and how it is run, checked and timed."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlm.bench import gauges
from jaxlm.bench.results import Cost, Process
from jaxlm.errors import InputError, check_integer

_LONG_SECONDS = 3


@dataclass(frozen=True)
class Variant:
    """One way of doing a piece of work.

    Attributes:
        run: Does the work as `run(*inputs)` and returns its result, which the race waits for.
        items: The number of items, such as tokens, that a run processes, or a function that
            counts them in the result.
        inputs: The arguments. They are put on the device before the timing starts.
        padded: The number of items including padding, if the work has any.
        calls: The number of calls in a run. The latency is a run's time divided by this.
        answer: Turns the result into the arrays that are compared. This is not timed.
        expected: What the answer must be. Without it, the answer must begin as those of the
            other variants do, so a slow variant may process only the first items.
        cold: Whether the first run counts as a sample, as when a whole process is timed.
        floor: The fewest seconds that one item could take, if you know that.
        details: Further facts for the result file, as JSON.
        tolerance: This variant's own tolerance, if its precision is lower than the others'.
        compare: False if the variant does different work, such as at another shape, so that its
            answer is not compared with the others'.
        cost: The arithmetic and memory traffic of one call, or a function of the result that
            gives them. With it, the race also measures the machine's limits.
    """

    run: Callable[..., Any]
    items: int | Callable[[Any], int]
    inputs: tuple[Any, ...] = ()
    padded: int | None = None
    calls: int = 1
    answer: Callable[[Any], Any] | None = None
    expected: Any = None
    cold: bool = False
    floor: float | None = None
    details: dict[str, Any] = field(default_factory=dict)
    tolerance: float | None = None
    compare: bool = True
    cost: Cost | Callable[[Any], Cost] | None = None


class Absent(NamedTuple):
    """Stands for a variant that cannot be measured here.

    Attributes:
        reason: Why not, as the report will show it.
    """

    reason: str


class Timed(NamedTuple):
    """What `run` returns if it keeps its own clock, as another process does.

    Attributes:
        result: The result of the work.
        seconds: The time that the work took.
        peak_bytes: Its peak memory, if that is known.
    """

    result: Any
    seconds: float
    peak_bytes: int | None = None


class Trial:
    """A variant being measured in this process."""

    def __init__(self, variant: Variant, platform: str) -> None:
        self.variant, self.platform, self.process = variant, platform, Process()
        self.inputs, self.items = variant.inputs, 0
        self.cost: Cost | None = None

    def start(self) -> np.ndarray:
        """Transfer and compile, and return the answer."""
        variant, process = self.variant, self.process
        if self.inputs:
            jax.device_put(0).block_until_ready()  # starting the device is no part of a transfer
            self.inputs, process.to_device = _clocked(jax.device_put, self.inputs)
        if variant.cold:
            result, seconds = self.once()
            process.samples.append(seconds)
        else:
            with gauges.device_memory(process, self.platform), gauges.compilation(process):
                result, process.first_run = self.once()
        self.items = int(variant.items(result) if callable(variant.items) else variant.items)
        check_integer("`items`", self.items, 1, 2**63)
        check_integer("`calls`", variant.calls, 1, 2**63)
        self.cost = variant.cost(result) if callable(variant.cost) else variant.cost
        if variant.answer:
            return flatten(variant.answer(result))
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result)):
            result, process.to_host = _clocked(jax.device_get, result)
        return flatten(result)

    def weigh(self) -> None:
        """Take the peak memory on a CPU, in a run after the first so that the compiler's is left
        out. Preparing for that slows a short run, so only a long one counts as a sample.
        """
        if not self.variant.cold and self.process.peak_bytes is None:
            with gauges.host_memory(self.process):
                seconds = self.once()[1]
            self.process.samples += [seconds] if seconds > _LONG_SECONDS else []

    def sample(self, least: float) -> None:
        """Add one sample: the mean of as many runs as take `least` seconds."""
        runs, total = 1, self.once()[1]
        while total < least:
            runs, total = runs + 1, total + self.once()[1]
        self.process.samples.append(total / runs)

    def once(self) -> tuple[Any, float]:
        result, seconds = _clocked(self.variant.run, *self.inputs)
        if not isinstance(result, Timed):
            return result, seconds
        if result.peak_bytes:
            self.process.peak_bytes = max(self.process.peak_bytes or 0, result.peak_bytes)
        return result.result, result.seconds


def flatten(result: Any) -> np.ndarray:
    leaves = [np.ravel(leaf) for leaf in jax.tree.leaves(result)]
    if not sum(leaf.size for leaf in leaves):
        raise InputError("It returns nothing; return the result, so that no work can be skipped.")
    return leaves[0] if len(leaves) == 1 else np.concatenate(leaves)


def check_same(answer: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    """Integers must be equal, and floats within `tolerance` of the largest finite one."""
    if answer.shape != expected.shape:
        raise InputError(f"It gives {answer.size} values, where {expected.size} are expected.")
    exact = answer.dtype.kind in "iub" and expected.dtype.kind in "iub"
    answer, expected = answer.astype(np.float64), expected.astype(np.float64)
    allowed = 0 if exact else tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    if not (close := np.isclose(answer, expected, rtol=0, atol=allowed)).all():
        n = int(close.argmin())
        raise InputError(
            f"Its value {n} is {answer[n]:.9g}, where {expected[n]:.9g} is expected. If it has a "
            "lower precision, give it a `tolerance`; if it does other work, `compare=False`."
        )


def _clocked(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return result, time.perf_counter() - start
