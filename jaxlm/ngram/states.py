"""Score one token at a time, from a state that saves a decoder from looking up its context.

A state holds the row of the last token, the row of the last two tokens, and so on. Finding those
rows from the ids takes a number of look-ups that is quadratic in the order. Scoring a token takes
one look-up for each order, and the rows that it finds are the next state.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxlm.errors import InputError
from jaxlm.model import Integers, Model, as_integers
from jaxlm.ngram.columns import MISSING, take
from jaxlm.ngram.model import BackoffModel
from jaxlm.runtime import forks, tuning


@forks.checked
def start_state(model: Model) -> Int[Array, " context"]:
    """Make the state at the start of a sentence, for `score_step`. This function is pure.

    Args:
        model: A `BackoffModel`, which may be packed.

    Returns:
        An int32 array of shape `[order - 1]`, whose values have a meaning only for this model.
    """
    _check_ngram(model)
    first = jnp.arange(model.context_size) == 0
    return jnp.where(first, jnp.int32(model.alphabet.boundary), MISSING)


@forks.checked
def score_step(
    model: Model, state: Integers, tokens: Integers
) -> tuple[Float[Array, "..."], Int[Array, "..."]]:
    """Score one token after each state of a batch, as KenLM's `BaseScore` does.

    This function is pure. Its cost is linear in the order, and does not depend on the size of the
    vocabulary. The boundary ends a sentence and starts the next. An id outside the model's
    alphabet, such as `PAD`, scores minus infinity and also starts a sentence.

    Args:
        model: A `BackoffModel`, which may be packed.
        state: States of shape `[*batch, order - 1]`, from `start_state` or from this function.
        tokens: Ids of shape `[*batch]`. The two batch shapes are broadcast together.

    Returns:
        The natural log-probabilities, of shape `[*batch]`, and the states after the tokens.

    Examples:
        >>> model = ngram.estimate(ngram.count([1, 2, 1, 0], jaxlm.Alphabet(3), 2), ngram.MLE())
        >>> _, state = ngram.score_step(model, ngram.start_state(model), 1)
        >>> jnp.exp(ngram.score_step(model, state, [0, 1, 2])[0]).round(3).tolist()
        [0.5, 0.0, 0.5]
    """
    _check_ngram(model)
    rows, ids = as_integers("state", state), as_integers("tokens", tokens)
    if rows.shape[-1:] != (model.context_size,):
        raise InputError(
            f"`state` has the shape {rows.shape}, but this model's states have "
            f"{model.context_size} numbers on the last axis; begin with `start_state(model)`."
        )
    try:
        batch = jnp.broadcast_shapes(rows.shape[:-1], ids.shape)
    except ValueError:
        raise InputError(
            f"`tokens` has the shape {ids.shape}; give {rows.shape[:-1]}, or a shape that "
            "broadcasts with it."
        ) from None
    return _step(model, rows, jnp.broadcast_to(ids, batch))


@jax.jit
def _step(model: BackoffModel, state: Array, tokens: Array) -> tuple[Array, Array]:
    shape, ids = (*tokens.shape, model.context_size), tokens.ravel()
    contexts = [row.ravel() for row in jnp.unstack(jnp.broadcast_to(state, shape), axis=-1)]
    with tuning.fusing():
        rows = [index.find(row, ids) for index, row in zip(model.indexes, contexts, strict=True)]

    score = take(model.stored_log_probs[0], ids)
    for n, (context, row) in enumerate(zip(contexts, rows, strict=True)):
        backoff = jnp.where(context == MISSING, 0, take(model.log_backoffs[n], context))
        stored = take(model.stored_log_probs[n + 1], row)
        score = jnp.where(row == MISSING, score + backoff, stored)
    score = model.divide_by_totals(score, contexts)

    known = (ids >= 0) & (ids < model.alphabet.size)
    continues = known & (ids != model.alphabet.boundary)
    after = jnp.where(continues[:, None], jnp.stack([ids, *rows], -1)[:, :-1], start_state(model))
    return jnp.where(known, score, -jnp.inf).reshape(tokens.shape), after.reshape(shape)


def _check_ngram(model: object) -> None:
    if not isinstance(model, BackoffModel):
        raise InputError(
            f"Only an n-gram model has states, not a {type(model).__name__}. Give the `.model` of "
            "a `TextModel`, or call `jaxlm.score_next`, which takes any model."
        )
