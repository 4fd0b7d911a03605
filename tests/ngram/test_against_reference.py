import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm
from jaxlm import ngram
from jaxlm.ngram.index import scramble
from tests.models import SMOOTHERS
from tests.reference import Reference, ngrams, stream

pytestmark = pytest.mark.usefixtures("each_tuning")

ALPHABET = jaxlm.Alphabet(6, unknown=1)


def corpora(largest):
    return st.lists(st.lists(st.integers(1, largest), max_size=8), min_size=1, max_size=14)


def check(model, reference, sentences):
    scores = jaxlm.score_tokens(model, stream(sentences), block_size=256)
    np.testing.assert_allclose(scores, reference.log_probs(sentences), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("name", SMOOTHERS)
@given(train=corpora(4), test=corpora(5), order=st.integers(1, 4))
def test_every_smoother(name, train, test, order):
    counts = ngram.count(stream(train), ALPHABET, order)
    distinct = [sum(len(gram) == n for gram in ngrams(train, order)) for n in range(2, order + 1)]
    assert counts.sizes.tolist() == [ALPHABET.size, *distinct]
    model = ngram.estimate(counts, SMOOTHERS[name]())
    check(model, Reference(train, ALPHABET.size, order, name), train + test)


@pytest.mark.parametrize("name", ["add-k", "interpolated", "dirichlet", "absolute", "kneser-ney"])
@given(
    corpora(4), corpora(5), st.lists(st.sampled_from([0.125, 0.5, 0.875]), min_size=3, max_size=3)
)
def test_parameters_by_order(name, train, test, parameters):
    model = ngram.estimate(ngram.count(stream(train), ALPHABET, 3), SMOOTHERS[name](parameters))
    check(model, Reference(train, ALPHABET.size, 3, name, parameters), test)


def test_a_discount_of_one_leaves_singletons_nothing():
    corpus = [[2, 3], [2, 4, 4], [2, 3]]
    model = ngram.estimate(ngram.count(stream(corpus), ALPHABET, 3), ngram.KneserNey(1))
    check(model, Reference(corpus, ALPHABET.size, 3, "kneser-ney", [1, 1, 1]), [*corpus, [5]])


@pytest.mark.slow
def test_order_twenty():
    random = np.random.RandomState(0)
    theme = random.randint(1, 6, 40)
    corpus = [np.where(random.rand(40) < 0.04, 2, theme).tolist() for _ in range(40)]
    model = ngram.estimate(ngram.count(stream(corpus[:30]), ALPHABET, 20))
    check(model, Reference(corpus[:30], ALPHABET.size, 20, "modified-kneser-ney"), corpus[25:])


def test_a_vocabulary_whose_ngrams_overflow_64_bits():
    size, random = 300_000, np.random.RandomState(0)
    corpus = (size - np.minimum(random.zipf(1.4, (600, 8)), size - 1)).tolist()
    model = ngram.estimate(ngram.count(stream(corpus[:500]), jaxlm.Alphabet(size), 5))
    check(model, Reference(corpus[:500], size, 5, "modified-kneser-ney"), corpus[450:])


@pytest.mark.parametrize("count", [ngram.count, jax.jit(ngram.count_padded, static_argnums=(1, 2))])
def test_tokens_that_share_a_bucket(count):
    size = 4000
    alike = (np.argsort(scramble(jax.numpy.arange(1, size)))[:60] + 1).tolist()
    corpus = [[token] for token in alike]
    counts = count(np.array(stream(corpus[::2])), jaxlm.Alphabet(size), 2)
    assert np.diff(counts.indexes[0].buckets).max() == 30
    model = ngram.estimate(counts, ngram.WittenBell())
    check(model, Reference(corpus[::2], size, 2, "witten-bell"), corpus)


@given(corpora(4), corpora(4))
def test_padding_and_other_numberings_change_nothing(first, second):
    padded = np.array([-1, *stream(first), -1, -1, *stream(second), -1])
    renumbered = np.where(padded < 0, -1, (padded + 3) % 6)
    model = ngram.estimate(ngram.count(renumbered, jaxlm.Alphabet(6, boundary=3), 3))
    expected = Reference(first + second, 6, 3, "modified-kneser-ney").log_probs(first + second)
    scores = jaxlm.score_tokens(model, renumbered, block_size=256)
    np.testing.assert_allclose(scores[padded >= 0], expected, atol=2e-5)


def test_no_ngram_crosses_padding():
    assert ngram.count([2, 3, -1, 4], ALPHABET, 3).sizes.tolist() == [6, 3, 1]


def test_counts_stay_exact_past_float32():
    ids = np.ones(2**24 + 3, np.int32)
    assert ngram.count(ids, ALPHABET, 1).levels[0].counts[1] == len(ids)
