"""Which step a model and a recipe call for, and what that step costs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxlm import devices, tuning
from jaxlm.errors import InputError
from jaxlm.model import scoring_width
from jaxlm.neural.feedforward import FeedForward
from jaxlm.neural.loglinear import LogLinear
from jaxlm.neural.recipe import Recipe, make_optimizer
from jaxlm.neural.replicas import in_parallel
from jaxlm.neural.rounds import ROUND
from jaxlm.neural.rows import lazy_step, plain_step
from jaxlm.neural.sampled import inclusion, sampled_loss
from jaxlm.neural.softmax import logits_held
from jaxlm.neural.steps import Trainable, descend, loss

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
