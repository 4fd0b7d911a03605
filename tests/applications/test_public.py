"""What the commands print is available from Python, and misuse gets a clear error."""

import math
import subprocess
import sys
from dataclasses import asdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm import InputError, TextModel
from tests.models import ALPHABET, HELD_OUT, TOKENIZER, Table, build

UNIFORM = Table(jnp.full((ALPHABET.size,) * 2, 1 / ALPHABET.size))
CALLS = {
    "bigram_table": jaxlm.bigram_table,
    "Classifier": jaxlm.Classifier,
    "compare": lambda model: jaxlm.compare({"one": model}, "the cat"),
    "compress": lambda model: jaxlm.compress(model, b""),
    "confidence": lambda model: jaxlm.confidence(model, "the", "cat"),
    "correct": lambda model: jaxlm.correct(model, "the cat"),
    "decompress": lambda model: jaxlm.decompress(model, b""),
    "merge": jaxlm.merge,
    "mix": lambda model: jaxlm.mix([model], weights=[1]),
    "neighbours": lambda model: jaxlm.neighbours(model, "the"),
    "OpenVocabulary": jaxlm.OpenVocabulary,
    "prune": lambda model: jaxlm.prune(model, size=20),
    "rank": lambda model: jaxlm.rank(model, "the", ["cat"]),
}


@pytest.mark.parametrize(("name", "call"), CALLS.items())
def test_a_function_of_text_needs_a_text_model_on_the_host(name, call, without_type_checks):
    with pytest.raises(InputError, match=f"`{name}` needs a TextModel"):
        call(UNIFORM)
    with pytest.raises(InputError, match=r"TextModel\.load"):
        call("model.jaxlm")
    with pytest.raises(InputError, match=f"`{name}` runs on the host"):
        jax.jit(lambda model: call(TextModel(model, TOKENIZER)))(UNIFORM)


MODEL, TEXT = TextModel(UNIFORM, TOKENIZER), jaxlm.split_text(["a"] * 3)[0]


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_traced_settings_are_refused(transform, without_type_checks):
    with pytest.raises(InputError, match="`prune` runs on the host"):
        transform(lambda threshold: jaxlm.prune(MODEL, threshold))(np.ones(1))
    with pytest.raises(InputError, match="`mix` runs on the host"):
        transform(lambda weights: jaxlm.mix([MODEL] * 2, weights=weights))(np.full((2, 2), 0.5))


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: jaxlm.train_ngram(np.arange(3)), "`ngram.count`"),
        (lambda: jaxlm.train_ngram("absent", valid=jnp.arange(3)), "`ngram.fit`"),
        (lambda: jaxlm.train_ngram([TEXT, TEXT]), "`read_text`"),
        (lambda: jaxlm.train_ngram(["the cat sat"]), "`tokenize`"),
        (lambda: jaxlm.train_ngram("the cat sat\n" * 3000), "`tokenize`"),
        (lambda: jaxlm.train_skipgram("a" * 30000), "`tokenize`"),
        (lambda: jaxlm.split_files(TEXT), "`split_text`"),
        (lambda: jaxlm.split_files("absent", fields="x"), "choose one of encoding, field"),
        (lambda: jaxlm.train_classifier(TEXT), "`Classifier.train`"),
        (lambda: jaxlm.read_questions(["a", "b"]), "one at a time"),
        (lambda: jaxlm.score_files(MODEL, TEXT), "`model.score`"),
        (lambda: jaxlm.score_files(MODEL), "at least one path"),
        (lambda: jaxlm.score_files(MODEL, "absent", fields="x"), "choose one of encoding, field"),
        (lambda: jaxlm.score_files(MODEL, "a", max_perplexity=None), "`max_perplexity` is None"),
        (lambda: jaxlm.score_files(MODEL, "a", max_perplexity=-1), "`max_perplexity` is -1"),
        (lambda: jaxlm.compare({"a": MODEL}, "the", spelling="m.jaxlm"), "`TextModel.load`"),
        (lambda: jaxlm.plot_history(MODEL), "`neural.train`"),
        (lambda: jaxlm.plot_reliability({"a": MODEL}), "`calibration`"),
        (lambda: jaxlm.neural.plan_training("mlp", ALPHABET, 9, epochs=2), "Recipe(epochs="),
        (lambda: jaxlm.neural.plan_training("loglinear", ALPHABET, 9, hidden=2), "one of context"),
        (lambda: jaxlm.neural.plan_training("loglinear", ALPHABET, 9, {}), "`neural.Recipe("),
    ],
)
def test_a_wrong_argument_gets_a_short_remedy(call, remedy, without_type_checks):
    with pytest.raises(InputError) as caught:
        call()
    assert remedy in str(caught.value)
    assert len(str(caught.value)) < 300


