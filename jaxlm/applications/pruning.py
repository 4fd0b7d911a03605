"""Prune a `TextModel`, by relative entropy or to a word list."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping

import numpy as np

from jaxlm import mixtures, ngram
from jaxlm.applications.held_out import held_out_text, notes_without_perplexities, refuse_ids
from jaxlm.applications.mixing import merge
from jaxlm.errors import InputError
from jaxlm.io.texts import TextLike
from jaxlm.model import check_host_call
from jaxlm.ngram.pruning import check_target
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.vocabulary import RESERVED, from_list, look_up
from jaxlm.text_model import TextModel, check_text_model

_MARKERS = "<s>", *RESERVED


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
    valid = held_out_text(model, valid)
    if ids is not None and valid is not None:
        refuse_ids(valid, "`vocabulary` gives the tokens new ids")
    before = None
    if isinstance(model.peek_model(), mixtures.Mixture):
        model = merge(model, valid)
        before = None if valid is None else model.notes["valid_perplexity"]
    if not isinstance(pruned := model.model, ngram.BackoffModel):
        raise InputError(f"A {type(pruned).__name__} cannot be pruned; give an n-gram model.")
    notes = notes_without_perplexities(model)
    notes["ngrams_before_pruning"] = pruned.sizes.tolist()
    if before is None and valid is not None:
        before = model.evaluate(valid).perplexity

    tokenizer = model.tokenizer
    if ids is not None:
        pruned, tokens = ngram.prune_by_vocabulary(pruned, ids), tokenizer.token_strings.take(ids)
        tokenizer = Tokenizer.from_strings(tokenizer.unit, tokens, tokenizer.normalizer)
    if by_entropy:
        pruned = ngram.prune_by_entropy(pruned, threshold, size=size)
    if valid is not None:
        after = TextModel(pruned, tokenizer).evaluate(valid).perplexity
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
