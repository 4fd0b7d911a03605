"""This study packs the corpus's model with 8-bit weights, beside KenLM's quantised tries.

Every fiftieth sentence is held out, and the models are built from the others. Every file includes
its vocabulary. `-a 22` makes KenLM's smallest trie, whose pointers are compressed too. Each system
scores ids on all the cores, and KenLM's time leaves out loading. Held-out text is KenLM's best
case, because KenLM stops at the first n-gram that it lacks, while jaxlm searches every order.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import jaxlm
from benchmarks.bench import Bench
from benchmarks.peers.against_kenlm import command, kenlm_on
from benchmarks.variants import scoring
from jaxlm.bench.corpus import Corpus
from jaxlm.bench.variants import Absent, Variant
from jaxlm.runtime.threads import cores

BESIDE_CPU = True

_TRIES = "-q 8 -b 8 trie", "-q 8 -b 8 -a 22 trie"
_ONE_IN = 50
# The systems round their weights differently, so their log-likelihoods agree only this closely.
_TOLERANCE = 0.02


def run(bench: Bench) -> None:
    corpus = bench.corpus
    is_held = np.repeat(np.arange(len(corpus.lengths)) % _ONE_IN == 1, corpus.lengths)
    train, held = (Corpus(corpus.stream[part], corpus.words) for part in (~is_held, is_held))
    kenlm = kenlm_on(bench, "compact", train)
    plain, packed = (kenlm.text.with_name(f"{name}.jaxlm") for name in ("plain", "packed"))
    command(bench, "train", "ngram", kenlm.text, "--order", kenlm.order, "--out", plain)
    command(bench, "convert", plain, packed, "--bits", 8)
    tries = kenlm.with_structures(*_TRIES)

    texts = {"held-out": held.write(kenlm.text.with_stem("held-out")), "training": kenlm.text}
    for (name, text), tokens in zip(texts.items(), (len(held), len(train)), strict=True):
        variants: dict[str, Variant | Absent] = {
            "jaxlm": _scoring(packed, text),
            "jaxlm, unquantised": _scoring(plain, text),
        }
        for trie in tries:
            variants[f"KenLM, {trie.structure}"] = trie.querying_text(text, tokens, cores())
        if name == "held-out":
            variants = {system: _with_perplexity(v, tokens) for system, v in variants.items()}
        bench.race(f"score {name} ids, packed", variants, tolerance=_TOLERANCE, **kenlm.sizes)


def _scoring(path: Path, text: Path) -> Variant:
    model = jaxlm.TextModel.load(path)
    variant = scoring(model.model, model.tokenizer.encode(jaxlm.read_text(text)))
    return replace(variant, details={"file_bytes": path.stat().st_size})


def _with_perplexity(variant: Variant | Absent, tokens: int) -> Variant | Absent:
    """Record the perplexity when the race checks the variant's log-likelihood."""
    if isinstance(variant, Absent):
        return variant
    total, details = variant.answer or float, variant.details

    def answer(result: Any) -> float:
        details["perplexity"] = math.exp(-(log_likelihood := total(result)) / tokens)
        return log_likelihood

    return replace(variant, answer=answer)
