"""Arrange the measurements of several runs into machines, races, curves and matches with peers."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from jaxlm.bench.results import OK, Measurement, Run

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

# A curve has levelled off once it reaches this share of its best rate.
LEVEL = 0.8
_PEERS = re.compile("KenLM|lmplz|build_binary|PyTorch|NLTK|pyctcdecode|tokengrams")
_HARDWARE = "processor", "cores", "devices", "system", "tuning"


class Row(NamedTuple):
    """A measurement, the device and machine that it comes from, and its baseline there."""

    place: str
    result: Measurement
    baseline: Measurement | None
    machine: str

    @property
    def measured(self) -> bool:
        return self.result.status == OK


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def machines(runs: Mapping[str, Run]) -> dict[str, dict[str, Run]]:
    """Group the runs that measure different things on the same hardware, and name each group."""
    groups: list[dict[str, Run]] = []
    for name, run in runs.items():
        fitting = (g for g in groups if all(_belong_together(run, other) for other in g.values()))
        if (group := next(fitting, None)) is None:
            groups.append(group := {})
        group[name] = run
    commits = [_commits(group) for group in groups]
    named = {}
    for group, commit in zip(groups, commits, strict=True):
        name = " + ".join(group)
        if commit and commits.count(commit) < len(commits):
            name = (
                commit if len(group) > 1 and commits.count(commit) == 1 else f"{name} at {commit}"
            )
        named[name] = group
    return named


def _commits(group: dict[str, Run]) -> str:
    return " + ".join(sorted({str(run.machine.get("commit") or "") for run in group.values()}))


def _belong_together(run: Run, other: Run) -> bool:
    same = all(run.machine.get(key) == other.machine.get(key) for key in _HARDWARE)
    return same and {m.key for m in run.results}.isdisjoint(m.key for m in other.results)


def rows(runs: Mapping[str, Run]) -> list[Row]:
    """A place is a device, with its machine's name if there are several machines."""
    found, groups = [], machines(runs)
    for name, group in groups.items():
        results = [m for run in group.values() for m in run.results]
        measured = {m.key: m for m in results if m.status == OK}
        for m in results:
            baseline = measured.get((m.study, m.work, m.size, m.baseline or "", m.device))
            place = m.device.upper() if m.device in ("cpu", "gpu", "tpu") else m.device
            found.append(Row(place if len(groups) == 1 else f"{place} ({name})", m, baseline, name))
    return found


def studies(found: Iterable[Row]) -> dict[str, list[Row]]:
    return grouped(found, lambda row: row.result.study)


def works(found: Iterable[Row]) -> list[list[Row]]:
    """The measured times of each race, or of all the races along one axis."""
    timed = (row for row in found if row.measured and not is_scored(row.result))
    groups = grouped(timed, lambda r: (r.result.study, r.result.work, r.result.axis, r.result.unit))
    return [*groups.values()]


def is_scored(m: Measurement) -> bool:
    """Whether a measurement is of quality rather than of speed."""
    return isinstance(m.details.get("score"), dict)


def is_batched(m: Measurement) -> bool:
    """Whether a measurement is a point of a curve over batch sizes."""
    return m.size is not None and (m.axis or "").endswith("a call")


class Curve(NamedTuple):
    """One system's measurements of one work in one place, in rising size."""

    place: str
    system: str
    points: list[Measurement]

    @property
    def best(self) -> Measurement:
        return max(self.points, key=lambda m: m.rate)

    @property
    def level(self) -> Measurement | None:
        """The first point near the best rate. It is `None` if that is the last point."""
        first = next(m for m in self.points if m.rate >= LEVEL * self.best.rate)
        return None if first is self.points[-1] else first


def curves(work: list[Row]) -> list[Curve]:
    """The curves of one of `works`. In a race without an axis, each has one point."""
    groups = grouped(work, lambda row: (row.place, row.result.system))
    return [
        Curve(*key, sorted((row.result for row in group), key=lambda m: m.size or 0))
        for key, group in groups.items()
    ]


def loops(curve: Curve, found: list[Row]) -> dict[str, Measurement]:
    """The race of loops that does a batch curve's work in the same place, by system.

    The suite's loops train and sample by other methods than its curves, so they are left out.
    """
    first = curve.points[0]
    work = first.work.removesuffix(" by batch")
    if not is_batched(first) or work.endswith((": train", ": sample")):
        return {}
    wanted = first.study, work, None, first.unit
    there = (row.result for row in found if row.measured and row.place == curve.place)
    return {m.system: m for m in there if (m.study, m.work, m.size, m.unit) == wanted}


class Crossover(NamedTuple):
    """From `start` on, as far as both were measured, the accelerator is ahead of the CPU."""

    accelerator: Curve
    cpu: Curve
    start: Measurement | None
    # The accelerator's point at the largest size that both have, and its speed over the CPU's.
    last: Measurement
    ratio: float


def crossovers(work: list[Row]) -> list[Crossover]:
    """An accelerator is set against its own machine's CPU, or without one, against every CPU."""
    lines, result = curves([row for row in work if not row.result.details.get("on_host")]), []
    machine = {row.place: row.machine for row in work}
    hosts = [line for line in lines if line.points[0].device == "cpu"]
    for line in (line for line in lines if line.points[0].device != "cpu"):
        rivals = [host for host in hosts if host.system == line.system]
        for host in [h for h in rivals if machine[h.place] == machine[line.place]] or rivals:
            cpu = {m.size: m.rate for m in host.points}
            shared, start = [m for m in line.points if m.size in cpu], None
            for point in reversed(shared):
                if point.rate <= cpu[point.size]:
                    break
                start = point
            if shared:
                last = shared[-1]
                result.append(Crossover(line, host, start, last, last.rate / cpu[last.size]))
    return result


def against_peers(found: list[Row]) -> list[Row]:
    """The peers' rows in races with jaxlm, with jaxlm's measurement as their baseline."""
    result = []
    single = (row for row in found if row.result.size is None)
    for race in grouped(single, lambda row: (row.result.study, row.result.work)).values():
        ours = [row for row in race if row.result.system == "jaxlm"]
        measured = {row.place: row.result for row in ours if row.measured}
        peers = (row for row in race if ours and _PEERS.match(row.result.system))
        result += [row._replace(baseline=measured.get(row.place)) for row in peers]
    return sorted(result, key=lambda row: row.result.study != "peers")


def against_fastest_peers(found: list[Row]) -> list[tuple[Row, tuple[float, float, float]]]:
    """The fastest peer of each race in each place, and jaxlm's `lead` over it."""
    met = (row for row in against_peers(found) if row.measured and row.baseline)
    races = grouped(met, lambda row: (row.result.study, row.result.work, row.place))
    fastest = (max(race, key=lambda row: row.result.rate) for race in races.values())
    return [(row, lead(row.baseline, row.result)) for row in fastest if row.baseline]


def lead(ours: Measurement, theirs: Measurement) -> tuple[float, float, float]:
    """Return the speed ratio by the medians, and by the least and most favourable samples."""
    (our_low, our_high), (their_low, their_high) = ours.rates, theirs.rates
    return ours.rate / theirs.rate, our_low / their_high, our_high / their_low
