"""What a back-off model says about a token that follows none of its contexts."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxlm.model import Ids
from jaxlm.ngram.index import MISSING, context_rows, take
from jaxlm.ngram.model import BackoffModel


def log_backoff(model: BackoffModel, context: Ids) -> Float[Array, ""]:
    """The log back-off weight of the whole path from `context` down to the unigrams."""
    rows = context_rows(model._indexes, context, model.alphabet.boundary)
    weights = (
        jnp.where(row == MISSING, 0, take(table, row))
        for table, row in zip(model._log_backoffs, rows, strict=True)
    )
    return sum(weights, jnp.zeros((), jnp.float32))


@jax.jit
def rarest_unigram(model: BackoffModel) -> Float[Array, ""]:
    """The lowest finite log-probability of a unigram other than `<unk>`."""
    ids = jnp.arange(model.alphabet.size, dtype=jnp.int32)
    log_probs = take(model._log_probs[0], ids)
    known = (ids != model.alphabet.unknown) & (log_probs > -jnp.inf)
    return jnp.min(log_probs, where=known, initial=0)


@jax.jit
def has_counted_unknown(model: BackoffModel) -> Bool[Array, ""]:
    """Whether `<unk>` starts a bigram, or is likelier than the rarest of the other unigrams."""
    unknown = jnp.int32(model.alphabet.unknown)
    counted = take(model._log_probs[0], unknown) > rarest_unigram(model)
    return counted | (model._indexes[0].span(unknown)[1] > 0) if model.order > 1 else counted
