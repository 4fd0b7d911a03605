"""This study measures fixed costs: scoring one sentence a call, and scoring many small files.

Both races run in a warm process, on the first lines of the smaller corpus and that corpus's model.
Each call scores a different sentence. The files are in the operating system's cache.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import jaxlm
from benchmarks import workloads
from benchmarks.bench import Bench
from benchmarks.peers.against_kenlm import kenlm_on
from jaxlm.bench.variants import Variant

HEADLINE = True


def run(bench: Bench) -> None:
    kenlm = kenlm_on(bench, "sampling", bench.sampling_corpus)
    tokenizer, stream = jaxlm.tokenize(kenlm.text)
    counted = workloads.count_model(stream, tokenizer.alphabet, kenlm.order)
    jaxlm.TextModel(counted, tokenizer).save(saved := kenlm.text.with_name("calls.jaxlm"))
    model = jaxlm.TextModel.load(saved)
    lines = jaxlm.read_text(kenlm.text).lines()[: bench.pick(20, 1000, 5000)]

    def one_at_a_time() -> np.ndarray:
        return np.concatenate([scores.log_prob for scores in map(model.score, lines)])

    variants: dict[str, Any] = {
        "jaxlm": Variant(one_at_a_time, len(lines)),
        "KenLM's Python module": replace(kenlm, tokens=len(lines)).scoring_lines(lines),
    }
    bench.race("score one sentence a call", variants, unit="sentence", **kenlm.sizes)

    (folder := saved.with_name("one-line-files")).mkdir(exist_ok=True)
    paths = [folder / f"{n:04}.txt" for n in range(len(lines))]
    for path, line in zip(paths, lines, strict=True):
        path.write_text(f"{line}\n", "utf-8")
    (joined := folder.with_suffix(".txt")).write_text("\n".join([*lines, ""]), "utf-8")

    def scoring(given: Path | list[Path]) -> Variant:
        def score() -> np.ndarray:
            return np.concatenate([b.scores.log_prob for b in jaxlm.score_files(model, given)])

        return Variant(score, len(lines))

    variants = {
        "one file": scoring(joined),
        "a folder of files": scoring(folder),
        "a list of files": scoring(paths),
    }
    bench.race("score one-line files", variants, unit="sentence", **kenlm.sizes)
