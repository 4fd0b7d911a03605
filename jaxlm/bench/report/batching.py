"""The plot of per-token loops against batches, for both model families on each device."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, NullLocator

from jaxlm.bench.report import series, tables
from jaxlm.bench.report.series import Row
from jaxlm.bench.results import REHEARSAL, Run

_FAMILIES = {"count model": "N-gram model", "network": "Feed-forward network"}
_WAYS = {
    "eager loop": "A token a call, eager",
    "jitted loop": "A token a call, jitted",
    "NumPy loop": "A token a call, NumPy",
    "compiled loop": "A token a step, one compiled loop",
    "a sentence a call": "A sentence a call",
    "vmap over sentences": "Batches of sentences (vmap)",
    "flat stream": "One flat batch, host to host",
}
_BEST = "The best batch size, on the device"
_CPU_COLORS, _ACCELERATOR_COLORS = ("#7f8c9a", "#b8c2cc", "#4d5863"), ("#d95f02", "#7570b3")


def plot(runs: Mapping[str, Run], path: Path) -> None:
    """A run that has an accelerator and its host's CPU is shown without other machines' CPUs."""
    found = series.batching(series.rows(runs))
    hosts = {row.run for row in found if row.result.device != "cpu"}
    if any(row.run in hosts and row.result.device == "cpu" for row in found):
        found = [row for row in found if row.run in hosts]
    found.sort(key=lambda row: row.result.device != "cpu")
    places = series.grouped(found, lambda row: row.place)
    bars = {place: _bars(rows) for place, rows in places.items()}
    colors = {
        place: _color(rows[0].result.device, [*places.values()][:n])
        for n, (place, rows) in enumerate(places.items())
    }
    ways = [*_WAYS.values(), _BEST]
    ways = [way for way in ways if any(way == key[1] for each in bars.values() for key in each)]

    figure = Figure((11, 1.6 + 0.22 * len(ways) * max(len(places), 1.5)), layout="constrained")
    panels = figure.subplots(1, len(_FAMILIES), sharex=True, sharey=True)
    for axes, (family, title) in zip(panels, _FAMILIES.items(), strict=True):
        for n, (place, rates) in enumerate(bars.items()):
            thickness = 0.8 / len(bars)
            for way in (way for way in ways if (family, way) in rates):
                height = ways.index(way) + thickness * (n + 0.5) - 0.4
                _bar(axes, height, thickness, rates[family, way], colors[place])
        axes.set_title(title, fontweight="bold")
        axes.set(xscale="log", xlabel="tokens scored a second (logarithmic)")
        axes.xaxis.set(major_formatter=EngFormatter(sep=" "), minor_locator=NullLocator())
        axes.grid(axis="x", alpha=0.3)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    fastest = max(rate for rates in bars.values() for rate in rates.values())
    slowest = min(rate for rates in bars.values() for rate in rates.values())
    panels[0].set(xlim=(min(1, slowest / 2), 30 * fastest), ylim=(len(ways) - 0.5, -0.5))
    panels[0].set_yticks(range(len(ways)), ways)
    keys = [Patch(color=colors[p], label=_hardware(rows[0], runs)) for p, rows in places.items()]
    figure.legend(handles=keys, loc="outside upper center", ncols=2, frameon=False, fontsize=11)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def _bars(rows: list[Row]) -> dict[tuple[str, str], float]:
    """One device's rates, by family and way. NumPy runs on the CPU, whatever JAX's device is."""
    rates: dict[tuple[str, str], float] = {}
    for m in (row.result for row in rows):
        family = m.work.partition(":")[0]
        if m.size is not None:
            rates[family, _BEST] = max(m.rate, rates.get((family, _BEST), 0))
        elif m.system in _WAYS and (m.system != "NumPy loop" or m.device == "cpu"):
            rates[family, _WAYS[m.system]] = m.rate
    return rates


def _color(device: str, before: list[list[Row]]) -> str:
    alike = sum((rows[0].result.device == "cpu") == (device == "cpu") for rows in before)
    colors = _CPU_COLORS if device == "cpu" else _ACCELERATOR_COLORS
    return colors[alike % len(colors)]


def _bar(axes: Axes, height: float, thickness: float, rate: float, color: str) -> None:
    axes.barh(height, rate, thickness, color=color)
    axes.text(rate, height, f" {tables.scaled('', rate)}", va="center_baseline", fontsize=9)


def _hardware(row: Row, runs: Mapping[str, Run]) -> str:
    machine, device = runs[row.run].machine, row.result.device
    if device == REHEARSAL:
        return "Rehearsal: a CPU on a GPU's code paths, not a measurement"
    if device == "cpu":
        return f"CPU: {machine.get('cores')} cores of {machine.get('processor')}"
    return f"{device.upper()}: {machine.get('devices', {}).get(device, row.run)}"
