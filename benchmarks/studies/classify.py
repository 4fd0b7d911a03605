"""This study classifies one text with growing numbers of labels, to show the time and the memory.

Besides its result, which has eight bytes for each text and label, `Classifier.predict` should
take no more memory for many labels than for a few. The baseline keeps every label's score for
every token before it adds them up.
"""

from functools import partial
from typing import Any

import numpy as np

import jaxlm
from benchmarks import workloads
from benchmarks.bench import Bench
from jaxlm.bench.variants import Variant

_SENTENCES_PER_TEXT = 10


def run(bench: Bench) -> None:
    corpus = bench.corpus.sized(bench.pick(500, 50_000, 250_000)).folded(bench.pick(20, 1000, 1000))
    lines = corpus.write(bench.folder / "classify.txt").read_text().splitlines()
    starts = range(0, len(lines), _SENTENCES_PER_TEXT)
    texts = [" ".join(lines[start : start + _SENTENCES_PER_TEXT]) for start in starts]
    for labels in bench.pick([2, 4], [2, 20], [2, 30, 1000]):
        classifier = jaxlm.Classifier.train(lines, np.arange(len(lines)) % labels)
        tokens = len(classifier.text_model.tokenizer.encode(texts))
        variants = {
            "all scores at once": Variant(partial(_all_at_once, classifier, texts), tokens),
            "jaxlm": Variant(partial(_predict, classifier, texts), tokens),
        }
        sizes = workloads.sizes(corpus, classifier.text_model.model.context_size + 1)
        bench.race("classify", variants, at=("labels", labels), texts=len(texts), **sizes)


def _predict(classifier: jaxlm.Classifier, texts: list[str]) -> np.ndarray:
    return classifier.predict(texts).probabilities


def _all_at_once(classifier: jaxlm.Classifier, texts: list[str]) -> np.ndarray:
    mixture: Any = classifier.text_model.model
    stream = classifier.text_model.tokenizer.encode(texts)
    starts = np.append(0, np.flatnonzero(stream == mixture.alphabet.boundary)[:-1] + 1)
    scores = [jaxlm.score_tokens(model, stream) for model in mixture.models]
    totals = np.transpose([np.add.reduceat(each, starts, dtype=np.float64) for each in scores])
    joint = np.asarray(mixture.weights) * np.exp(totals - totals.max(axis=1, keepdims=True))
    return joint / joint.sum(axis=1, keepdims=True)
