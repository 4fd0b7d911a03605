"""Epochs, validation and early stopping: as one pure program, and watched from the host."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm.errors import InputError, check_integer
from jaxlm.limits import check_tokens
from jaxlm.model import Ids, is_traced
from jaxlm.neural.recipe import Recipe, checked, make_optimizer
from jaxlm.neural.steps import M, in_batches, scan_steps, stream_loss
from jaxlm.neural.updates import choose_step, plan
from jaxlm.transfers import checked_corpus


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Run(Generic[M]):
    """The best model of a run, and its history. Losses are in nats, and NaN where none was taken.

    Epochs and steps count from 1. `diverged_at` is the first step whose loss or result was not
    finite, or 0.
    """

    model: M
    train_loss: Float[Array, "*runs epochs steps"]
    valid_loss: Float[Array, "*runs epochs"]
    epochs: Int[Array, "*runs"]
    best_epoch: Int[Array, "*runs"]
    diverged_at: Int[Array, "*runs"]


class Progress(NamedTuple):
    """Where `train` is. `loss` is the epoch's mean so far; `valid_loss` comes at its end."""

    epoch: int
    step: int
    steps: int
    loss: float
    valid_loss: float | None


def train_pure(
    model: M, stream: Ids, key: PRNGKeyArray, recipe: Recipe | None = None, valid: Any = None
) -> Run[M]:
    """`train` as one pure program, so that `vmap` trains many seeds or rates at once.

    It cannot raise: ids go unchecked, and a divergence ends the run and sets `diverged_at`.
    """
    return _train(model, stream, key, checked(recipe or Recipe()), valid)


def train(
    model: M,
    stream: Any,
    key: PRNGKeyArray,
    recipe: Recipe | None = None,
    valid: Any = None,
    *,
    report: Callable[[Progress], object] | None = None,
) -> Run[M]:
    """Train on a stream that stays on the device, in a new order each epoch.

    With a validation stream, the result holds the model of the best epoch; without, of the last.
    A loss that stops being finite raises an error that names the step.
    """
    recipe = recipe or Recipe()
    if is_traced((model, stream, key, recipe, valid)):
        raise InputError("train watches from the host; under jit or vmap, call train_pure.")
    recipe = checked(recipe)
    check_tokens(np.size(stream))
    stream = jnp.asarray(checked_corpus(stream, model.alphabet))
    valid = None if valid is None else jnp.asarray(checked_corpus(valid, model.alphabet))
    steps = _steps_per_epoch(stream, recipe)
    check_integer("The number of steps", steps * recipe.epochs, 1)
    per_call = plan(model, len(stream), recipe)

    run, state, model = _start(model, stream, recipe)
    while _continues(run, recipe):
        epoch, losses = int(run.epochs), np.zeros(steps, np.float32)
        positions, keys = _shuffle(stream, key, run.epochs, recipe)
        for first in range(0, steps, per_call):
            size = min(per_call, steps - first)
            model, state, values = _advance(
                model, state, stream, positions, keys, recipe, first, size
            )
            losses[first : first + size] = values
            if not (finite := np.isfinite(losses[first : first + size])).all():
                raise _divergence(epoch * steps + first + int(finite.argmin()) + 1, steps)
            valid_loss = None
            if first + size == steps:
                run = _record(run, model, jnp.asarray(losses), valid, recipe)
                valid_loss = None if valid is None else float(np.asarray(run.valid_loss)[epoch])
            if report:
                done, loss = epoch * steps + first + size, float(losses[: first + size].mean())
                report(Progress(epoch + 1, done, steps * recipe.epochs, loss, valid_loss))
    if run.diverged_at:
        raise _divergence(int(run.diverged_at), steps)
    return run


