"""Models in worker processes. Each scenario is a script, because this process has started JAX."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from tests.models import NAMES, TOKENIZER, build

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")]

TESTS = Path(__file__).parents[1]
LINES = ["the cat sat", "a dog ran down", "the fox"]


@pytest.fixture
def run(tmp_path, on_cpu, brisk_children):
    def run(script, *arguments):
        """A script that hangs is ended with its workers."""
        (tmp_path / "script.py").write_text(script)
        command = [sys.executable, "script.py", *map(str, arguments)]
        process = subprocess.Popen(command, cwd=tmp_path, start_new_session=True)
        try:
            assert process.wait(240) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    return run


def test_loading_starts_no_backend(run, tmp_path):
    for name in {*NAMES} - {"adapter"}:  # which loads only with its code
        jaxlm.TextModel(build(name), TOKENIZER).save(tmp_path / f"{name}.jaxlm")
    arpa = (path for path in TESTS.glob("cases/arpa/*.arpa") if not path.name.startswith("bad"))
    stored = (path for path in TESTS.glob("stored/*.jaxlm") if not path.name.startswith("subword"))
    script = """
import pickle, sys, jax, jaxlm
jax.config.update("jax_platforms", "none")  # so that starting a backend fails
for path in sys.argv[2:]:
    lm = pickle.loads(pickle.dumps(jaxlm.TextModel.load(path)))
    assert repr(lm).startswith("TextModel(model=")
    lm.save("copy")
    if lm.tokenizer.unit == "word":
        jaxlm.OpenVocabulary(lm)
assert pickle.loads(pickle.dumps(jaxlm.Classifier.load(sys.argv[1]))).labels
"""
    run(script, TESTS / "stored/classifier-v1.jaxlm", *tmp_path.glob("*.jaxlm"), *arpa, *stored)


@pytest.mark.parametrize("name", ["model.jaxlm", "model.arpa"])
def test_forked_workers_score_with_a_model_that_their_parent_loaded(name, run, tmp_path):
    model = build("mixture" if name == "model.jaxlm" else "kneser-ney")
    (lm := jaxlm.TextModel(model, TOKENIZER)).save(tmp_path / name)
    script = """
import multiprocessing, sys, jaxlm, numpy as np
lm, lines = jaxlm.TextModel.load(sys.argv[1]), sys.argv[2:]
lm.tokenizer.encode(lines * 300_000)  # enough to use the host's thread pools

def inherited(line):
    return lm.score([line] * 100_000).log_prob[0]

with multiprocessing.get_context("fork").Pool(2) as pool:
    sent = [scores.log_prob[0] for scores in pool.map(lm.score, lines)]
    np.save("scores", [pool.map(inherited, lines), sent, lm.score(lines).log_prob])
"""
    run(script, name, *LINES)
    expected = [lm.score(LINES).log_prob] * 3
    np.testing.assert_allclose(np.load(tmp_path / "scores.npy"), expected, rtol=1e-5)


def test_after_the_parent_has_computed_every_entry_point_names_spawn(run, monkeypatch):
    # With this process's settings, the script finds its models' programs in the tests' cache.
    for name in "jax_num_cpu_devices", "jax_default_matmul_precision":
        monkeypatch.setenv(name.upper(), str(jax.config.values[name]))
    script = """
import multiprocessing, jax, jaxlm, numpy as np, optax, pytest
from jaxlm import mixtures, neural, ngram
from tests.models import ALPHABET, CLASSES, HELD_OUT, NAMES, STREAM, TEXT, TOKENIZER, build

