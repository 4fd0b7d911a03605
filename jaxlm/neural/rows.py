"""Steps of a log-linear model that cost only the rows which the batch reads.

On a mesh, only those rows' gradients cross between devices, and each device writes them all.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from jaxlm.neural import replicas
from jaxlm.neural.loglinear import LogLinear
from jaxlm.neural.steps import cross_entropy, descend, loss
from jaxlm.neural.windows import Examples
from jaxlm.text.streams import PAD


def lazy_step(
    model: LogLinear,
    state: Any,
    batch: Examples,
    key: PRNGKeyArray | None,
    optimizer: optax.GradientTransformation,
    mesh: Mesh | None = None,
) -> tuple[LogLinear, Any, Float[Array, ""]]:
    """`step` on the small model that the batch's rows make, with their share of the state.

    The other rows wait: they neither decay nor coast on their momentum.
    """
    size, batch = model.alphabet.size, replicas.whole(batch, mesh)
    distinct = partial(
        jnp.unique, size=min(len(batch.targets), size), fill_value=size, return_inverse=True
    )
    # Padding reads as the id past the end, and what is written there is dropped.
    contexts = jnp.where(batch.targets[:, None] == PAD, size, batch.contexts)
    tokens, renumbered = jax.vmap(distinct, in_axes=1, out_axes=(0, 1))(contexts)
    rows = jnp.arange(model.context_size)[:, None], tokens

    def read(whole: Array) -> Array:
        return whole.at[rows].get(mode="clip") if whole.ndim == 3 else whole

    def write(whole: Array, part: Array) -> Array:
        return whole.at[rows].set(part, mode="drop") if whole.ndim == 3 else part

    part, part_state = replicas.whole(jax.tree.map(read, (model, state)), mesh)
    batch = batch._replace(contexts=replicas.whole(renumbered, mesh))
    after = descend(replicas.in_parallel(loss, mesh), part, part_state, batch, key, optimizer)
    part, part_state, value = replicas.whole(after, mesh)
    model, state = jax.tree.map(write, (model, state), (part, part_state))
    return model, state, value


def plain_step(
    model: LogLinear,
    state: Any,
    batch: Examples,
    key: PRNGKeyArray | None,
    optimizer: optax.GradientTransformation,
    mesh: Mesh | None = None,
) -> tuple[LogLinear, Any, Float[Array, ""]]:
    """`step` for an optimiser that only scales the gradient, so that updates add up.

    Each row that an example reads has the gradient of its logits, and gets it without a copy.
    """
    contexts, targets = replicas.split(batch, mesh)
    value, slopes = jax.value_and_grad(cross_entropy)(model.logits(contexts), targets)
    slopes, batch = replicas.whole((slopes, batch), mesh)
    updates, state = optimizer.update(slopes, state)
    weights = model.weights
    for place, tokens in enumerate(batch.contexts.T):
        weights = weights.at[place, tokens].add(updates)
    return replace(model, weights=weights, bias=model.bias + jnp.sum(updates, 0)), state, value
