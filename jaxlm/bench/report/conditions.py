"""What was measured, and on what: the machines, the sizes and the shapes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxlm.bench.report import comparison, series, tables
from jaxlm.bench.report.series import Row
from jaxlm.bench.results import REHEARSAL, Run

_VERSIONS = "python", "jaxlm", "jax", "torch", "kenlm", "nltk", "pyctcdecode"
# Details that are results, or that a table shows, rather than parts of a shape.
_RESULTS = {"limit", "on_host", "threads", "perplexity", "word_error_rate"}
_RESULTS |= {"file_bytes", "exchanged_bytes", "planned_bytes"}


def warnings(runs: Mapping[str, Run]) -> Iterator[str]:
    """Yield a paragraph for each run whose tuning was forced."""
    for name, run in runs.items():
        if not (tuning := run.machine.get("tuning")):
            continue
        cause = f"The run {name} had `JAXLM_TUNING={tuning}`"
        if any(m.device == REHEARSAL for m in run.results):
            yield (
                f"**Rehearsal, not a measurement.** {cause}. Its device `{REHEARSAL}` is a CPU "
                "that takes a GPU's code paths, so those times describe neither a GPU nor a CPU."
            )
        else:
            yield f"**Forced tuning.** {cause}, so an accelerator did not work as by default."


def sizes(runs: Mapping[str, Run]) -> Iterator[str]:
    """Yield a paragraph for each run with smaller sizes than a full one."""
    for name, run in runs.items():
        scale, said = run.settings.get("scale"), str(run.settings.get("sizes") or "")
        if scale in ("quick", "tiny"):
            subject = "This" if len(runs) == 1 else f"The run {name}"
            purpose = "only checks that the studies run" if scale == "tiny" else "takes few samples"
            corpus = f"Its corpus has {run.corpus.get('tokens', 0):,} tokens." if run.corpus else ""
            yield (
                f"**{subject} is a {scale} run**, which {purpose} and uses the smaller sizes that "
                f"are listed under Shapes. {said or corpus}".strip()
            )
        elif said:
            yield said


def machines(runs: Mapping[str, Run]) -> str:
    """A table with a column for each machine, and then whatever keeps runs from being compared."""
    groups = series.machines(runs)
    rows: dict[str, dict[str, str]] = {}
    for name, group in groups.items():
        for key, value in _describe([*group.values()]).items():
            row = rows.setdefault(key, {"Condition": key})
            row |= {name if len(groups) > 1 else "Value": value} if value else {}
    flags = "\n".join(comparison.differences(runs, "commit"))
    return f"{tables.table([row for row in rows.values() if len(row) > 1])}\n\n{flags}".strip()


def _describe(runs: list[Run]) -> dict[str, str]:
    """The conditions of one machine's runs, with every value where they differ."""

    def values(part: str, key: str) -> str:
        return _joined(getattr(run, part).get(key) or None for run in runs)

    machine = runs[0].machine
    corpora = [c for run in runs for c in (run.corpus, run.corpus.get("sampling")) if c]
    processor = "cores" in machine and f"{machine['cores']} cores of {machine.get('processor')}"
    return {
        "CPU": processor or "",
        "Accelerator": _joined(v for k, v in machine.get("devices", {}).items() if k != "cpu"),
        "Memory": tables.scaled("B", machine.get("memory_bytes")),
        "System": values("machine", "system"),
        "Software": ", ".join(f"{k} {v}" for k in _VERSIONS if (v := values("machine", k))),
        "XLA flags": values("machine", "xla_flags"),
        "Text": _joined(f"{c.get('name', 'text')}, {c.get('tokens', 0):,} tokens" for c in corpora),
        "Scale": values("settings", "scale"),
        "Commit": values("machine", "commit"),
        "Date": values("settings", "date"),
    }


def shapes(found: list[Row]) -> str:
    """A table of each work's settings. Works of one study with the same settings share a row."""
    described = []
    for (study, work), rows in series.grouped(found, lambda row: row.result.key[:2]).items():
        pairs = (pair for row in rows for pair in row.result.details.items())
        settings = (
            p for p in pairs if isinstance(p[1], str | int | float) and p[0] not in _RESULTS
        )
        shape = ", ".join(
            f"{name.replace('_', ' ')} {_joined((value for _, value in group), ' / ')}"
            for name, group in series.grouped(settings, lambda pair: pair[0]).items()
        )
        if shape:
            described.append((study, shape, work))
    groups = series.grouped(described, lambda each: each[:2])
    return tables.table(
        [
            {"Study": study, "Work": _joined(e[2] for e in group), "Shape": tables.escaped(shape)}
            for (study, shape), group in groups.items()
        ]
    )


def _joined(values: Iterable[Any], separator: str = "; ") -> str:
    shown = (f"{v:,}" if type(v) is int else str(v) for v in values if v is not None)
    return separator.join(dict.fromkeys(shown))
