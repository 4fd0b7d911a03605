"""`jaxlm compare`."""

import textwrap
from typing import Annotated, Any

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options, spelling
from jaxlm.cli.checks import check_flags
from jaxlm.cli.output import _format, note
from jaxlm.cli.runtime import start_jax
from jaxlm.errors import InputError
from jaxlm.text.rows import to_json

_NAMES = "model", "unit"
_NUMBERS = "vocabulary", "tokens", "oov", "perplexity", "perplexity_per_word", "bits_per_byte"


def compare(
    paths: Annotated[list[str], Argument(metavar="MODEL...", help="Model files or ARPA files.")],
    file: Annotated[
        str, Option("--text", metavar="FILE", help="Held-out text, as for training; - is stdin.")
    ],
    *,
    unknown_words: spelling.Spelling,
    reading: options.Reading,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Compare models of any units on one text, per byte and per word."""
    unknown_words.check()
    check_flags(tokens, reading)
    device = start_jax(device)
    text = jaxlm.read_text(file, **vars(reading))
    from jaxlm.applications import comparison
    from jaxlm.text.reading import documents

    # Model files hold their own tokenizers, so beside an ARPA file the flags are for it alone.
    has_arpa = not all(map(models._is_model, paths))
    contenders: dict[str, comparison.Contender] = {}
    for path in paths:
        given = options.Tokens() if has_arpa and models._is_model(path) else tokens
        text_model = models.load(path, given)
        models.check_numbering(path, given, text_model.tokenizer, documents(text))
        opened = unknown_words.open(text_model, path) if _has_words(text_model) else None
        contenders[path] = opened or text_model
    if unknown_words.wanted and all(isinstance(c, jaxlm.TextModel) for c in contenders.values()):
        raise InputError("No model is one of words; leave out --spelling and --unknown-share.")

    report = {"text": str(text), **comparison.compare(contenders, text), "device": device}
    if as_json:
        print(to_json(report))
        return
    _print_table(report["models"])
    for caveat in report["caveats"]:  # part of the result: the table must not travel without them
        print(f"\n{textwrap.fill(caveat['message'], 100, break_on_hyphens=False)}")
    size = f"{report['bytes']:,} bytes and {report['words']:,} words" if report["bytes"] else "ids"
    note(f"Compared on {size} of {text}, on {device}.")


def _has_words(text_model: "jaxlm.TextModel") -> bool:
    return text_model.tokenizer.unit == "word"


def _print_table(rows: list[dict[str, Any]]) -> None:
    rows = [row | {"unit": row["unit"] + "+spelling" * row["open_vocabulary"]} for row in rows]
    columns = []
    for name in (*_NAMES, *_NUMBERS):
        cells = [name, *("-" if row[name] is None else _format(row[name]) for row in rows)]
        align, width = "<" if name in _NAMES else ">", max(map(len, cells))
        columns.append([f"{cell:{align}{width}}" for cell in cells])
    for line in zip(*columns, strict=True):
        print("  ".join(line))
