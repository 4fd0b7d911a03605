"""This study builds a suffix array and queries it, beside tokengrams.

Both systems build from the same ids on all cores, and must count some phrases alike. tokengrams
runs in a process of its own, whose whole peak memory is shown, and its clock leaves out the start
of that process. It counts one phrase a call on one core, so a second row forks a worker for each
core. The phrases are drawn from the corpus. On an accelerator, the corpus is first grown tenfold.

Sorting takes a round for each doubling of the longest repeat, and each round sorts the suffixes
that are still tied. A text that repeats itself, and above all a single token, is the worst case.
"""

import json
import os
import subprocess
import sys
from functools import partial
from typing import Any

import numpy as np

import jaxlm
from benchmarks import processes, workloads
from benchmarks.baselines import tokengrams_index
from benchmarks.bench import Bench
from benchmarks.peers.against_kenlm import command
from jaxlm import suffixes
from jaxlm.bench.corpus import Corpus
from jaxlm.bench.variants import Absent, Timed, Variant
from jaxlm.runtime.threads import cores


def run(bench: Bench) -> None:
    bench.run_parts({"tokengrams": _against_tokengrams, "texts": _texts, "command": _command})


def _against_tokengrams(bench: Bench) -> None:
    corpus = bench.corpus.sized(bench.pick(1, 1, 1, accelerator=10) * len(bench.corpus))
    peer, probes = _Tokengrams(bench, corpus), workloads.phrases(corpus, 1000, 2)
    ours = _building(corpus.stream, corpus.alphabet, probes)
    theirs = peer.variant("building", probes, len(corpus))
    sizes, both = workloads.sizes(corpus), {"jaxlm": ours, "tokengrams": theirs}
    bench.race("build from ids", both, baseline="tokengrams", **sizes)

    index = suffixes.build(corpus.stream, corpus.alphabet)
    phrases = workloads.phrases(corpus, bench.pick(1000, 20_000, 200_000))
    variants = {
        "jaxlm": Variant(index.count, len(phrases), (phrases,)),
        "tokengrams": peer.variant("counting", phrases, len(phrases)),
        "tokengrams on all cores": peer.variant("counting", phrases, len(phrases), cores()),
    }
    bench.race("count 8-grams", variants, unit="phrase", baseline="tokengrams", order=8, **sizes)

    size = min(len(corpus), bench.pick(64, 1 << 14, 1 << 17))
    texts = {
        "a copy of the corpus's start": corpus.stream[:size],
        "30% of its words redrawn": bench.corpus.sized(len(bench.corpus) + size).stream[-size:],
    }
    for at, text in texts.items():
        variant = Variant(index.match_lengths, size, (text,))
        bench.race(f"longest matches of {at}", {"jaxlm": variant}, batch=size, **sizes)


def _texts(bench: Bench) -> None:
    corpus = bench.corpus
    streams = {
        "the corpus": corpus.stream,
        "grown tenfold": corpus.sized(10 * len(corpus)).stream,
        "its first tenth, ten times": np.resize(
            corpus.stream[: len(corpus) // 10 + 1], len(corpus)
        ),
        "one token throughout": np.ones_like(corpus.stream),
    }
    variants = {}
    for name, stream in streams.items():
        probe = stream[:2]
        expected = np.count_nonzero((stream[:-1] == probe[0]) & (stream[1:] == probe[1]))
        variants[name] = _building(stream, corpus.alphabet, probe, expected)
    bench.race("build from other texts", variants, vocabulary=corpus.alphabet.size)


def _command(bench: Bench) -> None:
    text, path = bench.corpus.write(bench.folder / "indexed.txt"), bench.folder / "index.jaxlm"
    details: dict[str, Any] = {}

    def index() -> Timed:
        done = command(bench, "index", text, "--out", path)
        path.unlink()
        details["file_bytes"] = (record := json.loads(done.output))["file_bytes"]
        return Timed(record["indexed_tokens"], done.seconds, done.peak_bytes)

    tokens = len(bench.corpus)
    variant = Variant(index, tokens, expected=tokens, cold=True, details=details)
    bench.race("text to a saved index", {"jaxlm": variant}, **workloads.sizes(bench.corpus))


def _building(
    stream: np.ndarray, alphabet: jaxlm.Alphabet, probes: np.ndarray, expected: Any = None
) -> Variant:
    def count(index: suffixes.SuffixArray) -> Any:
        return index.count(probes)

    build, details = partial(suffixes.build, alphabet=alphabet), {"tokens": len(stream)}
    return Variant(build, len(stream), (stream,), answer=count, expected=expected, details=details)


class _Tokengrams:
    def __init__(self, bench: Bench, corpus: Corpus) -> None:
        self.python = os.environ.get("TOKENGRAMS_PYTHON", sys.executable)
        found = subprocess.run([self.python, "-c", "import tokengrams"], capture_output=True)
        self.is_installed, self.vocabulary = not found.returncode, corpus.alphabet.size
        self.tokens, self.phrases = bench.folder / "tokens.bin", bench.folder / "phrases.json"
        corpus.stream.astype("<u2" if self.vocabulary <= 1 << 16 else "<u4").tofile(self.tokens)

    def variant(
        self, clock: str, phrases: np.ndarray, items: int, workers: int = 1
    ) -> Variant | Absent:
        if not self.is_installed:
            return Absent("tokengrams is not installed; see TOKENGRAMS_PYTHON")

        def run() -> Timed:
            self.phrases.write_text(json.dumps(phrases.tolist()))
            arguments = self.tokens, self.vocabulary, self.phrases, workers
            done = processes.run(self.python, "-I", tokengrams_index.__file__, *arguments)
            result = json.loads(done.output)
            peak = done.peak_bytes if clock == "building" else None
            return Timed(np.array(result["counts"]), result[clock], peak)

        return Variant(run, items, cold=True, details={"on_host": True})
