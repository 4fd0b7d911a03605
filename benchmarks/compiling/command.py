"""`python -m benchmarks compile`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from benchmarks.compiling import results, table
from jaxlm import InputError
from jaxlm.io import outputs

_PAGE_HELP = "A Markdown file whose table of compiled figures is to be replaced."


def compile_programs(
    out: Annotated[Path, Option(metavar="FILE", help="The JSON file to write.")],
    target: Annotated[str, Option(metavar="h100", help="The card to compile for.")] = "h100",
    page: Annotated[Path | None, Option(metavar="FILE", help=_PAGE_HELP)] = None,
) -> None:
    """Compile jaxlm's programs for a GPU, and show what they hold. This needs no GPU."""
    # These import JAX, which the other commands leave to the processes that they measure.
    from benchmarks.compiling import jobs, targets
    from benchmarks.compiling.rehearsal import Rehearsal

    card = targets.find(target)
    outputs.guard(out, results.REPORT)
    if page:
        _around_table(page)
        outputs.guard(page, outputs.TEXT, [out])
    rehearsal = Rehearsal(card, targets.start(card))
    print(f"Compiling for an {card.name}, which takes a minute or two.", file=sys.stderr)
    jobs.run_all(rehearsal)
    report = results.Report(card.name, targets.versions(), rehearsal.programs)
    results.save(report, out)
    print(text := table.markdown(report))
    if page:
        with outputs.replacing(page, outputs.TEXT) as scratch:
            scratch.write_text(text.join(_around_table(page)), "utf-8")


def _around_table(page: Path) -> list[str]:
    """Return the text before a page's table and the text after it."""
    parts = table.PATTERN.split(page.read_text("utf-8", "replace")) if page.is_file() else []
    if len(parts) != 2:
        raise InputError(f"{page} must hold one table that `compile` printed; paste one into it.")
    return parts
