import itertools
import math
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import ngram
from jaxlm.ngram.tables import tables_of
from tests import reference
from tests.models import SMOOTHERS, build

CASES = Path(__file__).parent.parent / "cases/arpa"
ALPHABET = jaxlm.Alphabet(7, unknown=1)
_RANDOM = np.random.default_rng(0)
SENTENCES = [(_RANDOM.zipf(1.6, n).clip(max=4) + 1).tolist() for n in _RANDOM.integers(1, 7, 40)]
SENTENCES.append([6, 2])
COUNTS = ngram.count(reference.stream(SENTENCES), ALPHABET, 3)


def distributions(model):
    """By the two tokens before, with 0 for the start."""
    size = model.alphabet.size
    contexts = np.int32([*itertools.product(range(size), repeat=2)])
    return np.exp(np.float64(jaxlm.score_next(model, contexts))).reshape(size, size, size)


def stored(model):
    """Each n-gram's probability and back-off weight."""
    grams, found = [()], {}
    for table in tables_of(model):
        grams = [(*grams[c], t) for c, t in zip(table.contexts, table.tokens.tolist(), strict=True)]
        found |= zip(grams, np.exp(np.float64(table[2:])).T, strict=True)
    return found


@pytest.mark.parametrize("thresholds", [[0], [0, 0, 1], [0, 2], [1, 1, 3], [99]], ids=str)
def test_by_count_follows_the_formula(thresholds):
    formula, raw = (
        reference.Reference(SENTENCES, 7, 3, "modified-kneser-ney"),
        reference.ngrams(SENTENCES, 3),
    )

    def is_kept(gram):
        return gram == (0,) or raw[gram] > thresholds[min(len(gram), len(thresholds)) - 1]

    def prob(h, w):
        lower, after = prob(h[1:], w) if h else 1 / 7, formula.after.get(h)
        if not after:
            return lower
        d = formula.discounts[len(h)]
        kept = {t: c - d[min(c, 3) - 1] for t, c in after.items() if is_kept((*h, t))}
        total = sum(after.values())
        return (kept.get(w, 0) + (total - sum(kept.values())) * lower) / total

    model = ngram.prune_by_count(COUNTS, thresholds)
    found = distributions(model)
    for a, b, w in np.ndindex(found.shape):
        h = ("<s>",) if b == 0 else (a or "<s>", b)
        assert found[a, b, w] == pytest.approx(prob(h, w), rel=1e-5)
    assert model.sizes[1:].tolist() == [
        sum(len(g) == n and is_kept(g) for g in raw) for n in (2, 3)
    ]


@pytest.mark.parametrize("name", SMOOTHERS)
def test_pruned_models_sum_to_one(name):
    smoother = SMOOTHERS[name]()
    whole = ngram.estimate(COUNTS, smoother)
    for model in (
        ngram.prune_by_count(COUNTS, [0, 1, 2], smoother),
        ngram.prune_by_count(COUNTS, [1], smoother, vocabulary_size=6),
        ngram.prune_by_entropy(whole, 3e-3),
        ngram.prune_by_entropy(whole, size=7),
    ):
        assert model.sizes.sum() < whole.sizes.sum()
        np.testing.assert_allclose(distributions(model).sum(axis=-1), 1, atol=1e-5)
    unchanged = ngram.prune_by_entropy(whole, 0)
    assert unchanged.sizes.tolist() == whole.sizes.tolist()
    np.testing.assert_allclose(distributions(unchanged), distributions(whole), atol=1e-6)


@pytest.mark.parametrize("name", ["missing_context", "irstlm", "positive_backoff", "order1"])
def test_an_imported_model_is_renormalised(name):
    whole = jaxlm.TextModel.load(CASES / f"{name}.arpa").model
    before = distributions(whole)
    expected = before / before.sum(axis=-1, keepdims=True)
    np.testing.assert_allclose(distributions(ngram.prune_by_entropy(whole, 0)), expected, atol=1e-6)
    np.testing.assert_allclose(distributions(ngram.prune_by_entropy(whole, 0.02)).sum(-1), 1, 1e-5)


def test_by_entropy_drops_what_costs_least():
    """Each cost is the divergence itself, summed over the vocabulary."""
    whole = ngram.estimate(COUNTS, ngram.WittenBell())
    grams = stored(whole)

    def after(h):
        if not h:
            return np.array([grams[w,][0] for w in range(7)])
        lower = grams.get(h, (1, 1))[1] * after(h[1:])
        return np.array([grams.get((*h, w), [lower[w]])[0] for w in range(7)])

    def cost(h, w):
        p, lower = after(h), after(h[1:])
        backed = np.array([t == w or (*h, t) not in grams for t in range(7)])
        q = np.where(backed, lower * p[backed].sum() / lower[backed].sum(), p)
        return math.prod(after(h[:n])[h[n]] for n in range(len(h))) * (p * np.log(p / q)).sum()

    costs = {gram: cost(gram[:-1], gram[-1]) for gram in grams if len(gram) > 1}
    for threshold in 1e-4, 1e-3, 5e-3:
        expected = {gram for gram, value in costs.items() if math.expm1(value) >= threshold}
        expected |= {part for gram in expected for part in (gram[1:], gram[:-1])}
        expected |= {(w,) for w in range(7)}
        pruned = stored(ngram.prune_by_entropy(whole, threshold))
        assert pruned.keys() == expected != grams.keys()
        assert all(pruned[gram][0] == pytest.approx(grams[gram][0], 1e-5) for gram in expected)
        assert stored(ngram.prune_by_entropy(whole, size=len(expected))).keys() == expected


def test_every_size_is_met():
    whole = ngram.estimate(COUNTS)
    for size in range(7, total := int(whole.sizes.sum())):
        grams = stored(ngram.prune_by_entropy(whole, size=size))
        assert len(grams) == size
        assert all(gram[1:] in grams for gram in grams if len(gram) > 1)
    assert ngram.prune_by_entropy(whole, size=10**12).sizes.sum() == total


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ngram.prune_by_count(COUNTS, []), "give up to 3 counts"),
        (lambda: ngram.prune_by_count(COUNTS, [0, -1]), "give up to 3 counts"),
        (lambda: ngram.prune_by_count(COUNTS, [0], vocabulary_size=6), "from 7 to 7"),
        (lambda: ngram.prune_by_entropy(build("mle")), "threshold or a size"),
        (lambda: ngram.prune_by_entropy(build("mle"), math.nan), "`threshold` is nan"),
        (
            lambda: ngram.prune_by_entropy(jax.tree.map(lambda x: x[None], build("mle")), 0),
            "one n-gram model",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(jaxlm.InputError, match=message):
        call()


def test_the_penn_treebank_as_lmplz_prunes_it(data):
    tokenizer, stream = jaxlm.tokenize(data / "ptb/train.txt")
    model = ngram.prune_by_count(ngram.count(stream, tokenizer.alphabet, 5), [0, 0, 1])
    assert model.sizes[1:].tolist() == [264_990, 81_305, 43_110, 22_983]
    found = jaxlm.TextModel(model, tokenizer).evaluate(data / "ptb/test.txt").perplexity
    assert found == pytest.approx(147.400, abs=0.002)
