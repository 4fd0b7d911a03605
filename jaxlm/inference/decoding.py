"""What a decoder asks of a model at each step, as a pure function."""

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
    """The natural log-probability of every id after each hypothesis: `[*n, length] -> [*n, ids]`.

    A hypothesis is its first `lengths` ids, by default up to its last that is not `PAD`. With
    `candidates`, `[*n, k]` or `[k]`, only those are scored, and a count model does not pay for
    its vocabulary. An id that the model lacks scores minus infinity, and in a hypothesis starts
    the sentence anew.
    """
    check_model(model)
    ids, size = _integers("hypotheses", hypotheses), model.alphabet.size
    if ids.ndim == 0:
        raise InputError("The hypotheses are one number; give an array with the ids last.")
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
    return jnp.where(known, _score_some(model, windows, jnp.where(known, tokens, 0)), -jnp.inf)


def _score_some(model: Model, windows: Array, tokens: Array) -> Array:
    """As one stream of whole windows, or from the distribution if that is less work."""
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
        raise InputError(f"The {name} are not an array of integers; give one, padded with PAD.")
    return array.astype(jnp.int32)


def _broadcast(name: str, values: Integers, shape: list[int]) -> Array:
    array = _integers(name, values)
    try:
        return jnp.broadcast_to(array, shape)
    except (ValueError, TypeError):
        raise InputError(
            f"The {name} have the shape {array.shape}; give {tuple(shape)}, or a shape that "
            "broadcasts to it."
        ) from None
