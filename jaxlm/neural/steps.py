"""The pure pieces of training: the loss, one step, and many steps in one scan."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm import forks, tuning
from jaxlm.model import Ids, Model
from jaxlm.neural import replicas
from jaxlm.neural.blocked import scoring_batch
from jaxlm.neural.softmax import target_log_probs, total_log_prob
from jaxlm.neural.windows import Examples, examples_at
from jaxlm.text.streams import PAD


@runtime_checkable
class Trainable(Model, Protocol):
    """A model whose leaves are all parameters, and which scores windows of context."""

    def logits(self, contexts: Array, key: Array | None = None) -> Array: ...


M = TypeVar("M", bound=Trainable)


@forks.checked
def loss(model: Trainable, batch: Examples, key: PRNGKeyArray | None = None) -> Float[Array, ""]:
    """The mean cross-entropy of the real targets, in nats. A key turns dropout on."""
    total = total_log_prob(model, batch, key)
    return -total / jnp.maximum(jnp.count_nonzero(batch.targets != PAD), 1)


def cross_entropy(
    logits: Float[Array, "*n vocabulary"], targets: Int[Array, "*n"]
) -> Float[Array, ""]:
    log_probs = target_log_probs(logits, targets)
    return -log_probs.sum() / jnp.maximum(jnp.count_nonzero(targets != PAD), 1)


@forks.checked
def step(
    model: M,
    state: Any,
    batch: Examples,
    key: PRNGKeyArray | None,
    optimizer: optax.GradientTransformation,
) -> tuple[M, Any, Float[Array, ""]]:
    """One update. Returns the new model, the optimiser's new state, and the loss before it.

    The first state is `optimizer.init(model)`.
    """
    return descend(loss, model, state, batch, key, optimizer)


def descend(
    loss: Callable[..., Array],
    model: M,
    state: Any,
    batch: Examples,
    key: PRNGKeyArray | None,
    optimizer: optax.GradientTransformation,
) -> tuple[M, Any, Float[Array, ""]]:
    """`step`, down any function that is called as `loss` is."""

    def objective(model: M) -> Array:
        return loss(model, batch, key)

    value, grads = jax.value_and_grad(objective)(model)
    updates, state = optax.with_extra_args_support(optimizer).update(
        grads, state, model, value=value, grad=grads, value_fn=objective
    )
    return optax.apply_updates(model, updates), state, value


def scan_steps(
    model: M,
    state: Any,
    stream: Ids,
    positions: Int[Array, "steps batch"],
    keys: Array,
    step: Callable[[M, Any, Examples, Array], tuple[M, Any, Array]],
) -> tuple[M, Any, Float[Array, " steps"]]:
    """One step for each row of positions in the stream."""
    # One gather for all the steps is faster than a small one in each, where it fits.
    early = positions.size * model.context_size <= tuning.current().working_set
    gather = partial(examples_at, model, stream)

    def body(carry: tuple[M, Any], inputs: tuple[Any, Array]) -> tuple[tuple[M, Any], Array]:
        batch, key = inputs
        model, state, value = step(*carry, batch if early else gather(batch), key)
        return (model, state), value

    inputs = gather(positions) if early else positions, keys
    (model, state), losses = jax.lax.scan(body, (model, state), inputs)
    return model, state, losses


def stream_loss(
    model: Trainable, stream: Ids, batch_size: int, mesh: Mesh | None = None
) -> Float[Array, ""]:
    """The mean cross-entropy of a stream, holding at most one batch of logits."""
    stream = jnp.asarray(stream)

    def total(positions: Array) -> Array:
        contexts, targets = examples_at(model, stream, replicas.split(positions, mesh))
        return target_log_probs(model.logits(contexts), targets).sum()

    batch_size = scoring_batch(int(batch_size), model.alphabet.size)
    totals = jax.lax.map(total, in_batches(jnp.arange(len(stream)), batch_size))
    return -totals.sum() / jnp.count_nonzero(stream != PAD)


def in_batches(positions: Int[Array, " tokens"], batch_size: int) -> Int[Array, "steps batch"]:
    """Rows of `batch_size` positions. Positions outside the stream fill the last."""
    size = min(batch_size, len(positions))
    return jnp.pad(positions, (0, -len(positions) % size), constant_values=-1).reshape(-1, size)
