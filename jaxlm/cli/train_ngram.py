"""`jaxlm train ngram`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from jaxlm.cli import models, options
from jaxlm.cli.corpus import TrainingData, input_paths, read_training_data
from jaxlm.cli.output import note, print_record, progress_bar
from jaxlm.cli.runtime import start_jax
from jaxlm.cli.smoothing import Parameter, Smoothing
from jaxlm.cli.smoothing import smoother as named_smoother
from jaxlm.errors import InputError, check_integer
from jaxlm.limits import MAX_ORDER
from jaxlm.storage.names import NO_ZEROS_IN_ARPA, is_arpa_name

_PRUNE_HELP = "Drop n-grams seen at most N times, by order from 1; the last N repeats."


def train_ngram(
    corpus: options.Corpus,
    out: options.NgramOut,
    order: Annotated[int, Option(metavar="N", help=f"From 1 to {MAX_ORDER}.")] = 5,
    smoothing: Smoothing = "modified-kneser-ney",
    parameter: Parameter = None,
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Held-out text to fit the smoother's parameter on.")
    ] = None,
    prune: Annotated[str | None, Option(metavar="N[,N...]", help=_PRUNE_HELP)] = None,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Count n-grams and smooth them."""
    check_integer("--order", order, 1, MAX_ORDER)
    models.check_output(out, inputs := input_paths(corpus, valid, vocabulary.vocab))
    if is_arpa_name(out) and smoothing == "mle":
        raise InputError(NO_ZEROS_IN_ARPA)
    if is_arpa_name(out) and vocabulary.bpe is not None:
        raise InputError("ARPA cannot hold the tokenizer that --bpe learns; use a .jaxlm file.")
    import jaxlm.text.corpora  # here, so that no two threads import NumPy at once

    with progress_bar() as show, ThreadPoolExecutor(1) as pool:
        # Starting JAX takes seconds on a GPU, and reading does not need it.
        started = pool.submit(
            lambda: (
                start_jax(device),
                named_smoother(smoothing, parameter, order),
                _thresholds(prune, order),
            )
        )
        if "-" in inputs:  # a bad flag must not use up what cannot be read again
            started.result()
        show("reading", 0, 4)
        data = read_training_data(corpus, valid, reading, tokens, vocabulary)
        device_name, smoother, thresholds = started.result()
        from jaxlm import ngram
        from jaxlm.ngram.fitting import is_fittable

        show("counting", 1, 4)
        counts = ngram.count(data.stream, data.tokenizer.alphabet, order)
        show("smoothing", 2, 4)
        if isinstance(smoother, ngram.ModifiedKneserNey):
            smoother = ngram.ModifiedKneserNey(ngram.modified_discounts(counts))
        if data.valid is not None:
            if not is_fittable(smoother):
                note(f"{smoothing} has no parameter to fit, so --valid is only scored.")
            smoother = ngram.fit(counts, smoother, data.valid)
        if thresholds is None:
            model = ngram.estimate(counts, smoother)
        else:
            data = _without_rare_words(data, thresholds[0])
            size = data.tokenizer.alphabet.size
            model = ngram.prune_by_count(counts, thresholds, smoother, vocabulary_size=size)
        del counts
        notes: dict[str, Any] = {"training_tokens": data.tokens, "smoothing": smoothing}
        notes |= {"prune": thresholds} if thresholds else {}
        for name, value in asdict(smoother).items():
            notes[name] = value.tolist() if hasattr(value, "tolist") else value
        if data.valid is not None:
            notes["valid_perplexity"] = jaxlm.evaluate(model, data.valid).perplexity
        show("saving", 3, 4)
        text_model = jaxlm.TextModel(model, data.tokenizer, notes)
        models.save(text_model, out, tokens)
    print_record(models.describe(text_model, out) | {"device": device_name}, as_json)


def _thresholds(prune: str | None, order: int) -> list[int] | None:
    from jaxlm.ngram.pruning import per_order_thresholds

    if prune is None:
        return None
    counts = prune.replace(",", " ").split()
    if not all(count.isdecimal() and len(count) < 10 for count in counts):
        raise InputError(f"--prune is {prune!r}; give counts with commas between, such as 0,0,1.")
    return per_order_thresholds([int(count) for count in counts], order)


def _without_rare_words(data: TrainingData, threshold: int) -> TrainingData:
    """As in `lmplz`, a pruned unigram becomes unknown. A fixed vocabulary keeps all its ids."""
    from jaxlm.text.corpora import without_rare_tokens

    if not (data.ranked and threshold):
        return data
    tokenizer, valid = without_rare_tokens(data.tokenizer, data.stream, threshold), data.valid
    if valid is not None:
        valid[valid >= tokenizer.alphabet.size] = tokenizer.alphabet.unknown
    return data._replace(tokenizer=tokenizer)
