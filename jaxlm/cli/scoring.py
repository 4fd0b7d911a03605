"""`jaxlm score`, `eval`, `compare` and `calibrate`."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.corpus import input_paths
from jaxlm.cli.models import check_flags
from jaxlm.cli.output import _format, note, print_lines, print_record, progress_bar
from jaxlm.cli.startup import check_shared, start_cluster, start_jax
from jaxlm.errors import InputError, check_integer, check_interval
from jaxlm.io import formats
from jaxlm.io.outputs import guard, visible
from jaxlm.io.rows import Row, json_line, to_json

if TYPE_CHECKING:
    import numpy as np

    from jaxlm.applications.text_scoring import Scored
    from jaxlm.io.documents import Document

# The options that give every unknown word a probability of its own.


@dataclass(frozen=True)
class Spelling:
    """The options of `OpenVocabulary`."""

    spelling: Annotated[
        str | None,
        Option(
            metavar="MODEL|auto",
            help="Spell unknown words with this char or byte model; auto makes one.",
        ),
    ] = None
    unknown_share: Annotated[
        float | None,
        Option(metavar="X", help="Spell them, and give them this share in every context."),
    ] = None

    @property
    def wanted(self) -> bool:
        return self.spelling is not None or self.unknown_share is not None

    def check(self) -> None:
        if self.unknown_share is not None:
            check_interval("--unknown-share", self.unknown_share, 0, 1, "()")

    def open(self, words: "jaxlm.TextModel", path: str) -> "jaxlm.OpenVocabulary | None":
        if not self.wanted:
            return None
        if (unit := words.tokenizer.unit) != "word":
            raise InputError(
                f"{path} is a model of {unit}s; --spelling and --unknown-share are for word "
                "models, so leave them out."
            )
        return jaxlm.OpenVocabulary(words, self._speller, unknown_share=self.unknown_share)

    @cached_property
    def _speller(self) -> "jaxlm.TextModel | None":
        if self.spelling is None or self.spelling == "auto":
            return None
        unit = None if models.says_its_tokens(self.spelling) else "char"
        return jaxlm.TextModel.load(self.spelling, unit=unit)


# `jaxlm score`, which reads, scores and prints a part of its input at a time.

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
    unknown_words: Spelling,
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
    from jaxlm.applications.text_scoring import score_documents
    from jaxlm.io.documents import Rejects
    from jaxlm.io.reader import read_parts
    from jaxlm.io.sources import name_of
    from jaxlm.runtime import meshes
    from jaxlm.text.corpus import warn_if_unknown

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
    from jaxlm.io.encodings import decode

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


# `jaxlm eval`.

_EVALUATION_MEASURES = (
    "log_likelihood",
    "tokens",
    "oov",
    "perplexity",
    "perplexity_excluding_oov",
    "bits_per_token",
    "bits_per_byte",
)


def evaluate(
    model: options.ModelPath,
    files: Annotated[list[str], Argument(metavar="FILE...", help="As for training; - is stdin.")],
    *,
    unknown_words: Spelling,
    reading: options.Reading,
    tokens: options.Tokens,
    device: options.Device = "auto",
    cluster: options.Cluster,
    as_json: options.Json = False,
) -> None:
    """Measure a model's perplexity on text."""
    unknown_words.check()
    check_flags(tokens, reading)
    device, mesh = start_cluster(device, cluster)
    check_shared(*files)
    from jaxlm.io.reader import documents

    text_model = models.load(model, tokens, mesh=mesh)
    text = jaxlm.read_text(*input_paths(files), **vars(reading))
    models.check_numbering(model, tokens, text_model.tokenizer, documents(text))
    result = (unknown_words.open(text_model, model) or text_model).evaluate(text, mesh=mesh)
    print_record(
        {name: getattr(result, name) for name in _EVALUATION_MEASURES} | {"device": device}, as_json
    )


# `jaxlm compare`.

_NAMES = "model", "unit"
_NUMBERS = "vocabulary", "tokens", "oov", "perplexity", "perplexity_per_word", "bits_per_byte"


