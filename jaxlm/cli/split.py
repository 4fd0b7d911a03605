"""`jaxlm split`."""

import contextlib
import os
from typing import Annotated

from typer import Option

import jaxlm
from jaxlm.cli import options
from jaxlm.cli.corpus import input_paths
from jaxlm.errors import InputError
from jaxlm.storage.atomic import check_writable, replacing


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
    from jaxlm.text.reading import documents

    paths = [os.path.join(out, f"{name}.txt") for name in ("train", "valid", "test")]
    text = jaxlm.read_text(*input_paths(corpus), **vars(reading))
    parts = jaxlm.split_text(text, valid=valid, test=test, seed=seed)
    with contextlib.suppress(OSError):  # check_writable says what is wrong
        os.makedirs(out, exist_ok=True)
    for path in paths:
        check_writable(path, [document.name for document in documents(text)] + corpus)
        if os.path.exists(path) and not force:
            raise InputError(f"{path} exists; choose another --out, or pass --force to replace it.")
    contents = [documents(part)[0].data for part in parts]
    # All three are written before any is replaced, so a failure cannot mix two splits.
    with contextlib.ExitStack() as files:
        for path, data in zip(paths, contents, strict=True):
            files.enter_context(replacing(path)).write_bytes(data)
    for path, data in zip(paths, contents, strict=True):
        print(path, data.count(b"\n"), sep="\t")
