"""`python -m benchmarks`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import jaxlm
from benchmarks import results, runner, studies
from benchmarks.compiling.command import compile_programs
from benchmarks.machine import PLATFORMS
from benchmarks.report import comparison, page

app = typer.Typer(
    help="Measure jaxlm beside its baselines and peers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_STUDIES_HELP = f"Any of {', '.join(studies.built_in())}, or your own .py files. Default: all."
_SAMPLING_HELP = "A smaller text, to sample from. Default: the corpus's first million tokens."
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
    quick: Annotated[bool, Option("--quick", help="Small sizes and few samples.")] = False,
    tiny: Annotated[bool, Option("--tiny", help="Only check that the studies run.")] = False,
    trace: Annotated[
        Path | None, Option(metavar="DIR", help="Capture a JAX profiler trace of each race.")
    ] = None,
) -> None:
    """Run studies, save their results, and print them."""
    device = "gpu" if device in ("cuda", "rocm") else device
    if device is not None and device not in PLATFORMS:
        raise jaxlm.InputError(f"The device is {device!r}; choose cpu, gpu or tpu.")
    if data is not None and not data.is_dir():
        raise jaxlm.InputError(f"{data} is not a folder; give --data the one that holds ptb/.")
    chosen = studies.find(names or [])
    results.check_output(out, [corpus, sampling_corpus, *chosen.values()])
    if trace:
        trace.mkdir(parents=True, exist_ok=True)
    scale = "tiny" if tiny else "quick" if quick else "full"
    plan = runner.Plan(chosen, device, scale, corpus, sampling_corpus, trace, data)
    found = runner.run(plan, out)
    print(page.markdown({out.stem: found}))
    failures = [m for m in found.results if m.status in (results.FAILED, results.OUT_OF_MEMORY)]
    for m in failures:
        print(f"{m.study}, {m.work}, {m.system or m.device}: {m.reason}", file=sys.stderr)
    if failures:
        raise jaxlm.InputError(
            f"Some work failed, as listed above; {out} holds the rest. Mend the cause, or try "
            "--quick if it is memory, and run those studies again with another --out."
        )


@app.command()
def report(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Files that `run` wrote.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where the page and its plots go. Default: print.")
    ] = None,
) -> None:
    """Merge runs into one page of tables and plots."""
    unique = len({file.stem for file in files}) == len(files)
    runs = {file.stem if unique else str(file): results.load(file) for file in files}
    print(page.write(runs, out) if out else page.markdown(runs))


@app.command()
def compare(before: Path, after: Path) -> None:
    """Show how much faster each measurement is in the second run."""
    print(comparison.markdown(results.load(before), results.load(after)))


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
