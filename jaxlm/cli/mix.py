"""`jaxlm mix`."""

import os
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.checks import check_flags
from jaxlm.cli.output import print_record, progress_bar
from jaxlm.cli.runtime import start_jax
from jaxlm.errors import InputError


def mix(
    paths: Annotated[list[str], Argument(metavar="MODEL...", help="Model files or ARPA files.")],
    out: options.Out,
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Held-out text to fit the weights on.")
    ] = None,
    cache: Annotated[
        int | None, Option(metavar="N", help="Add a cache of a document's last N tokens.")
    ] = None,
    weights: Annotated[
        list[str] | None,
        Option(metavar="X,X...", help="Fixed weights: each model's, then the cache's."),
    ] = None,
    *,
    tokens: options.Tokens,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Interpolate models of one unit, with weights fitted by EM."""
    paths, fixed = _with_weights(paths, weights)
    check_flags(tokens, reading)
    out = models.check_output(out, [*paths, *filter(None, [valid])], tokens, arpa=False)
    device = start_jax(device)
    from jaxlm.mixtures.mixing import check_request
    from jaxlm.text.reading import documents

    check_request(len(paths), valid is not None, fixed, cache)
    text = None if valid is None else jaxlm.read_text(valid, **vars(reading))
    with progress_bar() as show:
        show("reading", 0, 3)
        parts = [models.load(path, tokens) for path in paths]
        models.check_numbering(paths[0], tokens, parts[0].tokenizer, documents(text or []))
        show("fitting", 1, 3)
        mixed = jaxlm.mix(parts, text, weights=fixed, cache=cache)
        # The model may be shared, so it does not record the folders that its parts were in.
        sources = [os.path.basename(path) for path in paths]
        mixed = replace(mixed, notes={"sources": sources, **mixed.notes})
        show("saving", 2, 3)
        mixed.save(out)
    print_record(models.describe(mixed, out) | {"device": device}, as_json)


def _with_weights(
    paths: list[str], weights: list[str] | None
) -> tuple[list[str], list[float] | None]:
    """The parser takes the second number of `--weights 0.3 0.7` for a model."""
    if not weights:
        return paths, None
    strays = [path for path in paths if _numbers(path) and not os.path.exists(path)]
    numbers = _numbers(text := ",".join([*weights, *strays]))
    if not numbers:
        raise InputError(f"--weights is {text!r}; give numbers with commas between, as in 0.3,0.7.")
    return [path for path in paths if path not in strays], numbers


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        return []
