"""This study times each stage of a build on one core and on all the cores.

The stages run one after another here, and each is timed after a warm-up. Starting and compiling are
timed in new processes with an empty compilation cache. The whole command takes less than the sum of
its stages would suggest, because it starts JAX and compiles while it reads the text.
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import psutil

import jaxlm
from benchmarks import processes, workloads
from benchmarks.bench import Bench
from benchmarks.peers.against_kenlm import command, kenlm_on
from jaxlm import ngram
from jaxlm.bench.variants import Absent, Timed, Variant
from jaxlm.ngram.counting import counts, partition
from jaxlm.runtime.threads import cores

BESIDE_CPU = True

_START = "import jax, jaxlm.stages; jax.devices('cpu')"
_COMPILE = """
import queue, sys, time, jax, jaxlm.stages
jax.config.update("jax_default_device", jax.devices("cpu")[0])
(lengths := queue.Queue()).put(int(sys.argv[1]))
start = time.perf_counter()
[each.result() for each in jaxlm.stages.precompile(lengths, int(sys.argv[2]), None)]
print(time.perf_counter() - start)
"""


def run(bench: Bench) -> None:
    if bench.accelerated:
        return
    text, order = kenlm_on(bench, "corpus", bench.corpus).text, workloads.order(bench)
    saved = text.with_name("stages.jaxlm")

    def race(work: str, stage: Callable[[], Any], answer: Any = None, cold: bool = False) -> None:
        variant = Variant(stage, 1, answer=answer, cold=cold)
        bench.race(work, _on_cores(variant), unit="run", **workloads.sizes(bench.corpus, order))

    def whole() -> Timed:
        saved.unlink(missing_ok=True)
        done = command(bench, "train", "ngram", text, "--order", order, "--out", saved)
        return Timed(saved.stat().st_size, done.seconds, done.peak_bytes)

    if bench.scale != "tiny":  # These take seconds at any scale.
        race("start Python and JAX", _starting, cold=True)
        race("compile", partial(_compiling, len(bench.sampling_corpus), order), cold=True)
        race("the whole command", whole, cold=True)

    race("read and tokenize", lambda: jaxlm.tokenize(text)[1])
    tokenizer, stream = jaxlm.tokenize(text)
    alphabet = tokenizer.alphabet
    unigrams = np.bincount(stream, minlength=alphabet.size)
    sort = partial(partition.sort_stream, stream, unigrams, alphabet.boundary, order)
    race("sort and count", sort, lambda tables: tables[-1].counts)
    link = partial(counts.link_on_host, sort(), alphabet)
    race("index and link", link, lambda orders: orders[-1].level.suffixes)
    smooth = partial(ngram.estimate, counts.assemble(jax.device_put(unigrams), link(), alphabet))
    race("smooth", smooth, lambda model: model.stored_log_probs[-1])
    model = jaxlm.TextModel(smooth(), tokenizer)
    race("save", partial(model.save, saved), lambda _: saved.stat().st_size)
    saved.unlink(missing_ok=True)


def _on_cores(variant: Variant) -> dict[str, Variant | Absent]:
    if sys.platform != "linux" or cores() == 1:
        return {"one core": Absent("it needs Linux and several cores"), "all cores": variant}
    return {
        "one core": replace(variant, run=partial(_on_one_core, variant.run)),
        "all cores": variant,
    }


def _on_one_core(stage: Callable[[], Any]) -> Any:
    """Confine all the threads of this process, and so any that it starts, to one core."""

    def confine(allowed: set[int]) -> None:
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, allowed)

    confine({min(allowed := os.sched_getaffinity(0))})
    try:
        return jax.block_until_ready(stage())
    finally:
        confine(allowed)


def _starting() -> Timed:
    return Timed(0, processes.run(sys.executable, "-c", _START).seconds)


def _compiling(tokens: int, order: int) -> Timed:
    with tempfile.TemporaryDirectory() as empty:
        program = sys.executable, "-c", _COMPILE, tokens, order
        return Timed(0, float(processes.run(*program, JAX_COMPILATION_CACHE_DIR=empty).output))
