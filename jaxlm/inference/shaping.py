"""Draw from any model by building its distribution, which can then be tempered and cut."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm.model import Ids

# Within this factor of 1, float32 can divide by a temperature.
HOTTEST = 1e20


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ShapedSampler:
    """A `Sampler` whose state is the window of context, and whose attempts never fail."""

    model: Any
    temperature: Any
    top_p: Any
    top_k: int | None = field(metadata={"static": True})

    def start(self, context: Ids) -> Int[Array, " tokens"]:
        return jnp.asarray(context)

    def attempt(
        self, key: PRNGKeyArray, context: Int[Array, " size"]
    ) -> tuple[Int[Array, ""], Int[Array, " size"]]:
        log_probs = self.model.next_log_probs(context)
        logits = (log_probs - log_probs.max()) / jnp.clip(self.temperature, 1 / HOTTEST, HOTTEST)
        token = _categorical(key, _truncate(logits, self.top_k, self.top_p))
        return token, jnp.append(context, token)[1:]


def _categorical(key: Array, logits: Float[Array, " vocabulary"]) -> Int[Array, ""]:
    """Draw a group of tokens, then one of it: 2 sqrt(V) random numbers, where one stage needs V.

    The largest logit must be 0.
    """
    side = math.isqrt(len(logits) - 1) + 1
    groups = jnp.pad(logits, (0, -len(logits) % side), constant_values=-jnp.inf).reshape(-1, side)
    group_key, token_key = jax.random.split(key)
    group = jax.random.categorical(group_key, jnp.log(jnp.exp(groups).sum(axis=1)))
    return (group * side + jax.random.categorical(token_key, groups[group])).astype(jnp.int32)


def _truncate(
    logits: Float[Array, " vocabulary"], top_k: int | None, top_p: float | Array | None
) -> Float[Array, " vocabulary"]:
    """Rule out all but the likeliest tokens. Among equals, the lower id stays."""
    if top_k is None and top_p is None:
        return logits
    ranked = jnp.sort(logits)[::-1] if top_k is None else jax.lax.top_k(logits, top_k)[0]
    kept: Any = len(ranked)
    if top_p is not None:
        kept = 1 + jnp.count_nonzero(jnp.cumsum(jax.nn.softmax(ranked))[:-1] < top_p)
    above, tied = logits > ranked[kept - 1], logits == ranked[kept - 1]
    return jnp.where(above | (tied & (above.sum() + jnp.cumsum(tied) <= kept)), logits, -jnp.inf)
