"""Keep the benchmark pages of the manual equal to the stored runs."""

import re
from collections.abc import Mapping
from pathlib import Path

from jaxlm.bench import results
from jaxlm.bench.report import charts, conditions, findings, page, scores, series, tables
from jaxlm.bench.report.charts import Chart
from jaxlm.bench.results import Run
from jaxlm.errors import InputError

# The names of the figures that each generated part of docs/benchmarks.md shows.
_FIGURES = {
    "peers": "headline",
    "loops": "batching-(count-model|network)-score",
    "batch sizes": "batching-(count-model|network)-score-(throughput|latency)",
    "roofline": "(batching|limits)-roofline-.*|batching-devices-tokens",
}


def stored(root: Path) -> dict[str, Run]:
    return {path.stem: results.load(path) for path in sorted(root.glob("benchmarks/runs/*.json"))}


def write(root: Path) -> list[Path]:
    """Rewrite the pages and their figures in the clone at `root`, and return their paths."""
    runs, folder = stored(root), root / "docs/plots"
    texts = pages(runs, root / "docs")
    drawn = page.pictures(chart for group in _shown(runs).values() for chart in group)
    # The manual shows SVG, and the README shows one PNG.
    kept = {name: data for name, data in drawn.items() if re.search(r"\.svg$|^headline", name)}
    page.save(kept, folder)
    for path in folder.glob("*.svg"):  # Remove the figures that earlier runs had.
        if path.name not in kept and re.fullmatch("|".join(_FIGURES.values()), path.stem):
            path.unlink()
    for path, text in texts.items():
        path.write_text(text, "utf-8")
    return [*texts, *(folder / name for name in kept)]


def pages(runs: Mapping[str, Run], docs: Path) -> dict[Path, str]:
    """Return the text of both pages, with the parts between their markers generated again."""
    found = series.rows(runs)
    parts = {name: _figures(group) for name, group in _shown(runs).items()}
    opening = page.bullets(findings.findings(runs))
    parts["findings"] = "\n\n".join([*conditions.warnings(runs), opening, *conditions.sizes(runs)])
    parts["peers"] += f"\n\n{page.RATIOS}\n\n{tables.headlines(series.against_peers(found))}"
    parts["quality"] = scores.table([r for r in found if r.measured and series.is_scored(r.result)])
    parts["machine"] = conditions.machines(runs)
    full = {"tables": "\n\n".join(filter(None, page.details(runs)))}
    wanted = {docs / "benchmarks.md": parts, docs / "benchmark-tables.md": full}
    return {path: _filled(path, parts) for path, parts in wanted.items()}


def _shown(runs: Mapping[str, Run]) -> dict[str, list[Chart]]:
    planned = [chart for group in charts.charts(series.rows(runs)).values() for chart in group]
    return {
        part: [chart for chart in planned if re.fullmatch(names, chart.name)]
        for part, names in _FIGURES.items()
    }


def _figures(group: list[Chart]) -> str:
    return "\n".join(f"![{chart.caption}](plots/{chart.name}.svg)" for chart in group)


def _filled(path: Path, parts: Mapping[str, str]) -> str:
    text = path.read_text("utf-8")
    for name, content in parts.items():
        start, end = f"<!-- generated: {name} -->", "<!-- end -->"
        before, _, rest = text.partition(start)
        if end not in rest:
            raise InputError(f"{path} lacks `{start}` and then `{end}`; restore both lines.")
        text = f"{before}{start}\n\n{content}\n\n{rest[rest.index(end) :]}"
    return text
