"""Score a stream of any length, in blocks of one shape."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm import devices
from jaxlm.errors import check_integer
from jaxlm.model import Ids, Model, scoring_width, signature
from jaxlm.text.streams import PAD, Alphabet, as_stream, is_unknown, sentence_spans

_BLOCKS_IN_FLIGHT = 4


@dataclass(frozen=True, eq=False)
class SentenceScores:
    """For each sentence: its natural log-probability, its predictions, and the unknown ones."""

    log_prob: Float[np.ndarray, " sentences"]
    tokens: Int[np.ndarray, " sentences"]
    oov: Int[np.ndarray, " sentences"]

    @property
    def perplexity(self) -> Float[np.ndarray, " sentences"]:
        with np.errstate(over="ignore"):
            return np.exp(-self.log_prob / self.tokens)


def score_tokens(
    model: Model, stream: Any, *, block_size: int | None = None
) -> Float[np.ndarray, " _tokens"]:
    """The natural log-probability of each token, and 0 for padding.

    The device sees `block_size` new tokens at a time, after the context that they need, so its
    memory is bounded and one compilation serves every stream.
    """
    stream = as_stream(stream, model.alphabet)
    overlap = model.context_size
    if block_size is None:
        block_size = max(devices.working_set() // scoring_width(model), overlap, 32)
    check_integer("The block size", block_size, 1)
    score = partial(_log_probs, signature(model), jax.device_put(model))
    padded = np.pad(stream, (overlap, -len(stream) % block_size), constant_values=PAD)
    scores = np.empty((-(-len(stream) // block_size), block_size), np.float32)
    pending: deque[tuple[int, Array]] = deque()
    for n in range(len(scores)):
        pending.append((n, score(padded[n * block_size :][: overlap + block_size])))
        while len(pending) > (_BLOCKS_IN_FLIGHT if n + 1 < len(scores) else 0):
            done, block = pending.popleft()
            scores[done] = np.asarray(block)[overlap:]
    return scores.ravel()[: len(stream)]


def score_sentences(model: Model, stream: Any) -> SentenceScores:
    """The score of each sentence of a stream, its end included, summed in float64."""
    stream = as_stream(stream, model.alphabet)
    return sum_sentences(score_tokens(model, stream), stream, model.alphabet)


def sum_sentences(scores: np.ndarray, stream: np.ndarray, alphabet: Alphabet) -> SentenceScores:
    starts, stops = sentence_spans(stream, alphabet.boundary)
    return SentenceScores(
        log_prob=np.add.reduceat(scores, starts, dtype=np.float64),
        tokens=stops - starts,
        oov=np.add.reduceat(is_unknown(stream, alphabet), starts, dtype=np.int64),
    )


def next_log_probs(model: Model, context: Any = ()) -> Float[np.ndarray, " vocabulary"]:
    """The natural log-probability of every token after `context`, whose ids are checked."""
    return np.asarray(_next_log_probs(signature(model), model, context_window(model, context)))


def context_window(model: Model, context: Any) -> Int[np.ndarray, " size"]:
    """Check a context, and cut or pad it to the one length that the model reads."""
    size = model.context_size
    padded = np.pad(as_stream(context, model.alphabet), (size, 0), constant_values=PAD)
    return padded[len(padded) - size :]


@jax.jit(static_argnums=0)
def _log_probs(_signature: int, model: Model, block: Ids) -> Array:
    return model.log_probs(block)


@jax.jit(static_argnums=0)
def _next_log_probs(_signature: int, model: Model, context: Ids) -> Array:
    return model.next_log_probs(context)
