"""Run a list of races on each device, and keep going when one of them fails."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import jax

from jaxlm.bench import exports, machine
from jaxlm.bench.results import Measurement, Run
from jaxlm.bench.timing import Effort, failure, measure
from jaxlm.bench.variants import Variant
from jaxlm.runtime import devices

Progress: TypeAlias = Callable[[str, int, int], object]
Folder: TypeAlias = str | os.PathLike[str]

# Many variants share a race here, so it takes fewer rounds than a study's.
_EFFORT = Effort(max_samples=5, race_seconds=6, sample_seconds=0.03)
# The loops must agree even in bfloat16 or TF32.
_TOLERANCE = 1e-2


class Race(NamedTuple):
    """The rows that take turns, and a function that makes the variant of each on a device."""

    rows: Sequence[Measurement]
    prepare: Callable[[], Sequence[Variant]]


def run(
    study: str,
    about: str,
    races: Callable[[str], Sequence[Race]],
    device: str | None,
    effort: Effort | None,
    out: Folder | None,
    progress: Progress | None,
    corpus: Mapping[str, Any] | None = None,
) -> Run:
    """Run `races(platform)` on `device`, or on the CPU and on each kind of accelerator."""
    chosen = device and devices.find(device)
    if out is not None:
        exports.check_folder(out)
    found = machine.new_run(study, about)
    found.corpus.update(corpus or {})
    places = [chosen] if chosen else [*map(devices.find, found.machine["devices"])]
    steps = [(place, race) for place in places for race in races(place.platform)]
    for done, (place, race) in enumerate(steps):
        if progress:
            progress(f"{race.rows[-1].work} on {place.platform}", done, len(steps))
        with jax.default_device(place):
            rows = [replace(row, study=study, device=place.platform) for row in race.rows]
            found.add(_measured(rows, race.prepare, effort or _EFFORT))
        if out is not None:
            exports.save_tables(found, out)
    if out is not None:
        exports.export(found, out)
    return found


def _measured(
    rows: Sequence[Measurement], prepare: Callable[[], Sequence[Variant]], effort: Effort
) -> Iterator[Measurement]:
    try:
        variants = {str(n): variant for n, variant in enumerate(prepare())}
    except Exception as error:
        yield from (failure(row, error) for row in rows)
        return
    blanks = {str(n): row for n, row in enumerate(rows)}
    for name, result in measure(blanks, variants, rows[0].device, effort, _TOLERANCE).items():
        for process in result.processes:  # A row's memory includes its model and inputs.
            held = sum(leaf.nbytes for leaf in jax.tree.leaves(variants[name].inputs))
            added = None if process.peak_bytes is None else held + process.peak_bytes
            process.peak_bytes = result.details.pop("planned_bytes", added)
        yield result
