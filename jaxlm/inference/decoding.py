"""What a decoder asks of a model at each step, as a pure function."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxlm.errors import InputError
from jaxlm.model import Model, scoring_width
from jaxlm.text.streams import PAD


def score_next(
    model: Model,
    hypotheses: Int[jax.typing.ArrayLike, "..."],
    lengths: Int[jax.typing.ArrayLike, "..."] | None = None,
    *,
    candidates: Int[jax.typing.ArrayLike, "..."] | None = None,
) -> Float[Array, "..."]:
    """The natural log-probability of every id after each hypothesis: `[*n, length] -> [*n, ids]`.

    A hypothesis is its first `lengths` ids, by default up to its last that is not `PAD`. With
    `candidates`, `[*n, k]` or `[k]`, only those are scored, and a count model does not pay for
    its vocabulary. An id that the model lacks scores minus infinity, and in a hypothesis starts
    the sentence anew.
    """
    ids, size = jnp.asarray(hypotheses, jnp.int32), model.alphabet.size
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

    tokens = jnp.atleast_1d(candidates)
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


def _broadcast(name: str, values: jax.typing.ArrayLike, shape: list[int]) -> Array:
    try:
        return jnp.broadcast_to(jnp.asarray(values, jnp.int32), shape)
    except (ValueError, TypeError):
        raise InputError(
            f"The {name} have the shape {jnp.shape(values)}; give {tuple(shape)}, or a shape that "
            "broadcasts to it."
        ) from None
