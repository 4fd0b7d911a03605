"""`jaxlm calibrate`."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.checks import check_flags
from jaxlm.cli.corpus import input_paths
from jaxlm.cli.output import note, print_record, progress_bar
from jaxlm.cli.runtime import start_jax
from jaxlm.errors import check_integer
from jaxlm.storage.atomic import guard
from jaxlm.text import signatures

if TYPE_CHECKING:
    import numpy as np

_MEASURES = "ece", "accuracy", "confidence", "perplexity"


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
        plot = guard(plot, signatures.PLOT, [model, *paths, out])
    device = start_jax(device)
    import numpy as np

    from jaxlm.inference.calibration import MAX_BINS
    from jaxlm.text.corpora import encode_corpus
    from jaxlm.text.reading import documents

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
        from jaxlm.cli.reliability import plot_reliability

        plot_reliability(figures, plot)
    print_record(record | {"device": device}, as_json)


def _fitted(model: "jaxlm.Model", stream: "np.ndarray") -> Any:
    """A new temperature takes the place of an old one."""
    from jaxlm.mixtures.tempered import Tempered

    while isinstance(model, Tempered):
        model = model.model
    return Tempered(model, jaxlm.fit_temperature(model, stream))


def _measures(result: "jaxlm.Calibration", with_bins: bool) -> dict[str, Any]:
    record = {name: getattr(result, name) for name in _MEASURES}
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
