"""Helpers that the slow loops share."""

import copy
import inspect
from typing import Any

import numpy as np

from jaxlm.bench.corpus import Corpus
from jaxlm.streams import PAD


def eager(model: Any) -> Any:
    """Return a copy whose queries run an operation at a time. `jax.disable_jit` would be slower
    than a user's eager code, because it also takes apart the functions of `jax.numpy`.
    """
    unjitted = copy.copy(model)
    for name in "log_probs", "next_log_probs":
        vars(unjitted)[name] = inspect.unwrap(getattr(type(model), name)).__get__(model)
    return unjitted


def bucketed(corpus: Corpus, tokens: int, rows: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Batch the sentences of the first `tokens` tokens, up to `rows` at a time.

    Sentences are grouped by length and padded to a power of two, so there is little padding and
    few shapes compile. Return the batches, and each token's place in all of them laid end to end.
    """
    lengths = Corpus(corpus.stream[:tokens], corpus.words).lengths
    starts, widths = np.cumsum(lengths) - lengths, 2 ** np.ceil(np.log2(lengths)).astype(int)
    batches: list[np.ndarray] = []
    for width in np.unique(widths):
        chosen, columns = (widths == width).nonzero()[0][:, None], np.arange(width)
        positions = np.where(columns < lengths[chosen], starts[chosen] + columns, tokens)
        height = min(rows, len(chosen))
        filled = np.pad(positions, [(0, -len(chosen) % height), (0, 0)], constant_values=tokens)
        batches += list(filled.reshape(-1, height, width))
    ids = np.append(corpus.stream[:tokens], np.int32(PAD))
    return [ids[batch] for batch in batches], np.concatenate(batches, None).argsort()[:tokens]


def shares(corpus: Corpus) -> tuple[int, int, int]:
    """How many tokens to give an eager loop, another Python loop, and a compiled loop.

    The last is a number of whole sentences.
    """
    ends = np.cumsum(corpus.lengths)
    tenth = int(ends[ends.searchsorted(len(corpus) // 10)])
    return 2 + len(corpus) // 20_000, 2 + len(corpus) // 100, tenth
