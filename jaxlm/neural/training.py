"""The training loop: epochs, validation and early stopping.

`train` drives the loop from the host, in compiled calls of a few seconds. `train_pure` runs the
same functions as one program. The step itself is in `steps`.
"""

import os
import warnings
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm.errors import InputError, check_integer, check_tokens
from jaxlm.model import Ids, check_host_call, is_traced
from jaxlm.neural import batches
from jaxlm.neural.batches import Rounds
from jaxlm.neural.checkpoint import check_checkpoint_interval, checkpointing, describe_run
from jaxlm.neural.freezing import combine, parameters, partition
from jaxlm.neural.recipe import Recipe, default_recipe, describe_recipe
from jaxlm.neural.softmax import SoftmaxModel, check_trainable, stream_loss
from jaxlm.neural.steps import (
    MAX_HISTORY,
    M,
    check_memory,
    compiler_options,
    make_optimizer,
    steps_per_call,
    take_steps,
    take_steps_with,
)
from jaxlm.runtime import cluster, meshes
from jaxlm.runtime.transfers import checked_corpus
from jaxlm.text.encode import histogram


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Run(Generic[M]):
    """The result of training. Losses are in nats, and are NaN where none was measured.

    Attributes:
        model: The model of the best epoch, or of the last epoch if nothing was validated.
        train_loss: The loss of each step, of shape `[epochs, steps]`. If an epoch has over 2^20
            steps, `train` records the means of equal groups of steps.
        valid_loss: The validation loss after each epoch, of shape `[epochs]`.
        epochs: The number of epochs that were run.
        best_epoch: The epoch of `model`, counted from 1.
        diverged_at: The first step, counted from 1, whose loss or result was not finite, or 0.
    """

    model: M
    train_loss: Float[Array, "*runs epochs steps"]
    valid_loss: Float[Array, "*runs epochs"]
    epochs: Int[Array, "*runs"]
    best_epoch: Int[Array, "*runs"]
    diverged_at: Int[Array, "*runs"]


class Progress(NamedTuple):
    """What `train` passes to `report` after each compiled call.

    Attributes:
        epoch: The current epoch, counted from 1.
        step: The number of steps taken in the whole run.
        steps: The number of steps that the run takes unless it stops early.
        loss: The mean training loss of the current epoch so far.
        valid_loss: The validation loss at the end of an epoch, and otherwise `None`.
    """

    epoch: int
    step: int
    steps: int
    loss: float
    valid_loss: float | None


