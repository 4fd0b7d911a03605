"""The settings of a training run."""

import math
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np
import optax

from jaxlm.errors import InputError, check_choice, check_integer, check_interval
from jaxlm.model import is_traced

# These settings configure "adam" and "sgd". An optax optimizer would ignore them.
OPTIMIZER_SETTINGS = "learning_rate", "weight_decay", "clip_norm", "warmup"
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of a training run. The first four are pytree leaves, so `vmap` can sweep them.

    `default_recipe` chooses the settings that are `None`, except `clip_norm` and `patience`.

    Attributes:
        learning_rate: The peak learning rate, after which it falls to zero along a cosine.
        weight_decay: Decoupled weight decay, which applies to the matrices only.
        clip_norm: The largest global norm of a gradient, or `None` for no clipping.
        patience: The number of epochs without a better validation loss after which training
            stops, or `None` to never stop early.
        warmup: The fraction of the steps over which the learning rate rises to its peak.
        epochs: The number of passes over the stream.
        batch_size: The number of tokens in each step.
        negatives: The number of tokens in a sampled softmax, or 0 for the full softmax.
        holdout: The fraction of the stream to validate on if there is no validation stream.
        unigram_start: Whether an output bias of all zeros starts at the tokens' log frequencies.
        optimizer: `"adam"`, `"sgd"` or an optax optimizer. With an optax optimizer, it is an error
            to give `learning_rate`, `weight_decay`, `clip_norm` or `warmup`.
    """

    learning_rate: Any = None
    weight_decay: Any = None
    clip_norm: Any = None
    patience: Any = 3
    warmup: Any = field(default=None, metadata=_STATIC)
    epochs: Any = field(default=None, metadata=_STATIC)
    batch_size: Any = field(default=None, metadata=_STATIC)
    negatives: int | None = field(default=None, metadata=_STATIC)
    holdout: Any = field(default=None, metadata=_STATIC)
    unigram_start: bool = field(default=True, metadata=_STATIC)
    optimizer: str | optax.GradientTransformation | None = field(default=None, metadata=_STATIC)

    @property
    def has_optax_optimizer(self) -> bool:
        """Whether `optimizer` is an object rather than a name."""
        return not isinstance(self.optimizer, str | None)


@runtime_checkable
class _Optimizer(Protocol):
    """Some optimizers, such as `optax.MultiSteps`, are not a `GradientTransformation`."""

    init: Any
    update: Any


def check_recipe(recipe: Recipe) -> None:
    """Check the settings that are given and not traced."""
    if recipe.epochs is not None:
        check_integer("`epochs`", recipe.epochs, 1, 1_000_000)
    if recipe.batch_size is not None:
        check_integer("`batch_size`", recipe.batch_size, 1)
    if recipe.negatives:
        check_integer("`negatives`", recipe.negatives, 2)
    if recipe.patience is not None and not is_traced(recipe.patience):
        check_integer("`patience`", np.asarray(recipe.patience).item(), 1)
    if recipe.has_optax_optimizer:
        _check_optax_optimizer(recipe)
    elif recipe.optimizer is not None:
        check_choice("`optimizer`", recipe.optimizer, ("adam", "sgd"))
    for name, high, ends in (
        ("learning_rate", math.inf, "()"),
        ("weight_decay", math.inf, "[)"),
        ("clip_norm", math.inf, "()"),
        ("warmup", 1, "[)"),
        ("holdout", 1, "[)"),
    ):
        value = getattr(recipe, name)
        if callable(value) or np.ndim(value):
            raise InputError(f"`{name}` must be one number; for a schedule, pass an `optimizer`.")
        if value is not None and not is_traced(value):
            check_interval(f"`{name}`", float(np.asarray(value)), 0, high, ends)


def _check_optax_optimizer(recipe: Recipe) -> None:
    if not isinstance(recipe.optimizer, _Optimizer):
        raise InputError(
            f"`optimizer` is a {type(recipe.optimizer).__name__}; give 'adam', 'sgd' or an optax "
            "optimizer such as optax.adam(0.001)."
        )
    if unused := [f"`{name}`" for name in OPTIMIZER_SETTINGS if getattr(recipe, name) is not None]:
        raise InputError(
            f"An optax optimizer would ignore the recipe's {' and '.join(unused)}. Configure the "
            "optimizer instead of the recipe, or use the optimizer 'adam' or 'sgd'."
        )
