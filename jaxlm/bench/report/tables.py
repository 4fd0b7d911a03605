"""Measurements as Markdown tables."""

import math
from collections.abc import Sequence
from statistics import fmean

from jaxlm.bench.report import series
from jaxlm.bench.report.series import Row
from jaxlm.bench.results import OK, Measurement

_PREFIXES = {-3: "n", -2: "µ", -1: "m", 0: "", 1: "k", 2: "M", 3: "G", 4: "T", 5: "P"}


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    value = float(f"{value:.3g}")
    return f"{value:,.{max(2 - math.floor(math.log10(value or 1)), 0)}f}"


def scaled(unit: str, *values: float | None) -> str:
    """A value, or a value and its range, under one SI prefix. Only seconds take the small ones."""
    if not values[0]:
        return ""
    least = -3 if unit == "s" else 0
    power = min(max(math.floor(math.log10(float(f"{values[0]:.3g}")) / 3), least), 5)
    middle, *ends = (figure((value or 0) / 1000.0**power) for value in values)
    spread = f" ({' to '.join(ends)})" if ends else ""
    return f"{middle}{spread} {_PREFIXES[power]}{unit}"


def table(rows: Sequence[dict[str, str]]) -> str:
    """Return a Markdown table, without the columns that are entirely empty."""
    names = [name for name in {n: None for r in rows for n in r} if any(r.get(name) for r in rows)]
    lines = [names, ["---"] * len(names), *([row.get(name, "") for name in names] for row in rows)]
    return "\n".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in line) + " |" for line in lines
    )


def measurements(found: list[Row]) -> str:
    """The races of one study. Rates count real items only."""
    several = len({row.place for row in found}) > 1
    return table([_measurement(row, several) for row in found])


def headlines(found: list[Row]) -> str:
    """jaxlm's speed over each peer's, with a column for each place and one at least for a GPU."""
    places = [*dict.fromkeys(row.place for row in found)]
    places += [] if any(row.result.device == "gpu" for row in found) else ["gpu"]
    rows = []
    for (work, peer), group in series.grouped(found, _work_and_system).items():
        cells = dict.fromkeys(places, "not measured")
        for row in sorted(group, key=lambda row: row.measured):
            cells[row.place] = "jaxlm not measured" if row.measured else row.result.status
            if row.measured and row.baseline:
                middle, low, high = map(figure, series.lead(row.baseline, row.result))
                cells[row.place] = f"**{middle}** ({low} to {high})"
        rows.append({"Work": work, "Peer": peer, **cells})
    return table(rows)


def identity(m: Measurement) -> dict[str, str]:
    at = "" if m.size is None else f"{m.axis}: {m.size:,}"
    return {"Work": m.work, "At": at, "System": m.system}


def rate(m: Measurement) -> str:
    if m.status != OK:
        return f"{m.status}: {m.reason}".removesuffix(": ")
    return scaled(f" {m.unit}{'' if m.unit.isupper() else 's'}/s", m.rate, *m.rates).replace(
        "  ", " "
    )


def _work_and_system(row: Row) -> tuple[str, str]:
    return row.result.work, row.result.system


def _measurement(row: Row, several: bool) -> dict[str, str]:
    m = row.result
    cells = identity(m) | {"On": row.place if several else "", "Rate (range)": rate(m)}
    if not row.measured:
        return cells
    speed_up = ""
    if row.baseline and row.baseline is not m:
        speed_up = f"{figure(m.rate / row.baseline.rate)} times {m.baseline}"
    transfer = (m.typical("to_device") or 0) + (m.typical("to_host") or 0)
    ngrams, loads = m.details.get("ngrams"), m.details.get("loads") or []
    errors = m.details.get("word_error_rate")
    return cells | {
        "Speed-up": speed_up,
        "Word errors": "" if errors is None else f"{errors:.2%}",
        "Of limit": f"{m.floor * m.rate:.0%} of {m.details.get('limit', 'it')}" if m.floor else "",
        "Products": str(m.details.get("products", "")),
        "A call": scaled("s", m.seconds / m.calls),
        "Compiling": scaled("s", m.typical("compilation")),
        "Transfer": scaled("s", transfer),
        "Padding": f"{1 - m.items / m.padded:.0%}" if m.padded else "",
        "Memory": scaled("B", peak if (peak := m.typical("peak_bytes") or 0) >= 1e6 else None),
        "File": scaled("B", m.details.get("file_bytes")),
        "Perplexity": f"{m.details['perplexity']:.2f}" if "perplexity" in m.details else "",
        "N-grams": scaled("", sum(ngrams)).strip() if isinstance(ngrams, list) else "",
        "Exchanged": scaled("B", m.details.get("exchanged_bytes")),
        "Busiest device": f"{max(loads) / fmean(loads):.2f} times the mean" if loads[1:] else "",
    }
