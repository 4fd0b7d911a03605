"""Candidate replacements for a word: similar spellings, and how well they fit in context."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from jaxlm.inference.decoding import score_next
from jaxlm.inference.scoring import score_tokens
from jaxlm.model import Model, scoring_width, signature
from jaxlm.runtime import tuning
from jaxlm.streams import PAD

# Find the words of a vocabulary that are spelt nearly as a given one is.

# Nothing longer is taken for a word.
_LONGEST = 40


class Spellings:
    """Words, to be searched by edit distance. Case is ignored."""

    def __init__(self, words: Sequence[str]) -> None:
        lowered = [word.lower() if len(word.lower()) <= _LONGEST else "" for word in words]
        lengths = np.array([len(word) for word in lowered])
        self._ids = np.argsort(lengths, kind="stable")
        self._lengths = lengths[self._ids]
        self._letters = _letters(lowered)[self._ids]
        self._sets = _sets(self._letters)

    def near(self, word: str, edits: int) -> dict[int, int]:
        """The distance of each word within `edits`, by its id: the nearest and first ones first.

        An edit adds at most one letter to a word's set of letters and removes at most one, which
        rules out nearly all of the vocabulary before any distance is worked out.
        """
        letters = _letters([word.lower()])
        size, own = letters.shape[1], _sets(letters)
        start, stop = np.searchsorted(self._lengths, [max(size - edits, 1), size + edits + 1])
        sets = self._sets[start:stop]
        changed = np.maximum(np.bitwise_count(sets & ~own), np.bitwise_count(own & ~sets))
        if not len(rows := start + np.flatnonzero(changed <= edits)):
            return {}
        table = _distances(letters[0], self._letters[rows, : size + edits])
        distances, ids = table[np.arange(len(rows)), self._lengths[rows]], self._ids[rows]
        order = np.lexsort([ids, distances])[: np.count_nonzero(distances <= edits)]
        return dict(zip(ids[order].tolist(), distances[order].tolist(), strict=True))


def _letters(words: list[str]) -> np.ndarray:
    """Code points, a word to a row, padded with zeros."""
    return np.array(words, str).view(np.uint32).reshape(len(words), -1)


def _sets(letters: np.ndarray) -> np.ndarray:
    bits = np.where(letters > 0, np.uint64(1) << (letters % 64), np.uint64(0))
    return np.bitwise_or.reduce(bits, axis=1)


def _distances(word: np.ndarray, others: np.ndarray) -> Int[np.ndarray, "others prefixes"]:
    """From `word` to each prefix of the others: the fewest letters to insert, delete or change,
    or pairs of neighbours to swap (Damerau 1964), with no letter edited twice.
    """
    steps = np.arange(others.shape[1] + 1)
    same = others == word[:, None, None]
    earlier = last = np.broadcast_to(steps, (len(others), len(steps)))
    for n in range(len(word)):
        row = last + 1
        row[:, 1:] = np.minimum(row[:, 1:], last[:, :-1] + ~same[n])
        if n:
            swapped = same[n, :, :-1] & same[n - 1, :, 1:]
            np.minimum(row[:, 2:], earlier[:, :-2] + 1, out=row[:, 2:], where=swapped)
        earlier, last = last, np.minimum.accumulate(row - steps, axis=1) + steps  # insertions
    return last


# How well other tokens would fit in a place, judged by both its sides.

# The most tokens that are read on each side.
_REACH = 8
# Stands in for a probability of zero, which would make all tokens tie wherever one is impossible.
_FLOOR = -30.0
_FILLERS = 8


def windows(model: Model, stream: Int[np.ndarray, " tokens"]) -> Int[np.ndarray, "tokens width"]:
    """Each token in the middle of a row, with what the model reads of its own sentence around it.

    Padding starts every row, so that rows can be scored end to end.
    """
    reach = min(model.context_size, _REACH) + 1
    sentences = np.cumsum(np.append(0, stream[:-1] == model.alphabet.boundary))
    ids, owners = (
        sliding_window_view(np.pad(column, reach, constant_values=PAD), 2 * reach + 1)[:, :-1]
        for column in (stream, sentences)
    )
    return np.where((owners == sentences[:, None]) & (np.arange(2 * reach) > 0), ids, PAD)


def fit(
    model: Model, rows: Int[np.ndarray, "places width"], tokens: Int[np.ndarray, " places"]
) -> Float[np.ndarray, "places after"]:
    """The log-probabilities of a token put in the middle of each window, and of those after it."""
    rows, middle = rows.copy(), rows.shape[1] // 2
    rows[:, middle] = tokens
    return np.maximum(score_tokens(model, rows.ravel()).reshape(rows.shape)[:, middle:], _FLOOR)


def likeliest(
    model: Model, rows: Int[np.ndarray, "places width"], count: int
) -> Int[np.ndarray, "places _count"]:
    """The `count` likeliest tokens for the middle of each window, by what comes before it."""
    count, size = min(count, model.alphabet.size), model.alphabet.size
    block = min(max(tuning.current().working_set // max(size, scoring_width(model)), 1), 256)
    contexts = np.pad(rows[:, : rows.shape[1] // 2], [(0, -len(rows) % block), (0, 0)])
    blocks = contexts.reshape(-1, block, contexts.shape[1])
    found = [_likeliest(signature(model), count, model, each) for each in blocks]
    return np.concatenate([np.zeros((0, count), np.int32), *found])[: len(rows)]


def background(model: Model, tokens: Int[np.ndarray, " places"]) -> Float[np.ndarray, " places"]:
    """About how common each token is: the log of its mean probability after some arbitrary ones."""
    stream = np.full((len(tokens), _FILLERS, 3), PAD, np.int32)
    stream[..., 1] = np.linspace(model.alphabet.size // 2, model.alphabet.size - 1, _FILLERS)
    stream[..., 2] = tokens[:, None]
    scores = score_tokens(model, stream.ravel()).reshape(stream.shape)[..., 2]
    return np.log(np.exp(np.maximum(scores, _FLOOR)).mean(axis=1))


@jax.jit(static_argnums=(0, 1))
def _likeliest(_signature: int, count: int, model: Model, contexts: Array) -> Array:
    return jax.lax.top_k(score_next(model, contexts, contexts.shape[1]), count)[1]
