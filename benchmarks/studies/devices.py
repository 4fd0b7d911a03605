"""This study runs the same work at growing sizes on each device, to find where an accelerator wins.

Scoring and sampling end on the host, so their times include the transfers. The network is the small
one with a wider hidden layer and batches of 256. The bare matrix product is float32 on every
device, while the network uses the device's default precision.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads
from benchmarks.bench import Bench
from benchmarks.variants import counting, sampling, scoring, training
from jaxlm.bench import precision
from jaxlm.bench.corpus import SEED
from jaxlm.bench.shapes import SMALL
from jaxlm.bench.variants import Variant

BESIDE_CPU = True


def run(bench: Bench) -> None:
    random, order = np.random.default_rng(SEED), workloads.order(bench)
    rows = [4, 16, 64, 256, 1024]  # A CPU is at its full rate by then.
    for n in bench.pick([4, 16], rows, rows, accelerator=[*rows, 4096]):
        inputs = tuple(random.standard_normal((2, n, n), np.float32))
        variants = {"jaxlm": Variant(jax.jit(jnp.matmul), 2 * n**3, inputs)}
        with jax.default_matmul_precision("float32"):
            details: dict[str, Any] = {"dtype": "float32", "products": precision.products()}
            bench.race("matrix product", variants, unit="FLOP", at=("rows", n), **details)

    lengths = [250 * 4**n for n in range(7)]
    for tokens in _outlined(bench, bench.pick([2000], lengths[:5], lengths)):
        text = bench.corpus.sized(tokens)
        variants = {"jaxlm": counting(text, order)}
        bench.race("count and estimate", variants, at=("tokens", tokens), **workloads.sizes(text))

    corpus = bench.sampling_corpus
    model = workloads.count_model(corpus.stream, corpus.alphabet, order)
    sizes, lengths = workloads.sizes(corpus, order), workloads.powers(10, 10**7)
    for tokens in bench.pick([100], lengths[:-1], lengths):
        stream = corpus.sized(max(tokens, len(corpus))).stream[:tokens]  # cutting would renumber
        variants = {"jaxlm": scoring(model, stream)}
        bench.race("score", variants, at=("tokens", tokens), batch=tokens, **sizes)
    for sentences in _outlined(bench, workloads.sentence_counts(bench)):
        variants = {"jaxlm": sampling(model, sentences)}
        bench.race("sample", variants, at=("sentences", sentences), **sizes)

    widths = [16, 64, 256, 1024, 4096]
    for hidden in _outlined(bench, bench.pick([8], widths, widths)):
        shape = SMALL._replace(hidden=hidden, batch=256)
        variants = {"jaxlm": training(shape, bench.corpus, bench.pick(2, 10, 50))}
        bench.race("train a network", variants, at=("hidden units", hidden))


def _outlined(bench: Bench, sizes: list[int]) -> list[int]:
    """Return sizes that each cost a compilation, or for an outline every other one and the last."""
    return sorted({*sizes[::2], sizes[-1]}) if bench.outline else sizes


PARTS = {"sizes": run}
