import math
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from jaxlm import InputError, TextModel, mixtures, ngram
from tests.mixtures.gates import randomly_gated
from tests.models import ALPHABET, HELD_OUT, TOKENIZER, Table, build
from tests.ngram.dense import after, stored
from tests.storage import arpa_reference

CASES = Path(__file__).parent.parent / "cases"


class Written:
    """An ARPA text, renormalized after each context."""

    def __init__(self, text):
        self.grams, self.order = arpa_reference.parse(text)
        self.words = {gram[0] for gram in self.grams if len(gram) == 1} - {"<s>"}

    def raw(self, h, w):
        if (*h, w) in self.grams:
            return 10 ** self.grams[*h, w][0]
        return 10 ** self.grams.get(h, (0, 0))[1] * self.raw(h[1:], w)

    def prob(self, h, w):
        h = h[max(len(h) - self.order + 1, 0) :]
        return self.raw(h, w) / sum(self.raw(h, other) for other in self.words)


class Mixed:
    """Weighted models over all their words. The words that one lacks share its `<unk>`."""

    def __init__(self, *parts):
        self.parts = parts
        self.words = set().union(*(model.words for _, model in parts))
        self.grams = set().union(*(model.grams for _, model in parts))

    def prob(self, h, w):
        total = 0
        for weight, model in self.parts:
            *own, last = (x if x in model.words or x == "<s>" else "<unk>" for x in (*h, w))
            sharing = 1 + len(self.words - model.words) if last == "<unk>" else 1
            total += weight * model.prob(tuple(own), last) / sharing
        return total


def random_arpa(seed, words, order):
    """The n-grams of a random text, with random weights that do not sum to one."""
    random, words = np.random.default_rng(seed), [*words, "<unk>"]
    lines = [("<s>", *random.choice(words, n).tolist(), "</s>") for n in random.integers(1, 6, 8)]
    spans = {x[i : i + n] for x in lines for n in range(1, order + 1) for i in range(len(x))}
    grams = sorted(spans | {(word,) for word in words})
    weights = {gram: (-random.uniform(0.2, 2), random.uniform(-1, 0.3)) for gram in grams}
    return arpa_reference.write(
        {g: (p, b * (g[-1] != "</s>")) for g, (p, b) in weights.items()}, order
    )


def both(path, text):
    """One ARPA text as jaxlm reads it and as the reference does."""
    path.write_text(text)
    return TextModel.load(path), Written(text)


def mixed(*parts):
    ours = jaxlm.mix([model for _, (model, _) in parts], weights=[weight for weight, _ in parts])
    return ours, Mixed(*((weight, reference) for weight, (_, reference) in parts))


def check(mixture, reference, path):
    """These three properties leave no weight of the merged model free."""
    jaxlm.merge(mixture).save(path)
    merged = Written(path.read_text())
    assert merged.grams.keys() == reference.grams
    for *h, w in merged.grams.keys() - {("<s>",)}:
        assert merged.raw(tuple(h), w) == pytest.approx(reference.prob(tuple(h), w), rel=1e-5)
    for h in [(), *(gram for gram in merged.grams if len(gram) < merged.order)]:
        assert sum(merged.raw(h, w) for w in merged.words) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    "parts",
    [
        [("abc", 3), ("abc", 3)],
        [("abc", 1), ("cba", 4), ("abc", 2)],
        [("abc", 3), ("cdef", 3)],
        [("ab", 4), ("xyz", 2), ("az", 1)],
        [("abc", 1), ("cd", 1)],
    ],
    ids=["alike", "orders", "vocabularies", "both", "unigrams"],
)
def test_the_merged_file_follows_the_definition(parts, tmp_path):
    weights = {2: [0.3, 0.7], 3: [0.2, 0.5, 0.3]}[len(parts)]
    models = [both(tmp_path / f"{n}.arpa", random_arpa(n, *part)) for n, part in enumerate(parts)]
    check(*mixed(*zip(weights, models, strict=True)), tmp_path / "merged.arpa")


def test_nested_mixtures_that_were_saved(tmp_path):
    parts = [("abc", 3), ("cd", 2), ("aef", 4)]
    a, b, c = (both(tmp_path / f"{n}.arpa", random_arpa(n, *part)) for n, part in enumerate(parts))
    mixture, reference = mixed((0.4, c), (0.5, mixed((0.25, a), (0.75, b))), (0.1, a))
    mixture.save(tmp_path / "nested")
    check(TextModel.load(tmp_path / "nested"), reference, tmp_path / "merged.arpa")


@pytest.mark.parametrize("name", ["mle", "katz", "add-k", "kneser-ney"])
def test_a_weight_of_zero_changes_no_probability(name):
    model, other = build(name), build("witten-bell")
    merged = stored(mixtures.merge(mixtures.Mixture((other, model), np.float32([0, 2]))))
    for h in [(), *(grams := stored(model))]:
        np.testing.assert_allclose(after(merged, h[-2:]), after(grams, h[-2:]), atol=1e-6)


@pytest.mark.slow
def test_sharded_models_are_gathered(mesh):
    models, weights = (build("kneser-ney"), build("unigram")), np.float32([0.5, 0.5])
    expected = stored(mixtures.merge(mixtures.Mixture(models, weights)))
    sharded = mixtures.Mixture((ngram.shard(models[0], mesh), models[1]), weights)
    np.testing.assert_equal(stored(mixtures.merge(sharded)), expected)


