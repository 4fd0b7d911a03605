"""A report as a Markdown table."""

import re
from collections import defaultdict
from collections.abc import Iterable

from benchmarks.compiling.results import Program, Report

# Finds what `markdown` returns within a page.
PATTERN = re.compile(r"^Compiled, not measured: .*\n(?:\n\|.*)+", re.M)

_COLUMNS = (
    "Job", "Program", "Shapes", "Kernels", "Sorts", "Loops", "Matmul FLOP", "Float atomics",
    "Memory", "Peak / planned",
)  # fmt: skip


def markdown(report: Report) -> str:
    """Give a row to each function of each job, with the largest figures over its shapes."""
    groups: defaultdict[tuple[str, str], list[Program]] = defaultdict(list)
    for program in report.programs:
        groups[program.job, program.name].append(program)
    lines = [
        f"Compiled, not measured: {report.target}, JAX {report.versions['jax']}.",
        "",
        _line(_COLUMNS),
        _line(["---"] * len(_COLUMNS)),
    ]
    previous = None
    for (job, name), programs in groups.items():
        short = ".".join(name.split(".")[-2:])
        lines.append(_line(["" if job == previous else job, f"`{short}`", *_cells(programs)]))
        previous = job
    return "\n".join(lines)


def _cells(programs: list[Program]) -> list[str]:
    flops = max(each.flops for each in programs)
    atomics = max(each.contents.float_atomics for each in programs)
    loops = max((each.contents.loops for each in programs), key=lambda x: [n or 0 for n in x])
    return [
        str(len(programs)),
        str(max(each.contents.kernels for each in programs)),
        _sorts(programs),
        ", ".join("variable" if trips is None else f"{trips:,}" for trips in loops),
        _scaled(flops) + (" a step" if programs[0].steps else "") if flops else "",
        str(atomics) if atomics else "",
        _scaled(max(each.memory.total for each in programs), "B"),
        _closest_to_plan(programs),
    ]


def _sorts(programs: list[Program]) -> str:
    parts = []
    for radix, kind in (True, "radix"), (False, "comparator"):
        sorts = [[x for x in each.contents.sorts if x.radix == radix] for each in programs]
        if count := max(map(len, sorts)):
            size, rows = max((sort.size, sort.rows) for some in sorts for sort in some)
            shape = _scaled(size) if rows == 1 else f"{rows:,} rows of {size:,}"
            parts.append(f"{count} {kind} of {shape}")
    return ", ".join(parts)


def _closest_to_plan(programs: list[Program]) -> str:
    memories = [each.memory for each in programs]
    pairs = [(x.peak, x.planned) for x in memories if x.peak is not None and x.planned]
    if not pairs:
        return ""
    peak, planned = max(pairs, key=lambda pair: pair[0] / pair[1])
    return f"{_scaled(peak, 'B')} / {_scaled(planned, 'B')}"


def _scaled(value: int, unit: str = "") -> str:
    """Three significant digits and a decimal prefix."""
    rounded = float(f"{value:.3g}")
    power = min((len(str(int(rounded))) - 1) // 3, 5)
    return f"{rounded / 1000**power:g} {['', *'kMGTP'][power]}{unit}".strip()


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
