"""From logits to log-probabilities, all at once or in blocks of tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm.model import Ids, last_tokens
from jaxlm.neural.batches import Examples, examples, forget_earlier
from jaxlm.runtime import forks, tuning
from jaxlm.streams import PAD

# The exact softmax of a batch whose logits are too many to hold, a few tokens at a time.
#
# One pass over the vocabulary finds each example's normaliser. For the gradient, a second makes
# each block of logits again. Examples stay side by side throughout, so devices can share a batch.

# Narrower blocks make slow products.
_NARROWEST = 512


class Head(NamedTuple):
    """A model's last layer: the logits are `apply(features, columns)`, where `apply` is a `Partial`
    with no floats. Every leaf of `columns` has the vocabulary as its last axis.
    """

    apply: Callable[[Any, Any], Array]
    features: Any
    columns: Any


def block_width(examples: int, vocabulary: int) -> int:
    """How many tokens' logits are made at a time: all, unless they are too many."""
    if examples * vocabulary <= tuning.current().most_logits:
        return vocabulary
    width = tuning.current().working_set // (4 * examples * _NARROWEST) * _NARROWEST
    return min(max(width, _NARROWEST), vocabulary)


def scoring_batch(examples: int, vocabulary: int) -> int:
    """Without a gradient to add up, a batch with too many logits can simply be smaller."""
    if examples * vocabulary <= tuning.current().most_logits:
        return examples
    return max(tuning.current().most_logits // (4 * vocabulary), 1)


@jax.custom_jvp
def blocked_total_log_prob(head: Head, targets: Int[Array, "*n"]) -> Float[Array, ""]:
    """The sum of the log-probabilities of the real targets."""
    return _normalised(head, targets)[0]


@blocked_total_log_prob.defjvp
def _(primals: tuple[Head, Array], tangents: tuple[Head, Any]) -> tuple[Array, Array]:
    """The result is one number, so its gradient serves both modes of autodiff."""
    (head, targets), (change, _) = primals, tangents
    total, normalisers = _normalised(head, targets)
    width, starts = _blocks(head, targets)

    def add(slopes: tuple[Any, Any], start: Array) -> tuple[tuple[Any, Any], None]:
        logits, pull_back = jax.vjp(head.apply, head.features, _cut(head.columns, start, width))
        fresh, hits = _masks(head, targets, start, width)
        slope = hits - jnp.exp(logits - normalisers[..., None])
        features, columns = pull_back(jnp.where(fresh & (targets != PAD)[..., None], slope, 0))

        def paste(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part, start, axis=-1)

        return (optax.tree.add(slopes[0], features), jax.tree.map(paste, slopes[1], columns)), None

    # Backwards, so that the zeros where the last block overlaps its neighbour are written over.
    zeros = optax.tree.zeros_like((head.features, head.columns))
    slopes, _ = lax.scan(add, zeros, starts, reverse=True)
    terms = jax.tree.map(lambda x, y: jnp.sum(x * y), slopes, (change.features, change.columns))
    return total, optax.tree.sum(terms)


def _normalised(head: Head, targets: Array) -> tuple[Array, Array]:
    """The total, and the logsumexp of each example's logits."""
    width, starts = _blocks(head, targets)

    def block(start: Array) -> tuple[Array, Array]:
        logits = head.apply(head.features, _cut(head.columns, start, width))
        fresh, hits = _masks(head, targets, start, width)
        return jnp.sum(logits, -1, where=hits), jax.nn.logsumexp(logits, -1, where=fresh)

    chosen, parts = lax.map(block, starts)
    normalisers = jax.nn.logsumexp(parts, axis=0)
    return jnp.sum(chosen.sum(axis=0) - normalisers, where=targets != PAD), normalisers


def _blocks(head: Head, targets: Array) -> tuple[int, Array]:
    width = block_width(targets.size, _vocabulary(head))
    return width, jnp.arange(0, _vocabulary(head), width, dtype=jnp.int32)


def _cut(columns: Any, start: Array, width: int) -> Any:
    """A block that would pass the end is moved back, and overlaps the one before."""
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, width, axis=-1), columns)


def _masks(head: Head, targets: Array, start: Array, width: int) -> tuple[Array, Array]:
    """A block's tokens that no earlier one has, and among those each example's target."""
    tokens = jnp.minimum(start, _vocabulary(head) - width) + jnp.arange(width, dtype=jnp.int32)
    return tokens >= start, (tokens >= start) & (tokens == targets[..., None])


def _vocabulary(head: Head) -> int:
    return jax.tree.leaves(head.columns)[0].shape[-1]


# From the logits after a window of context to log-probabilities.


class Softmax:
    """The two queries of a model that has `logits`, a `context_size` and an `alphabet`."""

    @forks.checked
    @jax.jit
    def log_probs(self: Any, stream: Ids) -> Float[Array, " tokens"]:
        """The log-probability of each token of a stream, and 0 for padding."""
        contexts, targets = examples(self, stream)
        return target_log_probs(self.logits(contexts), targets)

    @forks.checked
    @jax.jit
    def next_log_probs(self: Any, context: Ids) -> Float[Array, " vocabulary"]:
        """The distribution of the token after `context`."""
        window = forget_earlier(last_tokens(context, self.context_size), self.alphabet.boundary)
        return jax.nn.log_softmax(self.logits(window))

    def _block_width(self: Any, examples: int) -> int:
        return block_width(examples, self.alphabet.size)


def total_log_prob(model: Any, batch: Examples, key: PRNGKeyArray | None) -> Float[Array, ""]:
    """The sum of the log-probabilities of the real targets. A key turns dropout on."""
    if logits_held(model, batch.targets.size) < model.alphabet.size:
        return blocked_total_log_prob(model._head(batch.contexts, key), batch.targets)
    return target_log_probs(model.logits(batch.contexts, key), batch.targets).sum()


def logits_held(model: Any, examples: int) -> int:
    """By `total_log_prob`, for each example. A user's own model gives its logits only whole."""
    return model._block_width(examples) if hasattr(model, "_head") else model.alphabet.size


@jax.custom_jvp
def target_log_probs(
    logits: Float[Array, "*n vocabulary"], targets: Int[Array, "*n"]
) -> Float[Array, "*n"]:
    chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1, mode="clip")[..., 0]
    return jnp.where(targets == PAD, 0, chosen - jax.nn.logsumexp(logits, axis=-1))


@target_log_probs.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    """The one-hot target less the softmax: one pass over the logits, where autodiff takes three."""
    logits, targets = primals
    softmax = jnp.exp(logits - jax.nn.logsumexp(logits, axis=-1)[..., None])
    slope = (targets[..., None] == jnp.arange(logits.shape[-1])) - softmax
    tangent = jnp.where(targets == PAD, 0, jnp.sum(slope * tangents[0], axis=-1))
    return target_log_probs(logits, targets), tangent
