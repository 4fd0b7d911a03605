"""This study counts within a memory budget, on ten times the text, and on several devices.

`train ngram` runs as a whole process with an empty compilation cache, and must write the same bytes
with and without a budget. On a CPU the devices are simulated. They show how much data is exchanged
and how evenly the work is divided, but their times say nothing about real devices.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import workloads
from benchmarks.bench import Bench
from benchmarks.peers.against_kenlm import command
from jaxlm import ngram
from jaxlm.bench.corpus import BOUNDARY, Corpus
from jaxlm.bench.variants import Absent, Timed, Variant

_SIMULATED = 8


def run(bench: Bench) -> None:
    jax.config.update("jax_num_cpu_devices", _SIMULATED)
    for name, part in ("budgets", _budgets), ("a billion ids", _a_billion), ("devices", _devices):
        with bench.part(name):
            part(bench)


def _budgets(bench: Bench) -> None:
    corpus, order = bench.corpus, workloads.order(bench)
    small, large = bench.pick("64K", "8M", "1G"), "2G"
    once, tenfold = corpus.write(bench.folder / "once.txt"), bench.folder / "tenfold.txt"

    def training(text: Path, tokens: int, budget: str | None = None, whole: bool = True) -> Variant:
        flags = "--order", order, *(("--memory", budget) if budget else ())
        return _training(bench, text, tokens, *flags, whole=whole)

    variants = {
        "no budget": training(once, len(corpus)),
        f"--memory {small}": training(once, len(corpus), small),
    }
    bench.race("train on the corpus", variants, **workloads.sizes(corpus, order))
    if bench.scale != "full":  # the rest are the same commands, and on little text time JAX's start
        return
    tenfold.write_bytes(once.read_bytes() * 10)
    variants = {
        "one copy": training(once, len(corpus), whole=False),
        f"ten copies, --memory {large}": training(tenfold, 10 * len(corpus), large, whole=False),
    }
    bench.race("train on copies of it", variants, **workloads.sizes(corpus, order))
    # Ten copies with words redrawn, and so without the first, which has none.
    grown = Corpus(corpus.sized(11 * len(corpus)).stream[len(corpus) :], corpus.words)
    tokens = len(grown)
    grown.write(tenfold)
    del grown
    variants = {
        "no budget": training(tenfold, tokens),
        f"--memory {large}": training(tenfold, tokens, large),
    }
    sizes: dict[str, Any] = workloads.sizes(corpus, order) | {"tokens": tokens}
    bench.race("train on it grown tenfold", variants, **sizes)
    tenfold.unlink()


def _a_billion(bench: Bench) -> None:
    """Count a billion ids to order 4, which gives over 500 M n-grams and fits a card of 80 GB."""
    variant: Variant | Absent = Absent("it is for a full run on an accelerator")
    ids = bench.folder / "billion.npy"
    if tokens := bench.pick(0, 0, 0, accelerator=10**9):
        np.save(ids, bench.corpus.sized(tokens).stream)
        variant = _training(bench, ids, len(np.load(ids, "r")), "--order", 4, whole=False)
    bench.race(
        "train on a billion ids",
        {"no budget": variant},
        order=4,
        vocabulary=bench.corpus.alphabet.size,
    )
    ids.unlink(missing_ok=True)


def _training(bench: Bench, text: Path, tokens: int, *flags: object, whole: bool) -> Variant:
    """Return a variant that reports the file's digest if `whole`, and else its n-gram counts."""
    path = bench.folder / "scaling.jaxlm"
    details: dict[str, Any] = {"tokens": tokens}

    def train() -> Timed:
        try:
            done = command(bench, "train", "ngram", text, *flags, "--out", path)
            details.update({key: json.loads(done.output)[key] for key in ("ngrams", "file_bytes")})
            with path.open("rb") as file:
                answer = [*hashlib.file_digest(file, "md5").digest()] if whole else None
        finally:
            path.unlink(missing_ok=True)
        return Timed(answer or details["ngrams"], done.seconds, done.peak_bytes)

    return Variant(train, tokens, cold=True, details=details)


def _devices(bench: Bench) -> None:
    """Count the corpus, and a text as skewed as boilerplate makes one, on several devices."""
    corpus = bench.corpus.sized(min(len(bench.corpus), 2_000_000))
    half = corpus.stream[: len(corpus) // 2]
    line = np.append(half[half != BOUNDARY][:10], np.int32(BOUNDARY))
    repeated = np.tile(line, len(half) // len(line))
    texts = {
        "count on many devices": corpus,
        "the same, half of it one line": Corpus(np.append(half, repeated), corpus.words),
    }
    found, order = jax.devices(bench.device), workloads.order(bench)
    sizes = [n for n in bench.pick((1, 2), (1, 4), (1, 2, 4, 8)) if n <= len(found)]
    for work, text in texts.items():
        variants = {f"{n} device{'s' * (n > 1)}": _counting(text, order, found[:n]) for n in sizes}
        bench.race(work, variants, **workloads.sizes(text, order))


def _counting(corpus: Corpus, order: int, devices: list[jax.Device]) -> Variant:
    mesh = jax.make_mesh((len(devices),), ("devices",), devices=devices) if devices[1:] else None
    details: dict[str, Any] = {}

    def report(progress: ngram.Progress) -> None:
        details.update(loads=progress.loads, exchanged_bytes=progress.exchanged_bytes)

    def count() -> ngram.Counts:
        return ngram.count(corpus.stream, corpus.alphabet, order, mesh=mesh, report=report)

    def digest(counts: ngram.Counts) -> list[int]:
        details["ngrams"] = counts.sizes.tolist()
        return [*hashlib.md5(b"".join(x.tobytes() for x in jax.tree.leaves(counts))).digest()]

    return Variant(count, len(corpus), answer=digest, details=details)
