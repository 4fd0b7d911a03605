"""`jaxlm train classifier`, `classify`, `rank`, `correct`, `compress` and `decompress`."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.corpus import encode, input_paths, preset
from jaxlm.cli.models import check_flags
from jaxlm.cli.options import Reading
from jaxlm.cli.output import note, print_lines, print_record, progress_bar
from jaxlm.cli.startup import start_jax
from jaxlm.cli.train_ngram import Parameter, Smoothing, named_smoother
from jaxlm.errors import MAX_ORDER, MAX_SEED, InputError, check_integer, check_interval
from jaxlm.io.outputs import BYTES, guard, replacing, visible
from jaxlm.io.rows import to_json

if TYPE_CHECKING:
    from jaxlm.io.documents import Rejects
    from jaxlm.io.labelled import Example, Examples

# The labelled files that a classifier is trained on and applied to.

LabelField = Annotated[
    str | None, Option(metavar="NAME", help="The field, or column number, that holds the label.")
]

_COLUMNS = "--label-field and --field name other columns"
# With more labels than this, mostly of one example each, the column holds ids or texts.
_FEW_LABELS = 20


def for_training(
    paths: list[str], label_field: str | None, reading: Reading
) -> tuple["jaxlm.Text", list[str]]:
    """Every text that is not blank needs a label."""
    from jaxlm.io.documents import Document, Rejects
    from jaxlm.io.formats import files_of
    from jaxlm.io.labelled import merge_spellings
    from jaxlm.io.reader import documents

    rejects, found, labels = Rejects(reading.skip_bad), list[Document](), list[str]()
    for path in (path for named in paths for path in files_of(named)):
        file = _read_examples(path, label_field, reading, rejects)
        rows = [row for row in file.rows if row.text.strip()]
        if not any(row.label for row in rows):
            raise InputError(
                f"There is no text with a label in {file.name}. Give a label, a tab and a text on "
                f"each line; {_COLUMNS}."
            )
        if len({row.text for row in rows}) < len({row.label for row in rows}) / 2:
            raise InputError(
                f"{file.name} has far more labels than texts, so its columns seem to be swapped. "
                f"The label should come first; {_COLUMNS}."
            )
        for row in rows:
            if row.label is None:
                rejects.add(f"{file.name}, {file.noun} {row.place}", "a text without a label")
        found += documents(_text(file, [row for row in rows if row.label], rejects))
        labels += [row.label for row in rows if row.label]
    rejects.report()
    labels = merge_spellings(labels)
    _check_labels(Counter(labels))
    return jaxlm.Text(tuple(found)), labels


def for_classifying(
    path: str, label_field: str | None, reading: Reading, known: list[str]
) -> tuple["jaxlm.Text", list[str | None]]:
    """A line without a label is a text all the same."""
    from jaxlm.io.documents import Rejects
    from jaxlm.io.labelled import respell

    file = _read_examples(path, label_field, reading, rejects := Rejects(reading.skip_bad))
    if not (rows := file.rows):
        cause = "all its records are bad" if rejects.count else "it is empty"
        raise InputError(f"There is nothing to classify in {file.name}: {cause}. Give some text.")
    labels = respell((row.label for row in rows), known)
    bare = [row.place for row in rows if row.label is None and row.text.strip()]
    if label_field is not None and not any(labels):
        raise InputError(
            f"{file.name} has no labels in --label-field {label_field!r}; name another."
        )
    if bare and len(bare) > len([*filter(None, labels)]) and not set(known) & set(labels):
        # Plain text, of which a few lines hold a tab.
        rows = [row._replace(text=f"{row.label} {row.text}") if row.label else row for row in rows]
        labels = [None] * len(rows)
    elif bare and any(labels):
        warnings.warn(
            f"{file.name} has texts without a label, from {file.noun} {bare[0]}; the accuracy "
            f"leaves out those {len(bare):,}.",
            stacklevel=2,
        )
    return _text(file, rows, rejects), labels


def _read_examples(
    path: str, label_field: str | None, reading: Reading, rejects: "Rejects"
) -> "Examples":
    from jaxlm.io.labelled import read_labelled

    file = read_labelled(
        path,
        field=reading.field,
        label_field=label_field,
        format=reading.format,
        encoding=reading.encoding,
        rejects=rejects,
    )
    if file.header:
        note(f"Taking line {file.header} of {file.name} as the names of its columns.")
    return file


def _text(file: "Examples", rows: list["Example"], rejects: "Rejects") -> "jaxlm.Text":
    from jaxlm.io.reader import records_of

    texts, places = [row.text for row in rows], [row.place for row in rows]
    return records_of(file.name, texts, places, file.noun, rejects)


def _check_labels(counts: Counter[str]) -> None:
    lone = [label for label, count in counts.items() if count == 1]
    if len(lone) > max(_FEW_LABELS, counts.total() / 2):
        raise InputError(
            f"Most texts have a label of their own, such as {lone[-1]!r:.40}. The label should "
            f"come first; {_COLUMNS}."
        )
    if lone and len(lone) < len(counts):
        warnings.warn(
            f"The labels {', '.join(map(repr, lone[:5])):.200} have one example each. If one is a "
            "header, name its columns with --label-field and --field.",
            stacklevel=2,
        )


# `jaxlm train classifier` and `jaxlm classify`.

_ORDER_HELP = f"From 1 to {MAX_ORDER}; by default 1, or 4 for characters and bytes."


def train_classifier(
    files: Annotated[
        list[str], Argument(metavar="FILE...", help="A label, a tab and a text a line; - is stdin.")
    ],
    out: options.Out,
    order: Annotated[int | None, Option(metavar="N", help=_ORDER_HELP)] = None,
    smoothing: Smoothing = "add-k",
    parameter: Parameter = None,
    keep_case: Annotated[
        bool, Option("--keep-case", help="Do not put the text in lower case.")
    ] = False,
    keep_punctuation: Annotated[
        bool, Option("--keep-punctuation", help="Do not split punctuation off words.")
    ] = False,
    label_field: LabelField = None,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train one n-gram model for each label, on a shared vocabulary."""
    check_flags(tokens, reading, vocabulary)
    learnt = not (tokens.tokenizer or tokens.vocab_size)
    split = learnt and tokens.unit in (None, "word") and not (vocabulary.bpe or keep_punctuation)
    if keep_case:
        models.refuse(options.flags(tokens), "--keep-case", "--lowercase")
    elif tokens.unit in (None, "word", "char") and learnt:
        tokens = replace(tokens, lowercase=True)
    out = models.check_output(out, input_paths(files, vocabulary.vocab), tokens, arpa=False)
    device = start_jax(device)
    from jaxlm.applications import classifier

    order = classifier.default_order(tokens.unit or "word") if order is None else order
    check_integer("--order", order, 1, MAX_ORDER)
    if smoothing == "add-k" and parameter is None:
        parameter = str(classifier.DEFAULT_K)
    chosen = named_smoother(smoothing, parameter, order)

    tokenizer = preset(reading, tokens, vocabulary, split)
    text, labels = for_training(files, label_field, reading)
    tokenizer = encode(text, [], reading, tokens, vocabulary, tokenizer, split).tokenizer
    trained = jaxlm.Classifier.train(
        text, labels, tokenizer=tokenizer, order=order, smoother=chosen
    ).text_model
    notes = {**trained.notes, "order": order, "smoothing": smoothing}
    notes |= {name: x.tolist() for name, x in asdict(chosen).items() if hasattr(x, "tolist")}
    (text_model := replace(trained, notes=notes)).save(out)
    print_record(models.describe(text_model, out) | {"device": device}, as_json)


