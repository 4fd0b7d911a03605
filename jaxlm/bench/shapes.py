"""The feed-forward models that are measured, and how they train."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxlm import neural
from jaxlm.bench.corpus import SEED, Corpus
from jaxlm.streams import Alphabet

LEARNING_RATE = 1e-3
# One object, because `jit` tells optimisers apart by identity.
ADAM = optax.adam(LEARNING_RATE)


class Shape(NamedTuple):
    """A feed-forward model, and the batch that it trains on."""

    vocabulary: int
    context: int
    embedding: int
    hidden: int
    batch: int
    dtype: str = "float32"

    def model(self, seed: Any = SEED) -> neural.FeedForward:
        return neural.feed_forward(
            jax.random.key(seed),
            Alphabet(self.vocabulary),
            context=self.context,
            embedding=self.embedding,
            hidden=self.hidden,
            dropout=0,
            dtype=self.dtype,
        )

    def stream(self, corpus: Corpus, steps: int) -> np.ndarray:
        return corpus.sized(steps * self.batch).folded(self.vocabulary).stream[: steps * self.batch]

    def recipe(self, epochs: int = 1) -> neural.Recipe:
        """Return the baselines' recipe: the full softmax, no held-out text and no bias change."""
        plain: dict[str, Any] = {"negatives": 0, "holdout": 0, "unigram_start": False}
        return neural.Recipe(epochs=epochs, batch_size=self.batch, optimizer=ADAM, **plain)

    @property
    def flops_per_token(self) -> int:
        """The matrix work of training: one forward and two backward products for each layer."""
        return 6 * self.hidden * (self.context * self.embedding + self.vocabulary)


SMALL = Shape(27, 5, 64, 64, 32)
MEDIUM = Shape(10_000, 4, 128, 256, 1024)
LARGE = Shape(32_768, 8, 512, 2048, 16_384, "bfloat16")
