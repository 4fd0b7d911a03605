"""`jaxlm split`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

import jaxlm
from jaxlm.cli import options
from jaxlm.cli.corpus import input_paths
from jaxlm.errors import check_integer, check_interval
from jaxlm.limits import MAX_SEED
from jaxlm.storage.atomic import TEXT, guard, replacing


def split(
    corpus: options.Corpus,
    out: Annotated[
        str, Option(metavar="FOLDER", help="Where train.txt, valid.txt and test.txt go.")
    ] = ".",
    valid: Annotated[float, Option(metavar="SHARE", help="Of the lines, for validation.")] = 0.1,
    test: Annotated[float, Option(metavar="SHARE", help="Of the lines, for testing.")] = 0.1,
    seed: options.Seed = 0,
    force: Annotated[bool, Option("--force", help="Replace the files if they exist.")] = False,
    *,
    reading: options.Reading,
) -> None:
    """Deal a corpus's lines into training, validation and test files."""
    from jaxlm.text.folders import SPLIT_NAMES
    from jaxlm.text.reading import documents

    check_interval("--valid", valid, 0, 1, "[)")
    check_interval("--test", test, 0, 1, "[)")
    check_interval("The sum of the two shares", valid + test, 0, 1, "[)")
    check_integer("--seed", seed, 0, MAX_SEED)
    inputs = input_paths(corpus)
    names = [os.path.join(out, name) for name in SPLIT_NAMES]
    # All three are written before any is replaced, so a failure cannot mix two splits.
    with _folder(out), contextlib.ExitStack() as files:
        paths = [
            guard(name, TEXT, [*inputs, *{*names} - {name}], replace_existing=force)
            for name in names
        ]
        text = jaxlm.read_text(*inputs, **vars(reading))
        parts = jaxlm.split_text(text, valid=valid, test=test, seed=seed)
        contents = [documents(part)[0].data for part in parts]
        for path, data in zip(paths, contents, strict=True):
            files.enter_context(replacing(path, TEXT)).write_bytes(data)
    for path, data in zip(paths, contents, strict=True):
        print(path, data.count(b"\n"), sep="\t")


@contextlib.contextmanager
def _folder(path: str) -> Iterator[None]:
    """Make a folder and its parents, and remove those that are still empty after the block."""
    new = [folder for folder in (Path(path), *Path(path).parents) if not os.path.lexists(folder)]
    with contextlib.suppress(OSError):  # the guard says what is wrong
        os.makedirs(path, exist_ok=True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            for folder in new:
                folder.rmdir()
