"""This study does the same work with one token per call, one sentence per call, and in batches.

The count model has a vocabulary of 1,000, and the network is the small one. The inputs of the loops
are already on the device. In the loops, training means summing a gradient over tokens, or counting
into a dense table of trigrams over 27 ids, and sampling builds every next-token distribution.

The curves by batch size use jaxlm's own functions and wait for each call, except that a call in a
network's training is one step of a compiled epoch. Matrix products are float32 on every device,
because with TF32 the variants would draw different tokens.

The suffix array indexes the whole corpus, and counts 8-grams that are drawn from it.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from benchmarks import variants, workloads
from benchmarks.baselines import host, sampling, scoring, training
from benchmarks.bench import Bench
from jaxlm import ngram, suffixes
from jaxlm.bench import precision
from jaxlm.bench.corpus import Corpus
from jaxlm.bench.shapes import SMALL
from jaxlm.bench.variants import Variant

HEADLINE = True

_COUNTS, _NETWORK = "count model", "network"


def run(bench: Bench) -> None:
    # The curves are mostly compilation, and no headline, so only the first process draws them.
    wanted = [name for name in PARTS if bench.process == 0 or not name.endswith("curves")]
    bench.run_parts({name: PARTS[name] for name in wanted})


class _Family:
    """One family's text and model, which the parts of a process share."""

    def __init__(self, name: str, text: Corpus, words: int, order: int) -> None:
        self.name, self.letters = name, text.folded(SMALL.vocabulary)
        self.corpus = text.folded(words) if name == _COUNTS else self.letters
        self.model: Any
        self.on_host: host.CountModel | host.Network
        if name == _COUNTS:
            counts = ngram.count(self.corpus.stream, self.corpus.alphabet, order)
            self.model = ngram.estimate(counts, ngram.Absolute(host.DISCOUNT))
            self.on_host = host.CountModel(self.corpus, order)
        else:
            self.model = SMALL.model()
            self.on_host = host.Network(self.model)

    @property
    def details(self) -> dict[str, Any]:
        shape = {"vocabulary": self.model.alphabet.size, "context": self.model.context_size}
        products = {"products": precision.products()} if self.name == _NETWORK else {}
        return shape | {"dtype": "float32"} | products


@cache
def _family(name: str, corpus: Corpus, tokens: int, length: int, words: int, order: int) -> _Family:
    return _Family(name, corpus.sized(tokens).clipped(length), words, order)


def _for_both(measure: Callable[[Bench, _Family], None], work: str, bench: Bench) -> None:
    sizes = bench.pick(400, 50_000, 200_000), _longest(bench), bench.pick(20, 1000, 1000)
    for name in _COUNTS, _NETWORK:
        with bench.part(f"{name}: {work}"), jax.default_matmul_precision("float32"):
            measure(bench, _family(name, bench.corpus, *sizes, workloads.order(bench)))


def _longest(bench: Bench) -> int:
    return bench.pick(2, 4, 64)


def _rows(bench: Bench) -> int:
    return bench.pick(4, 64, 256)


def _loops(bench: Bench, work: str, ways: Mapping[str, Variant], details: dict[str, Any]) -> None:
    if bench.outline:  # this way compiles a program for each length
        ways = {name: way for name, way in ways.items() if name != "a sentence a call"}
    bench.race(work, ways, baseline="jitted loop", longest_sentence=_longest(bench), **details)


def _score(bench: Bench, family: _Family) -> None:
    ways = scoring.ways(family.model, family.on_host, family.corpus, _rows(bench))
    _loops(bench, f"{family.name}: score", ways, family.details)


def _train(bench: Bench, family: _Family) -> None:
    network, size = SMALL.model(), SMALL.vocabulary
    statistic = training.counts(size) if family.name == _COUNTS else training.gradient(network)
    ways = training.ways(network, statistic, family.letters, _rows(bench))
    _loops(bench, f"{family.name}: train", ways, family.details | {"vocabulary": size})


def _sample(bench: Bench, family: _Family) -> None:
    ways = sampling.ways(family.model, family.on_host, _rows(bench), bench.pick(2, 16, 32))
    _loops(bench, f"{family.name}: sample", ways, family.details)


