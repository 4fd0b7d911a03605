"""Which step a model and a recipe call for, and what that step costs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import optax
from jaxtyping import Array

from jaxlm import devices
from jaxlm.errors import InputError
from jaxlm.model import scoring_width
from jaxlm.neural.feedforward import FeedForward
from jaxlm.neural.loglinear import LogLinear
from jaxlm.neural.recipe import Recipe, make_optimizer
from jaxlm.neural.rows import lazy_step, plain_step
from jaxlm.neural.sampled import inclusion, sampled_loss
from jaxlm.neural.steps import Trainable, descend, step

# However small, a step takes tens of microseconds.
_STEPS_PER_CALL = 1 << 15
# A weight that is fetched from memory for one token takes as long as this many in a matrix product.
_FETCH = 64


def choose_step(model: Trainable, stream: Array, recipe: Recipe, steps: int) -> Callable[..., Any]:
    """A function of the model, the optimiser's state, a batch and a key, like `step`."""
    optimizer = make_optimizer(recipe, steps)
    if recipe.negatives is not None and not isinstance(model, FeedForward):
        raise InputError("Only a feed-forward model can sample its softmax; leave out negatives.")
    if recipe.negatives is not None and recipe.negatives < model.alphabet.size:
        chances = inclusion(stream, model.alphabet.size, int(recipe.negatives))
        loss = partial(sampled_loss, chances=chances, negatives=int(recipe.negatives))
        return partial(descend, loss, optimizer=optimizer)
    if _by_rows(model, recipe):
        extras = recipe.weight_decay is not None or recipe.clip_norm is not None
        plain = recipe.optimizer == "sgd" and not extras
        return partial(plain_step if plain else lazy_step, optimizer=optimizer)
    return partial(step, optimizer=optimizer)


def plan(model: Trainable, tokens: int, recipe: Recipe, made: bool = True) -> int:
    """Refuse a run that cannot fit in memory, and say how many steps one call should take.

    A model that is yet to be `made` is given as its shapes, and needs room too.
    """
    parameters, batch = optax.tree.size(model), min(recipe.batch_size, tokens)
    copies, width, work = 8, scoring_width(model), parameters
    if _by_rows(model, recipe):
        # The model in training, the best so far, and Adam's two moments.
        copies, read = 2 if recipe.optimizer == "sgd" else 4, model.context_size * width
        width, work = width + 2 * read, _FETCH * read
    history = recipe.epochs * tokens // batch
    devices.require_memory(
        4 * ((copies + (not made)) * parameters + 3 * batch * width + 4 * tokens + 2 * history),
        f"training {parameters:,} parameters on batches of {batch:,}",
        "Use a smaller batch, vocabulary, context or model.",
    )
    # Between calls the host reports progress, sees a divergence, and hears Ctrl-C.
    return min(max(devices.work_per_call() // (work * batch), 1), _STEPS_PER_CALL)


def _by_rows(model: Trainable, recipe: Recipe) -> bool:
    """A caller's own optimiser may need the whole gradient, as L-BFGS does."""
    return isinstance(model, LogLinear) and isinstance(recipe.optimizer, str | None)
