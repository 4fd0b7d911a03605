"""Measure the three limits of a machine: dispatch, memory bandwidth and arithmetic.

Each limit is the fastest run of a probe, a program that does nothing but reach that limit. The
probes take turns with a race's variants, so a machine whose speed drifts slows both alike.
"""

import math
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.bench.results import Cost, Roofline
from jaxlm.runtime.devices import unless_exhausted

# The sizes of the buffers that are swept, from one that fits a core's cache to one that fits none.
_BUFFERS = 1 << 17, 1 << 20, 1 << 23, 1 << 26, 1 << 29
# A small buffer is swept again until this much has been read, so that dispatch does not count.
_SWEPT = 1 << 25
# The rows of the square matrices that are multiplied.
_ROWS_ON_CPU, _ROWS = 1536, 8192
# Text repeats itself, so a lookup is held to the rate at which a table in the cache can be read.
_TABLE, _LOOKUPS_ON_CPU, _LOOKUPS = 1 << 12, 1 << 21, 1 << 26
_CALLS, _RUNS_A_ROUND = 100, 2
_IMPLAUSIBLE = 1.5

_increment = jax.jit(lambda x: x + 1)
_multiply = jax.jit(jnp.matmul)


@partial(jax.jit, static_argnums=1, donate_argnums=0)
def _sweep(buffer: jax.Array, times: int) -> jax.Array:
    """Read and write a buffer in place. A copy would spend its time on page faults."""
    return jax.lax.fori_loop(0, times, lambda _, x: x + 1, buffer)


@partial(jax.jit, donate_argnums=1)
def _look_up(table: jax.Array, places: jax.Array) -> jax.Array:
    return table.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


@dataclass
class _Probe:
    """`run` does `amount` units of work, and returns its next input."""

    run: Callable[[Any], Any]
    state: Any
    amount: float
    rate: float = 0

    def sample(self) -> None:
        start = time.perf_counter()
        self.state = jax.block_until_ready(self.run(self.state))
        self.rate = max(self.rate, self.amount / (time.perf_counter() - start))


class Limits:
    """The probes for some calls on the current device. Each has a cost, and may be waited for."""

    def __init__(self, calls: Iterable[tuple[Cost, bool]], platform: str) -> None:
        self._rows = _ROWS_ON_CPU if platform == "cpu" else _ROWS
        self._lookups = _LOOKUPS_ON_CPU if platform == "cpu" else _LOOKUPS
        # On an accelerator, starting each sweep of a small buffer takes longer than the sweep.
        self._also = () if platform == "cpu" else _BUFFERS
        self._needed = dict.fromkeys(key for call in calls for key in sorted(self._keys(*call)))
        self._probes: dict[tuple[str, Any], _Probe] = {}

    def sample(self) -> None:
        """Run every probe. One that finds no room on the device is skipped in this round."""
        for key in self._needed:
            with unless_exhausted():
                if key not in self._probes:
                    self._probes[key] = self._prepare(*key)
                for _ in range(_RUNS_A_ROUND):
                    self._probes[key].sample()

    def roofline(self, cost: Cost, waits: bool, fastest: float) -> Roofline | None:
        """Return the limits of a call that once took only `fastest` seconds.

        A probe can only show that a limit is at least some rate, and the call shows that too.
        """
        needs = {"dispatch": 1, "memory": cost.bytes, "arithmetic": cost.flops}
        needs |= {"lookups": cost.lookups} if cost.lookups else {}
        rates = dict.fromkeys(needs, 0.0)
        for key in self._keys(cost, waits) & self._probes.keys():
            rates[key[0]] = max(rates[key[0]], self._probes[key].rate)
        if not all(rates.values()):
            return None
        for limit, amount in needs.items():
            if (lead := amount / fastest / rates[limit]) > _IMPLAUSIBLE:
                warnings.warn(
                    f"A variant is {lead:.1f} times as fast as the probe for {limit} allows, so "
                    "its rate is taken as the limit. Check its `cost` and `calls`.",
                    stacklevel=4,
                )
            rates[limit] *= max(lead, 1)
        seconds = 1 / rates["dispatch"]
        return Roofline(cost, seconds, rates["memory"], rates["arithmetic"], rates.get("lookups"))

    def _keys(self, cost: Cost, waits: bool) -> set[tuple[str, Any]]:
        """Data that fits in a cache moves faster, so a call is held to a buffer of its own size."""
        size = max((size for size in _BUFFERS if 2 * size <= cost.bytes), default=_BUFFERS[0])
        buffers = {size, *(larger for larger in self._also if larger > size)}
        keys = {("dispatch", waits), ("arithmetic", cost.dtype), *(("memory", n) for n in buffers)}
        return keys | {("lookups", None)} if cost.lookups else keys

    def _prepare(self, limit: str, setting: Any) -> _Probe:
        if limit == "dispatch":
            return _Probe(partial(_call_repeatedly, setting), jnp.zeros(()), _CALLS)
        if limit == "memory":
            times = math.ceil(_SWEPT / setting)
            buffer = jnp.ones(setting // 4, jnp.float32)
            return _Probe(partial(_sweep, times=times), buffer, 2 * setting * times)
        if limit == "lookups":
            table = jnp.asarray(np.random.default_rng(0).permutation(_TABLE), jnp.int32)
            return _Probe(partial(_look_up, table), _places(self._lookups), self._lookups)
        # Zeros could let the hardware run at a higher clock rate than real data does.
        matrix = _noise(self._rows, setting)
        return _Probe(lambda _: _multiply(matrix, matrix), None, 2 * self._rows**3)


def _call_repeatedly(waits: bool, x: jax.Array) -> jax.Array:
    for _ in range(_CALLS):
        x = _increment(x).block_until_ready() if waits else _increment(x)
    return x


@partial(jax.jit, static_argnums=0)
def _places(count: int) -> jax.Array:
    return jnp.arange(count, dtype=jnp.int32) % _TABLE


@partial(jax.jit, static_argnums=(0, 1))
def _noise(rows: int, dtype: str) -> jax.Array:
    return jnp.sin(jnp.arange(rows * rows, dtype=jnp.float32)).reshape(rows, rows).astype(dtype)
