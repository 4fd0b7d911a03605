"""`jaxlm score`, which reads, scores and prints a part of its input at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options, spelling
from jaxlm.cli.checks import check_flags
from jaxlm.cli.output import note, print_lines, visible
from jaxlm.cli.runtime import check_shared, start_cluster
from jaxlm.errors import InputError
from jaxlm.text.rows import Row, json_line, to_json

if TYPE_CHECKING:
    from jaxlm.applications.scoring import Scored
    from jaxlm.text.documents import Document

_COLUMNS = ("log_prob", "tokens", "oov", "perplexity")
# The row of a line that --skip-bad leaves unscored.
_SKIPPED: dict[str, Any] = dict(zip(_COLUMNS, (math.nan, 0, 0, math.nan), strict=True))


@dataclass
class _Totals:
    scored: int = 0
    kept: int = 0
    tokens: int = 0
    unknown: int = 0
    tabulated: bool = False


def score(
    model: options.ModelPath,
    file: Annotated[str, Argument(metavar="[FILE]", help="As for training; - is stdin.")] = "-",
    per_token: Annotated[
        bool, Option("--per-token", help="Add each token and its log-probability.")
    ] = False,
    bos: Annotated[bool, Option(help="Whether a line starts a sentence.")] = True,
    eos: Annotated[bool, Option(help="Whether a line's end is scored.")] = True,
    min_perplexity: Annotated[float, Option(metavar="X", help="Drop what is below.")] = 0,
    max_perplexity: Annotated[float, Option(metavar="X", help="Drop what is above.")] = math.inf,
    prefix: Annotated[
        str, Option(metavar="TEXT", help="Goes before the names of the fields added to records.")
    ] = "",
    *,
    unknown_words: spelling.Spelling,
    reading: options.Reading,
    tokens: options.Tokens,
    device: options.Device = "auto",
    cluster: options.Cluster,
    as_json: options.Json = False,
) -> None:
    """Score each line or record: log_prob (natural log), tokens, oov, perplexity."""
    if not 0 <= min_perplexity <= max_perplexity:
        raise InputError("The bounds let nothing pass; give 0 <= --min-perplexity <= the maximum.")
    bounded = (min_perplexity, max_perplexity) != (0, math.inf)
    unknown_words.check()
    check_flags(tokens, reading)
    device, mesh = start_cluster(device, cluster)
    check_shared(file)
    from jaxlm import meshes
    from jaxlm.applications.scoring import score_documents
    from jaxlm.text.corpora import warn_if_unknown
    from jaxlm.text.documents import Rejects
    from jaxlm.text.reading import read_parts
    from jaxlm.text.sources import name_of

    text_model, rejects = models.load(model, tokens, mesh=mesh), Rejects(reading.skip_bad)
    tokenizer, name = text_model.tokenizer, name_of(file)
    raw, totals = tokenizer.unit == "byte", _Totals()
    scorer = meshes.replicate(text_model.model if bos else text_model._without_start, mesh)
    opened = unknown_words.open(text_model, model)
    context: Any = ()
    parts = read_parts(file, reading.encoding, reading.field, reading.format, rejects, raw)
    for document, records in parts:
        models.check_numbering(model, tokens, tokenizer, [document])
        if document.first_line == 1:  # a new file, or records, each of which stands alone
            context = ()
        if opened:
            scored = opened._score_documents(scorer, [document], eos, context, mesh)
        else:
            learnt = text_model._learnt_unknown
            scored = score_documents(scorer, tokenizer, [document], eos, context, mesh, learnt)
        context = scored.context
        rows: Any = _rows(scored, tokenizer, per_token)
        perplexities = scored.rows.perplexity
        passed = ~((perplexities < min_perplexity) | (perplexities > max_perplexity))
        if records is not None:
            pairs = compress(zip(compress(records, scored.kept), rows, strict=True), passed)
            lines = [_extended(record, row, prefix, document) for record, row in pairs]
        else:
            if bounded:  # rows no longer line up with the input
                texts = _texts(document, scored, tokenizer)
                rows = (row | {"text": text} for row, text in zip(rows, texts, strict=True))
                rows = compress(rows, passed)
            elif not scored.kept.all():
                skipped = {**_SKIPPED, "per_token": []} if per_token else _SKIPPED
                rows = [next(rows) if kept else skipped for kept in scored.kept]
            lines = [*map(to_json if as_json else _tabulate, rows)]
            totals.tabulated = not as_json
        print_lines(lines)
        totals.scored += len(passed)
        totals.kept += len(lines)
        totals.unknown += scored.unknown[0]
        totals.tokens += scored.unknown[1]

    cause = "all its records are bad" if rejects.count else "it is empty"
    rejects.report()
    if not totals.scored:
        raise InputError(f"There is nothing to score in {name}: {cause}. Give some text.")
    if not opened:
        warn_if_unknown(totals.unknown, totals.tokens, name)
    kept = f" Kept {totals.kept:,} of {totals.scored:,}." * bounded
    columns = f" Columns: {', '.join(_COLUMNS + ('text',) * bounded)}." * totals.tabulated
    note(f"Scored on {device}.{kept}{columns}")


def _rows(
    scored: "Scored", tokenizer: "jaxlm.Tokenizer", per_token: bool
) -> Iterator[dict[str, Any]]:
    if per_token:
        real, start = scored.stream != jaxlm.PAD, 0
        names, log_probs = tokenizer.tokens(scored.stream[real]), scored.log_probs[real].tolist()
    for values in zip(*(getattr(scored.rows, name).tolist() for name in _COLUMNS), strict=True):
        row = dict(zip(_COLUMNS, values, strict=True))
        if per_token:
            span = slice(start, start := start + row["tokens"])
            pairs = zip(names[span], log_probs[span], strict=True)
            row["per_token"] = [{"token": token, "log_prob": value} for token, value in pairs]
        yield row


def _texts(document: "Document", scored: "Scored", tokenizer: "jaxlm.Tokenizer") -> list[str]:
    from jaxlm.text.decoding import decode

    if document.ids is not None or tokenizer.unit == "byte":
        return tokenizer.decode(scored.stream)
    return [*compress(decode(document).decode().split("\n"), scored.kept)]


def _extended(record: Row, row: dict[str, Any], prefix: str, document: "Document") -> str:
    added = {prefix + name: value for name, value in row.items()}
    if taken := sorted(added.keys() & record.fields.keys()):
        raise InputError(
            f"{document.name} already has a field {taken[0]!r}; give the new ones a --prefix, "
            "such as lm_."
        )
    return json_line(record, added)


def _tabulate(row: dict[str, Any]) -> str:
    line = "{log_prob:.6f}\t{tokens}\t{oov}\t{perplexity:.7g}".format_map(row)
    line += "".join(
        f"\t{visible(d['token'])}={d['log_prob']:.6f}" for d in row.get("per_token", ())
    )
    return f"{line}\t{row['text']}" if "text" in row else line
