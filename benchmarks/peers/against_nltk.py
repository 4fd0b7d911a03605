"""Make a maximum-likelihood trigram from lines of text, and score them with it, beside NLTK."""

import importlib.util

import jaxlm
from benchmarks import workloads
from benchmarks.bench import Bench
from jaxlm import ngram
from jaxlm.bench.variants import Absent, Variant


def run(bench: Bench) -> None:
    corpus = bench.corpus.sized(bench.pick(200, 20_000, 100_000))
    lines, tokens = jaxlm.read_text(corpus.write(bench.folder / "nltk.txt")).lines(), len(corpus)

    def ours() -> object:
        tokenizer, stream = jaxlm.tokenize(lines)
        model = ngram.estimate(ngram.count(stream, tokenizer.alphabet, 3), ngram.MLE())
        return jaxlm.score_sentences(model, stream).log_prob

    theirs: Variant | Absent = Absent("nltk is not installed")
    if importlib.util.find_spec("nltk"):
        from benchmarks.baselines import nltk_models

        theirs = Variant(lambda: nltk_models.score(nltk_models.train(lines), lines), tokens)
    variants = {"jaxlm": Variant(ours, tokens), "NLTK": theirs}
    bench.race("train and score a trigram", variants, **workloads.sizes(corpus, 3), dtype="float32")
