"""Make a `TextModel` compact."""

from typing import Any

import jax

from jaxlm import ngram
from jaxlm.applications.held_out import held_out_text, notes_without_perplexities
from jaxlm.errors import InputError
from jaxlm.io.texts import TextLike
from jaxlm.mixtures.skipgram import SkipGram
from jaxlm.ngram.packed import renormalized
from jaxlm.ngram.sharding import placed
from jaxlm.text_model import TextModel, check_text_model


def pack(model: TextModel, bits: int = 8, *, valid: TextLike | None = None) -> TextModel:
    """Quantise a model's n-grams and pack their index, as `jaxlm convert` can.

    For a model of ids, use `ngram.pack`. This function runs on the host.

    Args:
        model: An n-gram model, or a model that contains some, such as a mixture. Each of those is
            packed and renormalized. Other parts, including skip-grams, stay as they are.
        bits: The size of each probability and back-off weight above the unigrams, from 2 to 16.
        valid: Held-out text to score before and after packing. It does not affect the model.

    Returns:
        The packed model with the same tokenizer. Its notes hold `valid_perplexity` and
        `valid_perplexity_before_packing` only if `valid` is given.

    Examples:
        >>> model = jaxlm.train_ngram("names.txt", unit="char", order=3)
        >>> jaxlm.pack(model, bits=6).model.bits
        6
    """
    check_text_model("pack", model)
    text = held_out_text(model, valid)
    whole = model.peek_model()
    if isinstance(whole, ngram.BackoffModel):
        packed: Any = ngram.pack(whole, bits)
    else:
        packed = placed(_with_packed_parts(whole, bits))
    notes = notes_without_perplexities(model)
    if text is not None:
        notes["valid_perplexity_before_packing"] = model.evaluate(text).perplexity
        notes["valid_perplexity"] = TextModel(packed, model.tokenizer).evaluate(text).perplexity
    return TextModel(packed, model.tokenizer, notes)


def _with_packed_parts(model: Any, bits: int) -> Any:
    # A skip-gram's n-grams predict only half of their alphabet, so they cannot be renormalized.
    parts, tree = jax.tree.flatten(model, lambda x: isinstance(x, ngram.BackoffModel | SkipGram))
    places = [n for n, part in enumerate(parts) if isinstance(part, ngram.BackoffModel)]
    if not places:
        raise InputError(
            f"A {type(model).__name__} cannot be packed; give an n-gram model or a mixture of some."
        )
    for n in places:
        parts[n] = renormalized(ngram.pack(parts[n], bits))
    return jax.tree.unflatten(tree, parts)
