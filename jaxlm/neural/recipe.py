"""The settings of a training run."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import optax

from jaxlm.errors import InputError, check_integer, check_interval
from jaxlm.model import is_traced


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. The first four settings are leaves, so `vmap` can sweep them.

    The default optimiser is Adam with decoupled weight decay on the matrices. Its rate rises to
    `learning_rate` over the first `warmup` of the steps, then falls to zero along a cosine. An
    `optimizer` replaces all of that, clipping included. Training stops early after `patience`
    epochs without a better validation loss, or never if that is `None`.
    """

    learning_rate: Any = 0.01
    weight_decay: Any = 0.1
    clip_norm: Any = None
    patience: Any = 3
    warmup: float = field(default=0.05, metadata={"static": True})
    epochs: int = field(default=10, metadata={"static": True})
    batch_size: int = field(default=512, metadata={"static": True})
    optimizer: optax.GradientTransformation | None = field(default=None, metadata={"static": True})


def check_recipe(recipe: Recipe) -> None:
    check_integer("The number of epochs", recipe.epochs, 1, 1_000_000)
    check_integer("The batch size", recipe.batch_size, 1)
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


def make_optimizer(recipe: Recipe, steps: int) -> optax.GradientTransformation:
    if recipe.optimizer is not None:
        return recipe.optimizer
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, int(recipe.warmup * steps), steps)
    adam = optax.adamw(
        lambda step: recipe.learning_rate * shape(step),
        weight_decay=recipe.weight_decay,
        mask=lambda model: jax.tree.map(lambda leaf: leaf.ndim > 1, model),
    )
    if recipe.clip_norm is None:
        return adam
    return optax.chain(optax.clip_by_global_norm(recipe.clip_norm), adam)