def _sizes(bench: Bench) -> list[int]:
    return bench.pick([8], [16, 4096], [1, 16, 256, 4096, 65_536], [16**n for n in range(6)])


def _batches(bench: Bench, family: _Family) -> tuple[list[int], np.ndarray]:
    """Return the batch sizes of a curve, and a stream that fills several of the largest."""
    sizes = _sizes(bench)
    return sizes, family.corpus.sized(max(4 * sizes[-1], len(family.corpus))).stream


def _score_curve(bench: Bench, family: _Family) -> None:
    work, (sizes, stream) = f"{family.name}: score by batch", _batches(bench, family)
    for size in sizes:
        variant = _calls(family.model.log_probs, stream, size)
        bench.race(work, {"jaxlm": variant}, at=("tokens a call", size), **family.details)


def _train_curve(bench: Bench, family: _Family) -> None:
    work, (sizes, stream) = f"{family.name}: train by batch", _batches(bench, family)

    @jax.jit
    def count(block: jax.Array) -> ngram.Counts:
        return ngram.count_padded(block, family.model.alphabet, family.model.context_size + 1)

    for size in sizes:
        if family.name == _COUNTS:
            variant = _calls(count, stream, size)
        else:
            steps = min(max(sizes[-1] // size, 4), 2000)
            variant = variants.training(SMALL._replace(batch=size), bench.corpus, steps)
        bench.race(work, {"jaxlm": variant}, at=("tokens a call", size), **family.details)


def _sample_curve(bench: Bench, family: _Family) -> None:
    work = f"{family.name}: sample by batch"
    for size in bench.pick([2], [1, 256], [1, 16, 256, 4096]):
        variant = variants.sampling(family.model, size)
        bench.race(work, {"jaxlm": variant}, at=("sentences a call", size), **family.details)


def _calls(function: Callable[..., Any], stream: np.ndarray, size: int) -> Variant:
    blocks = stream[: min(len(stream) // size, 64) * size].reshape(-1, size, *stream.shape[1:])
    return Variant(
        lambda *blocks: [jax.block_until_ready(function(block)) for block in blocks],
        len(blocks) * size,
        tuple(blocks),
        calls=len(blocks),
    )


@cache
def _index(corpus: Corpus) -> suffixes.SuffixArray:
    return suffixes.build(corpus.stream, corpus.alphabet)


def _phrases(bench: Bench) -> None:
    index, phrases = (
        _index(bench.corpus),
        workloads.phrases(bench.corpus, bench.pick(8, 4096, 65_536)),
    )
    few, count = phrases[: 2 + len(phrases) // 100], jax.jit(suffixes.SuffixArray.count)
    loop = jax.jit(lambda index, rows: jax.lax.map(index.count, rows))
    ways = {
        "jitted loop": Variant(
            lambda *rows: [count(index, row).block_until_ready() for row in rows],
            len(few),
            tuple(few),
            calls=len(few),
        ),
        "compiled loop": Variant(partial(loop, index), len(phrases), (phrases,)),
        "one batch": Variant(partial(count, index), len(phrases), (phrases,)),
    }
    bench.race("suffix array: count", ways, unit="phrase", tokens=len(bench.corpus))


def _phrase_curve(bench: Bench) -> None:
    sizes = _sizes(bench)
    index, phrases = _index(bench.corpus), workloads.phrases(bench.corpus, 4 * sizes[-1])
    for size in sizes:
        ways = {"jaxlm": _calls(index.count, phrases, size)}
        work, at = "suffix array: count by batch", ("phrases a call", size)
        bench.race(work, ways, unit="phrase", at=at, tokens=len(bench.corpus))


PARTS: dict[str, Callable[[Bench], None]] = {
    "score": partial(_for_both, _score, "score"),
    "train": partial(_for_both, _train, "train"),
    "sample": partial(_for_both, _sample, "sample"),
    "phrases": _phrases,
    "phrase-curves": _phrase_curve,
    "score-curves": partial(_for_both, _score_curve, "score by batch"),
    "train-curves": partial(_for_both, _train_curve, "train by batch"),
    "sample-curves": partial(_for_both, _sample_curve, "sample by batch"),
}
