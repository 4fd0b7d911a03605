"""Race a user's own functions."""

import json
import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from jaxlm.bench import machine
from jaxlm.bench.results import FAILURES, Measurement, Run
from jaxlm.bench.timing import Effort, measure
from jaxlm.bench.variants import Absent, Variant
from jaxlm.errors import InputError, check_choice, check_integer, check_interval
from jaxlm.runtime import devices


def race(
    work: str,
    variants: Mapping[str, Variant | Absent],
    *,
    unit: str = "token",
    at: tuple[str, int] | None = None,
    baseline: str | None = None,
    tolerance: float = 1e-4,
    device: str | jax.Device | None = None,
    effort: Effort | None = None,
    trace: str | os.PathLike[str] | None = None,
    into: Run | None = None,
    **details: Any,
) -> Run:
    """Check that several ways of doing some work agree, and then time them in turns.

    This function runs on the host. A variant that raises an error, runs out of memory or gives
    another answer is recorded as such, with a warning, and the others are still timed.

    Args:
        work: The name of the work.
        variants: The ways of doing it, by name.
        unit: What the variants' `items` count, in the singular.
        at: What is varied and its value, such as `("tokens a call", 64)`. Races of the same
            `work` at several values make a curve.
        baseline: The variant that the others are compared with, by default the first.
        tolerance: How far floats may differ, as a fraction of the largest. Integers must be equal.
        device: A device, or a name such as `"cpu"` or `"gpu:1"`. The default is the current one.
        effort: How long the race measures.
        trace: A folder for a profiler trace of one more run of each variant.
        into: An earlier run to add the results to.
        **details: Facts to record with every result, such as shapes. They must be JSON.

    Returns:
        `into`, or a new run. Its `results` have a `Measurement` for each variant.

    Examples:
        >>> ids = np.arange(1000) % 7
        >>> ways = {"NumPy": jaxlm.bench.Variant(lambda: (ids == 0).sum(), len(ids))}
        >>> [result.status for result in jaxlm.bench.race("count zeros", ways).results]
        ['ok']
    """
    _check(variants, details)
    if not (at is None or (isinstance(at, tuple) and len(at) == 2 and isinstance(at[0], str))):
        raise InputError(f'`at` is {at!r}; give a name and a value, such as ("rows", 64).')
    if not isinstance(effort, Effort | None):
        raise InputError(f"`effort` is {effort!r}; give an Effort, such as Effort(max_samples=3).")
    axis, size = at or (None, None)
    if at is not None:
        check_integer("The value in `at`", size, 1, 2**63)
    check_choice("`baseline`", baseline := baseline or next(iter(variants)), variants)
    check_interval("`tolerance`", tolerance, 0, math.inf, "[)")
    place = devices.find(device) if isinstance(device, str) else device or devices.current()
    run = into or machine.new_run("races", "")
    blank = Measurement("races", work, "", place.platform, baseline=baseline, unit=unit)
    blank.axis, blank.size, blank.details = axis, size and int(size), details
    blanks = {name: replace(blank, system=name) for name in variants}
    if {m.key for m in run.results} & {m.key for m in blanks.values()}:
        raise InputError(
            f"`into` already has results for {work!r} with these variants; give this race another "
            "name or another `at`, or leave `into` out."
        )
    with jax.default_device(place):
        folder = None if trace is None else Path(trace)
        found = measure(blanks, variants, place.platform, effort or Effort(), tolerance, folder)
    for name, result in found.items():
        if result.status in FAILURES:
            warnings.warn(f"The variant {name!r} was not timed. {result.reason}", stacklevel=2)
    run.add(found.values())
    return run


def _check(variants: Any, details: dict[str, Any]) -> None:
    if not isinstance(variants, Mapping) or not variants:
        raise InputError('Give `variants` as a dictionary, such as {"mine": Variant(run, items)}.')
    for name, variant in variants.items():
        if not isinstance(name, str) or not isinstance(variant, Variant | Absent):
            raise InputError(
                f"The variant {name!r} is a {type(variant).__name__}; give Variant(run, items, "
                "inputs), under a name that is a string."
            )
    try:
        json.dumps([details, *(getattr(each, "details", {}) for each in variants.values())])
    except TypeError as error:
        raise InputError(f"{error}; give the details as numbers, strings and lists.") from None
