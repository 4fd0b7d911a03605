"""`jaxlm split`."""

from typing import Annotated

from typer import Option

import jaxlm
from jaxlm.cli import options


def split(
    corpus: options.Corpus,
    out: Annotated[
        str, Option(metavar="FOLDER", help="The folder for train.txt, valid.txt and test.txt.")
    ] = ".",
    valid: Annotated[
        float, Option(metavar="FRACTION", help="The fraction of the lines for validation.")
    ] = 0.1,
    test: Annotated[
        float, Option(metavar="FRACTION", help="The fraction of the lines for testing.")
    ] = 0.1,
    seed: options.Seed = 0,
    force: Annotated[bool, Option("--force", help="Replace the files if they exist.")] = False,
    *,
    reading: options.Reading,
) -> None:
    """Split text into training, validation and test files."""
    paths = options.input_paths(corpus)
    written = jaxlm.split_files(
        paths, out, valid=valid, test=test, seed=seed, force=force, **vars(reading)
    )
    for path, lines in written.items():
        print(path, lines, sep="\t")
