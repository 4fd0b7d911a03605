"""One training step: the optimizer, the gradient update, and what the step costs.

On a mesh, every device holds the whole model and takes a shard of each batch, and XLA adds up the
gradients. The losses are in `softmax` and `dense`.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from jaxlm.errors import InputError
from jaxlm.model import count_parameters, scoring_width
from jaxlm.neural import softmax
from jaxlm.neural.batches import ROUND_TOKENS, Examples, Rounds, examples_at
from jaxlm.neural.dense import dense_loss
from jaxlm.neural.feedforward import FeedForward, with_byte_dropout
from jaxlm.neural.freezing import Frozen, combine, parameters, partition
from jaxlm.neural.loglinear import LogLinear
from jaxlm.neural.recipe import Recipe
from jaxlm.neural.softmax import Trainable
from jaxlm.neural.sparse import sparse_sgd_step, sparse_step
from jaxlm.runtime import devices, forks, meshes, tuning

M = TypeVar("M", bound=Trainable)
Optimizer: TypeAlias = optax.GradientTransformation
_Options: TypeAlias = tuple[tuple[str, str], ...]

# The largest number of losses that `train` records for one epoch.
MAX_HISTORY = 1 << 20
# Even a tiny step takes tens of microseconds on one device, and about a millisecond on a mesh.
_MAX_STEPS_PER_CALL, _MAX_STEPS_PER_CALL_ON_MESH = 1 << 15, 1 << 10
# Fetching a weight from memory for one token takes as long as using this many in a matrix product.
_FETCH_COST = 64
# For each token of a round, a device holds the id, its position and scratch space for shuffling.
_NUMBERS_PER_TOKEN = 8

_jit_steps = partial(jax.jit, static_argnames=("size", "mesh"), donate_argnums=(0, 1))


@_jit_steps
def take_steps(
    params: M,
    state: Any,
    tokens: Array,
    positions: Array,
    keys: Array,
    counts: Array | None,
    recipe: Recipe,
    rounds: Rounds,
    first: int | Array,
    size: int,
    mesh: Mesh | None = None,
    constants: Any = None,
) -> tuple[M, Any, Array]:
    """Take `size` steps of a round from step `first`, and return the parameters, state and losses.

    Each step has one row of `positions` in `tokens`, and one of the `keys`.
    """
    model = combine(params, constants)
    update = choose_step(model, counts, recipe, recipe.epochs * rounds.steps_per_epoch, mesh)
    positions, keys = (jax.lax.dynamic_slice_in_dim(x, first, size) for x in (positions, keys))
    # If it fits in memory, one gather for all steps is faster than a small gather in each.
    gather_first = positions.size * model.context_size <= tuning.current().working_set
    gather = partial(examples_at, model, tokens)

    def body(carry: tuple[M, Any], inputs: tuple[Any, Array]) -> tuple[tuple[M, Any], Array]:
        (params, state), (batch, key) = carry, inputs
        batch = batch if gather_first else gather(batch)
        model, state, loss = update(combine(params, constants), state, batch, key)
        return (parameters(model, recipe.frozen), state), loss

    inputs = gather(positions) if gather_first else positions, keys
    (params, state), losses = jax.lax.scan(body, (params, state), inputs)
    return meshes.constrain_replicated((params, state, losses), mesh)


@cache
def take_steps_with(options: _Options) -> Callable[..., Any]:
    """Return `take_steps` with compiler options, which JAX accepts only outside any other `jit`."""
    return _jit_steps(take_steps, compiler_options=dict(options))


def compiler_options(model: Trainable, recipe: Recipe) -> _Options:
    """Return the options with which XLA compiles this model's step best."""
    return supported(tuning.current().large_step_options) if is_large_step(model, recipe) else ()


@cache
def supported(options: _Options) -> _Options:
    """The options change only the speed, so training must survive an XLA that drops one."""
    try:
        jax.jit(lambda: 0, compiler_options=dict(options)).lower().compile()
    except jax.errors.JaxRuntimeError:
        return ()
    return options


