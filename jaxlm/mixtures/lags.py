"""Look back along a stream."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


def ages(stops: Bool[Array, " tokens"]) -> Int[Array, " tokens"]:
    """How many tokens lie between each position and the last stop before it."""
    places = jnp.arange(len(stops), dtype=jnp.int32)
    starts = jax.lax.cummax(jnp.where(stops, places + 1, 0))
    return places - lagged(starts, 1, 0)


def lagged(values: Int[Array, " tokens"], distance: int, first: int) -> Int[Array, " tokens"]:
    """The value that many places back, or `first` if there is none."""
    return jnp.pad(values, (distance, 0), constant_values=first)[: len(values)]
