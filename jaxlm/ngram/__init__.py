"""Count-based models: `count` a stream, then `estimate` a model with a smoother."""

from jaxlm.ngram.counting.chunked import Progress
from jaxlm.ngram.counting.count import count, count_padded
from jaxlm.ngram.counting.counts import Counts, merge
from jaxlm.ngram.counting.queries import PositionStatistics
from jaxlm.ngram.estimation import estimate, modified_discounts
from jaxlm.ngram.fitting import fit
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.packed import PackedModel, pack
from jaxlm.ngram.pruning import prune_by_count, prune_by_entropy, prune_by_vocabulary
from jaxlm.ngram.sharding import shard
from jaxlm.ngram.smoothers import (
    MLE,
    Absolute,
    AddK,
    Context,
    Dirichlet,
    Interpolated,
    Katz,
    KneserNey,
    ModifiedKneserNey,
    Smoother,
    WittenBell,
    parameter,
)
from jaxlm.ngram.states import score_step, start_state

__all__ = [
    "MLE",
    "Absolute",
    "AddK",
    "BackoffModel",
    "Context",
    "Counts",
    "Dirichlet",
    "Interpolated",
    "Katz",
    "KneserNey",
    "ModifiedKneserNey",
    "PackedModel",
    "PositionStatistics",
    "Progress",
    "Smoother",
    "WittenBell",
    "count",
    "count_padded",
    "estimate",
    "fit",
    "merge",
    "modified_discounts",
    "pack",
    "parameter",
    "prune_by_count",
    "prune_by_entropy",
    "prune_by_vocabulary",
    "score_step",
    "shard",
    "start_state",
]
