"""Measurements as Markdown tables."""

import math
import re
from collections.abc import Sequence
from statistics import fmean

from jaxlm.bench.report import series
from jaxlm.bench.report.series import Row
from jaxlm.bench.results import OK, Cost, Measurement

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


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{100 * share:.2g}%"


def escaped(text: str) -> str:
    """Return plain text as one line of Markdown."""
    return re.sub(r"[*`\[<\\]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def table(rows: Sequence[dict[str, str]]) -> str:
    """Return a Markdown table, without the columns that are entirely empty."""
    names = [name for name in {n: None for r in rows for n in r} if any(r.get(name) for r in rows)]
    if not names:
        return ""
    lines = [names, ["---"] * len(names), *([row.get(name, "") for name in names] for row in rows)]
    return "\n".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in line) + " |" for line in lines
    )


def measurements(found: list[Row]) -> str:
    """The races of one study. Rates count real items only."""
    several = len({row.place for row in found}) > 1
    return table([_measurement(row, several) for row in found])


def headlines(found: list[Row]) -> str:
    """jaxlm's speed over each peer's, with a column for each place."""
    places, rows = [*dict.fromkeys(row.place for row in found)], []
    matches = series.grouped(found, lambda r: (r.result.study, r.result.work, r.result.system))
    for (_, work, peer), group in matches.items():
        cells, besides = dict.fromkeys(places, "not measured"), ""
        for row in sorted(group, key=lambda row: row.measured):
            cells[row.place] = "jaxlm not measured" if row.measured else row.result.status
            if row.measured and row.baseline:
                middle, low, high = map(figure, series.lead(row.baseline, row.result))
                cells[row.place] = f"**{middle}** ({low} to {high})"
                besides = besides or _besides_speed(row.baseline, row.result)
        names = {"Work": escaped(work), "Peer": escaped(peer)}
        rows.append(names | cells | {"jaxlm against the peer": besides})
    return table(rows)


def _besides_speed(ours: Measurement, theirs: Measurement) -> str:
    """Memory is comparable only between whole processes, which record no compilation."""
    both, notes = (ours, theirs), {}
    if all(m.typical("peak_bytes") and m.typical("compilation") is None for m in both):
        notes["memory"] = [scaled("B", m.typical("peak_bytes")) for m in both]
    if all("file_bytes" in m.details for m in both):
        notes["file"] = [scaled("B", m.details["file_bytes"]) for m in both]
    if all("word_error_rate" in m.details for m in both):
        notes["word errors"] = [f"{m.details['word_error_rate']:.2%}" for m in both]
    return "; ".join(f"{name} {' against '.join(pair)}" for name, pair in notes.items())


def identity(m: Measurement) -> dict[str, str]:
    at = "" if m.size is None else f"{m.axis}: {m.size:,}"
    return {"Work": escaped(m.work), "At": escaped(at), "System": escaped(m.system)}


def rate(m: Measurement) -> str:
    """The rate and its range, or the reason why there is none."""
    if m.status != OK:
        return escaped(f"{m.status}: {m.reason}".removesuffix(": "))
    return per_second(m, *m.rates)


def per_second(m: Measurement, *ends: float) -> str:
    return scaled(f" {plural(m.unit)}/s", m.rate, *ends).replace("  ", " ")


def plural(unit: str) -> str:
    if unit.isupper() or unit.endswith("s"):
        return unit
    return re.sub("(?<=[^aeiou])y$", "ie", re.sub("(ch|sh|x)$", r"\1e", unit)) + "s"


def _roofline(m: Measurement) -> dict[str, str]:
    cost = m.roofline.cost if m.roofline else Cost(0, 0)
    return {
        "FLOP/s": scaled("", cost.flops / m.latency).strip(),
        "Bytes/s": scaled("", cost.bytes / m.latency).strip(),
        "Share": percent(m.share) if m.share else "",
        "Limit": m.roofline.limit if m.roofline else str(m.details.get("limit", "")),
    }


def _measurement(row: Row, several: bool) -> dict[str, str]:
    m = row.result
    cells = identity(m) | {"On": row.place if several else "", "Rate (range)": rate(m)}
    if not row.measured:
        return cells
    speed_up = ""
    if row.baseline and row.baseline is not m:
        speed_up = f"{figure(m.rate / row.baseline.rate)} times {escaped(row.baseline.system)}"
    transfer = (m.typical("to_device") or 0) + (m.typical("to_host") or 0)
    ngrams, loads = m.details.get("ngrams"), m.details.get("loads") or []
    errors = m.details.get("word_error_rate")
    return cells | {
        "Speed-up": speed_up,
        "Word errors": "" if errors is None else f"{errors:.2%}",
        "Products": str(m.details.get("products", "")),
        "A call": scaled("s", m.latency),
        **_roofline(m),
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
