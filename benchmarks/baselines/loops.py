"""Helpers that the slow loops share."""

import inspect
from typing import Any

import numpy as np

from jaxlm.bench.corpus import Corpus


class Eager:
    """A model whose queries run an operation at a time. `jax.disable_jit` would be slower than a
    user's eager code, because it also takes apart the functions of `jax.numpy`.
    """

    def __init__(self, model: Any) -> None:
        self.log_probs, self.next_log_probs = (
            inspect.unwrap(query).__get__(model)
            for query in (type(model).log_probs, type(model).next_log_probs)
        )


def shares(corpus: Corpus) -> tuple[int, int, int]:
    """How many tokens to give an eager loop, another Python loop, and a compiled loop.

    The last is a number of whole sentences.
    """
    ends = np.cumsum(corpus.lengths)
    tenth = int(ends[ends.searchsorted(len(corpus) // 10)])
    return 2 + len(corpus) // 20_000, 2 + len(corpus) // 100, tenth
