"""The sizes, texts and models that several studies measure."""

from functools import lru_cache
from typing import Any

import numpy as np

import jaxlm
from benchmarks.bench import Bench
from jaxlm import ngram
from jaxlm.bench.corpus import SEED, Corpus
from jaxlm.bench.shapes import LARGE, MEDIUM, SMALL, Shape


def order(bench: Bench) -> int:
    """Return the count models' order. It is low in a short run, since each order must compile."""
    return bench.pick(2, 3, 5)


def main_corpus(bench: Bench) -> Corpus:
    """The corpus as it is, or for an accelerator grown tenfold."""
    return _grown(bench.corpus, main_tokens(bench))


def main_tokens(bench: Bench) -> int:
    return len(bench.corpus) * bench.pick(1, 1, 1, 10)


_grown = lru_cache(1)(Corpus.sized)


def networks(bench: Bench) -> dict[str, tuple[Shape, int]]:
    """The small model and one that fills the device, with the steps to time."""
    name = bench.pick("medium", "medium", "medium", "large")
    shape = bench.pick(Shape(50, 2, 8, 8, 64), MEDIUM, MEDIUM, LARGE)
    if bench.accelerated and bench.scale == "tiny":
        name, shape = "large", shape._replace(dtype=LARGE.dtype)
    return {"small": (SMALL, bench.pick(4, 200, 2000)), name: (shape, bench.pick(2, 4, 16, 100))}


def sentence_counts(bench: Bench) -> list[int]:
    """The numbers of sentences that a curve of sampling draws in a call."""
    return bench.pick([2], powers(4, 1024), powers(4, 16_384))


def powers(base: int, largest: int) -> list[int]:
    return [base**n for n in range(largest.bit_length()) if base**n <= largest]


def sizes(corpus: Corpus, order: int | None = None) -> dict[str, Any]:
    """The details of a race on this corpus, or on its count model of this order."""
    found = {"tokens": len(corpus), "vocabulary": corpus.alphabet.size}
    return found if order is None else found | {"order": order}


def count_model(stream: Any, alphabet: jaxlm.Alphabet, order: int) -> ngram.BackoffModel:
    return ngram.estimate(ngram.count(stream, alphabet, order))


def phrases(corpus: Corpus, count: int, length: int = 8) -> np.ndarray:
    """N-grams from seeded places of the corpus, one in each row."""
    starts = np.random.default_rng(SEED).integers(len(corpus), size=count)
    return corpus.stream.take(starts[:, None] + np.arange(length), mode="wrap")
