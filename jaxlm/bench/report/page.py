"""Runs as one page, in Markdown and in HTML."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path

from jaxlm.bench.report import comparison, scores, series, tables
from jaxlm.bench.report.series import Row
from jaxlm.bench.results import REHEARSAL, Run
from jaxlm.io.formats import starting_with
from jaxlm.io.outputs import replacing

_HEAD = """<!doctype html><meta charset="utf-8"><title>jaxlm benchmarks</title>
<style>body { font: 15px sans-serif; margin: 2em } img { max-width: 100% }
table { border-collapse: collapse; font-size: 13px } td, th { border: 1px solid #ccc; padding: 3px }
</style>
"""
_TITLE = "# jaxlm benchmarks\n\n"
_PAGE = starting_with("a page of `report`", rb"(# |<!doctype [^\n]*<title>)jaxlm benchmarks")
_PICTURE = starting_with("a picture", rb"\x89PNG")
_VERSIONS = "python", "jax", "torch", "kenlm", "nltk", "pyctcdecode"


def write(runs: Mapping[str, Run], folder: Path) -> Path:
    from markdown_it import MarkdownIt  # which a run does not need

    from jaxlm.bench.report import batching, plots  # slow to import

    found = series.rows(runs)
    draw: dict[str, Callable[[Path], None]] = {}
    if _has_headline(found):
        draw["headline.png"] = partial(plots.headline, found)
    if series.batching(found):
        draw["batching.png"] = partial(batching.plot, runs)
    for study, rows in series.grouped(found, lambda row: row.result.study).items():
        if any(row.measured for row in rows) and not _are_scores(rows):
            draw[_plot_name(study)] = partial(plots.study, rows)
    text = f"{_TITLE}{markdown(runs, str)}\n"
    html = _HEAD + MarkdownIt("commonmark", {"html": False}).enable("table").render(text)
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as files:  # if one file is refused, none is replaced
        for name, content in ("index.md", text), ("index.html", html):
            files.enter_context(replacing(folder / name, _PAGE)).write_text(content, "utf-8")
        for name, plot in draw.items():
            plot(files.enter_context(replacing(folder / name, _PICTURE)))
    return folder / "index.html"


def markdown(runs: Mapping[str, Run], link: Callable[[str], str] | None = None) -> str:
    """`link` gives the address of a plot from its file's name. Without it there are no plots."""
    return "\n\n".join(filter(None, _blocks(runs, link)))


def _blocks(runs: Mapping[str, Run], link: Callable[[str], str] | None) -> Iterator[str]:
    def image(title: str, name: str) -> str:
        return f"![{title}]({link(name)})" if link else ""

    found = series.rows(runs)
    yield from (_warning(name, run) for name, run in runs.items() if run.machine.get("tuning"))
    yield "## Runs"
    yield tables.table([_conditions(name, run) for name, run in runs.items()])
    yield "\n".join(comparison.differences(runs, "commit"))
    if any(row.result.device != "cpu" for row in series.batching(found)):
        yield image("Per-token loops against batches, on each device", "batching.png")
    if peers := series.against_peers(found):
        yield "## Headlines"
        yield (
            "Each figure is jaxlm's median speed divided by the peer's in the same run, so jaxlm "
            "is faster where it is above 1. The range compares the slowest sample of each system "
            "with the fastest sample of the other."
        )
        yield tables.headlines(peers)
        yield image("jaxlm against its peers", "headline.png") if _has_headline(found) else ""
    summaries = {name: text for run in runs.values() for name, text in run.studies.items()}
    for study, rows in series.grouped(found, lambda row: row.result.study).items():
        yield f"## {study.capitalize()}"
        yield str(summaries.get(study, ""))
        if _are_scores(rows):
            yield scores.markdown(rows)
            continue
        yield image(study, _plot_name(study)) if any(row.measured for row in rows) else ""
        works = series.grouped(rows, lambda row: row.result.work)
        if all(row.result.device in ("cpu", REHEARSAL) for row in rows):
            yield "GPU: not measured."
        yield "\n".join(line for group in works.values() for line in _findings(group))
        yield tables.measurements([row for group in works.values() for row in group])


def _warning(name: str, run: Run) -> str:
    """Return the warning for a run whose tuning was forced."""
    cause = f"The run {name} had `JAXLM_TUNING={run.machine['tuning']}`"
    if any(m.device == REHEARSAL for m in run.results):
        return (
            f"**Rehearsal, not a measurement.** {cause}. Its device `{REHEARSAL}` is a CPU that "
            "takes a GPU's code paths, so those times describe neither a GPU nor a CPU."
        )
    return f"**Forced tuning.** {cause}, so an accelerator did not work as it does by default."


def _conditions(name: str, run: Run) -> dict[str, str]:
    machine, corpus = run.machine, run.corpus
    kinds = dict(machine.get("devices", {})).values()
    hardware = [f"{machine.get('cores')} cores of {machine.get('processor')}"]
    hardware += [tables.scaled("B", machine.get("memory_bytes"))]
    hardware += [str(kind) for kind in kinds if kind != "cpu"]
    return {
        "Run": name,
        "Hardware": ", ".join(filter(None, hardware)),
        "Software": ", ".join(f"{key} {machine[key]}" for key in _VERSIONS if machine.get(key)),
        "XLA flags": str(machine.get("xla_flags") or ""),
        "Corpus": f"{corpus.get('name')}, {corpus.get('tokens', 0):,} tokens" if corpus else "",
        "Scale": str(run.settings.get("scale", "")),
        "Commit": str(machine.get("commit") or ""),
    }


def _findings(rows: list[Row]) -> Iterator[str]:
    """Yield the crossovers of one workload, and for counting how its cost grows."""
    work, axis = rows[0].result.work, rows[0].result.axis
    for system, accelerator, cpu, size in series.crossovers(rows):
        verdict = f"ahead of {cpu} from {size:,} {axis} on" if size else f"behind {cpu} at the end"
        yield f"- {work}, {system}: {accelerator} is {verdict}."
    if (rows[0].result.study, axis) != ("counting", "tokens"):
        return
    for (place, _), points in series.curves(rows).items():
        for small, large in pairwise(points):
            costs = [f"{tables.figure(large.seconds / small.seconds)} times the time"]
            if (less := small.typical("peak_bytes")) and (more := large.typical("peak_bytes")):
                costs.append(f"{tables.figure(more / less)} times the memory")
            step = f"From {small.items:,} to {large.items:,} tokens ({place})"
            yield f"- {step}: {', '.join(costs)}."


def _are_scores(found: list[Row]) -> bool:
    return any(scores.is_scored(row.result) for row in found)


def _has_headline(found: list[Row]) -> bool:
    return any(row.measured and row.baseline for row in series.against_peers(found))


def _plot_name(study: str) -> str:
    return f"study-{re.sub(r'[^A-Za-z0-9_-]', '_', study)}.png"
