"""Make a back-off model sum to one, which an imported one may not."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxlm import memory
from jaxlm.errors import InputError
from jaxlm.model import Model
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.sharding import keeps_shards
from jaxlm.ngram.tables import Rows, Table, model_of, suffix_rows, tables_of

# Of the host's memory, for each n-gram.
_PEAK_BYTES = 70


class Order(NamedTuple):
    """One order in float64, since `room` is a small difference of large sums."""

    contexts: Rows
    suffixes: Rows
    probs: np.ndarray
    # By context: its back-off weight, and what the order below gives the tokens that it lacks.
    backoffs: np.ndarray
    room: np.ndarray


def exact_orders(model: BackoffModel, tables: list[Table]) -> list[Order]:
    """Each context's distribution divided by its total, which keeps the back-off form."""
    zeros, totals = (
        tables[0].contexts,
        np.exp(tables[0].log_probs, dtype=np.float64).sum(keepdims=True),
    )
    probs = np.exp(tables[0].log_probs, dtype=np.float64) / totals
    orders = [Order(zeros, zeros, probs, np.zeros(1), np.zeros(1))]
    for (below, table), index in zip(pairwise(tables), (None, *model._indexes), strict=False):
        lower, size = orders[-1], len(below.tokens)
        suffixes = suffix_rows(index, lower.suffixes, table.contexts, table.tokens)
        probs = np.exp(table.log_probs, dtype=np.float64)
        room = np.maximum(1 - np.bincount(table.contexts, lower.probs[suffixes], size), 0)
        room[room < 1e-12] = 0  # rounding, in a context that has every token
        backoffs = np.exp(below.log_backoffs, dtype=np.float64) * totals[lower.suffixes]
        totals = np.bincount(table.contexts, probs, size) + backoffs * room
        if not ((totals > 0) & (totals < np.inf)).all():
            raise InputError(
                f"After some {len(orders)}-gram the model's probabilities add up to zero or "
                "infinity, so it cannot be pruned or mixed. Mend that n-gram's back-off weight."
            )
        probs /= totals[table.contexts]
        orders.append(Order(table.contexts, suffixes, probs, backoffs / totals, room))
    return orders


@keeps_shards
def normalized(model: Model) -> Model:
    """Any other kind of model sums to one as it is."""
    if not isinstance(model, BackoffModel):
        return model
    tables = tables_of(model)
    rows = sum(len(table.tokens) for table in tables)
    memory.require(_PEAK_BYTES * rows, f"normalising {rows:,} n-grams", "Prune the model first.")
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        orders = exact_orders(model, tables)
        tables = [
            t._replace(log_probs=np.log(o.probs)) for t, o in zip(tables, orders, strict=True)
        ]
        for n, order in enumerate(orders[1:]):
            tables[n] = tables[n]._replace(log_backoffs=np.log(order.backoffs))
    return model_of(tables, model.alphabet, model._indexes)
