"""`jaxlm train skipgram` and `jaxlm train classes`, the count models that are made to be mixed."""

from typing import Annotated, Any

from typer import Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.checks import check_flags
from jaxlm.cli.corpus import TrainingData, input_paths, read_training_data
from jaxlm.cli.output import print_record, progress_bar
from jaxlm.cli.runtime import start_jax
from jaxlm.cli.smoothing import Parameter, Smoothing, smoother
from jaxlm.errors import InputError, check_integer
from jaxlm.limits import MAX_ORDER, MAX_SEED
from jaxlm.storage.atomic import guard, replacing
from jaxlm.text import signatures

Valid = Annotated[str | None, Option(metavar="FILE", help="Held-out text to score.")]


def train_skipgram(
    corpus: options.Corpus,
    out: options.Out,
    distances: Annotated[
        str, Option(metavar="N[,N...]", help="How far back each token of the context lies.")
    ] = "2,3",
    smoothing: Smoothing = "modified-kneser-ney",
    parameter: Parameter = None,
    valid: Valid = None,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Count n-grams whose context has gaps, and smooth them."""
    words = distances.replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 10 for word in words):
        raise InputError(f"--distances is {distances!r}; give whole numbers, as in 1,3.")
    check_flags(tokens, reading, vocabulary)
    out = models.check_output(out, input_paths(corpus, valid, vocabulary.vocab), tokens, arpa=False)
    device = start_jax(device)
    from jaxlm.mixtures.skipgram import checked_distances, skip_gram

    chosen = checked_distances([*map(int, words)])
    formula = smoother(smoothing, parameter, len(chosen) + 1)
    with progress_bar() as show:
        show("reading", 0, 2)
        data = read_training_data(corpus, valid, reading, tokens, vocabulary)
        show("counting", 1, 2)
        model = skip_gram(data.stream, data.tokenizer.alphabet, chosen, formula)
        record = _save(model, data, {"smoothing": smoothing, "parameter": parameter}, out)
    print_record(record | {"device": device}, as_json)


def train_classes(
    corpus: options.Corpus,
    out: options.Out,
    classes: Annotated[
        str | None,
        Option(
            metavar="N|FILE",
            help="How many to induce, or a file of token, tab, class. Default: twice the square "
            "root of the vocabulary's size, and 200 at most.",
        ),
    ] = None,
    order: Annotated[int, Option(metavar="N", help="Of the n-gram model of the classes.")] = 4,
    smoothing: Smoothing = "modified-kneser-ney",
    parameter: Parameter = None,
    valid: Valid = None,
    seed: options.Seed = 0,
    save_classes: Annotated[
        str | None, Option(metavar="FILE", help="Also write each token's class.")
    ] = None,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train an n-gram model of word classes, which are given or induced."""
    check_integer("--order", order, 1, MAX_ORDER)
    check_integer("--seed", seed, 0, MAX_SEED)
    file = None if classes is None or classes.removeprefix("-").isdecimal() else classes
    if classes is not None and file is None:
        check_integer("The number of classes", int(classes), 1)
    check_flags(tokens, reading, vocabulary)
    inputs = input_paths(corpus, valid, vocabulary.vocab, file)
    out = models.check_output(out, inputs, tokens, arpa=False)
    if save_classes is not None:
        save_classes = guard(save_classes, signatures.CLASSES, [*inputs, out])
    device = start_jax(device)
    import jax
    import numpy as np

    from jaxlm import mixtures
    from jaxlm.text.class_lists import format_classes, parse_classes

    formula = smoother(smoothing, parameter, order)
    listed = file and jaxlm.read_text(file, encoding=reading.encoding, format="text")
    notes: dict[str, Any] = {"smoothing": smoothing, "parameter": parameter}
    with progress_bar() as show:
        show("reading", 0, 3)
        data = read_training_data(corpus, valid, reading, tokens, vocabulary)
        alphabet = data.tokenizer.alphabet
        show("finding classes", 1, 3)
        if listed:
            labels: Any = parse_classes(listed, data.tokenizer)
        else:
            size = int(classes or min(2 * alphabet.size**0.5, 200, max(alphabet.size - 1, 1)))
            labels = mixtures.induce_classes(jax.random.key(seed), data.stream, alphabet, size)
            notes["seed"] = seed
        show("counting", 2, 3)
        model = mixtures.class_model(data.stream, alphabet, labels, order, formula)
        record = _save(model, data, notes, out)
    if save_classes is not None:
        with replacing(save_classes, signatures.CLASSES) as scratch:
            scratch.write_bytes(format_classes(np.asarray(model.classes), data.tokenizer).encode())
    print_record(record | {"device": device}, as_json)


def _save(
    model: "jaxlm.Model", data: TrainingData, settings: dict[str, Any], out: str
) -> dict[str, Any]:
    notes = {"training_tokens": data.tokens, **{k: v for k, v in settings.items() if v is not None}}
    if data.valid is not None:
        notes["valid_perplexity"] = jaxlm.evaluate(model, data.valid).perplexity
    (text_model := jaxlm.TextModel(model, data.tokenizer, notes)).save(out)
    return models.describe(text_model, out)
