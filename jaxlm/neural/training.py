"""Training as the host watches it: in calls of a few seconds, between which it can stop."""

import math
import os
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from jaxlm import hosts, meshes
from jaxlm.errors import InputError, check_integer, check_interval
from jaxlm.limits import check_tokens
from jaxlm.model import is_traced
from jaxlm.neural import epochs, feeding, identity, replicas
from jaxlm.neural.defaults import default_recipe
from jaxlm.neural.epochs import Run
from jaxlm.neural.recipe import Recipe, checked, warn_if_patience_is_unused
from jaxlm.neural.rounds import Rounds
from jaxlm.neural.saving import saving
from jaxlm.neural.steps import M
from jaxlm.neural.updates import HISTORY, plan
from jaxlm.transfers import checked_corpus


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
    stream = feeding.checked_stream(stream, model.alphabet)
    if valid is not None:
        check_tokens(np.size(valid))
        valid = checked_corpus(valid, model.alphabet)
    recipe = checked(
        default_recipe(
            model, len(stream), recipe, has_valid=valid is not None, checkpoint=checkpoint
        )
    )
    held_out = feeding.NOWHERE
    if recipe.holdout:
        held_out, valid = feeding.hold_out(stream, recipe.holdout, model.alphabet.boundary)
    warn_if_patience_is_unused(recipe, valid is not None)
    rounds = Rounds.of(len(stream), recipe.batch_size)
    check_integer("The number of steps", rounds.steps_per_epoch * recipe.epochs, 1)
    per_call = plan(model, len(stream), recipe, mesh=mesh)
    counts: Any = None
    if recipe.negatives or recipe.unigram_start:
        counts = feeding.count_ids(stream, model.alphabet.size)
        if recipe.holdout:
            counts -= feeding.count_ids(valid, model.alphabet.size)

    sums = np.zeros(-(-rounds.steps_per_epoch // _steps_per_entry(rounds)), np.float32)
    with ExitStack() as stack:
        if mesh is not None:
            stack.enter_context(jax.set_mesh(None))  # one that the caller has set would clash
        counts = replicas.place(counts, mesh)
        start = epochs.start(replicas.place(model, mesh), counts, recipe, rounds, len(sums), mesh)
        now, saver = State._make((*start, sums, 0)), None
        if checkpoint is not None:
            describe = partial(identity.describe, model, stream, key, recipe, valid)
            saver = stack.enter_context(saving(os.fspath(checkpoint), checkpoint_every, describe))
            now = saver.resume(now, mesh)
        turn = now.step // rounds.steps
        feed = feeding.feed(stream, rounds, model.context_size, key, turn, mesh, held_out)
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
        while epochs.continues(run, recipe):
            batches = next(feed)
            if mesh is not None:
                hosts.wait()  # each has read its stream, at its own pace
            for first in range(step % rounds.steps, rounds.steps, per_call):
                size = min(per_call, rounds.steps - first)
                model, state, values = epochs.advance(
                    model, state, *batches, counts, recipe, rounds, first, size, mesh
                )
                if not (finite := np.isfinite(losses := np.asarray(values))).all():
                    raise _divergence(step + int(finite.argmin()) + 1, steps)
                epoch, done = divmod(step, steps)
                np.add.at(sums, np.arange(done, done + size) // group, losses)
                step, loss, valid_loss = step + size, float(sums.sum()) / (done + size), None
                if step % steps == 0:
                    means, sums = replicas.place(sums / sizes, mesh), np.zeros_like(sums)
                    run = epochs.record(run, model, means, valid, recipe, mesh)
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
