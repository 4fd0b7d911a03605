"""The training loop: pure epochs, and the host code that drives them."""

import math
import os
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm.errors import InputError, check_integer, check_interval, check_tokens
from jaxlm.model import Ids, is_traced
from jaxlm.neural import batches, replicas
from jaxlm.neural.batches import Rounds, deal, shuffle
from jaxlm.neural.checkpoint import describe_run, saving
from jaxlm.neural.defaults import default_recipe
from jaxlm.neural.feedforward import FeedForward
from jaxlm.neural.loglinear import LogLinear
from jaxlm.neural.recipe import Recipe, checked, make_optimizer, warn_if_patience_is_unused
from jaxlm.neural.steps import HISTORY, M, choose_step, plan, scan_steps, stream_loss
from jaxlm.runtime import cluster, meshes
from jaxlm.runtime.transfers import checked_corpus

# Epochs, validation and early stopping, as pure functions.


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
        stream, places = stream.astype(jnp.int32), batches.passages(len(stream), recipe.holdout)
        rest, valid = batches.split(stream[places], model.alphabet.boundary)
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

    first = start_run(model, counts, recipe, rounds, rounds.steps_per_epoch)
    return jax.lax.while_loop(lambda carry: continues(carry[0], recipe), epoch, first)[0]


@jax.jit(static_argnames=("width", "mesh"))
def start_run(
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


# Training as the host watches it: in calls of a few seconds, between which it can stop.


class Progress(NamedTuple):
    """Where `train` is. `loss` is the epoch's mean so far; `valid_loss` comes at its end."""

    epoch: int
    step: int
    steps: int
    loss: float
    valid_loss: float | None


class State(NamedTuple):
    """All that the rest of a run depends on. Order and dropout follow from the key and `step`."""

    run: Run
    optimizer: Any
    model: Any
    # The open epoch's losses, summed into the entries of its history.
    sums: np.ndarray
    step: int


def train(
    model: M,
    stream: Any,
    key: PRNGKeyArray,
    recipe: Recipe | None = None,
    valid: Any = None,
    *,
    report: Callable[[Progress], object] | None = None,
    mesh: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float | None = None,
) -> Run[M]:
    """Train on a stream, in a new order each epoch. It may be an `np.memmap` of any length.

    `default_recipe` chooses the settings that `recipe` leaves open. The result holds the model of
    the epoch that did best on `valid`, or else on a small part of the stream that is held out. If
    nothing is held out either, it holds the model of the last epoch.

    A loss that stops being finite raises an error that names the step. The devices of a `mesh`
    share each batch. The run is saved in the folder `checkpoint`, once in `checkpoint_every`
    seconds and on Ctrl-C or SIGTERM, and the same call resumes it.
    """
    if is_traced((model, stream, key, recipe, valid)):
        raise InputError("train watches from the host; under jit or vmap, call train_pure.")
    mesh = meshes.flat(mesh)
    check_saving(checkpoint, checkpoint_every)
    stream = batches.checked_stream(stream, model.alphabet)
    if valid is not None:
        check_tokens(np.size(valid))
        valid = checked_corpus(valid, model.alphabet)
    recipe = checked(
        default_recipe(
            model, len(stream), recipe, has_valid=valid is not None, checkpoint=checkpoint
        )
    )
    held_out = batches.NOWHERE
    if recipe.holdout:
        held_out, valid = batches.hold_out(stream, recipe.holdout, model.alphabet.boundary)
    warn_if_patience_is_unused(recipe, valid is not None)
    rounds = Rounds.of(len(stream), recipe.batch_size)
    check_integer("The number of steps", rounds.steps_per_epoch * recipe.epochs, 1)
    per_call = plan(model, len(stream), recipe, mesh=mesh)
    counts: Any = None
    if recipe.negatives or recipe.unigram_start:
        counts = batches.count_ids(stream, model.alphabet.size)
        if recipe.holdout:
            counts -= batches.count_ids(valid, model.alphabet.size)

    sums = np.zeros(-(-rounds.steps_per_epoch // _steps_per_entry(rounds)), np.float32)
    with ExitStack() as stack:
        if mesh is not None:
            stack.enter_context(jax.set_mesh(None))  # one that the caller has set would clash
        counts = replicas.place(counts, mesh)
        start = start_run(replicas.place(model, mesh), counts, recipe, rounds, len(sums), mesh)
        now, saver = State._make((*start, sums, 0)), None
        if checkpoint is not None:
            describe = partial(describe_run, model, stream, key, recipe, valid)
            saver = stack.enter_context(saving(os.fspath(checkpoint), checkpoint_every, describe))
            now = saver.resume(now, mesh)
        turn = now.step // rounds.steps
        feed = batches.feed(stream, rounds, model.context_size, key, turn, mesh, held_out)
        with closing(_calls(now, feed, counts, recipe, valid, rounds, per_call, mesh)) as calls:
            for now, progress in calls:
                if report:
                    report(progress)
                if saver and saver.stops(now):
                    break
        if saver:
            saver.save(now)
        return replicas.local(now.run, mesh)


def check_saving(checkpoint: object, every: float | None) -> None:
    if every is not None:
        check_interval("The time between checkpoints", every, 0, math.inf, "[)")
        if checkpoint is None:
            raise InputError("A time between checkpoints needs a checkpoint folder; name one.")


def _calls(
    now: State,
    feed: Generator[tuple[Array, ...], None, None],
    counts: Array | None,
    recipe: Recipe,
    valid: Any,
    rounds: Rounds,
    per_call: int,
    mesh: Mesh | None,
) -> Generator[tuple[State, Progress], None, None]:
    """Train on from `now`, and pause after each call. A state is written over by the next."""
    run, state, model, sums, step = now
    steps, group = rounds.steps_per_epoch, _steps_per_entry(rounds)
    sizes = np.diff(np.arange(0, steps, group), append=steps).astype(np.float32)
    valid = replicas.place(valid, mesh)
    with closing(feed):
        while continues(run, recipe):
            batches = next(feed)
            if mesh is not None:
                cluster.wait()  # each has read its stream, at its own pace
            for first in range(step % rounds.steps, rounds.steps, per_call):
                size = min(per_call, rounds.steps - first)
                model, state, values = advance(
                    model, state, *batches, counts, recipe, rounds, first, size, mesh
                )
                if not (finite := np.isfinite(losses := np.asarray(values))).all():
                    raise _divergence(step + int(finite.argmin()) + 1, steps)
                epoch, done = divmod(step, steps)
                np.add.at(sums, np.arange(done, done + size) // group, losses)
                step, loss, valid_loss = step + size, float(sums.sum()) / (done + size), None
                if step % steps == 0:
                    means, sums = replicas.place(sums / sizes, mesh), np.zeros_like(sums)
                    run = record(run, model, means, valid, recipe, mesh)
                    if run.diverged_at:
                        raise _divergence(step, steps)
                    valid_loss = None if valid is None else float(np.asarray(run.valid_loss)[epoch])
                progress = Progress(epoch + 1, step, steps * recipe.epochs, loss, valid_loss)
                yield State(run, state, model, sums, step), progress


def _steps_per_entry(rounds: Rounds) -> int:
    """The history of a long epoch holds means of equal runs of steps."""
    return -(-rounds.steps_per_epoch // HISTORY)


def _divergence(step: int, steps_per_epoch: int) -> InputError:
    return InputError(
        f"The loss stopped being finite at step {step} (epoch {-(-step // steps_per_epoch)}); "
        "lower the learning rate, or clip the gradients."
    )
