"""This study places each workload on the machine's roofline, and names the limit that binds it.

The limits of dispatch, memory bandwidth and arithmetic are measured in turns with each workload. A
workload's cost is the least work that it must do. An epoch of training is one call, whose steps run
in a compiled loop, so its cost has every step's arithmetic but moves the weights only once.

Count models spend much of their time on comparisons and cache misses, which a roofline leaves out.
They are therefore also raced against a bare sort of one 64-bit key, or a bare gather of one random
entry of a large table, for each token and order. These are baselines and not limits: a model that
fits in the cache can beat the gather.
"""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from benchmarks import variants, workloads
from benchmarks.bench import Bench
from jaxlm import ngram
from jaxlm.bench.corpus import SEED
from jaxlm.bench.costs import cost
from jaxlm.bench.results import Cost
from jaxlm.bench.variants import Variant
from jaxlm.bench.workloads import building, training_cost
from jaxlm.streams import PAD


def run(bench: Bench) -> None:
    bench.run_parts(PARTS)


def _copy(bench: Bench) -> None:
    copy = variants.copying(bench)
    bench.race("copy", {"JAX": copy}, unit="byte", entries=len(copy.inputs[0]), dtype="int32")


def _count_models(bench: Bench) -> None:
    corpus, order = workloads.main_corpus(bench), workloads.order(bench)
    tokens = bench.pick(1000, 2**22, 10**7, 10**8) // order

    def race(work: str, ours: Variant, name: str, bare: Variant) -> None:
        both = {"jaxlm": ours, name: bare}
        bench.race(work, both, baseline=name, **workloads.sizes(corpus, order))

    race("count and estimate", building(corpus, order), "bare sort", _sort(tokens, order))

    model = workloads.count_model(corpus.stream, corpus.alphabet, order)
    gather = _gather(variants.large_table(bench), tokens, order)
    scoring = variants.scoring(model, corpus.stream, on_device=bench.accelerated)
    each = cost(ngram.BackoffModel.log_probs, model, corpus.stream)
    race("score", replace(scoring, cost=each), "bare gather", gather)

    sampling = variants.sampling(model, bench.pick(2, 1000, 10_000))
    sampling = replace(sampling, cost=partial(_sampling_cost, order=order))
    race("sample", sampling, "bare gather", gather)


def _sampling_cost(rows: np.ndarray, order: int) -> Cost:
    """Count by hand, because the sampler loops until its sentences end.

    A token takes at least one proposal. At each order, that reads a cumulative sum, a token and a
    back-off weight, and takes an exponential, a multiplication and an addition.
    """
    offers = order * int(np.count_nonzero(rows != PAD))
    return Cost(flops=3 * offers, bytes=12 * offers + rows.nbytes, lookups=3 * offers)


def _sort(tokens: int, order: int) -> Variant:
    sort = jax.jit(lambda keys: jax.lax.sort(keys, is_stable=False))
    random = np.random.default_rng(SEED)
    with jax.enable_x64(True):  # As an input, the keys would be narrowed to 32 bits.
        keys = jax.device_put(random.integers(2**63, size=tokens * order, dtype=np.uint64))

    def run() -> jax.Array:
        with jax.enable_x64(True):
            return sort(keys)

    return Variant(run, tokens, compare=False, details={"keys": len(keys), "dtype": "uint64"})


def _gather(table: jax.Array, tokens: int, order: int) -> Variant:
    places = np.random.default_rng(SEED).integers(len(table), size=tokens * order, dtype=np.int32)
    details = {"entries": len(table), "reads": len(places), "dtype": "int32"}
    gather = jax.jit(lambda table, places: table[places])
    return Variant(gather, tokens, (table, places), compare=False, details=details)


def _networks(bench: Bench) -> None:
    for name, (shape, steps) in workloads.networks(bench).items():
        step = training_cost(shape)
        epoch = replace(step, flops=steps * step.flops, product_flops=steps * step.product_flops)
        variant = replace(variants.training(shape, bench.corpus, steps), calls=1, cost=epoch)
        bench.race(f"train the {name} network", {"jaxlm": variant})


PARTS = {"copy": _copy, "count-models": _count_models, "networks": _networks}
