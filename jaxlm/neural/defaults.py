"""Default settings, chosen from the sizes of the corpus, the vocabulary and the model.

Each rule is a clipped power law. No rule depends on the device, so a run is the same everywhere.
"""

import math
import os
from dataclasses import replace
from typing import Any

from jaxlm.errors import InputError, check_integer
from jaxlm.neural.checkpoint import saved_settings
from jaxlm.neural.feedforward import SETTINGS, FeedForward
from jaxlm.neural.loglinear import LogLinear
from jaxlm.neural.recipe import OPTIMIZER_SETTINGS, Recipe, check_recipe
from jaxlm.neural.softmax import Trainable, check_trainable
from jaxlm.neural.steps import count_parameters
from jaxlm.streams import Alphabet

# A shorter stream cannot spare enough text to tell one epoch from another.
_MIN_TOKENS_TO_HOLD_OUT = 1 << 11
_MAX_HELD_OUT_TOKENS = 1 << 14
# Adam updates every embedding at every step, so their number sets the cost of a huge vocabulary.
_MAX_EMBEDDING_PARAMETERS = 1 << 26


def default_network(
    alphabet: Alphabet, tokens: int, *, checkpoint: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Choose the settings of a feed-forward network for a corpus. This function runs on the host.

    Args:
        alphabet: The size of the vocabulary and its special ids.
        tokens: The length of the training stream.
        checkpoint: A folder. If it holds a feed-forward run, that run's settings are returned.

    Returns:
        Keyword arguments for `feed_forward`.
    """
    check_integer("`tokens`", tokens, 1, 2**63 - 1)
    if saved := _saved_run(checkpoint, FeedForward):
        return {name: saved[name] for name in SETTINGS}
    size = max(alphabet.size, 2)
    context = round(_clip(1.2 * math.log(tokens) / math.log(size) ** 0.5, 2, 16))
    widest = min(14 * size**0.25, 4 * tokens**0.25, _MAX_EMBEDDING_PARAMETERS / size)
    embedding = 16 * round(_clip(widest, 16, 256) / 16)
    hidden = 32 * round(_clip(12 * tokens**0.25, 64, 1024) / 32)
    tied = size > hidden
    parameters = size * embedding + hidden * (context * embedding + (embedding if tied else size))
    dropout = round(_clip(0.15 + 0.07 * math.log(parameters / tokens), 0.05, 0.3), 2)
    shape = {"context": context, "embedding": embedding, "hidden": [hidden], "tied": tied}
    return shape | {"dropout": dropout}


def default_recipe(
    model: Trainable,
    tokens: int,
    recipe: Recipe | None = None,
    *,
    has_valid: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Recipe:
    """Check a recipe and fill in its open settings, as `train` does.

    This function runs on the host, but it reads only the model's shapes and so works under `jit`.

    Args:
        model: The model to train, or its shapes from `jax.eval_shape`.
        tokens: The length of the training stream.
        recipe: The settings to keep.
        has_valid: Whether the run has a validation stream, so that nothing is held out.
        checkpoint: A folder. If it holds a run, open settings take the values of that run.

    Returns:
        The complete recipe.
    """
    check_trainable(model)
    check_integer("`tokens`", tokens, 1, 2**63 - 1)
    recipe = recipe or Recipe()
    check_recipe(recipe)
    if recipe.negatives and not isinstance(model, FeedForward):
        raise InputError("Only a feed-forward model can sample its softmax; leave out `negatives`.")
    if has_valid and recipe.holdout:
        raise InputError("There is validation text, so none is held out; leave out `holdout`.")
    rule = _log_linear_settings if isinstance(model, LogLinear) else _network_settings
    chosen = rule(model, tokens, recipe)
    chosen |= {"warmup": 0.05, "holdout": _holdout(tokens)}
    if saved := _saved_run(checkpoint, type(model)):
        # An optax optimizer cannot be restored, so the caller must give it again.
        lost = ("optimizer", *OPTIMIZER_SETTINGS) if saved["optimizer"] == "optax" else ()
        for name in chosen.keys() - lost:
            # A checkpoint has no value for a feature that its run did not use.
            chosen[name] = type(chosen[name])(saved.get(name.replace("_", " ")) or 0)
    if has_valid:
        chosen["holdout"] = 0.0
    if recipe.has_optax_optimizer:
        chosen = {name: x for name, x in chosen.items() if name not in OPTIMIZER_SETTINGS}
    return replace(recipe, **{n: x for n, x in chosen.items() if getattr(recipe, n) is None})


def _network_settings(model: Trainable, tokens: int, given: Recipe) -> dict[str, Any]:
    size, parameters = model.alphabet.size, max(count_parameters(model), 1)
    batch_size = given.batch_size or _batch_size(tokens)
    rate = min(0.01, 0.18 / parameters**0.25)
    # The fewer tokens there are for each parameter, the earlier the model overfits.
    epochs = round(_clip(12 * (tokens / parameters) ** 0.25, 3, 20))
    # Decay makes the weights forget in 1 / (rate * decay) steps. That is about four epochs of
    # characters or one of words, but enough steps to learn something from a small corpus.
    span = 12 / math.log(size + 1) * tokens / batch_size
    decay = 1 / (rate * max(span, 400))
    if given.optimizer == "sgd":
        rate, decay = 0.5, 0.0
    negatives = _power_of_two(_clip(4 * size**0.5, 256, 2048))
    return {
        "optimizer": "adam",
        "epochs": min(epochs, _affordable_epochs(tokens)),
        "batch_size": batch_size,
        "learning_rate": _rounded(rate),
        "weight_decay": _rounded(decay),
        "negatives": negatives if isinstance(model, FeedForward) and size > 4 * negatives else 0,
    }


def _log_linear_settings(model: Trainable, tokens: int, given: Recipe) -> dict[str, Any]:
    # A step touches only the batch's rows, so small batches are no slower than large ones. Rare
    # rows need a high rate, whose noise takes many steps to average out.
    batch_size, rate = 16, min(10, tokens**0.5 / 25) * min(1, (given.batch_size or 16) / 16)
    if given.optimizer == "adam":
        # Adam lowers the weights of every token that a batch lacks by a whole step.
        batch_size, rate = _batch_size(tokens), 0.01
    return {
        "optimizer": "sgd",
        "epochs": min(2, _affordable_epochs(tokens)),
        "batch_size": batch_size,
        "learning_rate": _rounded(rate),
        "weight_decay": 0.0,
        "negatives": 0,
    }


def _batch_size(tokens: int) -> int:
    return _power_of_two(_clip(tokens**0.5, 16, 8192))


def _affordable_epochs(tokens: int) -> int:
    """Return eight for a million tokens, and half as many for eight times as much text."""
    return max(round(800 / math.cbrt(tokens)), 1)


def _holdout(tokens: int) -> float:
    if tokens < _MIN_TOKENS_TO_HOLD_OUT:
        return 0.0
    return _rounded(min(0.05, _MAX_HELD_OUT_TOKENS / tokens))


def _saved_run(checkpoint: str | os.PathLike[str] | None, kind: type) -> dict[str, Any]:
    """Return the settings of a checkpoint of this kind of model. `train` refuses other kinds."""
    saved = {} if checkpoint is None else saved_settings(os.fspath(checkpoint))
    return saved if saved.get("model") == kind.__name__ else {}


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def _power_of_two(value: float) -> int:
    return 1 << round(math.log2(value))


def _rounded(value: float) -> float:
    """Round to two significant digits, so that the value is easy to read and to type."""
    return float(f"{value:.2g}")
