"""Score the next token of many hypotheses at once, as beam search and shallow fusion need."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxlm.errors import InputError
from jaxlm.model import Model, check_model, scoring_width
from jaxlm.runtime import forks
from jaxlm.streams import PAD

Integers = jax.typing.ArrayLike | Sequence[Any]


@forks.checked
def score_next(
    model: Model,
    hypotheses: Integers,
    lengths: Integers | None = None,
    *,
    candidates: Integers | None = None,
) -> Float[Array, "..."]:
    """Score the tokens that could follow each hypothesis in a batch. This function is pure.

    An id outside the model's alphabet scores minus infinity as a candidate, and starts a new
    sentence inside a hypothesis.

    Args:
        model: Any model.
        hypotheses: Ids of shape `[*batch, length]`.
        lengths: The number of ids in each hypothesis, broadcastable to `[*batch]`. By default a
            hypothesis ends at its last id that is not `PAD`.
        candidates: The only ids to score, of shape `[*batch, k]` or `[k]`. The cost for an n-gram
            model then does not depend on the size of its vocabulary.

    Returns:
        Natural log-probabilities of shape `[*batch, alphabet.size]`, or `[*batch, k]`.

    Examples:
        >>> model = mixtures.cache(jaxlm.Alphabet(4), 2)
        >>> jax.jit(jaxlm.score_next)(model, jnp.zeros((8, 5), int), candidates=[1, 2]).shape
        (8, 2)
    """
    check_model(model)
    ids, size = _integers("hypotheses", hypotheses), model.alphabet.size
    if ids.ndim == 0:
        raise InputError("`hypotheses` is a scalar; give an array with the ids on its last axis.")
    *batch, width = ids.shape
    if lengths is None:
        lengths = jnp.max(jnp.where(ids != PAD, jnp.arange(width) + 1, 0), axis=-1, initial=0)
    ends = _broadcast("lengths", lengths, batch)[..., None]
    places = jnp.minimum(ends, width) + jnp.arange(-model.context_size, 0)
    padded = jnp.pad(ids, [(0, 0)] * len(batch) + [(1, 0)], constant_values=PAD)
    windows = jnp.take_along_axis(padded, jnp.maximum(places + 1, 0), axis=-1)
    windows = jnp.where((windows >= 0) & (windows < size), windows, PAD)
    if candidates is None:
        query = model.next_log_probs
        for _ in batch:
            query = jax.vmap(query)
        return query(windows)

    tokens = jnp.atleast_1d(_integers("candidates", candidates))
    tokens = _broadcast("candidates", tokens, [*batch, tokens.shape[-1]])
    known = (tokens >= 0) & (tokens < size)
    return jnp.where(
        known, _score_candidates(model, windows, jnp.where(known, tokens, 0)), -jnp.inf
    )


def _score_candidates(model: Model, windows: Array, tokens: Array) -> Array:
    """Score the candidates as one stream of n-grams, or from the distribution if that is faster."""
    size = model.context_size
    if tokens.shape[-1] * (size + 1) * scoring_width(model) > 64 * model.alphabet.size:
        return jnp.take_along_axis(score_next(model, windows, size), tokens, axis=-1)
    contexts = jnp.broadcast_to(windows[..., None, :], (*tokens.shape, size))
    grams = jnp.concatenate([contexts, tokens[..., None]], axis=-1)
    return model.log_probs(grams.ravel()).reshape(grams.shape)[..., -1]


def _integers(name: str, values: Integers) -> Array:
    try:
        array = jnp.asarray(values)
    except (ValueError, TypeError):
        array = None
    if array is None or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"`{name}` is not an array of integers; give one, padded with PAD.")
    return array.astype(jnp.int32)


def _broadcast(name: str, values: Integers, shape: list[int]) -> Array:
    array = _integers(name, values)
    try:
        return jnp.broadcast_to(array, shape)
    except (ValueError, TypeError):
        raise InputError(
            f"`{name}` has the shape {array.shape}; give {tuple(shape)}, or a shape that "
            "broadcasts to it."
        ) from None