def classify(
    model: Annotated[str, Argument(metavar="MODEL", help="Made by jaxlm train classifier.")],
    file: Annotated[
        str, Argument(metavar="[FILE]", help="One text a line, with or without labels; - is stdin.")
    ] = "-",
    summary: Annotated[
        bool, Option("--summary", help="Print the accuracy and counts, in the place of the rows.")
    ] = False,
    label_field: LabelField = None,
    *,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Give each line its likeliest label, and that label's probability."""
    device = start_jax(device)
    classifier = jaxlm.Classifier.load(model)
    names = [str(label) for label in classifier.labels]
    text, given = for_classifying(file, label_field, reading, names)
    predictions, kept = classifier._predict(text)
    if not kept.any():
        raise InputError(f"There is nothing to classify in {text}: all its records are bad.")
    given = [label for label, keep in zip(given, kept, strict=True) if keep]
    pairs = zip(given, predictions.label, strict=True)
    totals = _totals([(truth, str(guess)) for truth, guess in pairs], names)
    if summary:
        print_record(totals | {"device": device}, as_json)
        return
    for label, every in zip(predictions.label, predictions.probabilities.tolist(), strict=True):
        row = {"label": label, "probability": max(every)}
        if as_json:
            print(to_json(row | {"probabilities": dict(zip(names, every, strict=True))}))
        else:
            print("{label}\t{probability:.6g}".format_map(row))
    if "accuracy" in totals:
        note("Accuracy {accuracy:.2%}: {correct:,} of {labelled:,} are right.".format_map(totals))
    note(f"Classified on {device}.")


def _totals(pairs: list[tuple[str | None, str]], names: list[str]) -> dict[str, Any]:
    """Of each row's given label and predicted one."""
    predicted, counts = Counter(guess for _, guess in pairs), Counter(pairs)
    totals = {"texts": len(pairs), "labels": names, "predicted": [predicted[n] for n in names]}
    given = [truth for truth, _ in pairs if truth is not None]
    if unseen := sorted(set(given) - set(names)):
        result = "they count as wrong" if set(given) & set(names) else "there is no accuracy"
        warnings.warn(
            f"The labels {', '.join(map(repr, unseen[:5])):.200} were not seen in training, so "
            f"{result}. If a line's start is not a label, pass --format text.",
            stacklevel=2,
        )
    if not set(given) & set(names):
        return totals
    correct = sum(counts[name, name] for name in names)
    return totals | {
        "labelled": len(given),
        "correct": correct,
        "accuracy": correct / len(given),
        "confusion": [[counts[truth, guess] for guess in names] for truth in names],
    }


Out = Annotated[str, Option(metavar="FILE", help="The file to write.")]
Force = Annotated[bool, Option("--force", help="Replace the output file if it exists.")]

_QUESTIONS_HELP = "A file of questions: JSON Lines, or a prompt and its answers separated by tabs."
_SEPARATOR_HELP = "Joins an answer to the prompt; by default a space, or nothing for characters."


def _note_accuracy(correct: int, total: int) -> None:
    note(f"Accuracy {correct / total:.2%}: {correct:,} of {total:,} are right.")


def rank(
    model: options.ModelPath,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="The start of a sentence. It may be empty.")
    ] = None,
    answers: Annotated[
        list[str] | None, Argument(metavar="[ANSWER...]", help="The possible continuations.")
    ] = None,
    questions: Annotated[str | None, Option(metavar="FILE", help=_QUESTIONS_HELP)] = None,
    length_normalize: Annotated[
        bool, Option("--length-normalize", help="Rank by the log-probability per token.")
    ] = False,
    eos: Annotated[bool, Option(help="Whether an answer must end the sentence.")] = False,
    separator: Annotated[str | None, Option(metavar="TEXT", help=_SEPARATOR_HELP)] = None,
    paraphrases: Annotated[
        str | None, Option(metavar="MARK", help="Split each answer into paraphrases at this mark.")
    ] = None,
    samples: Annotated[
        int | None, Option(metavar="N", help="Estimate the confidence from N samples.")
    ] = None,
    seed: options.Seed = 0,
    encoding: options.Encoding = None,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Rank answers by how likely they are after a prompt."""
    if not (answers if questions is None else prompt is None):
        raise InputError("Give either a prompt and its answers, or a file of --questions.")
    if paraphrases == "":
        raise InputError("--paraphrases is empty; give the mark between them, such as '|'.")
    if samples is not None:
        check_integer("--samples", samples, 1)
    check_integer("--seed", seed, 0, MAX_SEED)
    check_flags(tokens, options.Reading(encoding=encoding))
    device = start_jax(device)
    from jaxlm.applications.ranking import as_question

    text_model = models.load(model, tokens)
    if questions is None:
        asked = [as_question(prompt, answers, paraphrases=paraphrases)]
    else:
        asked = jaxlm.read_questions(questions, encoding=encoding, paraphrases=paraphrases)
    rankings = jaxlm.rank(
        text_model,
        [question.prompt for question in asked],
        [question.answers for question in asked],
        length_normalize=length_normalize,
        eos=eos,
        separator=separator,
        samples=samples,
        seed=seed,
    )
    for ranking in rankings:
        if as_json:
            print(to_json([asdict(ranked) for ranked in ranking]))
            continue
        for each in ranking if questions is None else ranking[:1]:
            numbers = f"{each.probability:.6g}\t{each.confidence:.6g}\t{each.score:.6f}"
            print(f"{visible(each.answer)}\t{numbers}")
    pairs = zip(asked, rankings, strict=True)
    if right := [q.correct == ranking[0].index for q, ranking in pairs if q.correct is not None]:
        _note_accuracy(sum(right), len(right))
    columns = "" if as_json else " Columns: answer, probability, confidence, score."
    note(f"Ranked on {device}.{columns}")


def correct(
    model: options.ModelPath,
    file: Annotated[
        str, Argument(metavar="[FILE]", help="One sentence per line; - is stdin.")
    ] = "-",
    top: Annotated[int, Option(metavar="K", help="How many replacements to offer.")] = 3,
    error_rate: Annotated[
        float, Option(metavar="P", help="The expected fraction of wrong words.")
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
    """Find probably wrong words and offer replacements."""
    check_integer("--top", top, 1)
    check_interval("--error-rate", error_rate, 0, 1, "()")
    check_flags(tokens, reading)
    device = start_jax(device)
    from jaxlm.applications.correction import rewrite
    from jaxlm.io.reader import Reader, ReadOptions

    text_model, reader = models.load(model, tokens), Reader([file], ReadOptions(**vars(reading)))
    text = jaxlm.Text(tuple(reader.stream()))
    if not (lines := jaxlm.correct(text_model, text, top=top, error_rate=error_rate)):
        raise InputError(f"There is nothing to correct in {reader}: it is empty. Give some text.")
    if apply and not as_json:
        print_lines(rewrite(text.documents, lines, reading.field or ""))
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


def compress(
    model: options.ModelPath,
    file: Annotated[str, Argument(metavar="FILE", help="Any file, read as raw bytes; - is stdin.")],
    out: Out,
    force: Force = False,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Compress a file with a model of bytes."""
    check_flags(tokens)
    out = guard(out, BYTES, input_paths([model, file]), replace_existing=force)
    device = start_jax(device)
    from jaxlm.applications.compression.predictors import is_exact

    text_model = models.load(model, tokens)
    size, compressed_size = _transcode(
        partial(jaxlm.compress, text_model), "compressing", file, out
    )
    if not is_exact(text_model.model):
        note(
            "This model is not exact: decompress on the same kind of device, with the same JAX."
        )
    _print_sizes(out, size, compressed_size, device, as_json)


