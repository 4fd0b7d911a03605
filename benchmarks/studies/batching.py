"""This study does the same work with one token per call, one sentence per call, and in batches.

The count model has a vocabulary of 1,000, and the network is the small one. The inputs of the loops
are already on the device. In the loops, training means summing a gradient over tokens, or counting
into a dense table of trigrams over 27 ids, and sampling builds every next-token distribution.
Sentences keep their real lengths; they are grouped by length and padded to a power of two.

The curves by batch size use jaxlm's own functions and wait for each call. In a network's training,
a call is one step of Adam. Matrix products are float32 on every device, because with TF32 the
variants would draw different tokens.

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
from benchmarks.workloads import powers
from jaxlm import ngram, suffixes
from jaxlm.bench import precision
from jaxlm.bench import workloads as lab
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
        if self.name == _COUNTS:
            return workloads.sizes(self.corpus, self.model.context_size + 1) | {"dtype": "float32"}
        shape = {name: size for name, size in SMALL._asdict().items() if name != "batch"}
        return shape | {"tokens": len(self.corpus), "products": precision.products()}


@cache
def _family(name: str, corpus: Corpus, tokens: int, words: int, order: int, tiny: bool) -> _Family:
    text = corpus.sized(tokens)
    # A tiny run measures nothing, so it compiles for only one length.
    return _Family(name, text.clipped(2) if tiny else text, words, order)


def _for_both(measure: Callable[[Bench, _Family], None], work: str, bench: Bench) -> None:
    sizes = bench.pick(400, 50_000, 200_000), bench.pick(20, 1000, 1000), workloads.order(bench)
    for name in _COUNTS, _NETWORK:
        with bench.part(f"{name}: {work}"), jax.default_matmul_precision("float32"):
            measure(bench, _family(name, bench.corpus, *sizes, bench.scale == "tiny"))


def _rows(bench: Bench) -> int:
    return bench.pick(4, 64, 256)


def _loops(bench: Bench, work: str, ways: Mapping[str, Variant], details: dict[str, Any]) -> None:
    if bench.outline:  # this way compiles a program for each padded length
        ways = {name: way for name, way in ways.items() if name != "a sentence a call"}
    bench.race(work, ways, baseline="jitted loop", **details)


def _lengths(corpus: Corpus) -> dict[str, Any]:
    lengths = corpus.lengths
    return {"mean_sentence": round(lengths.mean(), 1), "longest_sentence": lengths.max()}


def _score(bench: Bench, family: _Family) -> None:
    ways = scoring.ways(family.model, family.on_host, family.corpus, _rows(bench))
    _loops(bench, f"{family.name}: score", ways, family.details | _lengths(family.corpus))


def _train(bench: Bench, family: _Family) -> None:
    network, size = SMALL.model(), SMALL.vocabulary
    statistic = training.counts(size) if family.name == _COUNTS else training.gradient(network)
    ways = training.ways(network, statistic, family.letters, _rows(bench))
    details = family.details | _lengths(family.letters)
    if family.name == _COUNTS:
        details |= {"vocabulary": size, "order": 3, "dtype": "int32"}
    _loops(bench, f"{family.name}: train", ways, details)


def _sample(bench: Bench, family: _Family) -> None:
    length = bench.pick(2, 32, 32)
    ways = sampling.ways(family.model, family.on_host, _rows(bench), length)
    _loops(bench, f"{family.name}: sample", ways, family.details | {"length": length})


def _sizes(bench: Bench) -> list[int]:
    return bench.pick([8], powers(8, 32_768), powers(4, 65_536), powers(4, 2**20))


def _batches(bench: Bench, family: _Family) -> tuple[list[int], np.ndarray]:
    """Return the batch sizes of a curve, and a stream that fills several of the largest."""
    sizes = _sizes(bench)
    return sizes, family.corpus.sized(max(4 * sizes[-1], len(family.corpus))).stream


def _curve(bench: Bench, work: str, points: Mapping[int, Variant], details: dict[str, Any]) -> None:
    for size, variant in points.items():
        bench.race(work, {"jaxlm": variant}, at=("tokens a call", size), batch=size, **details)


def _score_curve(bench: Bench, family: _Family) -> None:
    sizes, stream = _batches(bench, family)
    points = {size: lab.scoring(family.model, stream, size) for size in sizes}
    _curve(bench, f"{family.name}: score by batch", points, family.details)


def _train_curve(bench: Bench, family: _Family) -> None:
    (sizes, stream), details = _batches(bench, family), family.details

    @jax.jit
    def count(block: jax.Array) -> ngram.Counts:
        return ngram.count_padded(block, family.model.alphabet, family.model.context_size + 1)

    if family.name == _COUNTS:
        points = {size: _calls(count, stream, size) for size in sizes}
        details |= {"dtype": "int32"}
    else:
        points = dict(zip(sizes, lab.training(SMALL, stream, sizes), strict=True))
    _curve(bench, f"{family.name}: train by batch", points, details)


def _sample_curve(bench: Bench, family: _Family) -> None:
    work = f"{family.name}: sample by batch"
    for size in workloads.sentence_counts(bench):
        variant = variants.sampling(family.model, size)
        bench.race(work, {"jaxlm": variant}, at=("sentences a call", size), **family.details)


def _calls(function: Callable[..., Any], stream: np.ndarray, size: int) -> Variant:
    """Make up to 64 calls, each on other rows. A few large calls take long enough to time."""
    calls = min(len(stream) // size, max(2**16 // size, 2), 64)
    blocks = stream[: calls * size].reshape(-1, size, *stream.shape[1:])
    return Variant(
        lambda *blocks: [jax.block_until_ready(function(block)) for block in blocks],
        len(blocks) * size,
        tuple(blocks),
        calls=len(blocks),
    )


@cache
def _index(corpus: Corpus) -> suffixes.SuffixArray:
    return suffixes.build(corpus.stream, corpus.alphabet)


def _phrase_sizes(bench: Bench, phrases: np.ndarray) -> dict[str, Any]:
    return workloads.sizes(bench.corpus, order=phrases.shape[1]) | {"dtype": "int32"}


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
    bench.race("suffix array: count", ways, unit="phrase", **_phrase_sizes(bench, phrases))


def _phrase_curve(bench: Bench) -> None:
    sizes = _sizes(bench)
    index, phrases = _index(bench.corpus), workloads.phrases(bench.corpus, 4 * sizes[-1])
    for size in sizes:
        ways = {"jaxlm": _calls(index.count, phrases, size)}
        work, at = "suffix array: count by batch", ("phrases a call", size)
        bench.race(work, ways, unit="phrase", at=at, batch=size, **_phrase_sizes(bench, phrases))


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
