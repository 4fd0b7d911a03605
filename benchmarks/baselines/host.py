"""A count model and a network in plain Python and NumPy, which work on one token at a time."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlm import neural
from jaxlm.bench.corpus import BOUNDARY, Corpus

DISCOUNT = 0.75


class Table(NamedTuple):
    """The n-grams of one order, by the sorted key `row of the context * vocabulary + token`."""

    keys: np.ndarray
    counts: np.ndarray


def count_with_counter(corpus: Corpus, order: int) -> list[Counter[tuple[int, ...]]]:
    """The n-grams of orders 2 and up."""
    tokens = [BOUNDARY, *corpus.stream.tolist()]
    counters: list[Counter[tuple[int, ...]]] = [Counter() for _ in range(order - 1)]
    for start, stop in pairwise([0, *np.cumsum(corpus.lengths).tolist()]):
        shifts = [tokens[start + n : stop + 1] for n in range(order)]
        for n, counter in enumerate(counters, 2):
            counter.update(zip(*shifts[:n], strict=False))
    return counters


def count_with_unique(corpus: Corpus, order: int) -> Iterator[Table]:
    """The n-grams of orders 2 and up. A bigram's context has its id for a row."""
    stream = corpus.stream.astype(np.int64)
    places, contexts = np.arange(len(stream)), np.append(np.int64(BOUNDARY), stream[:-1])
    for n in range(2, order + 1):
        keys = contexts * len(corpus.words) + stream[places]
        if n == order:  # no order above needs the rows
            yield Table(*np.unique(keys, return_counts=True))
            return
        keys, rows, counts = np.unique(keys, return_inverse=True, return_counts=True)
        yield Table(keys, counts)
        growing = stream[places] != BOUNDARY
        places, contexts = places[growing] + 1, rows[growing]


class CountModel:
    """Absolute discounting over sorted tables."""

    def __init__(self, corpus: Corpus, order: int) -> None:
        self.size, self.tables = len(corpus.words), list(count_with_unique(corpus, order))
        counts = np.bincount(corpus.stream, minlength=self.size)
        lent = DISCOUNT * np.count_nonzero(counts) / self.size
        self.unigrams = (np.maximum(counts - DISCOUNT, 0) + lent) / len(corpus)
        self.shares, self.backoffs, contexts = [], [], self.size
        for keys, counts in self.tables:
            totals = np.bincount(keys // self.size, counts, contexts)
            distinct = np.bincount(keys // self.size, minlength=contexts)
            self.shares.append((counts - DISCOUNT) / totals[keys // self.size])
            self.backoffs.append(
                np.where(totals > 0, DISCOUNT * distinct / np.maximum(totals, 1), 1)
            )
            contexts = len(keys)

    def start(self) -> list[int]:
        """The state is the row of the context at each order, as far as there is one."""
        return [BOUNDARY]

    def advance(self, rows: list[int], token: int) -> tuple[float, list[int]]:
        """A token's log-probability, and the state after it."""
        probability, after = self.unigrams[token], [token]
        for row, table, shares, backoffs in self._orders(rows):
            key = row * self.size + token
            place = int(table.keys.searchsorted(key))
            probability *= backoffs[row]
            if place < len(shares) and table.keys[place] == key:
                probability += shares[place]
                after.append(place)
        return np.log(probability), self.start() if token == BOUNDARY else after

    def next_log_probs(self, rows: list[int]) -> np.ndarray:
        result = self.unigrams
        for row, table, shares, backoffs in self._orders(rows):
            span = slice(*table.keys.searchsorted([row * self.size, (row + 1) * self.size]))
            result = result * backoffs[row]
            result[table.keys[span] % self.size] += shares[span]
        return np.log(result)

    def after(self, rows: list[int], token: int) -> list[int]:
        return self.advance(rows, token)[1]

    def _orders(self, rows: list[int]) -> Iterator[tuple[int, Table, np.ndarray, np.ndarray]]:
        return zip(rows, self.tables, self.shares, self.backoffs, strict=False)


class Network:
    """A one-layer feed-forward model with a jaxlm model's weights. Its state is the window."""

    def __init__(self, model: neural.FeedForward) -> None:
        self.params, self.context = jax.device_get(model.params), model.context_size

    def start(self) -> list[int]:
        return [BOUNDARY] * self.context

    def advance(self, window: list[int], token: int) -> tuple[float, list[int]]:
        return self.next_log_probs(window)[token], self.after(window, token)

    def next_log_probs(self, window: list[int]) -> np.ndarray:
        return self._forward(window)[-1]

    def after(self, window: list[int], token: int) -> list[int]:
        return self.start() if token == BOUNDARY else [*window[1:], token]

    def add_gradient(self, total: Any, window: Any, token: int) -> None:
        """Add the gradient of a token's log-probability to a tree like the parameters'."""
        x, hidden, log_probs = self._forward(window)
        slope = -np.exp(log_probs)
        slope[token] += 1
        for name, below in ("output", hidden), ("hidden_0", x):
            total[name]["kernel"] += np.outer(below, slope)
            total[name]["bias"] += slope
            slope = self.params[name]["kernel"] @ slope * (name != "output" or hidden > 0)
        np.add.at(total["embedding"], window, slope.reshape(self.context, -1))

    def _forward(self, window: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        first, last = self.params["hidden_0"], self.params["output"]
        x = self.params["embedding"][window].ravel()
        hidden = np.maximum(x @ first["kernel"] + first["bias"], 0)
        logits = hidden @ last["kernel"] + last["bias"]
        logits -= logits.max()
        return x, hidden, logits - np.log(np.exp(logits).sum())
