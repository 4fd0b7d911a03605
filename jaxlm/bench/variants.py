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
from jaxlm.runtime import devices

_LONG_SECONDS = 3


@dataclass(frozen=True)
class Variant:
    """One way of doing a piece of work.

    Attributes:
        run: Does the work as `run(*inputs)` and returns its result, which the race waits for.
        items: The number of items, such as tokens, that a run processes, or a function that
            counts them in the result.
        inputs: The arguments. Their arrays are put on the device before the timing starts. Every
            run gets the same arrays, so `run` must not donate them.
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
        waits: Whether `run` waits for each of its `calls`, which makes a dispatch take longer.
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
    waits: bool = False

    def __post_init__(self) -> None:
        if not callable(self.run) or not isinstance(self.inputs, tuple | list):
            raise InputError("Give a function and a tuple, as in Variant(run, items, (x,)).")
        if not callable(self.items):
            check_integer("`items`", self.items, 1, 2**63)
        check_integer("`calls`", self.calls, 1, 2**63)
        if not (isinstance(self.cost, Cost | None) or callable(self.cost)):
            raise InputError("Give `cost` as Cost(flops, bytes), or from cost(function, *inputs).")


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
        self.waits = variant.waits or variant.calls == 1

    def start(self) -> Any:
        """Transfer and compile, and return the answer."""
        variant, process = self.variant, self.process
        if self.inputs:
            jax.device_put(0).block_until_ready()  # starting the device is no part of a transfer
            self.inputs, process.to_device = _clocked(_placed, self.inputs)
        if variant.cold:
            result, seconds = self.once()
            process.samples.append(seconds)
        else:
            with gauges.device_memory(process, self.platform), gauges.compilation(process):
                result, process.first_run = self.once()
        self.items = int(variant.items(result) if callable(variant.items) else variant.items)
        check_integer("`items`", self.items, 1, 2**63)
        self.cost = variant.cost(result) if callable(variant.cost) else variant.cost
        if self.cost and not hasattr(jax.numpy, self.cost.dtype):
            raise InputError(f"Its cost has the dtype {self.cost.dtype!r}; name one of JAX's.")
        if variant.answer:
            return variant.answer(result)
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result)):
            result, process.to_host = _clocked(jax.device_get, result)
        return result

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


def _placed(inputs: Any) -> Any:
    """Put the arrays on the current device. A sharded array stays where it is."""
    leaves, structure = jax.tree.flatten(inputs)
    device = devices.current()
    on_host = [n for n, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | np.generic)]
    for n, array in zip(on_host, jax.device_put([leaves[n] for n in on_host]), strict=True):
        leaves[n] = array
    for n, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array) and len(leaf.devices()) == 1 and leaf.device != device:
            leaves[n] = jax.device_put(leaf, device)
    return jax.tree.unflatten(structure, leaves)


def _clocked(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return result, time.perf_counter() - start