def is_large_step(model: Trainable, recipe: Recipe) -> bool:
    """Return whether a step consists mostly of large products of float32 matrices."""
    if not isinstance(model, FeedForward) or model.network.dtype != "float32":
        return False
    return int(recipe.batch_size) * count_parameters(model) >= tuning.current().large_step


def choose_step(
    model: Trainable, counts: Any, recipe: Recipe, steps: int, mesh: Mesh | None = None
) -> Callable[..., Any]:
    """Return the fastest form of `step` for a run. A sampled softmax needs the tokens' `counts`."""
    optimizer = make_optimizer(recipe, steps)
    loss: Callable[..., Array] = softmax.loss
    if _is_sparse(model, recipe):
        only_scales = recipe.weight_decay is None and recipe.clip_norm is None
        blocked = softmax.needs_blocks(model, int(recipe.batch_size))
        plain = recipe.optimizer == "sgd" and only_scales and not blocked
        if plain:
            return partial(sparse_sgd_step, optimizer=optimizer, mesh=mesh)
        on_rows = partial(dense_step, optimizer=optimizer, mesh=mesh)
        return partial(sparse_step, step=on_rows, mesh=mesh)
    if recipe.loss is not None:
        loss = recipe.loss
    elif 0 < (negatives := int(recipe.negatives or 0)) < model.alphabet.size:
        inclusion = softmax.inclusion_probabilities(counts, negatives)

        def loss(model: Any, batch: Examples, key: Any = None) -> Array:
            return softmax.sampled_loss(with_byte_dropout(model), batch, key, inclusion, negatives)

    elif is_large_step(model, recipe) and not softmax.needs_blocks(model, int(recipe.batch_size)):
        loss = dense_loss
    return partial(dense_step, optimizer=optimizer, mesh=mesh, loss=loss, frozen=recipe.frozen)


def make_optimizer(recipe: Recipe, steps: int) -> Optimizer:
    if not isinstance(recipe.optimizer, str | None):
        return recipe.optimizer
    schedule = optax.warmup_cosine_decay_schedule(0.0, 1.0, int(recipe.warmup * steps), steps)
    chain = []
    if recipe.clip_norm is not None:
        chain.append(optax.clip_by_global_norm(recipe.clip_norm))
    if recipe.optimizer != "sgd":
        chain.append(optax.scale_by_adam())
    if recipe.weight_decay is not None:
        is_matrix = partial(jax.tree.map, lambda leaf: leaf.ndim > 1)
        chain.append(optax.add_decayed_weights(recipe.weight_decay, is_matrix))
    chain.append(optax.scale_by_learning_rate(lambda step: recipe.learning_rate * schedule(step)))
    return optax.chain(*chain)


@forks.checked
def step(
    model: M,
    state: Any,
    batch: Examples,
    key: PRNGKeyArray | None,
    optimizer: Optimizer,
    *,
    loss: Callable[..., Any] = softmax.loss,
    frozen: Frozen = None,
) -> tuple[M, Any, Float[Array, ""]]:
    """Take one gradient step. This function is pure.

    Args:
        model: A `Trainable` model.
        state: The optimizer's state, which starts as `optimizer.init(parameters(model, frozen))`.
        batch: The examples to train on.
        key: The key for dropout, or `None` for no dropout.
        optimizer: An optax optimizer. Under `jit`, this and the next two arguments must be static.
        loss: The function `loss(model, batch, key)` to minimize.
        frozen: A function that returns the parts of the model that must not change.

    Returns:
        The new model, the new state of the optimizer, and the loss before the update.
    """
    softmax.check_trainable(model)
    params, constants = partition(model, frozen)
    if constants is not None:
        _check_state(state, params)
    return dense_step(model, state, batch, key, optimizer, loss=loss, frozen=frozen)


def _check_state(state: Any, params: Any) -> None:
    for part in jax.tree.leaves(state, is_leaf=lambda node: type(node) is type(params)):
        if type(part) is type(params) and len(jax.tree.leaves(part)) > len(jax.tree.leaves(params)):
            raise InputError(
                "The optimizer's `state` covers leaves that are not trained; create it with "
                "optimizer.init(neural.parameters(model, frozen))."
            )


