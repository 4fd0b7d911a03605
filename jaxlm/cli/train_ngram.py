"""`jaxlm train ngram`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, fields
from typing import Annotated, Any

from typer import Option

import jaxlm
from jaxlm.cli import options
from jaxlm.cli.corpus import check_model_output, input_paths, read_training_data
from jaxlm.cli.info import describe
from jaxlm.cli.output import note, print_record, progress_bar
from jaxlm.cli.runtime import start_jax
from jaxlm.errors import InputError, check_choice, check_integer
from jaxlm.limits import MAX_ORDER

_SMOOTHING_HELP = (
    "mle, add-k, interpolated, dirichlet, witten-bell, absolute, kneser-ney or modified-kneser-ney."
)
_PARAMETER_HELP = "The smoother's k, weight, alpha or discount: one number, or one for each order."


def train_ngram(
    corpus: options.Corpus,
    out: options.Out,
    order: Annotated[int, Option(metavar="N", help=f"From 1 to {MAX_ORDER}.")] = 5,
    smoothing: Annotated[str, Option(metavar="NAME", help=_SMOOTHING_HELP)] = "modified-kneser-ney",
    parameter: Annotated[str | None, Option(metavar="X[,X...]", help=_PARAMETER_HELP)] = None,
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Held-out text to fit the smoother's parameter on.")
    ] = None,
    unit: options.Unit = "word",
    min_count: options.MinCount = 1,
    max_vocab: options.MaxVocab = None,
    vocab: options.Vocab = None,
    encoding: options.Encoding = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Count n-grams and smooth them."""
    check_integer("--order", order, 1, MAX_ORDER)
    check_model_output(out, inputs := input_paths(corpus, valid, vocab))
    import jaxlm.text.tokenizer  # here, so that no two threads import NumPy at once

    with progress_bar() as show, ThreadPoolExecutor(1) as pool:
        # Starting JAX takes seconds on a GPU, and reading does not need it.
        started = pool.submit(lambda: (start_jax(device), _smoother(smoothing, parameter, order)))
        if "-" in inputs:  # a bad flag must not use up what cannot be read again
            started.result()
        show("reading", 0, 4)
        data = read_training_data(
            corpus,
            valid,
            vocab,
            unit=unit,
            min_count=min_count,
            max_vocab=max_vocab,
            encoding=encoding,
        )
        device_name, smoother = started.result()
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
        model = ngram.estimate(counts, smoother)
        del counts
        notes: dict[str, Any] = {"training_tokens": data.tokens, "smoothing": smoothing}
        for name, value in asdict(smoother).items():
            notes[name] = value.tolist() if hasattr(value, "tolist") else value
        if data.valid is not None:
            notes["valid_perplexity"] = jaxlm.evaluate(model, data.valid).perplexity
        show("saving", 3, 4)
        text_model = jaxlm.TextModel(model, data.tokenizer, notes)
        text_model.save(out)
    print_record(describe(text_model, out) | {"device": device_name}, as_json)


def _smoother(name: str, parameter: str | None, order: int) -> "jaxlm.ngram.Smoother":
    from jaxlm.ngram.estimation import per_order
    from jaxlm.ngram.fitting import is_fittable
    from jaxlm.ngram.smoothers import SMOOTHERS

    check_choice("--smoothing", name, SMOOTHERS)
    smoother = SMOOTHERS[name]()
    if parameter is None:
        return smoother
    if not is_fittable(smoother):
        raise InputError(f"{name} takes no --parameter; leave it out, or change --smoothing.")
    try:
        values = [float(value) for value in parameter.split(",")]
    except ValueError:
        values = []
    if len(values) not in (1, order):
        raise InputError(f"--parameter is {parameter!r}; give one number, or {order} with commas.")
    setting = {fields(smoother)[0].name: values * (order // len(values))}
    return per_order(SMOOTHERS[name](**setting), order)
