"""This study measures the memory of three processes that score with one model, beside KenLM.

Each process is started afresh, loads the model file, scores the same lines in batches, and then
waits. The memory is taken while all three are waiting: every page that only one process holds, and
once the pages that they share, which include the model and the libraries. The time is from their
start until all have scored. The CPU does this work whatever the device is.
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.baselines.kenlm_tools import absence
from benchmarks.bench import Bench
from benchmarks.peers.against_kenlm import command, kenlm_on
from jaxlm.bench.variants import Absent, Timed, Variant

BESIDE_CPU = True

_PROCESSES, _TOKENS = 3, 1_000_000
_JAXLM = """
import jaxlm
model = jaxlm.TextModel.load(sys.argv[1])
score = lambda lines: model.score(lines).log_prob.sum()
"""
_KENLM = """
import kenlm
model = kenlm.Model(sys.argv[1])
score = lambda lines: sum(map(model.score, lines)) * math.log(10)
"""
_WORKER = """
import itertools, math, sys
{}
with open(sys.argv[2], encoding="utf-8") as file:
    batches = iter(lambda: [line.rstrip("\\n") for line in itertools.islice(file, 10_000)], [])
    print(float(sum(map(score, batches))), flush=True)
sys.stdin.read()
"""


def run(bench: Bench) -> None:
    if bench.accelerated:
        return
    kenlm = kenlm_on(bench, "arpa", bench.corpus)  # That study leaves both models.
    if not (saved := kenlm.text.with_suffix(".jaxlm")).exists():
        command(bench, "train", "ngram", kenlm.text, "--order", kenlm.order, "--out", saved)
    scored = bench.corpus.sized(min(len(bench.corpus), _TOKENS))
    text = scored.write(kenlm.text.with_stem("shared"))

    def scoring(setup: str, model: Callable[[], Path]) -> Variant:
        details: dict[str, int] = {}

        def together() -> Timed:
            details["file_bytes"] = model().stat().st_size
            return _together([sys.executable, "-c", _WORKER.format(setup), model(), text])

        return Variant(together, _PROCESSES * len(scored), cold=True, details=details)

    missing = None if importlib.util.find_spec("kenlm") else Absent("kenlm is not installed")
    variants = {
        "jaxlm": scoring(_JAXLM, lambda: saved),
        "KenLM's Python module": absence() or missing or scoring(_KENLM, kenlm.built),
    }
    bench.race("three processes score with one model", variants, **kenlm.sizes)


def _together(program: list[str | Path]) -> Timed:
    """Run the workers at once, and return their scores, their time and their joint memory."""
    pipe, environment = subprocess.PIPE, os.environ | {"JAX_PLATFORMS": "cpu"}
    start = time.perf_counter()
    with contextlib.ExitStack() as running:
        workers = [
            running.enter_context(
                subprocess.Popen(program, stdin=pipe, stdout=pipe, stderr=pipe, env=environment)
            )
            for _ in range(_PROCESSES)
        ]
        scores = [*map(_score, workers)]
        seconds = time.perf_counter() - start
        used = [psutil.Process(worker.pid).memory_full_info() for worker in workers]
    # A sum of proportional set sizes would charge a part of the libraries to this process.
    return Timed(scores, seconds, sum(x.uss for x in used) + max(x.rss - x.uss for x in used))


def _score(worker: subprocess.Popen[bytes]) -> float:
    assert worker.stdout
    if line := worker.stdout.readline():
        return float(line)
    reason = worker.communicate()[1].decode(errors="replace").strip()[-300:]
    raise RuntimeError(f"a worker failed: {reason}")
