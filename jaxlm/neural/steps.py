"""The training step: the losses, the updates, and the choice among them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm.errors import InputError
from jaxlm.model import Ids, Model, scoring_width
from jaxlm.neural import replicas
from jaxlm.neural.batches import ROUND, Examples, examples_at, in_batches
from jaxlm.neural.feedforward import FeedForward
from jaxlm.neural.loglinear import LogLinear
from jaxlm.neural.recipe import Recipe, make_optimizer
from jaxlm.neural.replicas import in_parallel
from jaxlm.neural.softmax import logits_held, scoring_batch, target_log_probs, total_log_prob
from jaxlm.runtime import devices, forks, tuning
from jaxlm.streams import PAD

# The pure pieces of training: the loss, one step, and many steps in one scan.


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


# Steps of a log-linear model that cost only the rows which the batch reads.
#
# On a mesh, only those rows' gradients cross between devices, and each device writes them all.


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


# The sampled softmax, which trains on a few of the vocabulary's logits (Jean et al. 2015, "On
# using very large target vocabulary for neural machine translation").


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


# Which step a model and a recipe call for, and what that step costs.

# The most losses that `train` keeps of one epoch.
HISTORY = 1 << 20
# However small, a step takes tens of microseconds, and a millisecond or so on many devices.
_STEPS_PER_CALL = 1 << 15
_SHARED_STEPS_PER_CALL = 1 << 10
# A weight that is fetched from memory for one token takes as long as this many in a matrix product.
_FETCH = 64
# Held for each token of a round: the token, its position, and a GPU's scratch space for shuffling.
_TOKEN_NUMBERS = 8


def choose_step(
    model: Trainable, counts: Array | None, recipe: Recipe, steps: int, mesh: Mesh | None = None
) -> Callable[..., Any]:
    """A function of the model, the optimiser's state, a batch and a key, like `step`.

    A sampled softmax needs the `counts` of the ids.
    """
    optimizer = make_optimizer(recipe, steps)
    if recipe.negatives and not isinstance(model, FeedForward):
        raise InputError("Only a feed-forward model can sample its softmax; leave out negatives.")
    if recipe.negatives and recipe.negatives < model.alphabet.size:
        assert counts is not None
        chances = inclusion(counts, int(recipe.negatives))
        sampled = partial(sampled_loss, chances=chances, negatives=int(recipe.negatives))
        return partial(descend, in_parallel(sampled, mesh), optimizer=optimizer)
    if _by_rows(model, recipe):
        extras = recipe.weight_decay is not None or recipe.clip_norm is not None
        whole = logits_held(model, int(recipe.batch_size)) == model.alphabet.size
        plain = recipe.optimizer == "sgd" and not extras and whole
        return partial(plain_step if plain else lazy_step, optimizer=optimizer, mesh=mesh)
    return partial(descend, in_parallel(loss, mesh), optimizer=optimizer)


def plan(
    model: Trainable, tokens: int, recipe: Recipe, made: bool = True, mesh: Mesh | None = None
) -> int:
    """Refuse a run that cannot fit in memory, and say how many steps one call should take.

    A model that is yet to be `made` is given as its shapes, and needs room too.
    """
    parameters, batch = count_parameters(model), min(recipe.batch_size, tokens)
    devices.require_memory(
        planned_bytes(model, tokens, recipe, mesh) + 4 * (not made) * parameters,
        f"training {parameters:,} parameters on batches of {batch:,}",
        "Use a smaller batch, vocabulary, context or model.",
    )
    work = _costs(model, recipe, int(batch))[2]
    # Between calls the host reports progress, sees a divergence, and hears Ctrl-C.
    most = _STEPS_PER_CALL if mesh is None else _SHARED_STEPS_PER_CALL
    return min(max(tuning.current().work_per_call // (work * batch), 1), most)


def planned_bytes(model: Trainable, tokens: int, recipe: Recipe, mesh: Mesh | None = None) -> int:
    """The peak of training on one device, beyond the model that the caller holds."""
    batch = min(recipe.batch_size, tokens)
    copies, width, _ = _costs(model, recipe, int(batch))
    history, held = recipe.epochs * min(tokens // batch, HISTORY), min(tokens, 2 * ROUND)
    share = -(-batch // (1 if mesh is None else mesh.size))
    numbers = (
        copies * count_parameters(model) + 3 * share * width + _TOKEN_NUMBERS * held + 2 * history
    )
    windows = min(min(tokens, ROUND) * model.context_size, tuning.current().working_set)
    return int(4 * (numbers + 2 * windows))


def _costs(model: Trainable, recipe: Recipe, batch: int) -> tuple[int, int, int]:
    """How many copies of the parameters a step holds, and an example's activations and work."""
    copies, width, work = 8, scoring_width(model), count_parameters(model)
    if spared := model.alphabet.size - logits_held(model, batch):
        width -= spared
    elif _by_rows(model, recipe):
        # The model in training, the best so far, and Adam's two moments.
        copies, read = 2 if recipe.optimizer == "sgd" else 4, model.context_size * width
        width, work = width + 2 * read, _FETCH * read
    return copies, width, work


def count_parameters(model: Trainable) -> int:
    return sum(map(np.size, jax.tree.leaves(model)))


def _by_rows(model: Trainable, recipe: Recipe) -> bool:
    """A caller's own optimiser may need the whole gradient, as L-BFGS does."""
    return isinstance(model, LogLinear) and not recipe.has_own_optimizer
