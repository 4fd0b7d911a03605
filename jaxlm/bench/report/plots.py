"""Draw a chart at the width of a paper's column, as SVG and as PNG."""

import io
import itertools
import math
import textwrap
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator
from matplotlib.transforms import Bbox

from jaxlm.bench.report import series, tables
from jaxlm.bench.report.charts import Chart, Point

# Lengths are in inches, and the sizes of text in points.
_WIDTH, _MARGIN, _LINE, _SMALL = 3.3, 0.06, 0.125, 7
# Values within this factor of each other get a linear axis.
_NARROW = 10
_STYLE = {
    "font.size": 8,
    "xtick.labelsize": _SMALL,
    "ytick.labelsize": _SMALL,
    "legend.fontsize": _SMALL,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "lines.linewidth": 1,
    "lines.markersize": 3.5,
    "text.parse_math": False,
    "svg.hashsalt": "jaxlm",
}
# Okabe and Ito's palette for colour-blind readers, without its yellow.
_COLORS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"
_MARKERS, _DASHES = "os^DvPX", ("-", "--", ":", "-.")


def render(chart: Chart) -> dict[str, bytes]:
    """Return the bytes of each format, which depend only on the chart and on matplotlib."""
    files = {}
    with matplotlib.style.context(["default", _STYLE]):
        figure = draw(chart)
        for suffix, metadata in (
            ("svg", {"Date": None, "Creator": None}),
            ("png", {"Software": None}),
        ):
            figure.savefig(file := io.BytesIO(), format=suffix, dpi=300, metadata=metadata)
            files[suffix] = file.getvalue()
    # The comment tells a later report that it may replace the file.
    return files | {"svg": files["svg"].replace(b"\n", b"\n<!-- jaxlm benchmarks -->\n", 1)}


@matplotlib.style.context(["default", _STYLE])
def draw(chart: Chart) -> Figure:
    """Stack the title, the axes and the legend in a figure that is as tall as they need."""
    figure = Figure((_WIDTH, 1), dpi=300)
    FigureCanvasAgg(figure)
    axes = figure.add_axes((0, 0, 1, 1))
    keys, left, right, height = (_lines if chart.x_label else _dots)(axes, chart)
    room = _WIDTH - 2 * _MARGIN
    places = {point.place for point in chart.points}
    known = len(places) > 1 or chart.roofs
    title = _wrapped(chart.title if known else f"{chart.title} ({min(places)})", 0.88 * room, 8)
    # The label is centred under the axes, so the nearer edge of the figure limits it.
    x_label = _wrapped(chart.x_label or chart.value_label, room - abs(left - right), 8)
    axes.set_xlabel(x_label, labelpad=2)
    bottom = _MARGIN + 0.2 + _LINE * _count(x_label)
    if keys:
        labels = [_wrapped(label, room - 0.45) for label in keys]
        columns = 2 if max(map(_width, labels)) < room / 2 - 0.45 else 1
        options = {"frameon": False, "borderaxespad": 0.3, "labelspacing": 0.3, "columnspacing": 1}
        legend = figure.legend(keys.values(), labels, loc="lower center", ncols=columns, **options)
        bottom += legend.get_window_extent().height / figure.dpi
    total = bottom + height + _LINE * _count(title) + 2.5 * _MARGIN
    figure.set_size_inches(_WIDTH, total)
    figure.text(0.5, 1 - _MARGIN / total, title, ha="center", va="top", weight="bold")
    axes.set_position((left / _WIDTH, bottom / total, 1 - (left + right) / _WIDTH, height / total))
    _annotate(axes, chart.points)
    return figure


