"""A run as flat rows, as text for a terminal, and as files."""

import csv
import io
import os
import textwrap
from pathlib import Path
from typing import Any

from jaxlm.bench import results
from jaxlm.bench.report import page
from jaxlm.bench.report.findings import findings
from jaxlm.bench.report.series import grouped
from jaxlm.bench.report.tables import percent, plural, scaled
from jaxlm.bench.results import OK, Measurement, Run
from jaxlm.errors import InputError
from jaxlm.io import outputs
from jaxlm.io.formats import starting_with

_JSON, _CSV = "results.json", "results.csv"
_TABLE = starting_with("a table of results", rb"study,work,system,device,")


def rows(run: Run) -> list[dict[str, Any]]:
    """Return one flat record for each measurement, as `pandas.DataFrame` takes them.

    This function runs on the host.

    Args:
        run: The results.

    Returns:
        Records with the same keys, in seconds and bytes. What was not measured is `None`.
    """
    records = [_record(m) for m in run.results]
    keys = dict.fromkeys(key for record in records for key in record)
    return [keys | record for record in records]


def summary(run: Run) -> str:
    """Return a run's tables and conclusions as plain text. This function runs on the host.

    Args:
        run: The results.

    Returns:
        A table for each work and device, and then the findings.
    """
    groups = grouped(run.results, lambda m: f"{m.work} on {m.device}")
    tables = [f"{title}\n{_aligned([*map(_cells, group)])}" for title, group in groups.items()]
    conclusions = [textwrap.fill(sentence, 100) for sentence in findings({"run": run})]
    return "\n\n".join([*tables, "\n".join(conclusions)]).strip()


def export(run: Run, folder: str | os.PathLike[str]) -> Path:
    """Write `results.json`, `results.csv`, and the report with its figures.

    This function runs on the host. It replaces an earlier export, and refuses to replace any other
    file.

    Args:
        run: The results.
        folder: Where the files go. It is created if necessary.

    Returns:
        The path of the report, `index.html`.
    """
    check_folder(folder)
    save_tables(run, folder)
    return page.write({"results": run}, Path(folder))


def check_folder(folder: str | os.PathLike[str]) -> None:
    """Create the folder, and refuse it before any work if the files could not be written."""
    if os.fspath(folder) == outputs.STDOUT or os.path.isfile(folder):
        raise InputError(f"`out` is {folder}, which is not a folder; name a folder.")
    Path(folder).mkdir(parents=True, exist_ok=True)
    results.check_output(Path(folder, _JSON), [])
    outputs.guard(Path(folder, _CSV), _TABLE)
    page.check_folder(Path(folder))


def save_tables(run: Run, folder: str | os.PathLike[str]) -> None:
    results.save(run, Path(folder, _JSON))
    with outputs.replacing(Path(folder, _CSV), _TABLE) as scratch:
        scratch.write_text(as_csv(run), "utf-8")


def as_record(run: Run) -> dict[str, Any]:
    return {"machine": run.machine, "findings": findings({"run": run}), "rows": rows(run)}


def as_csv(run: Run) -> str:
    records, text = rows(run), io.StringIO()
    writer = csv.DictWriter(text, records[0] if records else (), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def _record(m: Measurement) -> dict[str, Any]:
    names = "study", "work", "system", "device", "status", "reason", "axis", "size", "unit"
    record = {name: getattr(m, name) for name in names}
    if m.status == OK:
        record |= {
            "items_per_second": m.rate,
            "slowest_items_per_second": m.rates[0],
            "fastest_items_per_second": m.rates[1],
            "latency_seconds": m.latency,
            "compilation_seconds": m.typical("compilation"),
            "peak_bytes": m.typical("peak_bytes"),
        }
    if roofline := m.roofline:
        record |= {
            "flops_per_second": roofline.cost.flops / m.latency,
            "bytes_per_second": roofline.cost.bytes / m.latency,
            "share": m.share,
            "limit": roofline.limit,
            "flops_per_call": roofline.cost.flops,
            "product_flops_per_call": roofline.cost.product_flops,
            "bytes_per_call": roofline.cost.bytes,
            "lookups_per_call": roofline.cost.lookups,
            "dispatch_seconds": roofline.dispatch_seconds,
            "peak_flops_per_second": roofline.flops_per_second,
            "peak_bytes_per_second": roofline.bytes_per_second,
            "peak_lookups_per_second": roofline.lookups_per_second,
        }
    plain = {k: v for k, v in m.details.items() if isinstance(v, str | int | float)}
    return record | {name: value for name, value in plain.items() if name not in record}


def _cells(m: Measurement) -> dict[str, str]:
    record = _record(m)
    at = {} if m.size is None else {"batch" if m.axis == "tokens a call" else m.axis: f"{m.size:,}"}
    cells: dict[Any, str] = {"": m.system, **at}
    if m.status != OK:
        return cells | {"status": f"{m.status}: {m.reason}"}
    return cells | {
        f"{plural(m.unit)}/s": scaled("", m.rate).strip(),
        "latency": scaled("s", m.latency),
        "compile": scaled("s", record["compilation_seconds"]),
        "memory": scaled("B", record["peak_bytes"]),
        "FLOP/s": scaled("", record.get("flops_per_second")).strip(),
        "bytes/s": scaled("", record.get("bytes_per_second")).strip(),
        "roofline": "" if m.share is None else percent(m.share),
        "limit": record.get("limit", ""),
    }


def _aligned(table: list[dict[str, str]]) -> str:
    """Set the cells in columns. A failure follows its row's name, in place of the figures."""
    names = dict.fromkeys(name for row in table for name in row if row[name] and name != "status")
    if {row[""] for row in table} == {"jaxlm"}:
        del names[""]
    widths = {name: max(len(name), *(len(row.get(name, "")) for row in table)) for name in names}

    def line(row: dict[str, str]) -> str:
        shown = [name for name in names if name in row or "status" not in row]
        cells = [f"{row.get(n, ''):{'<' if n in ('', 'limit') else '>'}{widths[n]}}" for n in shown]
        return "  ".join(["", *cells, row.get("status", "")]).rstrip()

    return "\n".join(map(line, [{name: name for name in names}, *table]))
