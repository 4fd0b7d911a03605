"""Two runs side by side, and what keeps runs from being comparable."""

from collections.abc import Mapping
from typing import Any

from jaxlm.bench.report import scores, series, tables
from jaxlm.bench.results import OK, Measurement, Run
from jaxlm.errors import InputError

_HARDWARE = "processor", "cores"
_PEERS = "torch", "kenlm", "nltk", "pyctcdecode"
_SOFTWARE = "jax", "jaxlib", "xla_flags", "thread_limits"
_OPTIONS = "matmul_precision", "optimised", "compilation_cache", "tuning"


def differences(runs: Mapping[str, Run], *also: str) -> list[str]:
    """A line for each condition in which runs differ: data, software, and `also` of the machine."""
    conditions: dict[str, dict[str, Any]] = {}
    for name, run in runs.items():
        values = {"corpus": run.corpus.get("md5")}
        values["sampling corpus"] = run.corpus.get("sampling", {}).get("md5")
        values = values if run.corpus else {}  # its studies read none
        values |= {key: run.settings.get(key) for key in ("scale", "seed")}
        values |= {key: run.machine.get(key) for key in (*_SOFTWARE, *_OPTIONS, *also)}
        values |= {key: run.machine[key] for key in _PEERS if run.machine.get(key)}
        for key, value in values.items():
            conditions.setdefault(key, {})[name] = value
    return [
        f"- **Not comparable**: {key} is {_values(values)}."
        for key, values in conditions.items()
        if len(set(map(str, values.values()))) > 1
    ]


def _values(by_run: dict[str, Any]) -> str:
    groups = series.grouped(by_run, lambda name: str(by_run[name]))
    return "; ".join(f"`{value}` in {', '.join(names)}" for value, names in groups.items())


def markdown(before: Run, after: Run) -> str:
    """Runs on one device each are matched even if the devices differ."""
    across = all(len({m.device for m in run.results}) == 1 for run in (before, after))
    old, new = (
        {m.key[: 4 if across else 5]: m for m in sorted(run.results, key=lambda m: m.status == OK)}
        for run in (before, after)
    )
    if not old.keys() & new.keys():
        raise InputError("The runs share no measurement; compare runs of the same study.")
    rows = [_row(old.get(key), new.get(key), across) for key in old | new]
    rows.sort(key=lambda row: (row["Study"], row["Work"]))
    flags = differences({"before": before, "after": after}, *_HARDWARE, "devices")
    return "\n\n".join(filter(None, ["\n".join(flags), tables.table(rows)]))


def _row(old: Measurement | None, new: Measurement | None, across: bool) -> dict[str, str]:
    m = old or new
    assert m
    cells = {"Study": m.study, **tables.identity(m), "On": "" if across else m.device}
    shown = scores.on_test if (scored := series.is_scored(m)) else tables.rate
    for name, side in ("Before", old), ("After", new):
        cells[name] = "not measured" if side is None else shown(side)
    if old and new and not scored and old.status == new.status == OK and old.unit == new.unit:
        middle, low, high = series.lead(new, old)
        verdict = "faster" if low > 1 else "slower" if high < 1 else "within the spread"
        if min(len(old.samples), len(new.samples)) < 2:
            verdict = "too few samples"
        cells |= {"After over before": tables.figure(middle), "Verdict": verdict}
    return cells
