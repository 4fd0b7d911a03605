"""`python -m benchmarks`."""

import math
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import jaxlm
from benchmarks import publish, runner, studies
from benchmarks.children import OutOfTime
from benchmarks.compiling.command import compile_programs
from benchmarks.schedule import Step
from jaxlm.bench import results
from jaxlm.bench.report import comparison, page, series

app = typer.Typer(
    help="Measure jaxlm beside its baselines and peers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_STUDIES_HELP = f"Any of {', '.join(studies.built_in())}, or your own .py files. Default: all."
_SAMPLING_HELP = "A smaller text, to sample from. Default: the corpus's first million tokens."
_BUDGET_HELP = (
    "Run the most important races first, stop within this time, and continue from --out if it "
    "exists. A study may then be named with one of its parts, as in peers:build."
)
_DATA_HELP = "For `quality`: a folder with ptb/, sst/ and shakespeare.txt."


@app.command()
def run(
    out: Annotated[Path, Option(metavar="FILE", help="The JSON file to write.")],
    names: Annotated[list[str] | None, Argument(metavar="[STUDY]...", help=_STUDIES_HELP)] = None,
    device: Annotated[
        str | None, Option(metavar="cpu|gpu|tpu", help="Default: the CPU and every accelerator.")
    ] = None,
    corpus: Annotated[
        Path | None, Option(metavar="FILE", help="Words, one sentence a line. Default: generated.")
    ] = None,
    sampling_corpus: Annotated[Path | None, Option(metavar="FILE", help=_SAMPLING_HELP)] = None,
    data: Annotated[Path | None, Option(metavar="DIR", help=_DATA_HELP)] = None,
    budget: Annotated[float | None, Option(metavar="SECONDS", help=_BUDGET_HELP)] = None,
    quick: Annotated[bool, Option("--quick", help="Small sizes and few samples.")] = False,
    tiny: Annotated[bool, Option("--tiny", help="Only check that the studies run.")] = False,
    trace: Annotated[
        Path | None, Option(metavar="DIR", help="Capture a JAX profiler trace of each race.")
    ] = None,
) -> None:
    """Run studies, save their results, and print them."""
    device = "gpu" if device in ("cuda", "rocm") else device
    if device is not None and device not in ("cpu", "gpu", "tpu"):
        raise jaxlm.InputError(f"The device is {device!r}; choose cpu, gpu or tpu.")
    if data is not None and not data.is_dir():
        raise jaxlm.InputError(f"{data} is not a folder; give --data the one that holds ptb/.")
    if budget is not None and not 0 < budget < math.inf:
        raise jaxlm.InputError(f"The budget is {budget:g}; give a positive number of seconds.")
    if (tuning := os.environ.get("JAXLM_TUNING")) not in (None, "", "cpu", "gpu"):
        raise jaxlm.InputError(f"JAXLM_TUNING is {tuning!r}; set it to cpu or gpu, or unset it.")
    names, parts = studies.split(names or [])
    if parts and budget is None:
        raise jaxlm.InputError("Only a run with --budget takes parts; add one, or name the study.")
    chosen = studies.find(names)
    results.check_output(out, [corpus, sampling_corpus, *chosen.values()])
    if trace:
        trace.mkdir(parents=True, exist_ok=True)
    scale = "tiny" if tiny else "quick" if quick else "full"
    plan = runner.Plan(chosen, device, scale, corpus, sampling_corpus, trace, data, budget, parts)
    try:
        found, remaining = runner.run(plan, out)
    except OutOfTime:
        print(
            f"The budget ended during the preparation, so everything remains and {out} is "
            "unchanged. Give a larger --budget.",
            file=sys.stderr,
        )
        return
    if found.results:
        print(page.markdown({out.stem: found}), flush=True)
    if budget is not None:
        print(_remains(remaining, out), file=sys.stderr)
    failures = [m for m in found.results if m.status in results.FAILURES and m.study in chosen]
    for m in failures:
        print(f"{m.study}, {m.work}, {m.system or m.device}: {m.reason}", file=sys.stderr)
    if failures:
        again = "run those studies again with another --out" if budget is None else "run it again"
        raise jaxlm.InputError(
            f"Some work failed, as listed above; {out} holds the rest. Fix the cause, or try "
            f"--quick if it is memory, and {again}."
        )


def _remains(steps: list[Step], out: Path) -> str:
    if not steps:
        return f"Nothing remains to be run for {out}."
    lines = [
        f"Remaining on {device}: {', '.join(step.title for step in group)}."
        for device, group in series.grouped(steps, lambda step: step.device).items()
    ]
    advice = "A race that cannot fit this budget needs a larger one."
    return "\n".join([*lines, f"Run the same command again to continue {out}. {advice}"])


@app.command()
def report(
    files: Annotated[list[Path], Argument(metavar="FILE", help="Files that `run` wrote.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the page and its figures. Default: print.")
    ] = None,
) -> None:
    """Merge runs into one page of findings, figures and tables."""
    unique = len({file.stem for file in files}) == len(files)
    runs = {file.stem if unique else str(file): results.load(file) for file in files}
    print(page.write(runs, out) if out else page.markdown(runs))


@app.command()
def compare(before: Path, after: Path) -> None:
    """Show how much faster each measurement is in the second run."""
    print(comparison.markdown(results.load(before), results.load(after)))


@app.command("publish")
def publish_docs() -> None:
    """Update the benchmark pages of docs/ and their figures from benchmarks/runs/."""
    print(*publish.write(Path(__file__).parent.parent), sep="\n")


app.command("compile")(compile_programs)

if __name__ == "__main__":
    # Exiting by an exception ends the running study, and removes its files.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="python -m benchmarks")
    except jaxlm.InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error}. Check the path, its permissions and the free space.")
