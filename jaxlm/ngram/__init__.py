"""Count-based models: `count` a stream, then `estimate` a model with a smoother."""

from jaxlm.ngram.counting import Counts, count, count_padded
from jaxlm.ngram.discounts import modified_discounts
from jaxlm.ngram.estimation import estimate
from jaxlm.ngram.fitting import fit
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.pruning import prune_by_count, prune_by_entropy
from jaxlm.ngram.smoothers import (
    MLE,
    Absolute,
    AddK,
    Dirichlet,
    Interpolated,
    KneserNey,
    ModifiedKneserNey,
    Smoother,
    WittenBell,
)

__all__ = [
    "MLE",
    "Absolute",
    "AddK",
    "BackoffModel",
    "Counts",
    "Dirichlet",
    "Interpolated",
    "KneserNey",
    "ModifiedKneserNey",
    "Smoother",
    "WittenBell",
    "count",
    "count_padded",
    "estimate",
    "fit",
    "modified_discounts",
    "prune_by_count",
    "prune_by_entropy",
]
