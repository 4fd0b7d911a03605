"""Derive a `TextModel` from trained ones, by mixing, merging or pruning."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlm import mixtures, ngram
from jaxlm.errors import InputError
from jaxlm.inference.scoring import evaluate, score_tokens, sum_corpus
from jaxlm.io.reader import Text
from jaxlm.io.texts import TextLike, as_text
from jaxlm.mixtures.classes import widened
from jaxlm.mixtures.gate import is_held_out
from jaxlm.mixtures.mixing import cache_sizes, check_request
from jaxlm.model import Model, check_host_call
from jaxlm.ngram.pruning import check_target
from jaxlm.streams import PAD
from jaxlm.text.corpus import encode_corpus
from jaxlm.text.serialization import is_same
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.vocabulary import RESERVED, from_list, look_up
from jaxlm.text_model import TextModel, check_text_model

# Merging warns if it raises the validation perplexity by more than this fraction.
_MERGING_TOLERANCE = 0.03
_MARKERS = "<s>", *RESERVED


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
    if any(part is not model.model for part, model in zip(parts, models, strict=True)):
        _refuse_ids(valid, "The models number their tokens differently")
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
    stream, mixture = _encoded(model, valid), model.peek_model()
    merged, notes = mixtures.merge(mixture), _notes_without_perplexities(model)
    if isinstance(mixture, mixtures.Mixture):
        notes["weights"] = np.asarray(mixture.weights).tolist()
        if "valid_perplexity" in model.notes:
            notes["mixture_valid_perplexity"] = model.notes["valid_perplexity"]
    if stream is not None:
        before, after = (_perplexity(each, stream) for each in (model.model, merged))
        notes |= {"mixture_valid_perplexity": before, "valid_perplexity": after}
        if after > before * (1 + _MERGING_TOLERANCE):
            warnings.warn(
                f"Merging raised the validation perplexity from {before:.6g} to {after:.6g}. "
                "Train the models with one vocabulary, or keep the mixture in a .jaxlm file.",
                stacklevel=2,
            )
    return TextModel(merged, model.tokenizer, notes)


def prune(
    model: TextModel,
    threshold: float | None = None,
    *,
    size: int | None = None,
    vocabulary: Iterable[str] | None = None,
    valid: TextLike | None = None,
) -> TextModel:
    """Prune an n-gram model by relative entropy, to a vocabulary, or both.

    A mixture of n-gram models goes through `merge` first. For a model of ids, use
    `ngram.prune_by_entropy` and `ngram.prune_by_vocabulary`. This function runs on the host.

    Args:
        model: An n-gram model, or a mixture of them.
        threshold: Drop each n-gram whose removal raises the perplexity by less than this fraction.
        size: Instead of a threshold, the number of n-grams to keep, including the unigrams.
        vocabulary: First drop every word or character that is not in these strings, with all its
            n-grams. That changes no weight, as in KenLM's `filter`.
        valid: Held-out text to score before and after pruning. It does not affect the model.

    Returns:
        The smaller model. Its notes hold `ngrams_before_pruning`, and only with `valid` also
        `valid_perplexity_before_pruning` and `valid_perplexity`.

    Examples:
        >>> model = jaxlm.train_ngram("names.txt", unit="char", order=2)
        >>> int(jaxlm.prune(model, size=100).model.sizes.sum())
        100
        >>> jaxlm.prune(model, vocabulary=["anna", "bob"]).tokenizer
        <Tokenizer of 6 chars>
    """
    check_text_model("prune", model)
    check_host_call("prune", "prune the model beforehand", threshold, size)
    if by_entropy := vocabulary is None or threshold is not None or size is not None:
        check_target(threshold, size)
    ids = None if vocabulary is None else _listed_ids(model.tokenizer, vocabulary)
    valid = None if valid is None else as_text(valid, model.tokenizer.documents)
    if ids is not None and valid is not None:
        _refuse_ids(valid, "`vocabulary` gives the tokens new ids")
    before = None
    if isinstance(model.peek_model(), mixtures.Mixture):
        model = merge(model, valid)
        before = None if valid is None else model.notes["valid_perplexity"]
    if not isinstance(pruned := model.model, ngram.BackoffModel):
        raise InputError(f"A {type(pruned).__name__} cannot be pruned; give an n-gram model.")
    notes = _notes_without_perplexities(model)
    notes["ngrams_before_pruning"] = pruned.sizes.tolist()
    if before is None and (stream := _encoded(model, valid)) is not None:
        before = _perplexity(pruned, stream)

    tokenizer = model.tokenizer
    if ids is not None:
        pruned, tokens = ngram.prune_by_vocabulary(pruned, ids), tokenizer.token_strings.take(ids)
        tokenizer = Tokenizer.from_strings(tokenizer.unit, tokens, tokenizer.normalizer)
    if by_entropy:
        pruned = ngram.prune_by_entropy(pruned, threshold, size=size)
    if valid is not None:
        after = _perplexity(pruned, encode_corpus(tokenizer, valid)[0])
        notes |= {"valid_perplexity_before_pruning": before, "valid_perplexity": after}
    return TextModel(pruned, tokenizer, notes)


def _listed_ids(tokenizer: Tokenizer, vocabulary: Iterable[str]) -> np.ndarray:
    """Return the sorted ids of the tokens in some strings, with those of `</s>` and `<unk>`."""
    if (unit := tokenizer.unit) not in ("word", "char"):
        raise InputError(
            f"A model of {unit}s has a fixed set of tokens, so `vocabulary` cannot remove any. "
            "Prune it to a `size` or a `threshold`."
        )
    if isinstance(vocabulary, str | Mapping | os.PathLike):
        raise InputError(
            f"`vocabulary` is a {type(vocabulary).__name__}; give a list of tokens, such as "
            "read_text(path).lines()."
        )
    pattern = r"[^ \t\0\r\n]+" if unit == "word" else r"[^\r\n]"
    lines = (tokenizer.normalizer.apply_to_str(x) for x in vocabulary if x not in _MARKERS)
    entries = [token for line in lines for token in re.findall(pattern, line)]
    listed = from_list(entries, unit, tokenizer.normalizer)
    ids = look_up(listed, tokenizer.token_strings, missing=-1)
    missing, total = listed.filter(ids < 0), len(listed) - len(RESERVED)
    if len(missing) == total:
        raise InputError(
            f"The model has none of the {unit}s in `vocabulary`, such as "
            f"{missing[0].as_py()!r:.60}. List them as the model spells them, one on each line."
        )
    if len(missing):
        warnings.warn(
            f"The model lacks {len(missing):,} of the {total:,} {unit}s in `vocabulary`, such as "
            f"{missing[0].as_py()!r:.60}. They stay unknown.",
            stacklevel=3,
        )
    return np.sort(ids[ids >= 0])


def _notes_without_perplexities(model: TextModel) -> dict[str, Any]:
    return {name: x for name, x in model.notes.items() if not name.startswith("valid_perplexity")}


def _encoded(model: TextModel, valid: TextLike | None) -> np.ndarray | None:
    if valid is None:
        return None
    text = as_text(valid, model.tokenizer.documents)
    model.check_numbering(text.documents)
    return encode_corpus(model.tokenizer, text)[0]


def _perplexity(model: Model, stream: np.ndarray) -> float:
    return evaluate(model, stream).perplexity


def _refuse_ids(valid: Text, cause: str) -> None:
    if any(document.ids is not None for document in valid.documents):
        raise InputError(f"{cause}; give text, not ids.")
