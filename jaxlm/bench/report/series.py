"""Arrange the measurements of several runs, and draw the conclusions that span measurements."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from jaxlm.bench.results import OK, Measurement, Run

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


class Row(NamedTuple):
    """A measurement, the run and device that it comes from, and its baseline there."""

    place: str
    result: Measurement
    baseline: Measurement | None
    run: str

    @property
    def measured(self) -> bool:
        return self.result.status == OK


def rows(runs: Mapping[str, Run]) -> list[Row]:
    found = []
    for name, run in runs.items():
        measured = {m.key: m for m in run.results if m.status == OK}
        devices = {m.device for m in run.results}
        for m in run.results:
            baseline = measured.get((m.study, m.work, m.size, m.baseline or "", m.device))
            place = m.device if len(runs) == 1 or devices == {name} else f"{name}, {m.device}"
            found.append(Row(place, m, baseline, name))
    return found


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def curves(found: list[Row]) -> dict[tuple[str, str], list[Measurement]]:
    """The measured points of one work, by place and system, in rising size."""
    points = [row for row in found if row.measured and row.result.size is not None]
    points.sort(key=lambda row: row.result.size or 0)
    groups = grouped(points, lambda row: (row.place, row.result.system))
    return {key: [row.result for row in group] for key, group in groups.items()}


class Crossover(NamedTuple):
    """From `size` on, as far as both were measured, the accelerator is ahead. `None` is never."""

    system: str
    accelerator: str
    cpu: str
    size: int | None


def crossovers(found: list[Row]) -> list[Crossover]:
    """An accelerator is set against the CPU of its own run, or without one, against every CPU."""
    lines, result = curves([row for row in found if not row.result.details.get("on_host")]), []
    runs = {row.place: row.run for row in found}
    with_cpu = {row.run for row in found if row.measured and row.result.device == "cpu"}
    for (place, system), points in lines.items():
        for (other, other_system), others in lines.items():
            if runs[place] in with_cpu and runs[other] != runs[place]:
                continue
            if system == other_system and points[0].device != "cpu" == others[0].device:
                cpu = {m.size: m.rate for m in others}
                shared, size = [m for m in points if m.size in cpu], None
                for point in reversed(shared):
                    if point.rate <= cpu[point.size]:
                        break
                    size = point.size
                result += [Crossover(system, place, other, size)] if shared else []
    return result


def batching(found: list[Row]) -> list[Row]:
    """The measured ways of scoring, and the curves of scoring by batch size."""
    rows = [row for row in found if row.measured and row.result.study == "batching"]
    return [row for row in rows if row.result.work.endswith((": score", ": score by batch"))]


def against_peers(found: list[Row]) -> list[Row]:
    """The peers' rows, whose baseline is jaxlm."""
    in_study = [row for row in found if row.result.study == "peers" and row.result.system]
    peers = [row for row in in_study if not row.result.system.startswith("jaxlm")]
    return [row for rows in grouped(peers, lambda row: row.result.work).values() for row in rows]


def lead(ours: Measurement, theirs: Measurement) -> tuple[float, float, float]:
    """Return the speed ratio by the medians, and by the least and most favourable samples."""
    (our_low, our_high), (their_low, their_high) = ours.rates, theirs.rates
    return ours.rate / theirs.rate, our_low / their_high, our_high / their_low