@jax.jit
def _train(model: M, stream: Array, key: Array, recipe: Recipe, valid: Array | None) -> Run[M]:
    def epoch(carry: tuple[Run[M], Any, M]) -> tuple[Run[M], Any, M]:
        run, state, model = carry
        positions, keys = _shuffle(stream, key, run.epochs, recipe)
        model, state, losses = _advance(model, state, stream, positions, keys, recipe, 0, len(keys))
        return _record(run, model, losses, valid, recipe), state, model

    start = _start(model, stream, recipe)
    return jax.lax.while_loop(lambda carry: _continues(carry[0], recipe), epoch, start)[0]


@jax.jit
def _start(model: M, stream: Array, recipe: Recipe) -> tuple[Run[M], Any, M]:
    """An empty run, the optimiser's state and the model: copies, for later calls to write over."""
    history = jnp.full((recipe.epochs, _steps_per_epoch(stream, recipe)), jnp.nan, jnp.float32)
    zero = jnp.int32(0)
    run = Run(model, history, history[:, 0], zero, zero, zero)
    return jax.tree.map(jnp.copy, (run, make_optimizer(recipe, history.size).init(model), model))


@jax.jit
def _shuffle(stream: Array, key: Array, epoch: Array, recipe: Recipe) -> tuple[Array, Array]:
    """An epoch's batches of positions, and a dropout key for each."""
    order_key, dropout_key = jax.random.split(jax.random.fold_in(key, epoch))
    positions = in_batches(jax.random.permutation(order_key, len(stream)), recipe.batch_size)
    return positions, jax.random.split(dropout_key, len(positions))


@jax.jit(static_argnums=7, donate_argnums=(0, 1))
def _advance(
    model: M,
    state: Any,
    stream: Array,
    positions: Array,
    keys: Array,
    recipe: Recipe,
    first: int | Array,
    size: int,
) -> tuple[M, Any, Array]:
    """Take `size` of an epoch's steps."""
    step = choose_step(model, stream, recipe, recipe.epochs * len(positions))
    positions, keys = (jax.lax.dynamic_slice_in_dim(x, first, size) for x in (positions, keys))
    return scan_steps(model, state, stream, positions, keys, step)


@jax.jit(donate_argnums=0)
def _record(run: Run[M], model: M, losses: Array, valid: Array | None, recipe: Recipe) -> Run[M]:
    """Close an epoch: validate, and keep the model if it is sound and the best so far."""
    sound = jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(model)]))
    best, valid_loss = jnp.bool(True), jnp.float32(jnp.nan)
    if valid is not None:
        valid_loss = stream_loss(model, valid, recipe.batch_size)
        sound &= jnp.isfinite(valid_loss)
        best = (run.best_epoch == 0) | (valid_loss < run.valid_loss[run.best_epoch - 1])
    finite = jnp.isfinite(losses.at[-1].add(jnp.where(sound, 0, jnp.nan)))
    best &= finite.all()
    failed_step = run.epochs * len(losses) + finite.argmin().astype(jnp.int32) + 1
    return replace(
        run,
        model=optax.tree.where(best, model, run.model),
        train_loss=run.train_loss.at[run.epochs].set(losses),
        valid_loss=run.valid_loss.at[run.epochs].set(valid_loss),
        epochs=run.epochs + 1,
        best_epoch=jnp.where(best, run.epochs + 1, run.best_epoch),
        diverged_at=jnp.where(finite.all(), 0, failed_step),
    )


@jax.jit
def _continues(run: Run[M], recipe: Recipe) -> Array:
    patient = recipe.patience is None or run.epochs - run.best_epoch < recipe.patience
    return (run.epochs < recipe.epochs) & (run.diverged_at == 0) & patient


def _steps_per_epoch(stream: Array, recipe: Recipe) -> int:
    return -(-len(stream) // recipe.batch_size)


def _divergence(step: int, steps_per_epoch: int) -> InputError:
    return InputError(
        f"The loss stopped being finite at step {step} (epoch {-(-step // steps_per_epoch)}); "
        "lower the learning rate, or clip the gradients."
    )
