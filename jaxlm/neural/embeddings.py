"""What a model's embeddings say about its tokens."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm import forks
from jaxlm.errors import InputError, check_integer
from jaxlm.model import Model, is_traced
from jaxlm.neural.feedforward import FeedForward


@forks.checked
def neighbours(
    model: Model, token: jax.typing.ArrayLike, *, top: int = 10
) -> tuple[Int[Array, " top"], Float[Array, " top"]]:
    """The ids of the `top` other tokens whose embeddings are nearest to that of the id `token`,
    and their cosines, nearest first. It is pure, so `vmap` runs over tokens.
    """
    if not isinstance(model, FeedForward):
        raise InputError(f"A {type(model).__name__} has no embeddings; give a feed-forward model.")
    check_integer("The number of neighbours", top, 1)
    if not is_traced(token):
        check_integer("The token's id", np.asarray(token)[()], 0, model.alphabet.size - 1)
    return _nearest(model.params["embedding"], jnp.asarray(token), int(top))


@jax.jit(static_argnums=2)
def _nearest(table: Array, token: Array, top: int) -> tuple[Array, Array]:
    lengths = jnp.linalg.norm(table, axis=-1, keepdims=True)
    directions = table / jnp.where(lengths > 0, lengths, 1)
    cosines = jnp.clip(jnp.sum(directions * directions[token], axis=-1), -1, 1)
    cosines, ids = jax.lax.top_k(cosines.at[token].set(-jnp.inf), min(top, len(table) - 1))
    return ids, cosines
