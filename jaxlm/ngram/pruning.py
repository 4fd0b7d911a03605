"""Prune a model, by the counts of its n-grams or by relative entropy."""

import contextlib
import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from jaxlm.errors import InputError, check_integer, check_interval
from jaxlm.model import check_host_call
from jaxlm.ngram.counting.counts import Counts, check_counts
from jaxlm.ngram.estimation import smooth
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.sharding import keeps_shards
from jaxlm.ngram.smoothers import Smoother
from jaxlm.ngram.tables import (
    NgramTable,
    NormalizedTable,
    model_of,
    normalized_tables,
    restricted,
    tables_of,
)
from jaxlm.runtime import forks, memory
from jaxlm.runtime.transfers import to_host

# The peak host memory for each n-gram while pruning by entropy.
_PEAK_BYTES = 90
_INSTEAD = "prune outside jit and pass the pruned model in"


@forks.checked
def prune_by_count(
    counts: Counts,
    thresholds: Sequence[int] | str,
    smoother: Smoother | None = None,
    *,
    vocabulary_size: int | None = None,
) -> BackoffModel:
    """Estimate a model without the rare n-grams. This function runs on the host.

    As in KenLM's `lmplz`, discounts and totals come from all the counts, and the mass of a dropped
    n-gram joins the back-off mass of its context.

    Args:
        counts: The counts of a corpus.
        thresholds: For each order from the unigrams up, the largest count that is dropped, as in
            `[0, 1]` or `"0,1"`. The thresholds must not decrease, and the last one also applies to
            the remaining orders.
        smoother: The smoother, by default `ModifiedKneserNey()`.
        vocabulary_size: Cut the alphabet to this size, which may only remove dropped ids. A dropped
            id that stays keeps its part of the uniform distribution.

    Returns:
        The pruned model, which sums to one.
    """
    check_counts(counts)
    check_host_call("prune_by_count", _INSTEAD, counts, thresholds, smoother)
    limits, alphabet = per_order_thresholds(thresholds, counts.order), counts.alphabet
    dropped = [
        (level.counts <= limit) & (level.carries is None or level.carries == 0)
        for level, limit in zip(counts.levels, limits, strict=True)
    ]
    special = [n for n in (alphabet.boundary, alphabet.unknown) if n is not None]
    dropped[0] = dropped[0].at[np.array(special)].set(False)
    if vocabulary_size is not None:
        least = int(np.flatnonzero(~to_host(dropped[0]))[-1]) + 1
        check_integer("`vocabulary_size`", vocabulary_size, least, alphabet.size)
        alphabet = replace(alphabet, size=vocabulary_size)
    tables = tables_of(smooth(counts, smoother, alphabet.size, dropped)[0])
    kept = [~to_host(gone)[: len(t.tokens)] for gone, t in zip(dropped, tables, strict=True)]
    kept[0] = tables[0].tokens < alphabet.size
    return model_of(restricted(tables, kept), alphabet)


def per_order_thresholds(thresholds: Sequence[int] | str, order: int) -> list[int]:
    """Check the thresholds, and repeat the last one for the remaining orders."""
    limits = np.ravel(thresholds).tolist()
    if isinstance(thresholds, str):
        with contextlib.suppress(ValueError):
            limits = [int(n) for n in thresholds.split(",")]
    whole = all(isinstance(n, numbers.Integral) and 0 <= int(n) < 2**31 for n in limits)
    if not (whole and 0 < len(limits) <= order and limits == sorted(limits)):
        raise InputError(
            f"The pruning thresholds are {limits}; give up to {order} counts that do not decrease, "
            "from the unigrams up. For example, 0,0,1 drops trigrams and longer n-grams seen once."
        )
    return limits + limits[-1:] * (order - len(limits))


