"""Runs as one page, in Markdown and in HTML."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path

from jaxlm.bench.report import charts, conditions, findings, glossary, scores, series, tables
from jaxlm.bench.report.charts import Chart
from jaxlm.bench.results import Run
from jaxlm.io.formats import starting_with
from jaxlm.io.outputs import guard, replacing

_HEAD = """<!doctype html><meta charset="utf-8"><title>jaxlm benchmarks</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.5 sans-serif; margin: 2em auto; padding: 0 1em; max-width: 84em }
p, li { max-width: 52em } h2 { margin-top: 1.6em; border-bottom: 1px solid #ccc }
p:has(> img) { display: inline-block; vertical-align: top; width: 390px; max-width: 100%;
  margin-right: 20px; font-size: 13px; color: #444 }
img { display: block; width: 100% } table, pre { display: block; overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; margin: 1em 0 }
td, th { border-bottom: 1px solid #ddd; padding: 3px 8px; text-align: left }
</style>
"""
_TITLE = "# jaxlm benchmarks\n\n"
_PAGE = starting_with("a page of `report`", rb"(# |<!doctype [^\n]*<title>)jaxlm benchmarks")
_KINDS = {
    ".md": _PAGE,
    ".html": _PAGE,
    ".png": starting_with("a picture", rb"\x89PNG"),
    ".svg": starting_with("a figure of `report`", rb"<\?xml[^\n]*\n<!-- jaxlm benchmarks -->"),
}
RATIOS = (
    "Each ratio is jaxlm's median speed divided by the peer's in the same race, so jaxlm is "
    "faster where it is above 1. The range compares the slowest sample of each system with the "
    "fastest sample of the other."
)


def write(runs: Mapping[str, Run], folder: Path) -> Path:
    """Write `index.html`, `index.md` and the figures, and return the first. Runs on the host."""
    from markdown_it import MarkdownIt  # which a run does not need

    text = f"{_TITLE}{markdown(runs, str)}\n"
    html = _HEAD + MarkdownIt("commonmark", {"html": False}).enable("table").render(text)
    files = {"index.md": text.encode(), "index.html": html.encode()}
    groups = charts.charts(series.rows(runs)).values()
    save(files | pictures(chart for group in groups for chart in group), folder)
    return folder / "index.html"


def check_folder(folder: Path) -> None:
    """Refuse a folder whose pages are not those of a report."""
    for name in "index.md", "index.html":
        guard(folder / name, _PAGE)


def pictures(chosen: Iterable[Chart]) -> dict[str, bytes]:
    """Draw charts, and return the content of their files by name."""
    from jaxlm.bench.report import plots  # slow to import

    drawn = ((chart.name, plots.render(chart)) for chart in chosen)
    return {f"{name}.{suffix}": data for name, files in drawn for suffix, data in files.items()}


def save(files: Mapping[str, bytes], folder: Path) -> None:
    """Write a report's files. If one would replace a file of another kind, none is written."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        for name, content in files.items():
            path = folder / name
            stack.enter_context(replacing(path, _KINDS[path.suffix])).write_bytes(content)


def markdown(runs: Mapping[str, Run], link: Callable[[str], str] | None = None) -> str:
    """`link` gives the address of a figure from its file's name. Without it there are none."""
    blocks = [
        *conditions.warnings(runs),
        "## Findings",
        bullets(opening := findings.findings(runs)),
    ]
    blocks += conditions.sizes(runs)
    if machines := conditions.machines(runs):
        blocks += ["## Machine", machines]
    return "\n\n".join(filter(None, [*blocks, *details(runs, link, opening)]))


def bullets(sentences: Iterable[str]) -> str:
    return "\n".join(f"- {tables.escaped(sentence)}" for sentence in sentences)


def details(
    runs: Mapping[str, Run], link: Callable[[str], str] | None = None, said: Container[str] = ()
) -> Iterator[str]:
    """Yield the paragraphs that follow the machine, without the findings already `said`."""
    found = series.rows(runs)
    planned = charts.charts(found) if link else {}

    def figures(study: str) -> list[str]:
        return [_figure(chart, link) for chart in planned[study]] if link else []

    if shapes := conditions.shapes(found):
        yield from ("## Shapes", shapes)
    yield from ("## Definitions", glossary.markdown(found))
    if peers := series.against_peers(found):
        yield from ("## Headlines", RATIOS, *figures(""), tables.headlines(peers))
    summaries = {name: text for run in runs.values() for name, text in run.studies.items()}
    for study, rows in series.studies(found).items():
        yield f"## {tables.escaped(study[:1].upper() + study[1:])}"
        yield str(summaries.get(study, ""))
        yield bullets(text for text in findings.of_study(rows) if text not in said)
        yield from figures(study)
        if any(series.is_scored(row.result) for row in rows):
            yield scores.markdown(rows)
        else:
            works = series.grouped(rows, lambda row: row.result.work).values()
            yield tables.measurements([row for work in works for row in work])


def _figure(chart: Chart, link: Callable[[str], str]) -> str:
    svg, png = link(f"{chart.name}.svg"), link(f"{chart.name}.png")
    title = tables.escaped(chart.title).replace("]", r"\]")
    return f"![{title}]({svg})\n{tables.escaped(chart.caption)} [SVG]({svg}), [PNG]({png})."