def dense_step(
    model: M,
    state: Any,
    batch: Examples,
    key: PRNGKeyArray | None,
    optimizer: Optimizer,
    mesh: Mesh | None = None,
    loss: Callable[..., Array] = softmax.loss,
    frozen: Frozen = None,
) -> tuple[M, Any, Float[Array, ""]]:
    """Update every parameter."""
    params, constants = partition(model, frozen)

    def objective(params: M) -> Array:
        value = loss(combine(params, constants), meshes.constrain_split(batch, mesh), key)
        if (found := getattr(value, "shape", type(value).__name__)) != ():
            raise InputError(f"`loss` returned {found}; return one scalar, such as a mean.")
        return value.astype(jnp.promote_types(value.dtype, jnp.float32))

    value, grads = jax.value_and_grad(objective)(params)
    updates, state = optax.with_extra_args_support(optimizer).update(
        grads, state, params, value=value, grad=grads, value_fn=objective
    )
    return combine(optax.apply_updates(params, updates), constants), state, value


def _is_sparse(model: Trainable, recipe: Recipe) -> bool:
    """An optax optimizer may need the whole gradient, as L-BFGS does, and a loss any weight."""
    is_custom = recipe.has_optax_optimizer or recipe.loss is not None or recipe.frozen is not None
    return isinstance(model, LogLinear) and not is_custom


def steps_per_call(model: Trainable, tokens: int, recipe: Recipe, mesh: Mesh | None) -> int:
    """Return how many steps take a few seconds, after which the host regains control."""
    batch_size = int(min(recipe.batch_size, tokens))
    work = batch_size * _step_costs(model, recipe, batch_size)[2]
    limit = _MAX_STEPS_PER_CALL if mesh is None else _MAX_STEPS_PER_CALL_ON_MESH
    return min(max(tuning.current().work_per_call // work, 1), limit)


def check_memory(
    model: Trainable, tokens: int, recipe: Recipe, mesh: Mesh | None = None, allocated: bool = True
) -> None:
    """Refuse a run that cannot fit. A model that is not yet `allocated` needs memory itself."""
    weights = count_parameters(parameters(model, recipe.frozen))
    devices.require_memory(
        planned_bytes(model, tokens, recipe, mesh) + (0 if allocated else 4 * weights),
        f"training {weights:,} parameters on batches of {min(recipe.batch_size, tokens):,}",
        "Use a smaller batch, vocabulary, context or model.",
    )


def planned_bytes(model: Trainable, tokens: int, recipe: Recipe, mesh: Mesh | None = None) -> int:
    """Estimate the peak memory of training on one device, not counting the caller's model."""
    batch_size = int(min(recipe.batch_size, tokens))
    copies, width, _ = _step_costs(model, recipe, batch_size)
    weights = copies * count_parameters(parameters(model, recipe.frozen))
    activations = 3 * width * -(-batch_size // (1 if mesh is None else mesh.size))
    stream = _NUMBERS_PER_TOKEN * min(tokens, 2 * ROUND_TOKENS)
    windows = 2 * min(min(tokens, ROUND_TOKENS) * model.context_size, tuning.current().working_set)
    history = 2 * recipe.epochs * min(tokens // batch_size, MAX_HISTORY)
    return int(4 * (weights + activations + stream + windows + history))


def _step_costs(model: Trainable, recipe: Recipe, batch_size: int) -> tuple[int, int, int]:
    """Return the copies of the parameters in a step, and the activations and work per example."""
    copies, width, work = 8, scoring_width(model), count_parameters(parameters(model))
    if softmax.needs_blocks(model, batch_size):
        width -= model.alphabet.size - softmax.block_width(batch_size, model.alphabet.size)
    elif _is_sparse(model, recipe):
        # The copies are the current model, the best model so far, and Adam's two moments.
        copies = 2 if recipe.optimizer == "sgd" else 4
        fetched = cast(LogLinear, model).context * width
        width, work = width + 2 * fetched, _FETCH_COST * fetched
    return copies, width, work
