"""Neural models: make one with `feed_forward` or `log_linear`, then `train` it."""

from jaxlm.neural.batches import Examples, examples
from jaxlm.neural.defaults import default_network, default_recipe
from jaxlm.neural.feedforward import FeedForward, feed_forward, neighbours
from jaxlm.neural.loglinear import LogLinear, log_linear
from jaxlm.neural.recipe import Recipe
from jaxlm.neural.steps import loss, step
from jaxlm.neural.training import Progress, Run, train, train_pure

__all__ = [
    "Examples",
    "FeedForward",
    "LogLinear",
    "Progress",
    "Recipe",
    "Run",
    "default_network",
    "default_recipe",
    "examples",
    "feed_forward",
    "log_linear",
    "loss",
    "neighbours",
    "step",
    "train",
    "train_pure",
]
