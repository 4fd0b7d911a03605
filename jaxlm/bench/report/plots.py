"""Measurements as plots. A mark is the median, and its bar or band spans all the samples."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from jaxlm.bench.report import series, tables
from jaxlm.bench.report.series import Row

_COLUMNS = 3


def headline(found: list[Row], path: Path) -> None:
    """jaxlm's speed over each peer's."""
    pairs = [(row, row.baseline) for row in series.against_peers(found) if row.measured]
    points = [
        (f"{row.result.work} / {row.result.system}", row.place, series.lead(ours, row.result))
        for row, ours in pairs
        if ours
    ]
    labels, places = (len({point[n] for point in points}) for n in (0, 1))
    figure = Figure((9, 1.2 + max(0.3, 0.16 * places) * labels), layout="constrained")
    axes = figure.subplots()
    _dots(axes, points, labelled=True)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("jaxlm's speed over the peer's (right of the line, jaxlm is ahead)")
    axes.xaxis.set_major_formatter("{x:g}")
    _save(figure, path)


def study(found: list[Row], path: Path) -> None:
    """One panel for each work, or for works of one measurement each, one for them all."""
    works = series.grouped([row for row in found if row.measured], lambda row: row.result.work)
    panels = [rows for rows in works.values() if len(rows) > 1 or rows[0].result.size is not None]
    limited = [row for row in found if row.measured and row.result.floor]
    count = len(panels) + bool(limited) or len(works)
    columns = min(count, _COLUMNS)
    lines = -(-count // columns)
    figure = Figure((max(4.6 * columns, 7), 2.9 * lines), layout="constrained")
    places = (figure.add_subplot(lines, columns, n + 1) for n in range(count))
    for rows in panels or ([] if limited else works.values()):
        axes, first = next(places), rows[0].result
        axes.set_title(_plain(first.work), fontsize=10)
        if first.size is None:
            points = [(r.result.system, r.place, (r.result.rate, *r.result.rates)) for r in rows]
            _dots(axes, points)
            axes.set_xlabel(f"{first.unit}s a second")
        else:
            _curves(axes, rows)
    if limited:
        _shares(next(places), limited)
    _save(figure, path)


def _dots(axes: Axes, points: list[tuple[str, str, Any]], labelled: bool = False) -> None:
    labels = [*dict.fromkeys(label for label, _, _ in points)]
    places = series.grouped(points, lambda point: point[1])
    for n, (place, group) in enumerate(places.items()):
        offset = 0.8 * (n + 0.5) / len(places) - 0.4
        heights = [labels.index(label) + offset for label, *_ in group]
        middles, lows, highs = zip(*(values for *_, values in group), strict=True)
        axes.hlines(heights, lows, highs, color=f"C{n}")
        axes.plot(middles, heights, "o", color=f"C{n}", markersize=4, label=_plain(place))
        for middle, high, height in zip(middles, highs, heights, strict=True) if labelled else ():
            axes.text(high, height, f"  {tables.figure(middle)}", va="center", fontsize=9)
    axes.set_yticks(range(len(labels)), map(_plain, labels), fontsize=9)
    axes.set(xscale="log", ylim=(len(labels) - 0.5, -0.5))
    axes.margins(x=0.12)
    _tidy(axes, axes.xaxis)
    if len(places) > 1 or labelled:
        axes.legend(fontsize=8)


def _curves(axes: Axes, rows: list[Row]) -> None:
    first, lines = rows[0].result, series.curves(rows)
    latency = axes.twinx() if (first.axis or "").endswith("a call") else None
    for n, ((place, system), points) in enumerate(lines.items()):
        sizes, color = [m.size or 0 for m in points], f"C{n}"
        lows, highs = zip(*(m.rates for m in points), strict=True)
        label = _plain(f"{system} on {place}")
        axes.plot(sizes, [m.rate for m in points], "o-", color=color, markersize=3, label=label)
        axes.vlines(sizes, lows, highs, color=color)
        axes.fill_between(sizes, lows, highs, color=color, alpha=0.2, linewidth=0)
        if latency:
            latency.plot(sizes, [m.seconds / m.calls for m in points], ":", color=color)
    for crossover in series.crossovers(rows):
        if crossover.size:
            label = _plain(f"{crossover.accelerator} ahead of {crossover.cpu}")
            axes.axvline(crossover.size, color="black", linestyle="--", linewidth=1, label=label)
    axes.set(yscale="log", xlabel=first.axis, ylabel=f"{first.unit}s a second")
    if first.axis == "order":
        axes.set_xticks(sorted({row.result.size or 0 for row in rows}))
    else:
        axes.set_xscale("log")
    _tidy(axes, axes.yaxis)
    axes.legend(fontsize=8)
    if latency:
        latency.set(yscale="log", ylabel="seconds a call (dotted)")
        latency.yaxis.set_minor_formatter(NullFormatter())


def _shares(axes: Axes, rows: list[Row]) -> None:
    points = [
        (m.work, place, [100 * rate * (m.floor or 0) for rate in (m.rate, *m.rates)])
        for place, m, *_ in rows
    ]
    _dots(axes, points, labelled=True)
    axes.set(xscale="linear", xlim=(0, None), xlabel="percent of the limit")


def _tidy(axes: Axes, axis: Any) -> None:
    """Label a logarithmic axis between its powers of ten only if it spans few of them."""
    low, high = axis.get_view_interval()
    axis.set_major_formatter(EngFormatter(sep=""))
    axis.set_minor_formatter(NullFormatter())
    if high < 30 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 4 * low else MaxNLocator(3))
    axes.grid(alpha=0.3)


def _plain(text: str) -> str:
    return text.replace("$", r"\$")


def _save(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=90, metadata={"Software": None})
