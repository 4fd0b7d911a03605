"""Draw sentences from a model, many at a time."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm import devices
from jaxlm.errors import check_integer, check_interval
from jaxlm.inference.scoring import context_window
from jaxlm.model import Ids, Model, is_traced, last_tokens, scoring_width, signature
from jaxlm.text.streams import PAD

# Within this factor of 1, float32 can divide by a temperature.
_HOTTEST = 1e20


def sample(
    model: Model,
    key: PRNGKeyArray,
    count: int = 1,
    *,
    prompt: Any = (),
    max_length: int = 200,
    temperature: float | Array = 1.0,
    top_k: int | None = None,
    top_p: float | Array | None = None,
) -> Int[Array, "count max_length"]:
    """`count` continuations of the ids in `prompt`, one a row, padded after the boundary.

    The distribution is tempered, cut to its `top_k` likeliest tokens, then cut to the fewest that
    hold `top_p` of what is left (Holtzman et al. 2020). A temperature of 0 takes the likeliest
    token. A row depends on the key and its own number, not on `count`.
    """
    check_integer("The number of samples", count, 1)
    check_integer("The maximum length", max_length, 1)
    if top_k is not None:
        check_integer("Top-k", top_k, 1)
        top_k = min(top_k, model.alphabet.size)
    if not is_traced(temperature):
        check_interval("The temperature", float(temperature), 0, math.inf, "[)")
        top_k = 1 if temperature == 0 else top_k
        temperature = min(float(temperature), _HOTTEST)
    if top_p is not None and not is_traced(top_p):
        check_interval("Top-p", float(top_p), 0, 1, "(]")
        top_p = None if top_p == 1 else top_p
    work = f"sampling {count:,} sentences of up to {max_length:,} tokens"
    devices.require_memory(16 * count * max_length, work, "Ask for fewer, or shorter ones.")

    if is_traced(prompt):
        context: Any = last_tokens(prompt, model.context_size)
    else:
        context = context_window(model, prompt)
    width = max(scoring_width(model), model.alphabet.size)
    lanes = min(count, max(devices.working_set() // width, 1))
    rows = [
        _sentences(
            signature(model),
            model,
            key,
            first,
            context,
            temperature,
            top_p,
            top_k,
            lanes,
            max_length,
        )
        for first in range(0, count, lanes)
    ]
    return jnp.concatenate(rows)[:count]


@jax.jit(static_argnames=("_signature", "top_k", "lanes", "max_length"))
def _sentences(
    _signature: int,
    model: Model,
    key: Array,
    first: int | Array,
    context: Ids,
    temperature: float | Array,
    top_p: float | Array | None,
    top_k: int | None,
    lanes: int,
    max_length: int,
) -> Int[Array, "lanes max_length"]:
    """Sentences `first` to `first + lanes`, drawn in step until all have ended."""
    keys = jax.vmap(partial(jax.random.fold_in, key))(first + jnp.arange(lanes))
    temperature = jnp.clip(temperature, 1 / _HOTTEST, _HOTTEST)

    def draw(key: Array, context: Array, position: Array) -> Array:
        log_probs = model.next_log_probs(context)
        logits = _truncate((log_probs - log_probs.max()) / temperature, top_k, top_p)
        return _categorical(jax.random.fold_in(key, position), logits)

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        position, running, contexts, tokens = carry
        drawn = jax.vmap(draw, (0, 0, None))(keys, contexts, position)
        tokens = tokens.at[position].set(jnp.where(running, drawn, PAD))
        contexts = jnp.concatenate([contexts, drawn[:, None]], axis=1)[:, 1:]
        return position + 1, running & (drawn != model.alphabet.boundary), contexts, tokens

    start: tuple[Array, ...] = (
        jnp.int32(0),
        jnp.ones(lanes, bool),
        jnp.broadcast_to(context, (lanes, model.context_size)),
        jnp.full((max_length, lanes), PAD, jnp.int32),
    )
    return jax.lax.while_loop(lambda c: (c[0] < max_length) & c[1].any(), advance, start)[-1].T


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
