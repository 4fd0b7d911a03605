"""What a back-off model says about a token that follows none of its contexts."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxlm.model import Ids
from jaxlm.ngram.index import context_rows, take
from jaxlm.ngram.model import BackoffModel, _weight


def log_backoff(model: BackoffModel, context: Ids) -> Float[Array, ""]:
    """The log back-off weight of the whole path from `context` down to the unigrams."""
    rows = context_rows(model._indexes, context, model.alphabet.boundary)
    weights = map(_weight, model._log_backoffs, rows)
    return sum(weights, jnp.zeros((), jnp.float32))


@jax.jit
def rarest_unigram(model: BackoffModel, besides: int | Array) -> Float[Array, ""]:
    """The lowest finite log-probability of a unigram other than `besides`."""
    ids = jnp.arange(model.alphabet.size, dtype=jnp.int32)
    log_probs = take(model._log_probs[0], ids)
    known = (ids != besides) & (log_probs > -jnp.inf)
    return jnp.min(log_probs, where=known, initial=0)


@jax.jit
def has_counted(model: BackoffModel, token: int | Array) -> Bool[Array, ""]:
    """Whether a token starts a bigram, or is likelier than the rarest of the other unigrams."""
    token = jnp.int32(token)
    counted = take(model._log_probs[0], token) > rarest_unigram(model, token)
    return counted | (model._indexes[0].span(token)[1] > 0) if model.order > 1 else counted
