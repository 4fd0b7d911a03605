"""Make a model smaller: by its n-grams' counts, or by what their loss would cost."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from jaxlm.errors import InputError, check_integer, check_interval
from jaxlm.ngram.counting.counts import Counts
from jaxlm.ngram.estimation import smooth
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.sharding import keeps_shards
from jaxlm.ngram.smoothers import Smoother
from jaxlm.ngram.tables import Order, Table, exact_orders, model_of, restricted, tables_of
from jaxlm.runtime import forks, memory
from jaxlm.runtime.transfers import to_host

# Of the host's memory, for each n-gram.
_PEAK_BYTES = 90


@forks.checked
def prune_by_count(
    counts: Counts,
    thresholds: Sequence[int],
    smoother: Smoother | None = None,
    *,
    vocabulary_size: int | None = None,
) -> BackoffModel:
    """`estimate` without the n-grams seen at most as often as their order's threshold.

    As in KenLM's `lmplz`, the last threshold repeats, discounts and totals are those of all the
    counts, and what a dropped n-gram had joins its context's back-off mass. A dropped id keeps
    its share of the uniform distribution, unless a `vocabulary_size` cuts it off the alphabet.
    """
    limits, alphabet = per_order_thresholds(thresholds, counts.order), counts.alphabet
    dropped = [
        (level.counts <= limit) & (level.carries is None or level.carries == 0)
        for level, limit in zip(counts.levels, limits, strict=True)
    ]
    special = [n for n in (alphabet.boundary, alphabet.unknown) if n is not None]
    dropped[0] = dropped[0].at[np.array(special)].set(False)
    if vocabulary_size is not None:
        least = int(np.flatnonzero(~to_host(dropped[0]))[-1]) + 1
        check_integer("The vocabulary size", vocabulary_size, least, alphabet.size)
        alphabet = replace(alphabet, size=vocabulary_size)
    tables = tables_of(smooth(counts, smoother, alphabet.size, dropped)[0])
    kept = [~to_host(gone)[: len(t.tokens)] for gone, t in zip(dropped, tables, strict=True)]
    kept[0] = tables[0].tokens < alphabet.size
    return model_of(restricted(tables, kept), alphabet)


def per_order_thresholds(thresholds: Sequence[int], order: int) -> list[int]:
    limits = np.ravel(thresholds).tolist()
    whole = all(isinstance(n, numbers.Integral) and 0 <= int(n) < 2**31 for n in limits)
    if not (whole and 0 < len(limits) <= order and limits == sorted(limits)):
        raise InputError(
            f"The pruning thresholds are {limits}; give up to {order} counts, from the unigrams "
            "up, none below the one before: 0,0,1 drops trigrams and longer n-grams seen once."
        )
    return limits + limits[-1:] * (order - len(limits))


@keeps_shards
def prune_by_entropy(
    model: BackoffModel, threshold: float | None = None, *, size: int | None = None
) -> BackoffModel:
    """Drop the n-grams whose loss alone would raise the model's perplexity on its own text by a
    share below `threshold`; or else the cheapest, to leave `size` n-grams (Stolcke 1998).

    Unigrams stay, and so do the context and the suffix of any n-gram that stays. The result
    sums to one, even if `model` does not.
    """
    if (threshold is None) == (size is None):
        raise InputError("Give a threshold or a size to prune to, and not both.")
    if threshold is not None:
        check_interval("The threshold", threshold, 0, math.inf, "[)")
    tables, vocabulary = tables_of(model), model.alphabet.size
    if size is not None:
        check_integer("The size, which counts the unigrams,", size, vocabulary, 2**63 - 1)
    rows = sum(len(table.tokens) for table in tables)
    memory.require(_PEAK_BYTES * rows, f"pruning {rows:,} n-grams", "Prune by count first.")

    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        orders = exact_orders(model, tables)
        costs = _costs(orders, model.alphabet.boundary)
        if threshold is not None:
            kept = [cost >= math.log1p(threshold) for cost in costs]
        else:
            kept = _dearest(costs, min(size or 0, rows))
        return model_of(restricted(_reweighted(tables, orders, kept), kept), model.alphabet)


def _costs(orders: list[Order], boundary: int) -> list[np.ndarray]:
    """The relative entropy of dropping each n-gram, or any that needs it if that is more."""
    # A context's probability is the product of its tokens'. A sentence starts as often as it ends.
    costs, history = [np.full(len(orders[0].probs), np.inf)], orders[0].probs
    for lower, order in pairwise(orders):
        p, q = order.probs, lower.probs[order.suffixes]
        backoff, room = order.backoffs[order.contexts], order.room[order.contexts]
        lent = backoff * room
        after = (lent + p) / (room + q)
        cost = np.where(p > 0, p * np.log(p / (after * q)), 0)
        cost += np.where(lent > 0, lent * np.log(backoff / after), 0)
        history = history[order.contexts]
        costs.append(np.maximum(np.nan_to_num(history * cost, nan=np.inf, posinf=np.inf), 0))
        history = history * p
    for n in range(len(orders) - 1, 1, -1):
        np.maximum.at(costs[n - 1], orders[n].contexts, costs[n])
        np.maximum.at(costs[n - 1], orders[n].suffixes, costs[n])
    return costs


def _dearest(costs: list[np.ndarray], size: int) -> list[np.ndarray]:
    """Among equals the lower order stays, so no n-gram outlives a part of it."""
    joined = np.concatenate(costs)
    limit = np.partition(joined, -size)[-size]
    kept = joined > limit
    kept[np.flatnonzero(joined == limit)[: size - np.count_nonzero(kept)]] = True
    return np.split(kept, np.cumsum([len(cost) for cost in costs[:-1]])) if costs[1:] else [kept]


def _reweighted(tables: list[Table], orders: list[Order], kept: list[np.ndarray]) -> list[Table]:
    """With the back-off weights that give the lacking tokens all that the kept ones leave."""
    result = [t._replace(log_probs=np.log(o.probs)) for t, o in zip(tables, orders, strict=True)]
    for n, (lower, order) in enumerate(pairwise(orders)):
        gone, size = ~kept[n + 1], len(order.room)
        contexts = order.contexts[gone]
        lent = order.backoffs * order.room + np.bincount(contexts, order.probs[gone], size)
        room = order.room + np.bincount(contexts, lower.probs[order.suffixes[gone]], size)
        result[n] = result[n]._replace(log_backoffs=np.where(room > 0, np.log(lent / room), 0))
    return result
