"""Measurements of how good a result is, beside its baseline and target."""

from typing import Any

from jaxlm.bench.report import tables
from jaxlm.bench.report.series import Row, is_scored
from jaxlm.bench.results import OK, Measurement


def markdown(found: list[Row]) -> str:
    """A table, then the command of each row."""
    blocks = [table(found)]
    for title, ran in ("The commands:", True), ("Those that were not run:", False):
        commands = (_score(row.result).get("command") for row in found if row.measured == ran)
        if listing := "".join(f"jaxlm {each}\n" for each in dict.fromkeys(commands) if each):
            blocks += [title, f"```sh\n{listing}```"]
    return "\n\n".join(blocks)


def table(found: list[Row]) -> str:
    several = len({row.place for row in found}) > 1
    return tables.table([_cells(row, several) for row in found])


def meets_target(m: Measurement) -> bool | None:
    """Return `None` if there is no target or no result."""
    test, target = _score(m).get("test"), _score(m).get("target")
    if test is None or target is None:
        return None
    return bool(test >= target if _score(m).get("at_least") else test <= target)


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
        "Target": _target(m),
        "Time": f"{m.seconds:,.0f} s" if row.measured else "",
        "Memory": tables.scaled("B", m.typical("peak_bytes")),
    }


def _target(m: Measurement) -> str:
    score = _score(m)
    if (target := score.get("target")) is None:
        return ""
    wanted = f"{target:g} or {'more' if score.get('at_least') else 'less'}"
    if (met := meets_target(m)) is None:
        return wanted
    return f"{wanted}: {'met' if met else '**missed**'}"


def _score(m: Measurement) -> dict[str, Any]:
    return m.details["score"] if is_scored(m) else {}


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.{1 if value >= 10 else 3}f}"
