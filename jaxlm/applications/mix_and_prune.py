"""Derive a `TextModel` from trained ones, by mixing or by pruning."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlm import mixtures, ngram
from jaxlm.errors import InputError
from jaxlm.inference.scoring import score_tokens, sum_corpus
from jaxlm.io.texts import TextLike, as_text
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
    if valid is None:
        return TextModel(mixtures.mix(parts, weights=weights, cache=cache), tokenizer)
    valid = as_text(valid, tokenizer.documents)
    models[0].check_numbering(valid.documents)
    renumbered = any(part is not model.model for part, model in zip(parts, models, strict=True))
    if renumbered and any(document.ids is not None for document in valid.documents):
        raise InputError("The models number their tokens differently; give text, not ids.")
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


def prune(
    model: TextModel, threshold: float | None = None, *, size: int | None = None
) -> TextModel:
    """Prune an n-gram model by relative entropy, and keep its tokenizer and notes.

    For a model of ids, use `ngram.prune_by_entropy`. This function runs on the host.

    Args:
        model: An n-gram model.
        threshold: Drop each n-gram whose removal raises the perplexity by less than this fraction.
        size: Instead of a threshold, the number of n-grams to keep, including the unigrams.

    Returns:
        The smaller model. Its notes hold `ngrams_before_pruning`, and no `valid_perplexity`.

    Examples:
        >>> model = jaxlm.train_ngram("names.txt", unit="char", order=2)
        >>> int(jaxlm.prune(model, size=100).model.sizes.sum())
        100
    """
    check_text_model("prune", model)
    check_host_call("prune", "prune the model beforehand", threshold, size)
    if not isinstance(whole := model.model, ngram.BackoffModel):
        raise InputError(f"A {type(whole).__name__} cannot be pruned; give an n-gram model.")
    notes = {name: value for name, value in model.notes.items() if name != "valid_perplexity"}
    notes["ngrams_before_pruning"] = whole.sizes.tolist()
    return TextModel(ngram.prune_by_entropy(whole, threshold, size=size), model.tokenizer, notes)
