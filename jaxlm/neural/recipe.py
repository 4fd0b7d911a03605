"""The settings of a training run."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import optax

from jaxlm.errors import InputError, check_choice, check_integer, check_interval
from jaxlm.model import is_traced

OPTIMIZERS = "adam", "sgd"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. The first four settings are leaves, so `vmap` can sweep them.

    The default optimiser is Adam with decoupled weight decay on the matrices. Its rate rises to
    `learning_rate` over the first `warmup` of the steps, then falls to zero along a cosine. The
    `optimizer` "sgd" takes Adam's place; one from optax replaces all of that, clipping included.
    Training stops early after `patience` epochs without a better validation loss, or never if
    that is `None`. With `negatives`, a step's softmax reads only that many sampled tokens.
    """

    learning_rate: Any = 0.01
    weight_decay: Any = 0.1
    clip_norm: Any = None
    patience: Any = 3
    warmup: float = field(default=0.05, metadata={"static": True})
    epochs: int = field(default=10, metadata={"static": True})
    batch_size: int = field(default=512, metadata={"static": True})
    negatives: int | None = field(default=None, metadata={"static": True})
    optimizer: str | optax.GradientTransformation | None = field(
        default=None, metadata={"static": True}
    )


def checked(recipe: Recipe) -> Recipe:
    """A sound recipe. SGD with a decay of 0 gets `None`, which `jit` can see, and leave out."""
    check_integer("The number of epochs", recipe.epochs, 1, 1_000_000)
    check_integer("The batch size", recipe.batch_size, 1)
    if recipe.negatives is not None:
        check_integer("The number of negatives", recipe.negatives, 2)
    if isinstance(recipe.optimizer, str):
        check_choice("The optimizer", recipe.optimizer, OPTIMIZERS)
    if recipe.patience is not None and not is_traced(recipe.patience):
        check_integer("The patience", np.asarray(recipe.patience).item(), 1)
    check_interval("The warm-up share", recipe.warmup, 0, 1, "[)")
    for name, value, ends in (
        ("The learning rate", recipe.learning_rate, "()"),
        ("The weight decay", recipe.weight_decay, "[)"),
        ("The clipping norm", 1 if recipe.clip_norm is None else recipe.clip_norm, "()"),
    ):
        if value is None or callable(value) or np.ndim(value):
            raise InputError(f"{name} must be one number; for a schedule, pass an optimizer.")
        if not is_traced(value):
            check_interval(name, float(np.asarray(value)), 0, math.inf, ends)
    if recipe.optimizer == "sgd" and not is_traced(recipe.weight_decay) and not recipe.weight_decay:
        return replace(recipe, weight_decay=None)
    return recipe


def make_optimizer(recipe: Recipe, steps: int) -> optax.GradientTransformation:
    if not isinstance(recipe.optimizer, str | None):
        return recipe.optimizer
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, int(recipe.warmup * steps), steps)
    pieces = []
    if recipe.clip_norm is not None:
        pieces.append(optax.clip_by_global_norm(recipe.clip_norm))
    if recipe.optimizer != "sgd":
        pieces.append(optax.scale_by_adam())
    if recipe.weight_decay is not None:
        pieces.append(optax.add_decayed_weights(recipe.weight_decay, _matrices))
    rate = optax.scale_by_learning_rate(lambda step: recipe.learning_rate * shape(step))
    return optax.chain(*pieces, rate)


def _matrices(model: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, model)