def compare(
    paths: Annotated[list[str], Argument(metavar="MODEL...", help="Model files or ARPA files.")],
    file: Annotated[
        str, Option("--text", metavar="FILE", help="Held-out text, as for training; - is stdin.")
    ],
    *,
    unknown_words: Spelling,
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
    from jaxlm.io.reader import documents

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


# `jaxlm calibrate`.

_CALIBRATION_MEASURES = "ece", "accuracy", "confidence", "perplexity"


def calibrate(
    model: options.ModelPath,
    file: Annotated[str, Argument(metavar="FILE", help="Held-out text; - is stdin.")],
    bins: Annotated[int, Option(metavar="N", help="How many equal ranges of confidence.")] = 15,
    plot: Annotated[
        str | None, Option(metavar="PNG", help="Draw a reliability diagram and a histogram.")
    ] = None,
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Fit a temperature on this other held-out text.")
    ] = None,
    out: Annotated[
        str | None,
        Option(metavar="MODEL", help="Write the model with a temperature, by default FILE's."),
    ] = None,
    *,
    reading: options.Reading,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Measure whether a model is as sure as it is right, and fit its temperature."""
    check_flags(tokens, reading)
    paths = input_paths([file], valid)
    if out is not None:
        out = models.check_output(out, [model, *paths], tokens, arpa=False)
    if plot is not None:
        plot = guard(plot, formats.PLOT, [model, *paths, out])
    device = start_jax(device)
    import numpy as np

    from jaxlm.inference.calibration import MAX_BINS
    from jaxlm.io.reader import documents
    from jaxlm.text.corpus import encode_corpus

    check_integer("The number of bins", bins, 1, MAX_BINS)
    texts = [jaxlm.read_text(path, **vars(reading)) for path in paths]
    text_model = models.load(model, tokens)
    for text in texts:
        models.check_numbering(model, tokens, text_model.tokenizer, documents(text))
    streams = [encode_corpus(text_model.tokenizer, text)[0] for text in texts]
    with progress_bar() as show:
        show("measuring", 0, 3 if out or valid else 1)
        before = jaxlm.calibration(text_model.model, streams[0], bins=bins)
        record = {"tokens": before.tokens, **_measures(before, as_json)}
        figures = {"Before" if out or valid else "Reliability": before}
        if out or valid:
            show("fitting", 1, 3)
            tempered = _fitted(text_model.model, streams[-1])
            show("measuring", 2, 3)
            after = jaxlm.calibration(tempered, streams[0], bins=bins)
            temperature = float(tempered.temperature)
            held_out = not np.array_equal(streams[0], streams[-1])
            record |= {"temperature": temperature, "fitted_on": str(texts[-1])}
            record |= {f"{name}_after": x for name, x in _measures(after, as_json).items()}
            record["after_is_held_out"] = held_out
            figures[f"At T = {temperature:.3g}{', fitted on this text' * (not held_out)}"] = after
    if out or valid:
        _explain(before, after, held_out)
    if out:
        notes = {name: x for name, x in text_model.notes.items() if name != "valid_perplexity"}
        replace(text_model, model=tempered, notes=notes).save(out)
    if plot:
        from jaxlm.applications.plots import plot_reliability

        plot_reliability(figures, plot)
    print_record(record | {"device": device}, as_json)


def _fitted(model: "jaxlm.Model", stream: "np.ndarray") -> Any:
    """A new temperature takes the place of an old one."""
    from jaxlm.mixtures.tempered import Tempered

    while isinstance(model, Tempered):
        model = model.model
    return Tempered(model, jaxlm.fit_temperature(model, stream))


def _measures(result: "jaxlm.Calibration", with_bins: bool) -> dict[str, Any]:
    record = {name: getattr(result, name) for name in _CALIBRATION_MEASURES}
    if with_bins:
        names = "low", "high", "count", "confidence", "accuracy"
        edges = result.edges
        columns = edges[:-1], edges[1:], result.counts, result.confidences, result.accuracies
        rows = zip(*(column.tolist() for column in columns), strict=True)
        record["bins"] = [dict(zip(names, row, strict=True)) for row in rows]
    return record


def _explain(before: "jaxlm.Calibration", after: "jaxlm.Calibration", held_out: bool) -> None:
    if not held_out:
        note(
            "The temperature was fitted on the text that it is measured on, so the figures after "
            "it are optimistic; give other text as --valid."
        )
    if before.log_likelihood == -math.inf:
        note("Some tokens have probability zero at any temperature; the fit leaves them out.")
    if after.ece > before.ece:
        note("The calibration error rose: the temperature is fitted to the likelihood, not to it.")
