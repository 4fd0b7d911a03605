"""`jaxlm score`, `eval`, `compare` and `calibrate`."""

import math
import textwrap
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.output import as_flags, format_value, note, print_lines, print_record, progress_bar
from jaxlm.cli.startup import start_cluster, start_jax
from jaxlm.errors import check_integer, check_interval, check_perplexity_bounds
from jaxlm.io import formats
from jaxlm.io.outputs import guard, to_json, visible

_EVALUATION_MEASURES = (
    "log_likelihood",
    "tokens",
    "oov",
    "perplexity",
    "perplexity_excluding_oov",
    "bits_per_token",
    "bits_per_byte",
)
# The columns of a comparison. Names are aligned to the left, and numbers to the right.
_NAMES = "model", "unit"
_NUMBERS = "vocabulary", "tokens", "oov", "perplexity", "perplexity_per_word", "bits_per_byte"
# The flags that the caveats of a comparison can recommend.
_CAVEAT_FLAGS = "--spelling", "--lowercase", "--normalize", "--tokenizer", "--vocab"


@dataclass(frozen=True)
class UnknownWords:
    """The options that give every unknown word its own probability, through `OpenVocabulary`."""

    spelling: Annotated[
        str | None,
        Option(
            metavar="MODEL|auto",
            help="Score each unknown word by its spelling, with this character or byte model. The "
            "value auto trains one.",
        ),
    ] = None
    unknown_share: Annotated[
        float | None,
        Option(metavar="X", help="Spell unknown words, and give them this total probability."),
    ] = None

    def __post_init__(self) -> None:
        if self.unknown_share is not None:
            check_interval("--unknown-share", self.unknown_share, 0, 1, "()")

    def load_speller(self) -> "jaxlm.TextModel | None":
        from jaxlm.storage.model_file import describes_tokens

        if self.spelling is None or self.spelling == "auto":
            return None
        unit = None if describes_tokens(self.spelling) else "char"
        return jaxlm.TextModel.load(self.spelling, unit=unit)

    def apply(self, words: "jaxlm.TextModel") -> Any:
        """Return the model, wrapped in an `OpenVocabulary` if the options ask for one."""
        if self.spelling is None and self.unknown_share is None:
            return words
        return jaxlm.OpenVocabulary(words, self.load_speller(), unknown_share=self.unknown_share)


def score(
    model: options.ModelPath,
    file: Annotated[str, Argument(metavar="FILE", help=options.TEXT_HELP)] = "-",
    per_token: Annotated[
        bool,
        Option(
            "--per-token",
            help="Add each token, its log-probability and, for an n-gram model, its match length.",
        ),
    ] = False,
    bos: Annotated[bool, Option(help="Whether a line starts a sentence.")] = True,
    eos: Annotated[bool, Option(help="Whether the end of a line is scored.")] = True,
    min_perplexity: Annotated[
        float, Option(metavar="X", help="Drop lines with a lower perplexity.")
    ] = 0,
    max_perplexity: Annotated[
        float, Option(metavar="X", help="Drop lines with a higher perplexity.")
    ] = math.inf,
    prefix: Annotated[
        str, Option(metavar="TEXT", help="A prefix for the names of the fields added to records.")
    ] = "",
    *,
    unknown_words: UnknownWords,
    reading: options.Reading,
    tokens: options.Tokens,
    device: options.Device = "auto",
    cluster: options.Cluster,
    as_json: options.Json = False,
) -> None:
    """Score each line or record, and filter by perplexity.

    The columns are log_prob (a natural log), tokens, oov and perplexity. A model that was trained
    with --documents scores each file of plain text as a whole, and adds its name.
    """
    check_perplexity_bounds(min_perplexity, max_perplexity)
    device, mesh = start_cluster(device, cluster)
    from jaxlm.io.paths import check_shared

    check_shared(file)
    text_model = models.load(model, tokens, mesh=mesh)
    batches = jaxlm.score_files(
        unknown_words.apply(text_model),
        file,
        bos=bos,
        eos=eos,
        min_perplexity=min_perplexity,
        max_perplexity=max_perplexity,
        match_lengths=per_token,
        mesh=mesh,
        **vars(reading),
    )
    filtered, tabulated = (min_perplexity, max_perplexity) != (0, math.inf), False
    kept = dropped = 0
    # If the rows do not line up with the lines of the input, a last column says what each one is.
    last = "file" if text_model.tokenizer.documents else "text" if filtered else None
    for batch in batches:
        if batch.records is not None:
            print_lines(batch.to_json_lines(per_token, prefix))
        else:
            rows = batch.to_dicts(per_token)
            if last == "file":
                rows = (row | {"file": batch.name} for row in rows)
            elif last == "text":
                rows = (row | {"text": text} for row, text in zip(rows, batch.texts, strict=True))
            print_lines(map(to_json if as_json else _tabulate, rows))
            tabulated = not as_json
        kept, dropped = kept + len(batch.scores.tokens), dropped + batch.dropped
    summary = f"Scored on {device}."
    if filtered:
        summary += f" Kept {kept:,} of {kept + dropped:,}."
    if tabulated:
        summary += f" Columns: log_prob, tokens, oov, perplexity{f', {last}' if last else ''}."
    note(summary)


