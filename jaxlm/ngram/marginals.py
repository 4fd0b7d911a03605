"""Count the text that a model would generate, and refit a pruned model to those counts.

A back-off model is a Markov chain. Its *state* is the longest n-gram below the top order that ends
the text so far, so the expected counts of its text follow from its tables without sampling.

Every list here has one array for each order. An array of counts has an entry for each n-gram of the
order. An array of states or of escapes has one for each context, which is a row of the order below.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxlm.ngram.tables import NormalizedTable, quotient, table_above, unigram_table

# The number of tokens to generate after the longest contexts have filled.
_TOKENS = 12
_REFIT_STEPS = 2
# Refitting leaves every probability at least this fraction of what it was.
_FLOOR = 0.01


class Target(NamedTuple):
    """The expected counts that a pruned model should reproduce, in the rows of that model."""

    states: list[np.ndarray]
    counts: list[np.ndarray]
    escapes: list[np.ndarray]


def generated_states(orders: list[NormalizedTable]) -> list[np.ndarray]:
    """Return the probability of each state in a short text that starts without a context.

    Each position counts twice as much as the one before. The result is close to the stationary
    distribution (Roark et al. 2013), but includes every state that the unigrams can reach.
    """
    states = [np.ones(1), *(np.zeros(len(order.backoffs)) for order in orders[1:])]
    means = [np.zeros_like(each) for each in states]
    for _ in range(len(orders) + _TOKENS):
        *counts, top = expected_counts(orders, states)[0]
        states = [np.zeros(1), *counts]
        states[-1] += np.bincount(orders[-1].suffixes, top, len(states[-1]))
        means = [(mean + each) / 2 for mean, each in zip(means, states, strict=True)]
    return means


def expected_counts(
    orders: list[NormalizedTable], states: list[np.ndarray]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Predict one token from each state, in proportion to `states`.

    Returns:
        How often each n-gram is the longest match, and how often each context *escapes*, which
            means that the token is not stored after it.
    """
    counts: list[np.ndarray] = []
    escapes: list[np.ndarray] = []
    for order, (visits, exposures) in zip(orders[::-1], _exposures(orders, states), strict=True):
        counts.insert(0, order.probs * exposures)
        escapes.insert(0, order.reserved * visits)
    return counts, escapes


def _exposures(
    orders: list[NormalizedTable], states: list[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the weight with which each context and each n-gram is used, from the top order down.

    A context is used by its own state, and by every context that backs off to it. An n-gram is used
    like its context, except by the longer contexts that store its token themselves.
    """
    visits = states[-1]
    exposures = visits[orders[-1].contexts]
    for n in range(len(orders) - 1, 0, -1):
        yield visits, exposures
        order, lower = orders[n], orders[n - 1]
        passed = visits * order.backoffs
        visits = states[n - 1] + np.bincount(lower.suffixes, passed, len(states[n - 1]))
        whole = visits[lower.contexts]
        exposures = whole - np.bincount(order.suffixes, passed[order.contexts], len(whole))
        exposures[exposures < 1e-10 * whole] = 0  # This is rounding error.
    yield visits, exposures


def add_to_suffixes(orders: list[NormalizedTable], counts: list[np.ndarray]) -> None:
    """Turn counts of longest matches into counts of all occurrences, in place."""
    for n in range(len(counts) - 1, 0, -1):
        counts[n - 1] += np.bincount(orders[n].suffixes, counts[n], len(counts[n - 1]))


def target_for(
    orders: list[NormalizedTable], states: list[np.ndarray], kept: list[np.ndarray]
) -> Target:
    """Count what the whole model predicts from the states that remain after pruning.

    A dropped state is replaced by its longest kept suffix. Its own predictions are left out,
    because in a rare context they mostly repeat the training text.
    """
    kept_states = [np.ones(1, bool), *kept[:-1]]
    states = states[:1] + _moved_to_kept(orders, states[1:], kept)
    counts, escapes = expected_counts(orders, states)
    for n in range(len(orders) - 1, 0, -1):
        dropped = counts[n] * ~kept[n]
        escapes[n] += np.bincount(orders[n].contexts, dropped, len(escapes[n]))
        counts[n - 1] += np.bincount(orders[n].suffixes, dropped, len(counts[n - 1]))

    def select(arrays: list[np.ndarray], masks: list[np.ndarray]) -> list[np.ndarray]:
        return [array[mask] for array, mask in zip(arrays, masks, strict=True)]

    return Target(select(states, kept_states), select(counts, kept), select(escapes, kept_states))


def _moved_to_kept(
    orders: list[NormalizedTable], counts: list[np.ndarray], kept: list[np.ndarray]
) -> list[np.ndarray]:
    """Move the count of each dropped n-gram to its longest suffix that is kept."""
    counts = list(counts)
    for n in range(len(counts) - 1, 0, -1):
        dropped = np.bincount(orders[n].suffixes, counts[n] * ~kept[n], len(counts[n - 1]))
        counts[n - 1], counts[n] = counts[n - 1] + dropped, counts[n] * kept[n]
    return counts


def refitted(pruned: list[NormalizedTable], target: Target) -> list[NormalizedTable]:
    """Scale each probability by its target count over its own expected count, a few times.

    No context may reserve less for backing off than it does in `pruned`. A model's own text has
    fewer new n-grams than real text has, so that part of the fit would not carry over.
    """
    orders = pruned
    for _ in range(_REFIT_STEPS):
        used, orders = [*_exposures(orders, target.states)][::-1], []
        for n, (start, (visits, exposures)) in enumerate(zip(pruned, used, strict=True)):
            probs = quotient(target.counts[n], exposures, start.probs)
            probs = np.maximum(probs, _FLOOR * start.probs)
            if n == 0:
                orders.append(unigram_table(probs))
                continue
            now, before = (
                np.bincount(start.contexts, p, len(visits)) for p in (probs, start.probs)
            )
            least = start.reserved * quotient(now, before, 1)
            reserved = np.maximum(quotient(target.escapes[n], visits, 0), least)
            orders.append(table_above(orders[-1], start.contexts, start.suffixes, probs, reserved))
    return orders
