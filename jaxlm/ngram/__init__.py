"""Count-based models: `count` a stream, then `estimate` a model with a smoother."""

from jaxlm.ngram.chunks import Progress
from jaxlm.ngram.counting import count, count_padded
from jaxlm.ngram.counts import Counts
from jaxlm.ngram.discounts import modified_discounts
from jaxlm.ngram.estimation import estimate
from jaxlm.ngram.fitting import fit
from jaxlm.ngram.merging import merge
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.pruning import prune_by_count, prune_by_entropy
from jaxlm.ngram.sharding import shard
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
    "Progress",
    "Smoother",
    "WittenBell",
    "count",
    "count_padded",
    "estimate",
    "fit",
    "merge",
    "modified_discounts",
    "prune_by_count",
    "prune_by_entropy",
    "shard",
]
