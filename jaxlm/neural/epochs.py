"""Epochs, validation and early stopping, as pure functions."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm.model import Ids
from jaxlm.neural import holdout, replicas
from jaxlm.neural.defaults import default_recipe
from jaxlm.neural.feedforward import FeedForward
from jaxlm.neural.loglinear import LogLinear
from jaxlm.neural.recipe import Recipe, checked, make_optimizer, warn_if_patience_is_unused
from jaxlm.neural.rounds import Rounds, deal, shuffle
from jaxlm.neural.steps import M, scan_steps, stream_loss
from jaxlm.neural.updates import choose_step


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


def train_pure(
    model: M, stream: Ids, key: PRNGKeyArray, recipe: Recipe | None = None, valid: Any = None
) -> Run[M]:
    """`train` as one pure program, so that `vmap` trains many seeds or rates at once.

    It cannot raise: ids go unchecked, and a divergence ends the run and sets `diverged_at`.
    """
    recipe = checked(default_recipe(model, np.size(stream), recipe, has_valid=valid is not None))
    warn_if_patience_is_unused(recipe, valid is not None or bool(recipe.holdout))
    rounds = Rounds.of(np.size(stream), recipe.batch_size)
    return _train(model, stream, key, recipe, valid, rounds)


@jax.jit
def _train(
    model: M, stream: Array, key: Array, recipe: Recipe, valid: Array | None, rounds: Rounds
) -> Run[M]:
    if recipe.holdout:
        stream, places = stream.astype(jnp.int32), holdout.passages(len(stream), recipe.holdout)
        rest, valid = holdout.split(stream[places], model.alphabet.boundary)
        stream = stream.at[places].set(rest)
    counts = jnp.zeros(model.alphabet.size, jnp.int32)
    counts = counts.at[stream].add(1, wrap_negative_indices=False).astype(jnp.float32)

    def epoch(carry: tuple[Run[M], Any, M]) -> tuple[Run[M], Any, M]:
        run, state, model = carry

        def one_round(carry: tuple[M, Any], turn: Array) -> tuple[tuple[M, Any], Array]:
            starts = deal(rounds, key, run.epochs, turn) * rounds.block
            order = shuffle(rounds, key, run.epochs, turn, starts if rounds.count > 1 else None)
            *after, losses = advance(
                *carry, stream, *order, counts, recipe, rounds, 0, rounds.steps
            )
            return tuple(after), losses

        (model, state), losses = jax.lax.scan(one_round, (model, state), jnp.arange(rounds.count))
        return record(run, model, losses.ravel(), valid, recipe), state, model

    first = start(model, counts, recipe, rounds, rounds.steps_per_epoch)
    return jax.lax.while_loop(lambda carry: continues(carry[0], recipe), epoch, first)[0]


@jax.jit(static_argnames=("width", "mesh"))
def start(
    model: M,
    counts: Array | None,
    recipe: Recipe,
    rounds: Rounds,
    width: int,
    mesh: Mesh | None = None,
) -> tuple[Run[M], Any, M]:
    """An empty run, the optimiser's state and the model: copies, for later calls to write over.

    The run has room for `width` losses an epoch. `unigram_start` needs the `counts` of the ids.
    """
    if recipe.unigram_start and isinstance(model, FeedForward | LogLinear):
        model = cast(M, model.with_bias(partial(_unigram_bias, counts)))
    history, zero = jnp.full((recipe.epochs, width), jnp.nan, jnp.float32), jnp.int32(0)
    run = Run(model, history, history[:, 0], zero, zero, zero)
    state = make_optimizer(recipe, recipe.epochs * rounds.steps_per_epoch).init(model)
    return replicas.whole(jax.tree.map(jnp.copy, (run, state, model)), mesh)


def _unigram_bias(counts: Any, bias: Array) -> Array:
    """Replace an untrained bias, which descent would take many steps to move this far."""
    logits = jnp.log(jnp.maximum(counts, 0.5))
    return jnp.where(bias.any(), bias, logits - logits.mean()).astype(bias.dtype)


@jax.jit(static_argnames=("size", "mesh"), donate_argnums=(0, 1))
def advance(
    model: M,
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
) -> tuple[M, Any, Array]:
    """Take `size` of a round's steps."""
    step = choose_step(model, counts, recipe, recipe.epochs * rounds.steps_per_epoch, mesh)
    positions, keys = (jax.lax.dynamic_slice_in_dim(x, first, size) for x in (positions, keys))
    return replicas.whole(scan_steps(model, state, tokens, positions, keys, step), mesh)


@jax.jit(static_argnames="mesh", donate_argnums=0)
def record(
    run: Run[M],
    model: M,
    losses: Array,
    valid: Array | None,
    recipe: Recipe,
    mesh: Mesh | None = None,
) -> Run[M]:
    """Close an epoch: validate, and keep the model if it is sound and the best so far."""
    sound = jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(model)]))
    best, valid_loss = jnp.bool(True), jnp.float32(jnp.nan)
    if valid is not None:
        valid_loss = stream_loss(model, valid, recipe.batch_size, mesh)
        sound &= jnp.isfinite(valid_loss)
        best = (run.best_epoch == 0) | (valid_loss < run.valid_loss[run.best_epoch - 1])
    finite = jnp.isfinite(losses.at[-1].add(jnp.where(sound, 0, jnp.nan)))
    best &= finite.all()
    failed_step = run.epochs * len(losses) + finite.argmin().astype(jnp.int32) + 1
    run = replace(
        run,
        model=optax.tree.where(best, model, run.model),
        train_loss=run.train_loss.at[run.epochs].set(losses),
        valid_loss=run.valid_loss.at[run.epochs].set(valid_loss),
        epochs=run.epochs + 1,
        best_epoch=jnp.where(best, run.epochs + 1, run.best_epoch),
        diverged_at=jnp.where(finite.all(), 0, failed_step),
    )
    return replicas.whole(run, mesh)


@jax.jit
def continues(run: Run[M], recipe: Recipe) -> Array:
    patient = recipe.patience is None or run.epochs - run.best_epoch < recipe.patience
    return (run.epochs < recipe.epochs) & (run.diverged_at == 0) & patient