@keeps_shards
def prune_by_entropy(
    model: BackoffModel, threshold: float | None = None, *, size: int | None = None
) -> BackoffModel:
    """Drop the n-grams that matter least (Stolcke 1998). This function runs on the host.

    Unigrams stay, and so do the context and the suffix of every n-gram that stays.

    Args:
        model: A back-off model, which may be imported or sharded.
        threshold: Drop each n-gram whose removal alone would raise the model's perplexity on its
            own text by less than this fraction.
        size: In place of a threshold, the number of n-grams to keep, including the unigrams.

    Returns:
        The pruned model. It sums to one, even if `model` does not.
    """
    check_host_call("prune_by_entropy", _INSTEAD, model, threshold, size)
    if (threshold is None) == (size is None):
        raise InputError("Give a threshold or a size to prune to, and not both.")
    if threshold is not None:
        check_interval("`threshold`", threshold, 0, math.inf, "[)")
    tables, vocabulary = tables_of(model), model.alphabet.size
    if size is not None:
        check_integer("`size`, which includes the unigrams,", size, vocabulary, 2**63 - 1)
    rows = sum(len(table.tokens) for table in tables)
    memory.require(_PEAK_BYTES * rows, f"pruning {rows:,} n-grams", "Prune by count first.")

    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        orders = normalized_tables(model, tables)
        costs = _costs(orders, model.alphabet.boundary)
        if threshold is not None:
            kept = [cost >= math.log1p(threshold) for cost in costs]
        else:
            kept = _costliest(costs, min(size or 0, rows))
        return model_of(restricted(_reweighted(tables, orders, kept), kept), model.alphabet)


def _costs(orders: list[NormalizedTable], boundary: int) -> list[np.ndarray]:
    """Return the relative entropy of dropping each n-gram.

    An n-gram costs at least as much as any n-gram of which it is the context or the suffix.
    """
    # A context's probability is the product of its tokens'. A sentence starts as often as it ends.
    costs, history = [np.full(len(orders[0].probs), np.inf)], orders[0].probs
    for lower, order in pairwise(orders):
        p, q = order.probs, lower.probs[order.suffixes]
        backoff, unseen = order.backoffs[order.contexts], order.unseen_mass[order.contexts]
        reserved = backoff * unseen
        after = (reserved + p) / (unseen + q)
        cost = np.where(p > 0, p * np.log(p / (after * q)), 0)
        cost += np.where(reserved > 0, reserved * np.log(backoff / after), 0)
        history = history[order.contexts]
        costs.append(np.maximum(np.nan_to_num(history * cost, nan=np.inf, posinf=np.inf), 0))
        history = history * p
    for n in range(len(orders) - 1, 1, -1):
        np.maximum.at(costs[n - 1], orders[n].contexts, costs[n])
        np.maximum.at(costs[n - 1], orders[n].suffixes, costs[n])
    return costs


def _costliest(costs: list[np.ndarray], size: int) -> list[np.ndarray]:
    """Mark the `size` costliest n-grams. Ties favour lower orders, which higher orders need."""
    joined = np.concatenate(costs)
    limit = np.partition(joined, -size)[-size]
    kept = joined > limit
    kept[np.flatnonzero(joined == limit)[: size - np.count_nonzero(kept)]] = True
    return np.split(kept, np.cumsum([len(cost) for cost in costs])[:-1])


def _reweighted(
    tables: list[NgramTable], orders: list[NormalizedTable], kept: list[np.ndarray]
) -> list[NgramTable]:
    """Recompute the back-off weights, so that each context sums to one over the kept n-grams."""
    result = [t._replace(log_probs=np.log(o.probs)) for t, o in zip(tables, orders, strict=True)]
    for n, (lower, order) in enumerate(pairwise(orders)):
        gone, size = ~kept[n + 1], len(order.unseen_mass)
        contexts = order.contexts[gone]
        reserved = order.backoffs * order.unseen_mass
        reserved += np.bincount(contexts, order.probs[gone], size)
        unseen = order.unseen_mass + np.bincount(contexts, lower.probs[order.suffixes[gone]], size)
        log_backoffs = np.where(unseen > 0, np.log(reserved / unseen), 0)
        result[n] = result[n]._replace(log_backoffs=log_backoffs)
    return result
