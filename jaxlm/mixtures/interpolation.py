"""Linear interpolation of any models (Jelinek and Mercer 1980)."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlm.model import Ids, Model, scoring_width
from jaxlm.ngram.estimation import safe_log
from jaxlm.text.streams import PAD, Alphabet


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Mixture:
    """`P(w|h) = sum(weights[i] P_i(w|h)) / sum(weights)`, for models of one alphabet.

    `mix` makes one, checks it and fits its weights.
    """

    models: tuple[Model, ...]
    weights: Float[Array, " models"]

    @property
    def alphabet(self) -> Alphabet:
        return self.models[0].alphabet

    @property
    def context_size(self) -> int:
        return max(model.context_size for model in self.models)

    @property
    def scoring_width(self) -> int:
        return sum(map(scoring_width, self.models))

    def log_probs(self, stream: Ids) -> Float[Array, " tokens"]:
        """The log-probability of each token of a stream, and 0 for padding."""
        mixed = _weighted(self.weights, [model.log_probs(stream) for model in self.models])
        return jnp.where(jnp.asarray(stream) == PAD, 0, mixed)

    def next_log_probs(self, context: Ids) -> Float[Array, " vocabulary"]:
        """The distribution of the token after `context`."""
        return _weighted(self.weights, [model.next_log_probs(context) for model in self.models])

    def _scored_by(self, score: Callable[[Model], np.ndarray]) -> Float[np.ndarray, " tokens"]:
        """Each model in blocks of its own. A network's small ones would be mostly the context
        that a cache needs.
        """
        weights, total = np.asarray(self.weights), np.float32(-np.inf)
        for model, weight in zip(self.models, weights / weights.sum(), strict=True):
            if weight > 0:
                total = np.logaddexp(total, np.log(weight) + score(model))
        return np.asarray(total, np.float32)


@jax.jit
def _weighted(weights: Array, parts: list[Array]) -> Array:
    """Unlike logsumexp, this has a gradient at a weight of 0 and at a probability of 0."""
    weights, log_probs = jnp.asarray(weights, jnp.float32), jnp.stack(parts, axis=-1)
    largest = jnp.max(log_probs, axis=-1, where=weights > 0, initial=-1e30)
    shift = jax.lax.stop_gradient(largest)
    scaled = jnp.exp(jnp.minimum(log_probs - shift[:, None], 80))
    return shift + safe_log(jnp.sum(weights * scaled, axis=-1) / weights.sum())
