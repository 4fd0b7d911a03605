"""This study compares counting by sorts and segment sums with the usual tools on the host.

In the curve by corpus size, the work includes smoothing, and the corpus is extended where it is too
short. In the curve by order, every system counts all orders up to the one shown, and jaxlm also
links and indexes them.
"""

from functools import partial
from typing import Any

from benchmarks import workloads
from benchmarks.baselines import host
from benchmarks.bench import Bench
from benchmarks.variants import counting
from jaxlm import ngram
from jaxlm.bench.corpus import Corpus
from jaxlm.bench.variants import Variant


def run(bench: Bench) -> None:
    # First, and in rising sizes, because an accelerator's peak memory cannot be reset.
    for share in bench.pick([0.1, 1], [0.1, 1, 10], [0.01, 0.1, 1, 10]):
        tokens = max(int(share * len(bench.corpus)), 1)
        with bench.part(f"{tokens:,} tokens"):
            corpus, at = bench.corpus.sized(tokens), ("tokens", tokens)
            variants = {"jaxlm": counting(corpus, workloads.order(bench))}
            bench.race("count and estimate, by size", variants, at=at, **workloads.sizes(corpus))

    corpus = bench.corpus.sized(bench.pick(500, 100_000, 1_000_000))
    for order in bench.pick([3], [2, 3], [2, 3, 4, 5, 6]):
        sizes = workloads.sizes(corpus, order)
        bench.race("count, by order", _counters(corpus, order), at=("order", order), **sizes)


def _counters(corpus: Corpus, order: int) -> dict[str, Variant]:
    """Return the variants. Each reports the number of distinct n-grams of orders 2 and up."""
    details: dict[str, Any] = {"dtype": "int32"}

    def sizes(counts: ngram.Counts) -> list[int]:
        details["ngrams"] = counts.sizes.tolist()
        return details["ngrams"][1:]

    return {
        "Counter": Variant(
            lambda: [len(counter) for counter in host.count_with_counter(corpus, order)],
            len(corpus),
            cold=True,
            details={"on_host": True},
        ),
        "np.unique": Variant(
            lambda: [len(table.keys) for table in host.count_with_unique(corpus, order)],
            len(corpus),
            details={"on_host": True},
        ),
        "jaxlm": Variant(
            partial(ngram.count, alphabet=corpus.alphabet, order=order),
            len(corpus),
            (corpus.stream,),
            answer=sizes,
            details=details,
        ),
    }
