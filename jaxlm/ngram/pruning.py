"""Prune a model, by the counts of its n-grams, by relative entropy or to a vocabulary."""

import contextlib
import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlm.errors import InputError, check_integer, check_interval
from jaxlm.model import check_host_call
from jaxlm.ngram import marginals
from jaxlm.ngram.columns import MISSING
from jaxlm.ngram.counting.counts import Counts, check_counts
from jaxlm.ngram.estimation import smooth
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.sharding import keeps_shards
from jaxlm.ngram.smoothers import Smoother
from jaxlm.ngram.tables import (
    NgramTable,
    NormalizedTable,
    logarithms,
    model_of,
    normalized_tables,
    restricted,
    sort_keys,
    table_above,
    tables_of,
    unigram_table,
)
from jaxlm.runtime import forks, memory
from jaxlm.runtime.transfers import to_host
from jaxlm.streams import Alphabet

# The peak host memory for each n-gram while pruning by entropy.
_PEAK_BYTES = 120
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

    Unigrams stay, and so do the context and the suffix of every n-gram that stays. A context counts
    as often as the model would generate it. The remaining probabilities are then refitted, so that
    the lower orders make up for the dropped n-grams.

    Args:
        model: A back-off model, which may be imported or sharded.
        threshold: Drop each n-gram whose removal alone would raise the model's perplexity on its
            own text by less than this fraction.
        size: In place of a threshold, the number of n-grams to keep, including the unigrams.

    Returns:
        The pruned model. It sums to one, even if `model` does not.
    """
    check_host_call("prune_by_entropy", _INSTEAD, model, threshold, size)
    check_target(threshold, size)
    tables, vocabulary = tables_of(model), model.alphabet.size
    if size is not None:
        check_integer("`size`, which includes the unigrams,", size, vocabulary, 2**63 - 1)
    rows = sum(len(table.tokens) for table in tables)
    memory.require(_PEAK_BYTES * rows, f"pruning {rows:,} n-grams", "Prune by count first.")

    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        orders = normalized_tables(model, tables)
        del tables
        states = marginals.generated_states(orders)
        costs = _costs(orders, states)
        if threshold is not None:
            kept = [cost >= math.log1p(threshold) for cost in costs]
        else:
            kept = _costliest(costs, min(size or 0, rows))
        del costs
        target = marginals.target_for(orders, states, kept)
        del states
        orders = _without_dropped(orders, kept)
        orders = marginals.refitted(orders, target)
    return model_of(logarithms(orders), model.alphabet)


def check_target(threshold: float | None, size: int | None) -> None:
    """Check the arguments of `prune_by_entropy` that can be checked without the model."""
    if (threshold is None) == (size is None):
        raise InputError("Give a threshold or a size to prune to, and not both.")
    if threshold is not None:
        check_interval("`threshold`", threshold, 0, math.inf, "[)")


def _costs(orders: list[NormalizedTable], states: list[np.ndarray]) -> list[np.ndarray]:
    """Return the relative entropy of dropping each n-gram.

    The cost depends on which longer n-grams go too, so it is the larger of two extremes. If all
    of them stay, the stored probabilities apply. If all go, the marginals of the model's text do.

    An n-gram costs at least as much as any n-gram of which it is the context or the suffix.
    """
    counts, escapes = marginals.expected_counts(orders, states)
    marginals.add_to_suffixes(orders, counts)
    costs, lower = [np.full(len(orders[0].probs), np.inf)], unigram_table(counts[0])
    for n, order in enumerate(orders[1:], 1):
        marginal = table_above(lower, order.contexts, order.suffixes, counts[n], escapes[n])
        history = escapes[n] + np.bincount(order.contexts, counts[n], len(escapes[n]))
        cost = np.maximum(_divergences(orders[n - 1], order), _divergences(lower, marginal))
        cost = np.where(counts[n] > 0, history[order.contexts] * cost, 0)
        costs.append(np.maximum(np.nan_to_num(cost, nan=np.inf, posinf=np.inf), 0))
        lower = marginal
    for n in range(len(orders) - 1, 1, -1):
        np.maximum.at(costs[n - 1], orders[n].contexts, costs[n])
        np.maximum.at(costs[n - 1], orders[n].suffixes, costs[n])
    return costs


def _divergences(lower: NormalizedTable, order: NormalizedTable) -> np.ndarray:
    """Return how far dropping each n-gram alone moves the distribution of its context."""
    p, q = order.probs, lower.probs[order.suffixes]
    backoff, unseen = order.backoffs[order.contexts], order.unseen_mass[order.contexts]
    reserved = backoff * unseen
    after = (reserved + p) / (unseen + q)
    divergence = np.where(p > 0, p * np.log(p / (after * q)), 0)
    return divergence + np.where(reserved > 0, reserved * np.log(backoff / after), 0)


def _costliest(costs: list[np.ndarray], size: int) -> list[np.ndarray]:
    """Mark the `size` costliest n-grams. Ties favour lower orders, which higher orders need."""
    joined = np.concatenate(costs)
    limit = np.partition(joined, -size)[-size]
    kept = joined > limit
    kept[np.flatnonzero(joined == limit)[: size - np.count_nonzero(kept)]] = True
    return np.split(kept, np.cumsum([len(cost) for cost in costs])[:-1])


def _without_dropped(
    orders: list[NormalizedTable], kept: list[np.ndarray]
) -> list[NormalizedTable]:
    """Keep some n-grams as they are, and leave the probability of the others for backing off."""
    result = orders[:1]
    for order, below, keep in zip(orders[1:], kept, kept[1:], strict=False):
        reserved = order.reserved + np.bincount(order.contexts, order.probs * ~keep, len(below))
        places = np.cumsum(below, dtype=np.int32) - 1
        keys = places[order.contexts[keep]], places[order.suffixes[keep]]
        result.append(table_above(result[-1], *keys, order.probs[keep], reserved[below]))
    return result


@keeps_shards
def prune_by_vocabulary(model: BackoffModel, ids: Any) -> BackoffModel:
    """Keep only the n-grams that consist of some tokens. This function runs on the host.

    As in KenLM's `filter`, no weight changes. A text of these tokens therefore scores as it did
    before, and the model sums to less than one.

    Args:
        model: A back-off model, which may be imported or sharded.
        ids: The ids to keep, in any order. The boundary and the unknown id are always kept.

    Returns:
        A model of a smaller alphabet, in which the kept ids are renumbered from 0 in their order.

    Examples:
        >>> tokenizer, stream = jaxlm.tokenize(["a b", "a c"])
        >>> model = ngram.estimate(ngram.count(stream, tokenizer.alphabet, 2), ngram.AddK(1))
        >>> ngram.prune_by_vocabulary(model, tokenizer.encode("a c")).sizes.tolist()
        [4, 3]
    """
    check_host_call("prune_by_vocabulary", _INSTEAD, model, ids)
    tables, alphabet, ids = tables_of(model), model.alphabet, np.ravel(ids)
    if ids.dtype.kind not in "iu" or not len(ids) or ids.min() < 0 or ids.max() >= alphabet.size:
        raise InputError(f"`ids` must be one or more integers from 0 to {alphabet.size - 1:,}.")
    listed = np.zeros(alphabet.size, bool)
    listed[ids] = listed[[n for n in (alphabet.boundary, alphabet.unknown) if n is not None]] = True
    new_ids = np.cumsum(listed, dtype=np.int32) - 1

    # The index orders the rows of a context by a hash of their ids, so they are sorted again.
    result: list[NgramTable] = []
    places = np.zeros(1, np.int32)
    for table in tables:
        rows = np.flatnonzero((places[table.contexts] != MISSING) & listed[table.tokens])
        contexts, tokens = places[table.contexts[rows]], new_ids[table.tokens[rows]]
        ranks = np.argsort(sort_keys(contexts, tokens) if result else tokens)
        weights = table.log_probs[rows[ranks]], table.log_backoffs[rows[ranks]]
        result.append(NgramTable(contexts[ranks], tokens[ranks], *weights))
        places = np.full(len(table.tokens), MISSING, np.int32)
        places[rows[ranks]] = np.arange(len(rows))
    unknown = None if alphabet.unknown is None else int(new_ids[alphabet.unknown])
    return model_of(result, Alphabet(int(listed.sum()), int(new_ids[alphabet.boundary]), unknown))
