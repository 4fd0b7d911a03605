"""This study compares many models under `vmap` with one compiled program run for each in turn.

The count models are Kneser-Ney trigrams with different discounts; each is estimated and then scores
a text. The networks are the small one with different seeds, and each trains for one epoch.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import workloads
from benchmarks.bench import Bench
from jaxlm import neural, ngram
from jaxlm.bench import precision
from jaxlm.bench.corpus import SEED
from jaxlm.bench.shapes import SMALL
from jaxlm.bench.variants import Variant


def run(bench: Bench) -> None:
    corpus = bench.corpus.sized(bench.pick(200, 20_000, 100_000))
    counts = ngram.count(corpus.stream, corpus.alphabet, order := bench.pick(2, 3, 3))
    steps = bench.pick(2, 20, 100)

    def smooth(discount: jax.Array, counts: ngram.Counts, stream: jax.Array) -> jax.Array:
        return ngram.estimate(counts, ngram.KneserNey(discount)).log_probs(stream).mean()

    def train(seed: jax.Array, stream: jax.Array) -> jax.Array:
        done = neural.train_pure(SMALL.model(seed), stream, jax.random.key(SEED), SMALL.recipe())
        return done.train_loss.mean()

    for size in bench.pick([2], [1, 4, 16], [1, 8, 64], [1, 8, 64, 512]):
        settings: dict[str, Any] = {"unit": "model", "at": ("models", size)}
        discounts = np.linspace(0.3, 0.9, size, dtype=np.float32)
        variants = _both(smooth, discounts, counts, corpus.stream)
        sizes = workloads.sizes(corpus, order)
        bench.race("count models", variants, **settings, **sizes, dtype="float32")
        variants = _both(train, np.arange(size, dtype=np.int32), SMALL.stream(corpus, steps))
        settings |= SMALL._asdict() | {"products": precision.products()}
        # TF32 keeps three digits, and one model's products need not be rounded as many models' are.
        tolerance = 1e-3 if settings["products"] == "float32" else 1e-2
        bench.race("networks", variants, **settings, tolerance=tolerance, steps=steps)


def _both(function: Callable[..., Any], values: np.ndarray, *shared: Any) -> dict[str, Variant]:
    one, count = jax.jit(function), len(values)
    return {
        "one after another": Variant(
            lambda values, *shared: [one(value, *shared) for value in values],
            count,
            (list(values), *shared),
            calls=count,
        ),
        "vmap": Variant(
            jax.jit(jax.vmap(function, (0, *[None] * len(shared)))), count, (values, *shared)
        ),
    }
