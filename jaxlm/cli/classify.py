"""`jaxlm train classifier` and `jaxlm classify`."""

import warnings
from collections import Counter
from dataclasses import asdict, replace
from typing import Annotated, Any

from typer import Argument, Option

import jaxlm
from jaxlm.cli import examples, models, options
from jaxlm.cli.checks import check_flags
from jaxlm.cli.corpus import encode, input_paths, preset
from jaxlm.cli.output import note, print_record
from jaxlm.cli.runtime import start_jax
from jaxlm.cli.smoothing import Parameter, Smoothing, smoother
from jaxlm.errors import InputError, check_integer
from jaxlm.limits import MAX_ORDER
from jaxlm.text.rows import to_json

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
    label_field: examples.LabelField = None,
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
    chosen = smoother(smoothing, parameter, order)

    tokenizer = preset(reading, tokens, vocabulary, split)
    text, labels = examples.for_training(files, label_field, reading)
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
    label_field: examples.LabelField = None,
    *,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Give each line its likeliest label, and that label's probability."""
    device = start_jax(device)
    classifier = jaxlm.Classifier.load(model)
    names = [str(label) for label in classifier.labels]
    text, given = examples.for_classifying(file, label_field, reading, names)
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