def _dots(axes: Axes, chart: Chart) -> tuple[dict[str, Line2D], float, float, float]:
    """Draw a row for each label. Return the legend's keys, both margins and the height."""
    places = [*dict.fromkeys(point.place for point in chart.points)]
    rows = series.grouped(chart.points, lambda point: point.label)
    labels = [_wrapped(label, 1.85 if chart.mark == 1 else 1.4) for label in rows]
    heights = [0.11 * max(_count(label), len(places)) + 0.06 for label in labels]
    edges = [0, *itertools.accumulate(heights)]
    middles = [(top + bottom) / 2 for top, bottom in itertools.pairwise(edges)]
    right = 0.0
    for middle, points in zip(middles, rows.values(), strict=True):
        for point in points:
            n, (value, low, high) = places.index(point.place), point.values
            y, style = middle + 0.11 * (n - (len(places) - 1) / 2), _style(n)
            axes.plot([low, high], [y, y], color=style["color"])
            axes.plot(value, y, **style)
            text = tables.scaled("s" * chart.value_label.startswith("seconds"), value).strip()
            beside = axes.get_yaxis_transform()
            axes.text(1.03, y, text, size=_SMALL, transform=beside, va="center_baseline")
            right = max(right, _width(text))
    values = [value for point in chart.points for value in point.values]
    if chart.mark:
        axes.axvline(chart.mark, color="black", linewidth=0.8, zorder=1.8)
        values.append(chart.mark)
    left, right = max(*map(_width, labels), 0.2) + _MARGIN + 0.08, right + _MARGIN + 0.09
    _scale(axes, "x", values, int((_WIDTH - left - right) / 0.4), chart.value_label)
    axes.set_yticks(middles, labels)
    axes.set_ylim(edges[-1], 0)
    axes.tick_params(axis="y", length=0)
    keys = {place: Line2D([], [], **_style(n)) for n, place in enumerate(places)}
    return keys if len(places) > 1 else {}, left, right, edges[-1]


def _lines(axes: Axes, chart: Chart) -> tuple[dict[str, Line2D], float, float, float]:
    """Draw a line for each label and place. Return what `_dots` does."""
    labels = [*dict.fromkeys(point.label for point in chart.points)]
    places = [*dict.fromkeys(point.place for point in chart.points)]

    def style(label: int, place: int) -> dict[str, Any]:
        hollow = {"markerfacecolor": "white"} if place % 2 else {}
        dashes = {"linestyle": _DASHES[place % len(_DASHES)]}
        return _style(label if len(labels) > 1 else place) | dashes | hollow

    for (label, place), points in series.grouped(
        chart.points, lambda p: (p.label, p.place)
    ).items():
        xs, chosen = [point.x for point in points], style(labels.index(label), places.index(place))
        middles, *ends = zip(*(point.values for point in points), strict=True)
        axes.plot(xs, middles, **chosen)
        if ends:
            axes.vlines(xs, *ends, color=chosen["color"], linewidth=0.8)
    keys = {}
    if labels != ["jaxlm"]:
        keys = {label: Line2D([], [], **style(n, 0)) for n, label in enumerate(labels)}
    if len(places) > 1:
        grey: dict[str, Any] = {"color": "0.4", "marker": "o"} if len(labels) > 1 else {}
        named = keys if len(labels) > 1 else {}
        prefix = "" if named or not keys else f"{labels[0]}, "
        keys = named | {
            prefix + p: Line2D([], [], **style(0, n) | grey) for n, p in enumerate(places)
        }
    xs, ys = [p.x for p in chart.points], [value for p in chart.points for value in p.values]
    if chart.roofs:
        low, high, peak = chart.roofs
        xs += [min(*xs, peak / high) / 2, 6 * max(*xs, peak / low)]
        ys += [min(min(ys) / 2, peak / _NARROW), 1.3 * peak]
        keys |= _roofs(axes, chart.roofs, min(xs) / 10, 10 * max(xs))
    _scale(axes, "y", ys, 7, chart.value_label)
    _sizes(axes, xs, exact=not chart.roofs)
    axes.set_ylabel(y_label := _wrapped(chart.value_label, 1.9, 8), labelpad=2)
    ticks = axes.yaxis.get_major_formatter().format_ticks([*axes.get_yticks()])
    return (
        keys,
        max(map(_width, ticks)) + _LINE * _count(y_label) + 0.2,
        0.18,
        2.4 if chart.roofs else 1.9,
    )


def _roofs(
    axes: Axes, roofs: tuple[float, float, float], start: float, end: float
) -> dict[str, Line2D]:
    low, high, peak = roofs
    keys = {}
    for bandwidth, dashes in {low: "--", high: "-"}.items():
        xs = [start, peak / bandwidth, end]
        (line,) = axes.plot(xs, [start * bandwidth, peak, peak], dashes, color="0.35", zorder=1.9)
        keys[f"roof: {tables.scaled('B/s', bandwidth)}, {tables.scaled('FLOP/s', peak)}"] = line
    return keys