def evaluate(
    model: options.ModelPath,
    files: Annotated[list[str], Argument(metavar="FILE", help=options.TEXT_HELP)],
    *,
    unknown_words: UnknownWords,
    reading: options.Reading,
    tokens: options.Tokens,
    device: options.Device = "auto",
    cluster: options.Cluster,
    as_json: options.Json = False,
) -> None:
    """Measure a model's perplexity on text."""
    device, mesh = start_cluster(device, cluster)
    from jaxlm.io.paths import check_shared

    check_shared(*files)
    text_model = models.load(model, tokens, mesh=mesh)
    text = jaxlm.read_text(*options.input_paths(files), **vars(reading))
    text_model.check_numbering(text.documents)
    result = unknown_words.apply(text_model).evaluate(text, mesh=mesh)
    record = {name: getattr(result, name) for name in _EVALUATION_MEASURES}
    print_record(record | {"device": device}, as_json)


def compare(
    paths: Annotated[list[str], Argument(metavar="MODEL", help="Model files or ARPA files.")],
    file: Annotated[str, Option("--text", metavar="FILE", help=options.TEXT_HELP)],
    *,
    unknown_words: UnknownWords,
    reading: options.Reading,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Compare models of any units, per byte and per word."""
    device = start_jax(device)
    text = jaxlm.read_text(file, **vars(reading))
    # Model files hold their own tokenizers, so if there is an ARPA file the flags are for it alone.
    has_arpa, loaded = not all(map(formats.is_model_file, paths)), {}
    for path in paths:
        given = options.Tokens() if has_arpa and formats.is_model_file(path) else tokens
        loaded[path] = models.load(path, given)
    spelling: Any = unknown_words.load_speller() or unknown_words.spelling
    result = jaxlm.compare(
        loaded, text, spelling=spelling, unknown_share=unknown_words.unknown_share
    )
    report = {"text": str(text), **asdict(result), "device": device}
    for caveat in report["caveats"]:
        caveat["message"] = as_flags(caveat["message"], _CAVEAT_FLAGS)
    if as_json:
        print(to_json(report))
        return
    _print_comparison(report["models"])
    for caveat in report["caveats"]:  # These go to standard output, so they stay with the table.
        print(f"\n{textwrap.fill(caveat['message'], 100, break_on_hyphens=False)}")
    size = f"{result.bytes:,} bytes and {result.words:,} words" if result.bytes else "ids"
    note(f"Compared on {size} of {text}, on {device}.")


def calibrate(
    model: options.ModelPath,
    file: Annotated[str, Argument(metavar="FILE", help="Held-out text; - is standard input.")],
    bins: Annotated[int, Option(metavar="N", help="The number of confidence bins.")] = 15,
    plot: Annotated[
        str | None, Option(metavar="PNG", help="Draw a reliability diagram and a histogram.")
    ] = None,
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Fit a temperature on this other held-out text.")
    ] = None,
    out: Annotated[
        str | None,
        Option(metavar="MODEL", help="Save the model with a temperature from --valid or FILE."),
    ] = None,
    *,
    reading: options.Reading,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Measure a model's calibration, and fit a temperature."""
    paths = options.input_paths([file], valid)
    if out is not None:
        out = models.check_output(out, [model, *paths], tokens, arpa=False)
    if plot is not None:
        plot = guard(plot, formats.PLOT, [model, *paths, out])
    device = start_jax(device)
    import numpy as np

    from jaxlm.applications import plots
    from jaxlm.inference.calibration import MAX_BINS
    from jaxlm.text.corpus import encode_corpus

    check_integer("--bins", bins, 1, MAX_BINS)
    texts = [jaxlm.read_text(path, **vars(reading)) for path in paths]
    text_model = models.load(model, tokens)
    for text in texts:
        text_model.check_numbering(text.documents)
    streams = [encode_corpus(text_model.tokenizer, text)[0] for text in texts]
    with progress_bar() as show:
        show("measuring", 0, 3 if out or valid else 1)
        before = jaxlm.calibration(text_model.model, streams[0], bins=bins)
        record = {"tokens": before.tokens, **_measures(before, as_json)}
        panels = {"Reliability": before}
        if out or valid:
            show("fitting", 1, 3)
            tempered = jaxlm.mixtures.Tempered.fit(text_model.model, streams[-1])
            show("measuring", 2, 3)
            after = jaxlm.calibration(tempered, streams[0], bins=bins)
    if out or valid:
        temperature = float(tempered.temperature)
        held_out = not np.array_equal(streams[0], streams[-1])
        record |= {"temperature": temperature, "fitted_on": str(texts[-1])}
        record |= {f"{name}_after": x for name, x in _measures(after, as_json).items()}
        record["after_is_held_out"] = held_out
        title = f"At T = {temperature:.3g}{'' if held_out else ', fitted on this text'}"
        panels = {"Before": before, title: after}
        _explain_fit(before, after, held_out)
    if out:
        notes = {name: x for name, x in text_model.notes.items() if name != "valid_perplexity"}
        jaxlm.TextModel(tempered, text_model.tokenizer, notes).save(out)
    if plot:
        plots.save_figure(plots.plot_reliability(panels), plot)
    print_record(record | {"device": device}, as_json)


def _tabulate(row: dict[str, Any]) -> str:
    line = "{log_prob:.6f}\t{tokens}\t{oov}\t{perplexity:.7g}".format_map(row)
    for entry in row.get("per_token", ()):
        line += f"\t{visible(entry['token'])}={entry['log_prob']:.6f}"
        if "match_length" in entry:
            line += f" {entry['match_length']}"
    return "\t".join([line, *(row[name] for name in ("text", "file") if name in row)])


def _print_comparison(rows: list[dict[str, Any]]) -> None:
    rows = [row | {"unit": "word+spelling"} if row["open_vocabulary"] else row for row in rows]
    columns = []
    for name in (*_NAMES, *_NUMBERS):
        cells = [name, *("-" if row[name] is None else format_value(row[name]) for row in rows)]
        align, width = "<" if name in _NAMES else ">", max(map(len, cells))
        columns.append([f"{cell:{align}{width}}" for cell in cells])
    for line in zip(*columns, strict=True):
        print("  ".join(line))


def _measures(result: "jaxlm.Calibration", with_bins: bool) -> dict[str, Any]:
    record = {key: getattr(result, key) for key in ("ece", "accuracy", "confidence", "perplexity")}
    if with_bins:
        names = "low", "high", "count", "confidence", "accuracy"
        edges = result.edges
        columns = edges[:-1], edges[1:], result.counts, result.confidences, result.accuracies
        rows = zip(*(column.tolist() for column in columns), strict=True)
        record["bins"] = [dict(zip(names, row, strict=True)) for row in rows]
    return record


def _explain_fit(before: "jaxlm.Calibration", after: "jaxlm.Calibration", held_out: bool) -> None:
    if not held_out:
        note(
            "The temperature was fitted on the text that it is measured on, so the figures after "
            "it are optimistic; give other text as --valid."
        )
    if before.log_likelihood == -math.inf:
        note("Some tokens have probability zero at any temperature; the fit leaves them out.")
    if after.ece > before.ece:
        note("The calibration error rose: the temperature is fitted to the likelihood, not to it.")
