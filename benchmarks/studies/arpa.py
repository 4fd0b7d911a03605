"""This study writes and reads the corpus's model as an ARPA file, and compares that with KenLM.

The host does this work whatever the device is. Writing starts from a finished model and is compared
with the last step of `lmplz`; only jaxlm waits for the data to reach the disk. Reading is timed as
whole processes on the file that `lmplz` wrote, and jaxlm starts with an empty compilation cache.
All the files must give a test text the same score.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

import jaxlm
from benchmarks.bench import Bench
from benchmarks.peers.against_kenlm import command, kenlm_on, probe_of
from jaxlm.bench.variants import Timed, Variant

HEADLINE = True
BESIDE_CPU = True


def run(bench: Bench) -> None:
    if bench.accelerated:
        return
    kenlm = kenlm_on(bench, "arpa", bench.corpus)
    probe, saved = probe_of(kenlm, bench.corpus), kenlm.text.with_suffix(".jaxlm")
    if not saved.exists():
        command(bench, "train", "ngram", kenlm.text, "--order", kenlm.order, "--out", saved)
    read, written = saved.with_stem("converted"), saved.with_name("written.arpa")
    loaded = cache(lambda: jaxlm.TextModel.load(saved))
    model: Any = loaded().model
    ngrams = int(model.sizes.sum())
    del model

    def likelihood(path: Path) -> float:
        return json.loads(command(bench, "eval", path, probe).output)["log_likelihood"]

    def converting(source: Path, target: Path) -> Variant:
        def convert() -> Timed:
            target.unlink(missing_ok=True)
            done = command(bench, "convert", source, target)
            return Timed(target, done.seconds, done.peak_bytes)

        return Variant(convert, ngrams, answer=likelihood, cold=True)

    def save() -> Path:
        loaded().save(own := saved.with_name("written-here.arpa"))
        return own

    options: dict[str, Any] = {"unit": "n-gram", **kenlm.sizes}
    try:
        variants = {
            "jaxlm": Variant(save, ngrams, answer=likelihood, cold=True),
            "jaxlm, the whole command": converting(saved, written),
            "lmplz's ARPA step": kenlm.printing(ngrams, likelihood),
        }
        bench.race("write ARPA", variants, **options)
        loaded.cache_clear()
        theirs = kenlm.reading(ngrams, probe)
        source = kenlm.arpa if kenlm.arpa.exists() else written
        if not source.exists():  # an earlier run had the race that writes it
            command(bench, "convert", saved, written)
        variants = {"jaxlm": converting(source, read), "build_binary": theirs}
        bench.race("ARPA to a saved model", variants, **options)
    finally:
        for path in read, *saved.parent.glob("written*.arpa"):
            path.unlink(missing_ok=True)
