"""The fixed windows of context that neural models read."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxlm import forks
from jaxlm.model import Ids, Model
from jaxlm.text.streams import PAD


class Examples(NamedTuple):
    """Tokens to predict, each with its window of context. A `PAD` target counts for nothing."""

    contexts: Int[Array, "*examples size"]
    targets: Int[Array, "*examples"]


@forks.checked
def examples(model: Model, ids: Int[jax.typing.ArrayLike, "*rows tokens"]) -> Examples:
    """One example for each token of a stream, or of a padded batch of sentences."""

    def of_stream(stream: Array) -> Examples:
        return examples_at(model, stream, jnp.arange(len(stream)))

    return Examples(*jnp.vectorize(of_stream, signature="(n)->(n,c),(n)")(jnp.asarray(ids)))


def examples_at(model: Model, stream: Ids, positions: Int[Array, "*examples"]) -> Examples:
    """The examples at some positions of a stream. Outside the stream there is only padding."""
    places = positions[..., None] + jnp.arange(-model.context_size, 1)
    stream = jnp.asarray(stream, jnp.int32)
    tokens = stream.at[places].get(mode="fill", fill_value=PAD, wrap_negative_indices=False)
    return Examples(forget_earlier(tokens[..., :-1], model.alphabet.boundary), tokens[..., -1])


def forget_earlier(windows: Int[Array, "*n size"], boundary: int) -> Int[Array, "*n size"]:
    """Fill each window with the boundary, up to its last boundary or padding."""
    places = jnp.arange(windows.shape[-1])
    stops = jnp.where((windows == boundary) | (windows == PAD), places, -1)
    return jnp.where(places <= stops.max(axis=-1, keepdims=True), boundary, windows)
