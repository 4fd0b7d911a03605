"""What batching buys. The same work is done a token a call, a sentence a call, and many at once.

The count model has a vocabulary of 1,000 and the network is the small one. The loops find their
inputs on the device. In them, training is the sum over tokens of a gradient, or of a count in a
dense table of trigrams over 27 ids, and sampling builds each distribution.

The curves use jaxlm's own functions, and wait for each call. A network's training is the exception:
there a call is one step of a compiled epoch.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import workloads
from benchmarks.baselines import host, sampling, scoring, training
from benchmarks.bench import Bench
from benchmarks.corpus import Corpus
from benchmarks.variants import Variant
from benchmarks.workloads import SMALL
from jaxlm import ngram

HEADLINE = True


def run(bench: Bench) -> None:
    order, length = workloads.order(bench), bench.pick(2, 4, 64)
    text = bench.corpus.sized(bench.pick(400, 50_000, 200_000)).clipped(length)
    words, letters = text.folded(bench.pick(20, 1000, 1000)), text.folded(SMALL.vocabulary)
    counts = ngram.count(words.stream, words.alphabet, order)
    counted, network = ngram.estimate(counts, ngram.Absolute(host.DISCOUNT)), SMALL.model()
    table = training.counts(SMALL.vocabulary)
    rows = bench.pick(4, 64, 256)
    families: list[tuple[str, Any, Any, Corpus, training.Statistic]] = [
        ("count model", counted, host.CountModel(words, order), words, table),
        ("network", network, host.Network(network), letters, training.gradient(network)),
    ]
    for family, model, on_host, corpus, statistic in families:
        shape = {"vocabulary": model.alphabet.size, "context": model.context_size}
        details: dict[str, Any] = shape | {"dtype": "float32", "longest_sentence": length}
        # With TF32 products, variants would draw different tokens.
        with bench.part(f"{family}: loops"), jax.default_matmul_precision("float32"):
            details |= {"matmul_precision": "float32", "baseline": "jitted loop"}
            bench.race(f"{family}: score", scoring.ways(model, on_host, corpus, rows), **details)
            ways = training.ways(network, statistic, letters, rows)
            small: dict[str, Any] = details | {"vocabulary": SMALL.vocabulary}
            bench.race(f"{family}: train", ways, **small)
            ways = sampling.ways(model, on_host, rows, bench.pick(2, 16, 32))
            bench.race(f"{family}: sample", ways, **details)
        if bench.process > 0:  # the curves are mostly compilation, and no headline
            continue
        with bench.part(f"{family}: curves"):
            _curves(bench, family, model, corpus, shape | {"dtype": "float32"})


def _curves(bench: Bench, family: str, model: Any, corpus: Corpus, details: dict[str, Any]) -> None:
    sizes = bench.pick([8], [16, 4096], [1, 16, 256, 4096, 65_536], [16**n for n in range(6)])
    stream = corpus.sized(max(4 * sizes[-1], len(corpus))).stream

    @jax.jit
    def count(block: jax.Array) -> ngram.Counts:
        return ngram.count_padded(block, model.alphabet, model.context_size + 1)

    for size in sizes:
        at = "tokens a call", size
        variant = _calls(model.log_probs, stream, size)
        bench.race(f"{family}: score by batch", {"jaxlm": variant}, at=at, **details)
        if isinstance(model, ngram.BackoffModel):
            variant = _calls(count, stream, size)
        else:
            steps = min(max(sizes[-1] // size, 4), 2000)
            variant = workloads.training(SMALL._replace(batch=size), bench.corpus, steps)
        bench.race(f"{family}: train by batch", {"jaxlm": variant}, at=at, **details)
    for size in bench.pick([2], [1, 256], [1, 16, 256, 4096]):
        variants = {"jaxlm": workloads.sampling(model, size)}
        bench.race(f"{family}: sample by batch", variants, at=("sentences a call", size), **details)


def _calls(function: Callable[..., Any], stream: np.ndarray, size: int) -> Variant:
    blocks = stream[: min(len(stream) // size, 64) * size].reshape(-1, size)
    return Variant(
        lambda *blocks: [jax.block_until_ready(function(block)) for block in blocks],
        blocks.size,
        tuple(blocks),
        calls=len(blocks),
    )
