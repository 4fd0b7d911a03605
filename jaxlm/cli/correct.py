"""`jaxlm correct`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.checks import check_flags
from jaxlm.cli.output import note, print_lines, visible
from jaxlm.cli.runtime import start_jax
from jaxlm.errors import InputError, check_integer, check_interval
from jaxlm.text.rows import to_json


def correct(
    model: options.ModelPath,
    file: Annotated[str, Argument(metavar="[FILE]", help="One sentence a line; - is stdin.")] = "-",
    top: Annotated[int, Option(metavar="K", help="How many replacements to offer.")] = 3,
    error_rate: Annotated[
        float, Option(metavar="P", help="The share of words thought wrong. More finds more.")
    ] = 0.02,
    apply: Annotated[
        bool, Option("--apply", help="Print the corrected text. The file is not changed.")
    ] = False,
    *,
    reading: options.Reading,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Find the words that are probably wrong, and offer replacements."""
    check_integer("--top", top, 1)
    check_interval("--error-rate", error_rate, 0, 1, "()")
    check_flags(tokens, reading)
    device = start_jax(device)
    from jaxlm.applications.correction import rewrite
    from jaxlm.text.documents import Rejects
    from jaxlm.text.reading import read_parts
    from jaxlm.text.sources import name_of

    text_model, rejects = models.load(model, tokens), Rejects(reading.skip_bad)
    parts = [*read_parts(file, reading.encoding, reading.field, reading.format, rejects, False)]
    text = jaxlm.Text(tuple(part.document for part in parts))
    if not (lines := jaxlm.correct(text_model, text, top=top, error_rate=error_rate)):
        name = name_of(file)
        raise InputError(f"There is nothing to correct in {name}: it is empty. Give some text.")
    if apply and not as_json:
        print_lines(rewrite(parts, lines, reading.field or ""))
    for number, line in enumerate(lines, 1):
        if as_json:
            row = asdict(line)
            for suspect in row["suspects"]:
                offers = suspect["replacements"]
                suspect["replacements"] = [{"word": w, "probability": p} for w, p in offers]
            print(to_json(row))
        elif not apply:
            for each in line.suspects:
                offers = "".join(f"\t{visible(w)}={p:.3g}" for w, p in each.replacements)
                print(f"{number}:{each.start + 1}\t{visible(each.word)}{offers}")
    found = sum(len(line.suspects) for line in lines)
    note(f"Checked on {device}. Suspect words: {found:,}.")
