"""One way of doing a piece of work, and how it is run, checked and timed."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import gauges
from benchmarks.results import Process

_LONG_SECONDS = 3


@dataclass(frozen=True)
class Variant:
    """`run(*inputs)` does the work on `items` items, in `calls` calls, and returns its result.

    `items` may be a function of the result. The inputs are put on the device beforehand. The
    result, or what `answer` makes of it, must be `expected`; without that, it must begin as the
    other variants' do. A `cold` variant has no warm-up, and its first run counts as a sample.
    """

    run: Callable[..., Any]
    items: int | Callable[[Any], int]
    inputs: tuple[Any, ...] = ()
    padded: int | None = None
    calls: int = 1
    answer: Callable[[Any], Any] | None = None
    expected: Any = None
    cold: bool = False
    # The seconds for one item that the machine's measured rates allow.
    floor: float | None = None
    details: dict[str, Any] = field(default_factory=dict)


class Absent(NamedTuple):
    """Stands for a variant that cannot be measured here."""

    reason: str


class Timed(NamedTuple):
    """What `run` returns if it keeps its own clock, as another process does."""

    result: Any
    seconds: float
    peak_bytes: int | None = None


class Trial:
    """A variant being measured in this process."""

    def __init__(self, variant: Variant, platform: str) -> None:
        self.variant, self.platform, self.process = variant, platform, Process()
        self.inputs, self.items = variant.inputs, 0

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
        raise ValueError(
            "it returns nothing; return the result, so that the work cannot be skipped"
        )
    return leaves[0] if len(leaves) == 1 else np.concatenate(leaves)


def check_same(answer: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    """Integers must be equal, and floats within `tolerance` of the largest."""
    if answer.shape != expected.shape:
        raise ValueError(f"it gives {answer.size} values, where {expected.size} are expected")
    exact = answer.dtype.kind in "iub" and expected.dtype.kind in "iub"
    answer, expected = answer.astype(np.float64), expected.astype(np.float64)
    close = np.abs(answer - expected) <= (0 if exact else tolerance * np.abs(expected).max())
    if not close.all():
        n = int(close.argmin())
        raise ValueError(f"its value {n} is {answer[n]:.9g}, where {expected[n]:.9g} is expected")


def _clocked(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return result, time.perf_counter() - start
