"""The sampled softmax, which trains on a few of the vocabulary's logits (Jean et al. 2015, "On
using very large target vocabulary for neural machine translation").
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm.neural.feedforward import FeedForward
from jaxlm.neural.windows import Examples
from jaxlm.text.streams import PAD


def inclusion(counts: Float[Array, " vocabulary"], negatives: int) -> Float[Array, " vocabulary"]:
    """Each token's chance to be drawn: min(1, c · weight), with the c that sums to `negatives`.

    A weight is count^0.75 plus an eighth of the mean, so that unseen tokens are pushed down too.
    """
    weights = counts**0.75
    weights += weights.mean() / 8
    # If the k heaviest are certain, the others share what is left; the right k gives the most.
    rest = jnp.cumsum(jnp.sort(weights))[::-1]
    return jnp.minimum(weights * jnp.max((negatives - jnp.arange(len(counts))) / rest), 1)


def draw(
    key: PRNGKeyArray, chances: Float[Array, " vocabulary"], negatives: int
) -> Int[Array, " negatives"]:
    """Distinct tokens, each with its chance: a comb laid at random over the running sum."""
    teeth = jax.random.uniform(key) + jnp.arange(negatives)
    return jnp.searchsorted(jnp.cumsum(chances)[:-1], teeth, side="right")


def sampled_loss(
    model: FeedForward,
    batch: Examples,
    key: PRNGKeyArray,
    chances: Float[Array, " vocabulary"],
    negatives: int,
) -> Float[Array, ""]:
    """An estimate of `loss`, in which each target competes with one set of drawn tokens.

    The gradient is that of a softmax over the target and the set, each logit less the log of its
    chance. The value leaves the target's logit alone, and so estimates the whole softmax.
    """
    draw_key, dropout_key = jax.random.split(key)
    drawn, targets = draw(draw_key, chances, negatives), batch.targets
    x, weights, bias = model._factors(batch.contexts, dropout_key)
    own = jnp.sum(x * weights[targets], axis=-1) + bias[targets]
    others = x @ weights[drawn].T.astype(x.dtype) + (bias - jnp.log(chances))[drawn]
    others = jnp.where(drawn == targets[..., None], jnp.finfo(jnp.float32).min, others)
    odds = jax.nn.logsumexp(others, axis=-1) - own
    corrected = jax.nn.softplus(odds + jnp.log(chances[targets]))
    losses = corrected + jax.lax.stop_gradient(jax.nn.softplus(odds) - corrected)
    return jnp.sum(losses, where=targets != PAD) / jnp.maximum(jnp.sum(targets != PAD), 1)
