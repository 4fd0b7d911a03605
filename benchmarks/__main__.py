"""`python -m benchmarks`."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

import jaxlm
from benchmarks import build, corpus, results

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.command()
def run(
    out: Annotated[Path, typer.Option(help="The JSON file to write.")],
    text: Annotated[
        Path | None,
        typer.Option("--corpus", help="Words, one sentence a line. Default: generated."),
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, gpu or tpu.")] = "cpu",
    quick: Annotated[bool, typer.Option("--quick", help="Tiny sizes and one sample.")] = False,
) -> None:
    """Measure jaxlm and every peer that is installed."""
    repeats = 1 if quick else 3
    results.check_output(out, text)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        text = text or corpus.generate(folder / "generated.txt", 20_000 if quick else 2_000_000)
        # A child starts from its parent's peak memory, so these go before JAX is imported here.
        found = build.measure(text, folder, device, repeats)
        found += build.measure_loading(folder, device, repeats)

        import jax

        from benchmarks import scoring, training

        with jax.default_device(jax.devices(device)[0]):
            model = jaxlm.TextModel.load(folder / build.MODEL)
            found += scoring.measure(model, text, folder, repeats)
            found += training.measure(3_200 if quick else 182_400, device, 1 if quick else 5)
        record = results.record(found, corpus.describe(text, model), device)
    results.save(record, out)
    print(results.table(record))


@app.command()
def report(files: Annotated[list[Path], typer.Argument(help="Files that `run` wrote.")]) -> None:
    """Print stored results as tables."""
    print("\n\n".join(results.table(results.load(file)) for file in files))


if __name__ == "__main__":
    try:
        app(prog_name="python -m benchmarks")
    except jaxlm.InputError as error:
        sys.exit(f"error: {error}")
