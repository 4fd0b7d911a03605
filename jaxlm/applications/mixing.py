"""Combine `TextModel`s, into a mixture or into one n-gram model."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlm import mixtures
from jaxlm.applications.held_out import held_out_text, notes_without_perplexities, refuse_ids
from jaxlm.errors import InputError
from jaxlm.inference.scoring import evaluate, score_tokens, sum_corpus
from jaxlm.io.texts import TextLike
from jaxlm.mixtures.classes import widened
from jaxlm.mixtures.gate import is_held_out
from jaxlm.mixtures.mixing import cache_sizes, check_request
from jaxlm.model import Model, check_host_call
from jaxlm.streams import PAD
from jaxlm.text.corpus import encode_corpus
from jaxlm.text.serialization import is_same
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.vocabulary import look_up
from jaxlm.text_model import TextModel, check_text_model

# Merging warns if it raises the validation perplexity by more than this fraction.
_MERGING_TOLERANCE = 0.03


def mix(
    models: Iterable[TextModel],
    valid: TextLike | None = None,
    *,
    weights: Iterable[float] | None = None,
    cache: int | Iterable[int] | None = None,
    gate: bool = False,
) -> TextModel:
    """Interpolate models of one unit, over the union of their vocabularies.

    In each model, the words that it lacks and `<unk>` share the probability of `<unk>` equally.
    For models of ids, use `mixtures.mix`. This function runs on the host.

    Args:
        models: The models. They must have the same unit and normalisation.
        valid: Held-out text, on which the weights and the cache's settings are fitted.
        weights: Fixed weights instead of fitted ones: one for each model, and then each cache's.
        cache: If given, a cache of this many of a document's most recent tokens joins the mixture.
            Several sizes add several caches.
        gate: Make the weights depend on the context, through a small network fitted on `valid`.

    Returns:
        The mixture. With `valid`, its notes hold `valid_perplexity`. With `gate` they also hold
        `holdout_perplexity`, from the fifth of `valid` that the gate was not trained on.

    Examples:
        >>> models = [jaxlm.train_ngram("names.txt", unit="char", order=n) for n in (1, 2)]
        >>> jaxlm.mix(models, weights=[0.25, 0.75]).model.weights.tolist()
        [0.25, 0.75]
    """
    models = list(models)
    weights = list(weights) if isinstance(weights, Iterator) else weights
    check_host_call("mix", "build a `mixtures.Mixture` of the models of ids", weights)
    cache = cache_sizes(cache)
    check_request(len(models), valid is not None, weights, cache, gate)
    for model in models:
        check_text_model("mix", model)
    tokenizer = _joint_tokenizer([model.tokenizer for model in models])
    parts = [_widened_to(tokenizer, model) for model in models]
    if (valid := held_out_text(models[0], valid)) is None:
        return TextModel(mixtures.mix(parts, weights=weights, cache=cache), tokenizer)
    if any(part is not model.model for part, model in zip(parts, models, strict=True)):
        refuse_ids(valid, "The models number their tokens differently")
    stream = encode_corpus(tokenizer, valid)[0]
    mixture = mixtures.mix(parts, stream, weights=weights, cache=cache, gate=gate)
    return TextModel(mixture, tokenizer, _perplexities(mixture, np.asarray(stream), gate))


def _perplexities(mixture: Model, valid: np.ndarray, gate: bool) -> dict[str, float]:
    scores, real = score_tokens(mixture, valid), np.flatnonzero(valid != PAD)
    parts: dict[str, Any] = {"valid_perplexity": slice(None)}
    if gate and len(held := real[is_held_out(len(real))]):
        parts["holdout_perplexity"] = held
    return {
        name: sum_corpus(scores[part], valid[part], mixture.alphabet, None).perplexity
        for name, part in parts.items()
    }


def _joint_tokenizer(tokenizers: list[Tokenizer]) -> Tokenizer:
    """Return a tokenizer for all the vocabularies, in which the first model's ids are unchanged."""
    first, *others = tokenizers
    for n, other in enumerate(others, 2):
        if other.unit != first.unit:
            raise InputError(
                f"Model 1 has the unit {first.unit} and model {n} the unit {other.unit}, so they "
                "predict different things; mix models of one unit."
            )
        if other.documents != first.documents:
            raise InputError(
                f"Only one of models 1 and {n} reads whole documents; train both with `documents`, "
                "or neither."
            )
        if other.normalizer != first.normalizer:
            raise InputError(
                f"Models 1 and {n} normalise text differently; train both with the same "
                "`lowercase` and `normalize`, and repeat those for another tool's ARPA file."
            )
        if first.unit not in ("word", "char") and not is_same(first, other):
            raise InputError(
                f"Models 1 and {n} have different {first.unit}s; train both with one `tokenizer`."
            )
    if first.unit not in ("word", "char"):
        return first
    tokens = pc.unique(pa.concat_arrays([tokenizer.token_strings for tokenizer in tokenizers]))
    return Tokenizer.from_strings(first.unit, tokens, first.normalizer)


def _widened_to(tokenizer: Tokenizer, model: TextModel) -> Model:
    if is_same(tokenizer, model.tokenizer):
        return model.model
    ids = look_up(tokenizer.token_strings, model.tokenizer.token_strings)
    return widened(model.model, ids, tokenizer.alphabet)


def merge(model: TextModel, valid: TextLike | None = None) -> TextModel:
    """Approximate a mixture of n-gram models by one n-gram model, which ARPA can hold.

    The result has every n-gram of every model, with the mixture's probability, and back-off weights
    that make each context sum to one. For a model of ids, use `mixtures.merge`. This function runs
    on the host.

    Args:
        model: A mixture of n-gram models with fixed weights, from `mix`. It may be nested.
        valid: Held-out text, on which to compare the result with the mixture. You get a warning if
            the result's perplexity is more than 3% higher.

    Returns:
        The n-gram model. Its notes hold the mixture's `weights`, and with `valid` also
        `mixture_valid_perplexity` and its own `valid_perplexity`.

    Examples:
        >>> models = [jaxlm.train_ngram("names.txt", unit="char", order=n) for n in (1, 2)]
        >>> jaxlm.merge(jaxlm.mix(models, weights=[0.25, 0.75])).model.order
        2
    """
    check_text_model("merge", model)
    text, mixture = held_out_text(model, valid), model.peek_model()
    merged, notes = mixtures.merge(mixture), notes_without_perplexities(model)
    if isinstance(mixture, mixtures.Mixture):
        notes["weights"] = np.asarray(mixture.weights).tolist()
        if "valid_perplexity" in model.notes:
            notes["mixture_valid_perplexity"] = model.notes["valid_perplexity"]
    if text is not None:
        stream = encode_corpus(model.tokenizer, text)[0]
        before, after = (evaluate(each, stream).perplexity for each in (model.model, merged))
        notes |= {"mixture_valid_perplexity": before, "valid_perplexity": after}
        if after > before * (1 + _MERGING_TOLERANCE):
            warnings.warn(
                f"Merging raised the validation perplexity from {before:.6g} to {after:.6g}. "
                "Train the models with one vocabulary, or keep the mixture in a .jaxlm file.",
                stacklevel=2,
            )
    return TextModel(merged, model.tokenizer, notes)