@pytest.mark.slow
def test_paths_may_come_from_any_iterable(tmp_path):
    paths = [tmp_path / "one text.txt", tmp_path / "two.txt"]
    for path in paths:
        path.write_text("the cat\n")
    assert jaxlm.read_text(map(str, paths)).lines() == ["the cat"] * 2
    assert sum(len(batch.texts) for batch in jaxlm.score_files(MODEL, paths)) == 2
    counts = tmp_path / "all.counts"
    assert jaxlm.count_ngrams(iter(paths), counts, order=1)["order"] == 1
    for corpus in counts, iter(paths):
        model = jaxlm.train_ngram(corpus, 1, smoothing="witten-bell", valid=iter(paths))
        assert model.notes["training_tokens"] == 6
        assert "valid_perplexity" in model.notes


def test_profile_needs_a_model_on_the_host(without_type_checks):
    with pytest.raises(InputError, match=r"\.model"):
        jaxlm.profile(TextModel(UNIFORM, TOKENIZER))
    with pytest.raises(InputError, match="`profile` runs on the host"):
        jax.jit(jaxlm.profile)(UNIFORM)


@pytest.mark.slow
def test_a_user_defined_model_can_be_profiled(tune):
    tune(working_set=100)
    result = jaxlm.profile(UNIFORM, count=2, max_length=1)
    assert (result.kind, result.parameters, result.sentence_tokens) == ("custom", 100, 1)
    assert result.model_bytes == 4 * ALPHABET.size**2


def test_compare_takes_text_in_memory(without_type_checks):
    model = TextModel(UNIFORM, TOKENIZER)
    result = jaxlm.compare({"a": model, "b": model}, ["the  cat", ""])
    assert (result.bytes, result.words, result.comparable) == (8, 3, True)
    assert result.models[1].bits_per_byte == pytest.approx(3 * math.log2(ALPHABET.size) / 8)
    assert asdict(result)["models"][1]["model"] == "b"
    for models in [model], {}:
        with pytest.raises(InputError, match="dict of one or more"):
            jaxlm.compare(models, "the cat")


def test_pruning_keeps_the_notes_that_still_hold():
    model = TextModel(build("kneser-ney"), TOKENIZER, {"valid_perplexity": 3, "order": 3})
    pruned = jaxlm.prune(model, size=20)
    assert pruned.model.sizes.sum() == 20
    assert pruned.notes == {"order": 3, "ngrams_before_pruning": [10, 18, 19]}
    with pytest.raises(InputError, match="give an n-gram model"):
        jaxlm.prune(TextModel(UNIFORM, TOKENIZER), size=20)


def test_questions_are_read_for_rank(tmp_path):
    (tmp_path / "q.tsv").write_text(
        "prompt\ta\tb\tcorrect\nthe\tsat\tcat|dog\tb\nthe\tsat\tcat|dog\tdog\n"
    )
    with pytest.raises(InputError, match="`paraphrases` is empty"):
        jaxlm.read_questions(tmp_path / "q.tsv", paraphrases="")
    questions = jaxlm.read_questions(tmp_path / "q.tsv", paraphrases="|")
    assert questions == [jaxlm.Question("the", [["sat"], ["cat", "dog"]], 1)] * 2


@pytest.mark.slow
def test_the_figures_show_their_data():
    result = jaxlm.calibration(UNIFORM, HELD_OUT)
    assert jaxlm.plot_reliability(result).axes[0].get_title().endswith(f"ECE {result.ece:.4f}")
    losses = np.array([[4.0, 3.0], [2.0, 1.0], [np.nan, np.nan]])
    run = jaxlm.neural.Run(UNIFORM, losses, np.array([3.5, 3.6, np.nan]), 2, 1, 0)
    training, validation, saved = (
        line.get_xydata() for line in jaxlm.plot_history(run).axes[0].lines
    )
    assert training.tolist() == [[0.5, 4], [1, 3], [1.5, 2], [2, 1]]
    assert (validation.tolist(), saved.tolist()) == ([[1, 3.5], [2, 3.6]], [[1, 3.5]])
    with pytest.raises(InputError, match="many runs"):
        jaxlm.plot_history(jax.tree.map(lambda x: np.stack([x, x]), run))


@pytest.mark.slow
def test_matplotlib_is_imported_late_and_without_pyplot():
    script = """
import sys, numpy, jaxlm
plot = jaxlm.plot_bigrams
assert "matplotlib" not in sys.modules
plot(jaxlm.BigramTable(["</s>", "a"], numpy.eye(2)))
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