class TrainState(NamedTuple):
    """The contents of a checkpoint, which numbers the arrays in the order of these fields.

    The order of the examples and the dropout masks follow from the run's key and `step`. Both
    models hold only their parameters, because the caller has the leaves that never change.
    """

    run: Run
    optimizer: Any
    model: Any
    # The losses of the current epoch, summed for each entry of its history.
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
    """Train a model on a stream, in a new order each epoch. This function runs on the host.

    Args:
        model: The `Trainable` model to start from.
        stream: The training ids, of shape `[tokens]`. It may be an `np.memmap` of any length.
        key: The key for the order of the examples, for dropout and for a sampled softmax.
        recipe: The settings. `default_recipe` chooses those that are left open.
        valid: Ids that pick the best epoch. By default a small part of `stream` is held out.
        report: A function that is called with a `Progress` every few seconds.
        mesh: A `jax.sharding.Mesh` whose devices each take a shard of every batch.
        checkpoint: A folder in which the run is saved periodically, and on Ctrl-C or SIGTERM. The
            same call resumes the run.
        checkpoint_every: The number of seconds between checkpoints, which is about 60 by default.

    Returns:
        The best model and the history of the losses.

    Raises:
        InputError: If the loss stops being finite. The message names the step.

    Examples:
        >>> tokenizer, stream = jaxlm.tokenize(["a b c"] * 50)
        >>> run = neural.train(neural.log_linear(tokenizer.alphabet), stream, jax.random.key(0))
        >>> bool(run.train_loss[-1, -1] < run.train_loss[0, 0])
        True
    """
    check_host_call("train", "call `train_pure`", model, stream, key, recipe, valid)
    check_trainable(model)
    check_checkpoint_interval(checkpoint, checkpoint_every)
    mesh, alphabet = meshes.flat(mesh), model.alphabet
    stream = batches.checked_training_stream(stream, alphabet)
    if valid is not None:
        check_tokens(np.size(valid))
        valid = checked_corpus(valid, alphabet)
    recipe = _complete(recipe, model, len(stream), valid is not None, checkpoint)
    rounds = Rounds.of(len(stream), recipe.batch_size)
    check_integer("The number of steps", rounds.steps_per_epoch * recipe.epochs, 1)
    check_memory(model, len(stream), recipe, mesh)
    per_call = steps_per_call(model, len(stream), recipe, mesh)

    held_out, counts = batches.NO_POSITIONS, None
    if recipe.holdout:
        held_out, valid = batches.hold_out(stream, recipe.holdout, alphabet.boundary)
    if recipe.negatives or recipe.unigram_start:
        counts = histogram(np.asarray(stream), alphabet.size).astype(np.float32)
        if recipe.holdout:
            counts -= histogram(valid, alphabet.size).astype(np.float32)

    params, constants = partition(model, recipe.frozen)

    def initial_state() -> TrainState:
        sums = np.zeros(-(-rounds.steps_per_epoch // _steps_per_entry(rounds)), np.float32)
        copies = meshes.replicate(params, mesh)
        start = start_run(copies, counts, recipe, rounds, len(sums), mesh, placed)
        return TrainState._make((*start, sums, 0))

    with ExitStack() as stack:
        if mesh is not None:
            stack.enter_context(jax.set_mesh(None))  # The caller's own mesh would conflict.
        counts, placed = meshes.replicate((counts, constants), mesh)
        if checkpoint is None:
            checkpointer, state = None, initial_state()
        else:
            describe = partial(describe_run, model, stream, key, valid, describe_recipe(recipe))
            folder = os.fspath(checkpoint)
            checkpointer = stack.enter_context(checkpointing(folder, checkpoint_every, describe))
            state = checkpointer.restore_or_start(initial_state, mesh)
        first = state.step // rounds.steps_per_round
        data = batches.load_rounds(stream, rounds, model.context_size, key, first, mesh, held_out)
        calls = _run_calls(state, placed, data, counts, recipe, valid, rounds, per_call, mesh)
        with closing(data), closing(calls):
            for state, progress in calls:
                if report:
                    report(progress)
                if checkpointer:
                    if checkpointer.is_interrupted():
                        break
                    checkpointer.save_if_due(state)
        if checkpointer:
            checkpointer.save(state)
        run = meshes.local_copy(state.run, mesh)
        return replace(run, model=combine(run.model, meshes.replicate(constants, None)))


def _run_calls(
    state: TrainState,
    constants: Any,
    data: Generator[tuple[Array, ...], None, None],
    counts: Array | None,
    recipe: Recipe,
    valid: Any,
    rounds: Rounds,
    per_call: int,
    mesh: Mesh | None,
) -> Generator[tuple[TrainState, Progress], None, None]:
    """Continue from `state`, and yield after each call. Each call reuses the last one's buffers."""
    run, optimizer, params, sums, step = state
    steps, group = rounds.steps_per_epoch, _steps_per_entry(rounds)
    group_sizes = np.diff(np.arange(0, steps, group), append=steps).astype(np.float32)
    valid = meshes.replicate(valid, mesh)
    options = compiler_options(combine(params, constants), recipe)
    program = take_steps_with(options) if options else take_steps
    while should_continue(run, recipe):
        inputs = next(data)
        if mesh is not None:
            cluster.wait()  # The processes read their streams at different speeds.
        for first in range(step % rounds.steps_per_round, rounds.steps_per_round, per_call):
            size = min(per_call, rounds.steps_per_round - first)
            params, optimizer, values = program(
                params, optimizer, *inputs, counts, recipe, rounds, first, size, mesh, constants
            )
            if not (finite := np.isfinite(losses := np.asarray(values))).all():
                raise _divergence(step + int(finite.argmin()) + 1, steps)
            epoch, done = divmod(step, steps)
            np.add.at(sums, np.arange(done, done + size) // group, losses)
            step, loss, valid_loss = step + size, float(sums.sum()) / (done + size), None
            if step % steps == 0:
                means, sums = meshes.replicate(sums / group_sizes, mesh), np.zeros_like(sums)
                run = end_epoch(run, params, means, valid, recipe, mesh, constants)
                if run.diverged_at:
                    raise _divergence(step, steps)
                valid_loss = None if valid is None else float(np.asarray(run.valid_loss)[epoch])
            progress = Progress(epoch + 1, step, steps * recipe.epochs, loss, valid_loss)
            yield TrainState(run, optimizer, params, sums, step), progress


def train_pure(
    model: M, stream: Ids, key: PRNGKeyArray, recipe: Recipe | None = None, valid: Any = None
) -> Run[M]:
    """Run `train` as one compiled program. This function is pure.

    Under `vmap` it trains many seeds or learning rates at once. It does not check the ids, and a
    loss that stops being finite ends the run and sets `diverged_at` instead of raising an error.

    Args:
        model: The `Trainable` model to start from.
        stream: The training ids, of shape `[tokens]`.
        key: The key for the order of the examples, for dropout and for a sampled softmax.
        recipe: The settings. `default_recipe` chooses those that are left open.
        valid: Ids that pick the best epoch. By default a small part of `stream` is held out.

    Returns:
        The best model and the history of the losses.
    """
    check_trainable(model)
    recipe = _complete(recipe, model, np.size(stream), valid is not None)
    return _train(model, stream, key, recipe, valid, Rounds.of(np.size(stream), recipe.batch_size))


@jax.jit
def _train(
    model: M, stream: Array, key: Array, recipe: Recipe, valid: Array | None, rounds: Rounds
) -> Run[M]:
    if recipe.holdout:
        stream, passages = stream.astype(jnp.int32), batches.passages(len(stream), recipe.holdout)
        rest, valid = batches.split_passages(stream[passages], model.alphabet.boundary)
        stream = stream.at[passages].set(rest)
    counts = jnp.zeros(model.alphabet.size, jnp.int32)
    counts = counts.at[stream].add(1, wrap_negative_indices=False).astype(jnp.float32)
    params, constants = partition(model, recipe.frozen)
    steps = rounds.steps_per_round

    def epoch(carry: tuple[Run[M], Any, M]) -> tuple[Run[M], Any, M]:
        run, state, params = carry

        def one_round(carry: tuple[M, Any], index: Array) -> tuple[tuple[M, Any], Array]:
            starts = None
            if rounds.count > 1:
                starts = batches.choose_blocks(rounds, key, run.epochs, index) * rounds.block_size
            inputs = stream, *batches.shuffle(rounds, key, run.epochs, index, starts), counts
            *after, losses = take_steps(*carry, *inputs, recipe, rounds, 0, steps, None, constants)
            return tuple(after), losses

        (params, state), losses = jax.lax.scan(one_round, (params, state), jnp.arange(rounds.count))
        return end_epoch(run, params, losses.ravel(), valid, recipe, None, constants), state, params

    start = start_run(params, counts, recipe, rounds, rounds.steps_per_epoch, None, constants)
    run = jax.lax.while_loop(lambda carry: should_continue(carry[0], recipe), epoch, start)[0]
    return replace(run, model=combine(run.model, constants))


@jax.jit(static_argnames=("entries", "mesh"))
def start_run(
    params: M,
    counts: Any,
    recipe: Recipe,
    rounds: Rounds,
    entries: int,
    mesh: Mesh | None,
    constants: Any,
) -> tuple[Run[M], Any, M]:
    """Return an empty run with `entries` losses per epoch, the optimizer's state and `params`.

    The results are copies, so that they can be donated to later calls.
    """

    def unigram_bias(bias: Array) -> Array:
        # Gradient descent would take many steps to move an untrained bias this far.
        logits = jnp.log(jnp.maximum(counts, 0.5))
        return jnp.where(bias.any(), bias, logits - logits.mean()).astype(bias.dtype)

    if recipe.unigram_start and isinstance(model := combine(params, constants), SoftmaxModel):
        params = parameters(model.with_bias(unigram_bias), recipe.frozen)
    history, zero = jnp.full((recipe.epochs, entries), jnp.nan, jnp.float32), jnp.int32(0)
    run = Run(params, history, history[:, 0], zero, zero, zero)
    state = make_optimizer(recipe, recipe.epochs * rounds.steps_per_epoch).init(params)
    return meshes.constrain_replicated(jax.tree.map(jnp.copy, (run, state, params)), mesh)


@jax.jit(static_argnames="mesh", donate_argnums=0)
def end_epoch(
    run: Run[M],
    params: M,
    losses: Array,
    valid: Array | None,
    recipe: Recipe,
    mesh: Mesh | None,
    constants: Any,
) -> Run[M]:
    """Validate the model, record the losses, and keep the model if it is finite and the best."""
    model_is_finite = jnp.all(jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(params)]))
    is_best, valid_loss = jnp.bool(True), jnp.float32(jnp.nan)
    if valid is not None:
        valid_loss = stream_loss(combine(params, constants), valid, recipe.batch_size, mesh)
        model_is_finite &= jnp.isfinite(valid_loss)
        is_best = (run.best_epoch == 0) | (valid_loss < run.valid_loss[run.best_epoch - 1])
    finite = jnp.isfinite(losses.at[-1].add(jnp.where(model_is_finite, 0, jnp.nan)))
    is_best &= finite.all()
    failed_step = run.epochs * len(losses) + finite.argmin().astype(jnp.int32) + 1
    run = Run(
        model=optax.tree.where(is_best, params, run.model),
        train_loss=run.train_loss.at[run.epochs].set(losses),
        valid_loss=run.valid_loss.at[run.epochs].set(valid_loss),
        epochs=run.epochs + 1,
        best_epoch=jnp.where(is_best, run.epochs + 1, run.best_epoch),
        diverged_at=jnp.where(finite.all(), 0, failed_step),
    )
    return meshes.constrain_replicated(run, mesh)


@jax.jit
def should_continue(run: Run[M], recipe: Recipe) -> Array:
    patient = recipe.patience is None or run.epochs - run.best_epoch < recipe.patience
    return (run.epochs < recipe.epochs) & (run.diverged_at == 0) & patient


def _complete(
    recipe: Recipe | None, model: M, tokens: int, has_valid: bool, checkpoint: Any = None
) -> Recipe:
    """Return the recipe that the compiled functions take, in which no setting is open."""
    recipe = default_recipe(model, tokens, recipe, has_valid=has_valid, checkpoint=checkpoint)
    custom_patience = is_traced(recipe.patience) or recipe.patience not in (None, Recipe.patience)
    if custom_patience and not (has_valid or recipe.holdout):
        warnings.warn(
            "`patience` has no effect, because the run has no validation text; give `valid`, or "
            "hold out a part of the corpus with `holdout`.",
            stacklevel=3,
        )
    # Under `jit` a decay of 0 is just a number, whereas `None` selects the faster SGD step.
    if recipe.optimizer == "sgd" and not is_traced(recipe.weight_decay) and not recipe.weight_decay:
        return replace(recipe, weight_decay=None)
    return recipe


def _steps_per_entry(rounds: Rounds) -> int:
    return -(-rounds.steps_per_epoch // MAX_HISTORY)


def _divergence(step: int, steps_per_epoch: int) -> InputError:
    return InputError(
        f"The loss stopped being finite at step {step} (epoch {-(-step // steps_per_epoch)}); "
        "lower `learning_rate`, or clip the gradients with `clip_norm`."
    )