lm, network = jaxlm.TextModel(build("kneser-ney"), TOKENIZER), build("mlp")
lm.save("model"), lm.save("model.arpa"), open("text", "w").write("a cat")
jaxlm.count_ngrams("text", "counts", 2)
model, counts, key = lm.model, ngram.count(STREAM, ALPHABET, 2), jax.random.key(0)
batch, mesh = neural.examples(network, STREAM), jax.make_mesh((1,), ("devices",))
classifier = jaxlm.Classifier.train(["good", "bad"], ["yes", "no"])
raw = jaxlm.tokenize(TEXT, unit="byte")
coder = jaxlm.TextModel(ngram.estimate(ngram.count(raw[1], raw[0].alphabet, 2)), raw[0])
packed, models = jaxlm.compress(coder, b"a cat"), [*map(build, NAMES)]
CALLS = '''
lm.score("a cat")
lm.score("a cat", bos=False)
lm.evaluate("a cat")
lm.next("a")
lm.sample()
lm.model
jaxlm.TextModel.load("model").score("a cat")
jaxlm.TextModel.load("model.arpa").score("a cat")
classifier.predict(["good"])
jaxlm.Classifier.train(["good", "bad"], ["yes", "no"])
jaxlm.OpenVocabulary(lm).score("a fox")
jaxlm.OpenVocabulary(lm).evaluate("a fox")
jaxlm.rank(lm, "the", ["cat", "dog"])
list(jaxlm.correct(lm, "the dgo"))
jaxlm.mix([lm, lm], weights=[0.5, 0.5])
jaxlm.compress(coder, b"a cat")
jaxlm.decompress(coder, packed)
jaxlm.score_tokens(model, HELD_OUT)
jaxlm.score_tokens(model, HELD_OUT, mesh=mesh)
jaxlm.score_sentences(model, HELD_OUT)
jaxlm.evaluate(model, HELD_OUT)
jaxlm.next_log_probs(model)
jaxlm.score_next(model, HELD_OUT[None])
jaxlm.sample(model, key)
jaxlm.calibration(model, HELD_OUT)
jaxlm.fit_temperature(model, HELD_OUT)
ngram.count(STREAM, ALPHABET, 2)
ngram.count_padded(STREAM, ALPHABET, 2)
ngram.estimate(counts)
ngram.modified_discounts(counts)
ngram.fit(counts, ngram.AddK(), HELD_OUT)
ngram.merge(counts, counts)
ngram.prune_by_count(counts, [0, 1])
ngram.prune_by_entropy(model, size=20)
ngram.shard(model, mesh)
neural.feed_forward(key, ALPHABET)
neural.log_linear(ALPHABET)
neural.train(network, STREAM, key)
neural.train_pure(network, STREAM, key)
mixtures.mix([network, model], weights=[0.5, 0.5])
neural.examples(network, STREAM)
neural.loss(network, batch)
neural.step(network, (), batch, key, optax.sgd(1))
neural.neighbours(network, 2)
counts.sizes
counts.save("more")
ngram.Counts.load("counts", TOKENIZER)
jaxlm.train_ngram("text", 2)
jaxlm.train_ngram("counts", 2)
jaxlm.train_skipgram("text")
jaxlm.train_classes("text", classes=2)
list(jaxlm.score_files(lm, "text"))
jaxlm.compare({"lm": lm}, "a cat")
jaxlm.profile(model)
jaxlm.prune(lm, size=20)
jaxlm.bigram_table(lm)
neural.plan_training("mlp", ALPHABET, 100)
model.sizes
jaxlm.confidence(lm, "the", "cat")
mixtures.cache(ALPHABET, 6)
mixtures.Tempered(model, 2)
mixtures.induce_classes(key, STREAM, ALPHABET, 2)
mixtures.skip_gram(STREAM, ALPHABET, (1, 3))
mixtures.class_model(STREAM, ALPHABET, CLASSES, 2)
'''.strip().splitlines()

def call(code, model=model):
    eval(code, globals() | {"model": model})

def refuses(pool, function, *arguments):
    with pytest.raises(jaxlm.InputError, match="spawn"):
        pool.apply_async(function, arguments).get(20)

if __name__ == "__main__":
    jax.clear_caches()  # or an operation before the check might pass by being compiled already
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for code in CALLS:
            print(code, flush=True)
            refuses(pool, call, code)
    queries = "model.log_probs(HELD_OUT)", "model.next_log_probs(HELD_OUT)"
    for each in models:  # a compiled function runs no Python, but hangs too
        for code in queries:
            call(code, each)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for each in models:  # these are pickled
            refuses(pool, jaxlm.TextModel(each, TOKENIZER).score, "a cat")
            refuses(pool, jaxlm.evaluate, each, HELD_OUT)
            refuses(pool, jaxlm.next_log_probs, each)
            for code in queries:
                refuses(pool, call, code, each)
        refuses(pool, classifier.predict, ["good"])
        np.testing.assert_array_equal(pool.apply(TOKENIZER.encode, [TEXT]), STREAM)
"""
    run(f"import sys; sys.path.append({str(TESTS.parent)!r})\n{script}")


def test_spawned_workers_score_after_the_parent_has_computed(run):
    script = """
import multiprocessing, sys, jaxlm

if __name__ == "__main__":
    lm = jaxlm.TextModel.load(sys.argv[1])
    expected = lm.score("a cat").log_prob
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(lm.score, ["a cat"]).log_prob == expected
"""
    run(script, TESTS / "stored/ngram-v1.jaxlm")


@pytest.mark.parametrize("forked", [False, True])
def test_importing_jaxlm_only_after_jax_has_started(forked, run):
    script = """
import multiprocessing, sys, jax, pytest
jax.numpy.ones(3).block_until_ready()

def work():
    import jaxlm
    return jaxlm.TextModel.load(sys.argv[1]).score("a cat").tokens

if sys.argv[2] == "False":
    assert work() > 0
else:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        with pytest.raises(ValueError, match="spawn"):
            pool.apply_async(work).get(100)
"""
    run(script, TESTS / "stored/ngram-v1.jaxlm", forked)
