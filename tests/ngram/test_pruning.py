import itertools
import math
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import ngram
from jaxlm.ngram.tables import find_rows
from tests import reference
from tests.models import SMOOTHERS, build
from tests.ngram.dense import after, stored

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


def generated(grams):
    """The probability of each pair of tokens in the text of a trigram model, from a dense chain."""
    steps = np.array([[after(grams, (a, b)) for b in range(7)] for a in range(7)])
    pairs = np.full((7, 7), 1 / 49)
    for _ in range(300):
        pairs = np.einsum("ab,abw->bw", pairs, steps)
    return pairs, steps


@pytest.mark.parametrize("name", ["witten-bell", "kneser-ney"])
def test_by_entropy_drops_what_costs_least(name):
    """Each cost is the divergence itself, summed over the vocabulary."""
    whole = ngram.estimate(COUNTS, SMOOTHERS[name]())
    grams = stored(whole)
    pairs, steps = generated(grams)
    joint = pairs[..., None] * steps

    def following(h):
        return joint[(..., *h, slice(None))].reshape(-1, 7).sum(axis=0)

    def divergence(h, w, p, lower, mass):
        """Drop `h w` from a context that gives `mass` in all to the tokens that it lacks."""
        lacks = np.array([(*h, t) not in grams for t in range(7)])
        p = np.where(lacks, lower * mass / max(lower[lacks].sum(), 1e-300), p)
        backed = lacks | (np.arange(7) == w)
        q = np.where(backed, lower * p[backed].sum() / lower[backed].sum(), p)
        return (p * np.log(p / q)).sum()

    def cost(h, w):
        lacks = [(*h, t) not in grams for t in range(7)]
        as_stored = after(grams, h), after(grams, h[1:])
        marginal = [following(x) / following(x).sum() for x in (h, h[1:])]
        both = (divergence(h, w, p, q, p[lacks].sum()) for p, q in (as_stored, marginal))
        return following(h).sum() * max(both)

    costs = {gram: cost(gram[:-1], gram[-1]) for gram in grams if len(gram) > 1}
    for threshold in 2e-4, 1e-3, 5e-3:
        expected = {gram for gram, value in costs.items() if math.expm1(value) >= threshold}
        expected |= {part for gram in expected for part in (gram[1:], gram[:-1])}
        expected |= {(w,) for w in range(7)}
        assert stored(ngram.prune_by_entropy(whole, threshold)).keys() == expected != grams.keys()
        assert stored(ngram.prune_by_entropy(whole, size=len(expected))).keys() == expected


def test_unigrams_that_remain_alone_become_frequencies():
    """The unigrams of Kneser-Ney count contexts, so they would be a poor model by themselves."""
    whole = ngram.estimate(ngram.count(reference.stream(SENTENCES), ALPHABET, 2), ngram.KneserNey())
    frequencies = generated(grams := stored(whole))[0].sum(axis=0)
    assert np.abs(after(grams, ()) - frequencies).max() > 0.05
    unigrams = after(stored(ngram.prune_by_entropy(whole, size=7)), ())
    np.testing.assert_allclose(unigrams, frequencies, rtol=1e-3)


@pytest.mark.parametrize("size", [10, 20, 40])
def test_refitting_brings_the_model_closer(size):
    """The alternative keeps the same n-grams, and changes only the back-off weights."""
    whole = ngram.estimate(COUNTS, ngram.KneserNey())
    grams, pruned = stored(whole), stored(ngram.prune_by_entropy(whole, size=size))
    pairs, steps = generated(grams)
    plain = {gram: [grams[gram][0], 1] for gram in pruned}
    for h in sorted(plain, key=len):
        lacks = [(*h, w) not in plain for w in range(7)]
        plain[h][1] = after(grams, h)[lacks].sum() / after(plain, h[1:])[lacks].sum()

    def divergence(model):
        return np.sum(pairs[..., None] * steps * np.log(steps / generated(model)[1]))

    assert 0 < divergence(pruned) < 0.98 * divergence(plain)


@pytest.mark.parametrize("ids", [[3, 5, 3], [6, 2, 4], [0], range(7)], ids=str)
def test_by_vocabulary_keeps_the_weights_of_the_listed_tokens(ids):
    whole, kept = ngram.estimate(COUNTS), sorted({0, 1, *ids})
    expected = {
        tuple(map(kept.index, gram)): weights.tolist()
        for gram, weights in stored(whole).items()
        if set(gram) <= set(kept)
    }
    pruned = ngram.prune_by_vocabulary(whole, ids)
    assert {gram: weights.tolist() for gram, weights in stored(pruned).items()} == expected
    on_host = jax.device_get(pruned)
    for gram in (gram for gram in expected if len(gram) > 1):  # The new index finds each n-gram.
        row = np.int32(gram[:1])
        for index, token in zip(on_host.indexes, gram[1:], strict=False):
            row = find_rows(index, row, np.int32([token]))
        assert np.exp(on_host.stored_log_probs[len(gram) - 1][row]) == pytest.approx(
            expected[gram][0]
        )


def test_by_vocabulary_renumbers_the_special_ids():
    whole = jaxlm.TextModel.load(CASES.parents[1] / "stored/bytes-v1.jaxlm").model
    assert ngram.prune_by_vocabulary(whole, [9, 97]).alphabet == jaxlm.Alphabet(3, boundary=1)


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
        (lambda: ngram.prune_by_vocabulary(build("mle"), [-1]), "integers from 0 to"),
        (lambda: ngram.prune_by_vocabulary(build("mle"), ["cat"]), "integers from 0 to"),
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


def test_the_penn_treebank(data):
    tokenizer, stream = jaxlm.tokenize(data / "ptb/train.txt")
    counts = ngram.count(stream, tokenizer.alphabet, 5)
    test = tokenizer.encode(data / "ptb/test.txt")
    as_lmplz = ngram.prune_by_count(counts, [0, 0, 1])
    assert as_lmplz.sizes[1:].tolist() == [264_990, 81_305, 43_110, 22_983]
    assert jaxlm.evaluate(as_lmplz, test).perplexity == pytest.approx(147.400, abs=0.002)

    # The thresholds 0,1,2 leave this many n-grams, with a perplexity of 165.4.
    by_entropy = ngram.prune_by_entropy(ngram.estimate(counts), size=157_870)
    assert by_entropy.sizes.sum() == 157_870
    assert jaxlm.evaluate(by_entropy, test).perplexity < 165