def decompress(
    model: options.ModelPath,
    file: Annotated[str, Argument(metavar="FILE", help="A compressed file; - is stdin.")],
    out: Out,
    force: Force = False,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Restore a file with the model that compressed it."""
    check_flags(tokens)
    out = guard(out, BYTES, input_paths([model, file]), replace_existing=force)
    device = start_jax(device)
    restore = partial(jaxlm.decompress, models.load(model, tokens))
    compressed_size, size = _transcode(restore, "decompressing", file, out)
    _print_sizes(out, size, compressed_size, device, as_json)


def _transcode(function: Callable[..., bytes], stage: str, file: str, out: str) -> tuple[int, int]:
    """Write `function` of a file's bytes, no more readable than the file. Return both sizes."""
    from jaxlm.applications.compression.file import read_bytes

    data, status = read_bytes(file)
    with progress_bar() as show:
        result = function(data, progress=partial(show, stage))
    with replacing(out, BYTES, status) as scratch:
        scratch.write_bytes(result)
    return len(data), len(result)


def _print_sizes(out: str, size: int, compressed_size: int, device: str, as_json: bool) -> None:
    record = {
        "file": out,
        "bytes": size,
        "compressed_bytes": compressed_size,
        "bits_per_byte": 8 * compressed_size / size if size else math.nan,
        "device": device,
    }
    print_record(record, as_json)
