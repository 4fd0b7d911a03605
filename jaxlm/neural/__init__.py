"""Neural models: make one with `feed_forward`, then `train` it."""

from jaxlm.neural.feedforward import FeedForward, feed_forward
from jaxlm.neural.recipe import Recipe
from jaxlm.neural.steps import loss, step
from jaxlm.neural.training import Progress, Run, train, train_pure
from jaxlm.neural.windows import Examples, examples

__all__ = [
    "Examples",
    "FeedForward",
    "Progress",
    "Recipe",
    "Run",
    "examples",
    "feed_forward",
    "loss",
    "step",
    "train",
    "train_pure",
]
