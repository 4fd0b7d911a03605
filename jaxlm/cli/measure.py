"""`jaxlm eval` and `jaxlm score`."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

import jaxlm
from jaxlm.cli import options
from jaxlm.cli.corpus import input_paths
from jaxlm.cli.output import note, print_record, to_json, visible
from jaxlm.cli.runtime import start_jax
from jaxlm.errors import InputError

_MEASURES = (
    "log_likelihood",
    "tokens",
    "oov",
    "perplexity",
    "perplexity_excluding_oov",
    "bits_per_token",
    "bits_per_byte",
)
_COLUMNS = ("log_prob", "tokens", "oov", "perplexity")


def evaluate(
    model: options.ModelPath,
    files: Annotated[list[str], Argument(metavar="FILE...", help="Text files; - is stdin.")],
    encoding: options.Encoding = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Measure a model's perplexity on text."""
    text = jaxlm.read_text(*input_paths(files), encoding=encoding)
    device = start_jax(device)
    result = jaxlm.TextModel.load(model).evaluate(text)
    print_record({name: getattr(result, name) for name in _MEASURES} | {"device": device}, as_json)


def score(
    model: options.ModelPath,
    file: Annotated[str, Argument(metavar="[FILE]", help="A text file; - is stdin.")] = "-",
    per_token: Annotated[
        bool, Option("--per-token", help="Add each token and its log-probability.")
    ] = False,
    encoding: options.Encoding = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Score each line: log_prob (natural log), tokens, oov, perplexity."""
    device = start_jax(device)
    text_model = jaxlm.TextModel.load(model)
    rows = _rows(text_model, jaxlm.read_text(file, encoding=encoding), per_token)
    for row in rows:
        print(to_json(row) if as_json else _tabulate(row))
    note(f"Scored on {device}." + ("" if as_json else f" Columns: {', '.join(_COLUMNS)}."))


def _rows(
    text_model: "jaxlm.TextModel", text: "jaxlm.Text", per_token: bool
) -> Iterator[dict[str, Any]]:
    from jaxlm.inference.scoring import sum_sentences
    from jaxlm.text.tokenizer import encode_lines

    tokenizer = text_model.tokenizer
    stream = encode_lines(tokenizer, text)
    if len(stream) == 0:
        raise InputError(f"There are no lines in {text}: it is empty. Give one sentence a line.")
    scores = jaxlm.score_tokens(text_model.model, stream)
    sentences = sum_sentences(scores, stream, tokenizer.alphabet)
    start = 0
    for values in zip(*(getattr(sentences, name).tolist() for name in _COLUMNS), strict=True):
        row = dict(zip(_COLUMNS, values, strict=True))
        if per_token:
            span = slice(start, start := start + row["tokens"])
            pairs = zip(tokenizer.tokens(stream[span]), scores[span].tolist(), strict=True)
            row["per_token"] = [{"token": token, "log_prob": value} for token, value in pairs]
        yield row


def _tabulate(row: dict[str, Any]) -> str:
    line = "{log_prob:.6f}\t{tokens}\t{oov}\t{perplexity:.7g}".format_map(row)
    details = row.get("per_token", ())
    return line + "".join(f"\t{visible(d['token'])}={d['log_prob']:.6f}" for d in details)
