"""From the logits after a window of context to log-probabilities."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm import forks
from jaxlm.model import Ids, last_tokens
from jaxlm.neural import blocked
from jaxlm.neural.windows import Examples, examples, forget_earlier
from jaxlm.text.streams import PAD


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
        return blocked.block_width(examples, self.alphabet.size)


def total_log_prob(model: Any, batch: Examples, key: PRNGKeyArray | None) -> Float[Array, ""]:
    """The sum of the log-probabilities of the real targets. A key turns dropout on."""
    if logits_held(model, batch.targets.size) < model.alphabet.size:
        return blocked.total_log_prob(model._head(batch.contexts, key), batch.targets)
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
