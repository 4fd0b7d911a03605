"""Measurements of how good a result is, beside its baseline and target."""

from typing import Any

from jaxlm.bench.report import tables
from jaxlm.bench.report.series import Row
from jaxlm.bench.results import OK, Measurement


def is_scored(m: Measurement) -> bool:
    return isinstance(m.details.get("score"), dict)


def markdown(found: list[Row]) -> str:
    """A table, then the command of each row."""
    several = len({row.place for row in found}) > 1
    blocks = [tables.table([_cells(row, several) for row in found])]
    for title, ran in ("The commands:", True), ("Those that were not run:", False):
        commands = (_score(row.result).get("command") for row in found if row.measured == ran)
        if listing := "".join(f"jaxlm {each}\n" for each in dict.fromkeys(commands) if each):
            blocks += [title, f"```sh\n{listing}```"]
    return "\n\n".join(blocks)


def on_test(m: Measurement) -> str:
    if m.status != OK:
        return tables.rate(m)
    return f"{_number(_score(m).get('test'))} {_score(m).get('measure', '')}"


def _cells(row: Row, several: bool) -> dict[str, str]:
    m, score = row.result, _score(row.result)
    return {
        "Data": m.work,
        "Model": m.system,
        "On": row.place if several else "",
        "Validation": _number(score.get("valid")),
        "Test": on_test(m),
        "Published or baseline": _number(score.get("reference")),
        "Target": _target(score),
        "Time": f"{m.seconds:,.0f} s" if row.measured else "",
        "Memory": tables.scaled("B", m.typical("peak_bytes")),
    }


def _target(score: dict[str, Any]) -> str:
    if (target := score.get("target")) is None:
        return ""
    wanted = f"{target:g} or {'more' if score.get('at_least') else 'less'}"
    if (test := score.get("test")) is None:
        return wanted
    met = test >= target if score.get("at_least") else test <= target
    return f"{wanted}: {'met' if met else '**missed**'}"


def _score(m: Measurement) -> dict[str, Any]:
    return m.details["score"] if is_scored(m) else {}


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.{1 if value >= 10 else 3}f}"