def _sizes(axes: Axes, xs: list[float], exact: bool) -> None:
    """Put the horizontal ticks at measured sizes, as many of them as have room."""
    if min(xs) > 0 and max(xs) >= _NARROW * min(xs):
        _scale(axes, "x", xs, 7)
    if not exact:
        return
    sizes = sorted({*xs})
    texts = [f"{x:,.0f}" if x < 1e5 else EngFormatter(sep="")(float(f"{x:.3g}")) for x in sizes]
    start, end, *scaled = axes.xaxis.get_transform().transform([*axes.get_xlim(), *sizes])
    centres, widths = [2.4 * (x - start) / (end - start) for x in scaled], [*map(_width, texts)]

    def fitting(candidates: range) -> list[int]:
        kept = [0]
        for n in candidates[1:]:
            if centres[n] - centres[kept[-1]] > (widths[n] + widths[kept[-1]]) / 2 + 0.05:
                kept.append(n)
        return kept

    # On a long curve, every second or third size is easier to read than all those that fit.
    even = (range(0, len(sizes), step) for step in (1, 2, 3) if len(sizes) > 7)
    shown = next((r for r in even if len(fitting(r)) == len(r)), None) or fitting(range(len(sizes)))
    axes.set_xticks([sizes[n] for n in shown], [texts[n] for n in shown])


def _scale(axes: Axes, name: str, values: list[float], most: int, label: str = "") -> None:
    """Fit the axis `x` or `y` to `values`, with about `most` round ticks or fewer.

    The scale is logarithmic, unless the values are so close that it would magnify their noise.
    """
    low, high, most = min(values), max(values), max(most, 3)
    if high < _NARROW * low:
        scale, low, high = "linear", 0, 1.08 * high
        steps = MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(low, high)
        ticks = [tick for tick in steps if tick <= high]
    else:
        margin = (high / low) ** 0.06
        scale, low, high = "log", low / margin, high * margin
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        choices = [[m * 10.0**p for p in powers for m in ms] for ms in ((1, 2, 5), (1, 3), (1,))]
        choices += [[10.0**p for p in powers if p % step == 0] for step in (2, 3, 6, 12, 100)]
        inside = ([tick for tick in ticks if low <= tick <= high] for ticks in choices)
        ticks = next(ticks for ticks in inside if len(ticks) <= most)
    show = EngFormatter(unit="s") if label.startswith("seconds") else EngFormatter(sep="")
    axes.set(**{f"{name}scale": scale})
    axis = getattr(axes, f"{name}axis")
    axis.set_ticks(ticks, [f"{t:g}" if t < 1 and not show.unit else show(t) for t in ticks])
    axis.set_minor_locator(NullLocator())
    axes.set(**{f"{name}lim": (low, high)})


def _annotate(axes: Axes, points: list[Point]) -> None:
    """Write each note beside its point, unless every position would cover something."""
    if not any(point.note for point in points):
        return
    unit = axes.figure.dpi / 72
    centres = axes.transData.transform([(point.x, point.values[0]) for point in points]) / unit
    taken = [Bbox.from_bounds(x - 2, y - 2, 4, 4) for x, y in centres]
    paths = [axes.transData.transform_path(line.get_path()) for line in axes.lines]
    labels, frame = [*dict.fromkeys(point.label for point in points)], axes.get_window_extent()
    for point, (x, y) in reversed([*zip(points, centres, strict=True)]):
        width = 72 * _width(point.note)
        beside = (-width - 4, -3), (4, -3), (-width / 2, -10), (-width / 2, 4), (3, -9), (3, 3)
        for dx, dy in beside if point.note else ():
            box = Bbox.from_bounds(x + dx, y + dy, width, 6).padded(0.5)
            pixels = Bbox(box.get_points() * unit)
            inside = all(frame.contains(*corner) for corner in pixels.get_points())
            crossed = any(path.intersects_bbox(pixels, filled=False) for path in paths)
            if inside and not crossed and not box.count_overlaps(taken):
                color, at = _style(labels.index(point.label))["color"], (point.x, point.values[0])
                axes.annotate(
                    point.note, at, (dx, dy), textcoords="offset points", size=_SMALL, color=color
                )
                taken.append(box)
                break


def _style(n: int) -> dict[str, Any]:
    return {"color": _COLORS[n % len(_COLORS)], "marker": _MARKERS[n % len(_MARKERS)]}


def _wrapped(text: str, inches: float, size: float = _SMALL) -> str:
    """Break each line of a text so that it fits."""
    lines = []
    for line in text.split("\n"):
        parts, columns = [line], len(line)
        while columns > 1 and (widest := _width("\n".join(parts), size)) > inches:
            columns = max(min(columns - 1, int(1.1 * columns * inches / widest)), 1)
            parts = textwrap.wrap(line, columns)
        lines += parts
    return "\n".join(lines)


def _width(text: str, size: float = _SMALL) -> float:
    font, measure = FontProperties(size=size), text_to_path.get_text_width_height_descent
    return max(measure(line, font, False)[0] for line in text.split("\n")) / 72


def _count(text: str) -> int:
    return text.count("\n") + 1
