"""How well other tokens would fit in a place, judged by both its sides."""

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from jaxlm import tuning
from jaxlm.inference.decoding import score_next
from jaxlm.inference.scoring import score_tokens
from jaxlm.model import Model, scoring_width, signature
from jaxlm.text.streams import PAD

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
