"""Choose the figures of a report, and the data that each shows. `plots` draws them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from jaxlm.bench.report import series, tables
from jaxlm.bench.report.series import Curve, Row
from jaxlm.bench.results import Measurement

# More lines than this, or more rows of dots, are divided among several figures.
_LINES, _ROWS = 7, 24
_RANGE = "Bars span the slowest and the fastest sample."


@dataclass(frozen=True)
class Point:
    """A median and its range. Points with the same label and place form a line or a row."""

    label: str
    place: str
    values: tuple[float, ...]
    x: float = 0
    note: str = ""


@dataclass(frozen=True)
class Chart:
    """One figure. With an `x_label` it has lines, and without one it has a row for each label."""

    name: str
    title: str
    caption: str
    points: list[Point]
    value_label: str
    x_label: str = ""
    # A value to mark with a line, such as a ratio of 1.
    mark: float | None = None
    # The lowest and the highest bandwidth, and the highest rate of arithmetic.
    roofs: tuple[float, float, float] | None = None


def charts(found: list[Row]) -> dict[str, list[Chart]]:
    """Return the charts of each study, and under "" the one of peers. Their names are unique."""
    planned = {"": _peers(found)} | {n: _study(rows) for n, rows in series.studies(found).items()}
    result: dict[str, list[Chart]] = {study: [] for study in planned}
    taken: set[str] = set()
    for study, group in planned.items():
        for chart in (part for whole in group for part in _divided(whole)):
            stem = (
                "-".join(re.findall("[a-z0-9]+", f"{study} {chart.name}".lower()))[:80] or "figure"
            )
            names = (stem if n == 1 else f"{stem}-{n}" for n in range(1, len(taken) + 2))
            taken.add(name := next(name for name in names if name not in taken))
            result[study].append(replace(chart, name=name))
    return result


def _divided(chart: Chart) -> Iterator[Chart]:
    labels = [*dict.fromkeys(point.label for point in chart.points)]
    count = -(-len(labels) // (_LINES if chart.x_label else _ROWS))
    for n in range(count):
        part = labels[n * len(labels) // count : (n + 1) * len(labels) // count]
        title = f"{chart.title} ({n + 1} of {count})" if count > 1 else chart.title
        yield replace(chart, title=title, points=[p for p in chart.points if p.label in part])


def _peers(found: list[Row]) -> list[Chart]:
    pairs = series.against_fastest_peers(found)
    points = [Point(f"{r.result.work}\nvs {r.result.system}", r.place, lead) for r, lead in pairs]
    caption = (
        "jaxlm's speed divided by that of the fastest peer in each race. jaxlm is faster to the "
        "right of the line. Bars span the least and the most favourable pair of samples."
    )
    return [
        Chart(
            "headline",
            "jaxlm against its peers",
            caption,
            points,
            "jaxlm's speed\nover the peer's",
            mark=1,
        )
    ]


def _study(found: list[Row]) -> list[Chart]:
    works = series.works(found)
    curves = [curve for work in works for curve in series.curves(work)]
    result = [chart for work in works for chart in _work(work, curves, found)]
    result += [*_rooflines(curves), *_devices(curves), _shares(found)]
    # One dot is worth a figure only in a study that has nothing else to show.
    return [c for c in result if len(c.points) > 1 or c.roofs] or result


def _work(work: list[Row], all_curves: list[Curve], found: list[Row]) -> Iterator[Chart]:
    first, curves = work[0].result, series.curves(work)
    name, rate = first.work.removesuffix(" by batch"), f"{tables.plural(first.unit)} per second"
    swept = len({row.result.size for row in work}) > 1
    axis = (first.axis or "size") if swept else ""
    title = name if swept or first.size is None else f"{name}, {first.axis}: {first.size:,}"

    def points(values: Callable[[Measurement], tuple[float, ...]]) -> list[Point]:
        return [Point(c.system, c.place, values(m), m.size or 0) for c in curves for m in c.points]

    if series.is_batched(first):
        against = " against batch size" if swept else ""
        caption = f"Throughput{against} in “{name}”. {_RANGE}"
        yield Chart(
            f"{name} throughput", f"Throughput of {title}", caption, points(_rates), rate, axis
        )
        caption = f"The latency of one call{against} in “{name}”. {_RANGE}"
        yield Chart(
            f"{name} latency",
            f"Latency of {title}",
            caption,
            points(_latencies),
            "seconds a call",
            axis,
        )
        return
    batches = [
        Point(_best_batch(curve), curve.place, _rates(curve.best))
        for curve in all_curves
        if any(row.result is m for row in work for m in series.loops(curve, found).values())
    ]
    subject = "Loops against batches" if batches else f"Throughput against {axis}" if swept else ""
    caption = f"{subject or 'Throughput'} in “{name}”. {_RANGE}"
    yield Chart(name, title, caption, points(_rates) + batches, rate, axis)


def _best_batch(curve: Curve) -> str:
    return "best batch size" if curve.system == "jaxlm" else f"{curve.system}, best batch size"


def _rooflines(curves: list[Curve]) -> Iterator[Chart]:
    """One chart for each place and dtype. Work without arithmetic has no place on the axes."""
    costed = [(c, m, roof) for c in curves for m in c.points if (roof := m.roofline)]
    costed = [(c, m, roof) for c, m, roof in costed if roof.cost.flops and roof.cost.bytes]
    groups = series.grouped(costed, lambda each: (each[0].place, each[2].cost.dtype))
    for (place, dtype), group in groups.items():
        points = [
            Point(
                _label(curve),
                place,
                (roof.cost.flops / m.latency,),
                roof.cost.flops / roof.cost.bytes,
                f"{m.size:,}" if m.size and (m is curve.best or m is curve.points[0]) else "",
            )
            for curve, m, roof in group
        ]
        bandwidths = [roof.bytes_per_second for *_, roof in group]
        roofs = min(bandwidths), max(bandwidths), max(roof.flops_per_second for *_, roof in group)
        caption = (
            f"The measured roofline of the {place} in {dtype}. The flat roof is the fastest matrix "
            "product. Bandwidth depends on how much data a call moves, so the sloping roofs are "
            "the lowest and the highest that were measured."
        )
        if any(roof.cost.lookups for *_, roof in group):
            caption += " Dispatch and the rate of lookups are limits too, but are not drawn."
        if any(point.note for point in points):
            caption += " Where there is room, numbers give a workload's smallest and fastest size."
        name, title = f"roofline {place} {dtype}", f"Roofline: {place}, {dtype}"
        yield Chart(name, title, caption, points, "FLOP per second", "FLOP per byte", roofs=roofs)


def _devices(curves: list[Curve]) -> Iterator[Chart]:
    """The best rate of each curve that was measured on a CPU and on an accelerator."""
    by_label = series.grouped((c for c in curves if c.best.size is not None), _label).values()
    both = [c for same in by_label if len({c.best.device == "cpu" for c in same}) > 1 for c in same]
    for unit, group in series.grouped(both, lambda curve: curve.best.unit).items():
        points = [Point(_label(curve), curve.place, _rates(curve.best)) for curve in group]
        title = " beside ".join(dict.fromkeys(curve.place for curve in group))
        caption = f"The best rate over all sizes on each device. {_RANGE}"
        rate = f"{tables.plural(unit)} per second"
        yield Chart(f"devices {tables.plural(unit)}", title, caption, points, rate)


def _shares(found: list[Row]) -> Chart:
    """The work that has a limit of its own instead of a roofline."""
    points = [
        Point(m.race, place, tuple(100 * m.floor * rate for rate in _rates(m)))
        for place, m, *_ in (row for row in found if row.measured)
        if m.floor and not m.roofline
    ]
    caption = f"Each rate as a share of what the machine's measured rates allow. {_RANGE}"
    return Chart("shares", "Share of the limit", caption, points, "percent", mark=100)


def _label(curve: Curve) -> str:
    work = curve.best.work.removesuffix(" by batch")
    return work if curve.system == "jaxlm" else f"{work}, {curve.system}"


def _rates(m: Measurement) -> tuple[float, ...]:
    return m.rate, *m.rates


def _latencies(m: Measurement) -> tuple[float, ...]:
    return m.latency, min(m.samples) / m.calls, max(m.samples) / m.calls