def test_packed_models_are_unpacked():
    packed = jaxlm.pack(TextModel(build("kneser-ney"), TOKENIZER), bits=4)
    plain = TextModel(packed.model.unpack(), TOKENIZER)
    for derive in (
        lambda model: jaxlm.merge(TextModel(beside_an_ngram(model.model), TOKENIZER)),
        lambda model: jaxlm.prune(model, size=20),
        lambda model: jaxlm.prune(model, vocabulary=["the", "cat"]),
    ):
        np.testing.assert_equal(stored(derive(packed).model), stored(derive(plain).model))


def test_kenlm_loads_the_merged_file_and_agrees(tmp_path):
    kenlm = pytest.importorskip("kenlm", reason="KenLM's Python module is not installed")
    a, _ = both(tmp_path / "a.arpa", random_arpa(0, ["red", "b", "c"], 4))
    parts = [a, *(TextModel.load(CASES / f"reported/{x}.arpa") for x in ("plain", "second"))]
    merged = jaxlm.merge(jaxlm.mix(parts, weights=[0.4, 0.3, 0.3]))
    merged.save(tmp_path / "merged.arpa")
    random = np.random.default_rng(0)
    lines = [" ".join(random.choice(["red", "b", "c", "fox", "hen"], n % 7)) for n in range(40)]
    theirs = [*map(kenlm.Model(str(tmp_path / "merged.arpa")).score, lines)]
    np.testing.assert_allclose(merged.score(lines).log_prob / math.log(10), theirs, atol=1e-4)


def beside_an_ngram(model):
    return mixtures.Mixture((build("kneser-ney"), model), np.float32([0.5, 0.5]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: beside_an_ngram(build("cache")), "Model 2 of the mixture is a Cache"),
        (lambda: beside_an_ngram(build("mixture")), "Model 2.2 of the mixture is a LogLinear"),
        (lambda: beside_an_ngram(mixtures.Tempered(build("mle"), 2.0)), "is a Tempered"),
        (lambda: beside_an_ngram(Table(np.eye(ALPHABET.size))), "is a Table"),
        pytest.param(
            lambda: beside_an_ngram(build("classes")), "a ClassModel", marks=pytest.mark.slow
        ),
        pytest.param(
            lambda: randomly_gated(build("mle"), build("mle")),
            "a GatedMixture",
            marks=pytest.mark.slow,
        ),
        (lambda: mixtures.Mixture((build("mle"),), np.float32([0])), "not all 0"),
        (lambda: mixtures.Mixture((build("mle"),) * 2, np.float32([2, -1])), "none negative"),
        (lambda: mixtures.Mixture((build("mle"),), np.ones((3, 1))), "one for each model"),
    ],
)
def test_what_cannot_be_merged_is_named(make, message):
    with pytest.raises(InputError, match=message):
        mixtures.merge(make())


def test_the_notes_compare_the_two_models():
    valid = TOKENIZER.decode(HELD_OUT)
    parts = [TextModel(build(name), TOKENIZER) for name in ("kneser-ney", "unigram")]
    mixture = jaxlm.mix(parts, valid, weights=[0.5, 0.5])
    before = mixture.notes["valid_perplexity"]
    mixture = TextModel(
        mixture.model, TOKENIZER, {**mixture.notes, "valid_perplexity_before_packing": 1}
    )
    assert jaxlm.merge(mixture).notes == {"weights": [0.5, 0.5], "mixture_valid_perplexity": before}
    merged = jaxlm.merge(mixture, valid)
    assert merged.notes["mixture_valid_perplexity"] == pytest.approx(before)
    assert merged.notes["valid_perplexity"] == pytest.approx(merged.evaluate(valid).perplexity)
    with pytest.raises(InputError, match=r"`jaxlm\.merge` makes one"):
        mixture.save("mixture.arpa")


def test_a_poor_approximation_is_reported(tmp_path):
    """After `<s>` the first model backs off to `b` at full weight, and the second almost never."""
    rare = {("<s>",): (0, 0), ("</s>",): (-3, 0), ("<unk>",): (-3, 0)}
    first = rare | {("a",): (-3, 0), ("b",): (0, 0)}
    second = rare | {("a",): (0, 0), ("b",): (-3, 0), ("<s>",): (0, -3), ("<s>", "</s>"): (0, 0)}
    parts = [
        both(tmp_path / f"{order}.arpa", arpa_reference.write(grams, order))[0]
        for order, grams in enumerate([first, second], 1)
    ]
    with pytest.warns(UserWarning, match="Merging raised the validation perplexity"):
        notes = jaxlm.merge(jaxlm.mix(parts, weights=[0.5, 0.5]), "b").notes
    assert notes["valid_perplexity"] / notes["mixture_valid_perplexity"] == pytest.approx(
        math.sqrt(2), 0.01
    )


def test_the_penn_treebank_loses_under_3_percent(data):
    """The halves have one alphabet, so that they share their compilations."""
    tokenizer, stream = jaxlm.tokenize(data / "ptb/train.txt")
    middle = len(stream) // 2 + np.argmax(stream[len(stream) // 2 :] == 0) + 1
    counts = (ngram.count(half, tokenizer.alphabet, 3) for half in np.split(stream, [middle]))
    halves = [TextModel(ngram.estimate(each), tokenizer) for each in counts]
    notes = jaxlm.merge(jaxlm.mix(halves, weights=[0.5, 0.5]), data / "ptb/valid.txt").notes
    assert notes["valid_perplexity"] == pytest.approx(notes["mixture_valid_perplexity"], rel=0.03)
