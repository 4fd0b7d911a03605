"""The settings of a training run."""

import math
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import optax

from jaxlm.errors import InputError, check_choice, check_integer, check_interval
from jaxlm.model import is_traced

OPTIMIZERS = "adam", "sgd"
# The settings that configure those optimizers, and mean nothing to one from optax.
OPTIMIZER_SETTINGS = "learning_rate", "weight_decay", "clip_norm", "warmup"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. The first four settings are leaves, so `vmap` can sweep them.

    A setting that is `None` is chosen by `default_recipe` to suit the model and the corpus, except
    that a `clip_norm` of `None` never clips and a `patience` of `None` never stops early.

    The `optimizer` "adam" or "sgd" has decoupled weight decay on the matrices. Its rate rises to
    `learning_rate` over the first `warmup` of the steps, then falls to zero along a cosine. An
    optimizer from optax replaces all of that, so it is an error to give those settings with one.

    Training stops after `patience` epochs without a better validation loss. A run without a
    validation stream holds out the share `holdout` of its training stream for that purpose. A
    step's softmax reads `negatives` sampled tokens, or the whole vocabulary if that is 0. With
    `unigram_start`, an output bias that is still zero starts at the tokens' log frequencies.
    """

    learning_rate: Any = None
    weight_decay: Any = None
    clip_norm: Any = None
    patience: Any = 3
    warmup: Any = field(default=None, metadata={"static": True})
    epochs: Any = field(default=None, metadata={"static": True})
    batch_size: Any = field(default=None, metadata={"static": True})
    negatives: int | None = field(default=None, metadata={"static": True})
    holdout: Any = field(default=None, metadata={"static": True})
    unigram_start: bool = field(default=True, metadata={"static": True})
    optimizer: str | optax.GradientTransformation | None = field(
        default=None, metadata={"static": True}
    )

    @property
    def has_own_optimizer(self) -> bool:
        return not isinstance(self.optimizer, str | None)


def checked(recipe: Recipe) -> Recipe:
    """Check the settings that are given.

    SGD with a decay of 0 gets `None` instead, which `jit` can see and leave out of the step.
    """
    if recipe.epochs is not None:
        check_integer("The number of epochs", recipe.epochs, 1, 1_000_000)
    if recipe.batch_size is not None:
        check_integer("The batch size", recipe.batch_size, 1)
    if recipe.negatives:
        check_integer("The number of negatives", recipe.negatives, 2)
    if recipe.patience is not None and not is_traced(recipe.patience):
        check_integer("The patience", np.asarray(recipe.patience).item(), 1)
    _check_optimizer(recipe)
    for name, value, high, ends in (
        ("The learning rate", recipe.learning_rate, math.inf, "()"),
        ("The weight decay", recipe.weight_decay, math.inf, "[)"),
        ("The clipping norm", recipe.clip_norm, math.inf, "()"),
        ("The warm-up share", recipe.warmup, 1, "[)"),
        ("The held-out share", recipe.holdout, 1, "[)"),
    ):
        if callable(value) or np.ndim(value):
            raise InputError(f"{name} must be one number; for a schedule, pass an optimizer.")
        if value is not None and not is_traced(value):
            check_interval(name, float(np.asarray(value)), 0, high, ends)
    if recipe.optimizer == "sgd" and not is_traced(recipe.weight_decay) and not recipe.weight_decay:
        return replace(recipe, weight_decay=None)
    return recipe


def _check_optimizer(recipe: Recipe) -> None:
    if isinstance(recipe.optimizer, str):
        check_choice("The optimizer", recipe.optimizer, OPTIMIZERS)
    if not recipe.has_own_optimizer:
        return
    if not (hasattr(recipe.optimizer, "init") and hasattr(recipe.optimizer, "update")):
        raise InputError(
            f"The optimizer is a {type(recipe.optimizer).__name__}; give 'adam', 'sgd' or an optax "
            "optimizer such as optax.adam(0.001)."
        )
    if unused := [name for name in OPTIMIZER_SETTINGS if getattr(recipe, name) is not None]:
        raise InputError(
            f"An optax optimizer would ignore the recipe's {' and '.join(unused)}. Configure the "
            "optimizer itself and leave that out of the recipe, or use the optimizer 'adam' or "
            "'sgd'."
        )


def warn_if_patience_is_unused(recipe: Recipe, has_valid: bool) -> None:
    patience = recipe.patience
    if not has_valid and (is_traced(patience) or patience not in (None, Recipe.patience)):
        warnings.warn(
            "The patience has no effect, because the run has no validation text; give some, or "
            "hold out a share of the corpus.",
            stacklevel=3,
        )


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
