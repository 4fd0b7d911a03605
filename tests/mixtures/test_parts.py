"""The cache, skip-grams and classes, against loops and dictionaries."""

from collections import Counter

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import PAD, mixtures, ngram
from jaxlm.mixtures.cache_model import sums_by_token
from tests.models import ALPHABET, CLASSES, HELD_OUT, STREAM, build

SIZE, BOUNDARY = ALPHABET.size, ALPHABET.boundary


def test_a_cache_looks_across_sentences_but_not_documents():
    stream = np.random.default_rng(0).choice([PAD, 0, 2, 3, 4], 200, p=[0.04, 0.16, 0.3, 0.3, 0.2])
    expected, pairs, before = [], [], BOUNDARY
    for token in stream:
        if token == PAD:
            expected.append(1)
            pairs, before = [], BOUNDARY
            continue
        recent = [(v, w, 0.8**d) for d, (v, w) in enumerate(pairs[::-1][:6])]

        def share(held, otherwise, token=token):
            total = sum(x for *_, x in held)
            return sum(x for _, w, x in held if w == token) / total if held else otherwise

        unigram = share(recent, 1 / SIZE)
        expected.append(0.7 * unigram + 0.3 * share([r for r in recent if r[0] == before], unigram))
        pairs, before = [*pairs, (before, token)], token
    scores = jaxlm.score_tokens(build("cache"), stream, block_size=2)
    np.testing.assert_allclose(np.exp(scores), expected, atol=1e-6)


@pytest.mark.parametrize(("length", "size"), [(1, 3), (2, 1), (777, 5), (5000, 100_000)])
def test_sums_by_token_keep_tiny_values(length, size, each_tuning):
    random = np.random.default_rng(0)
    tokens = random.integers(PAD, size, (3, length), np.int32)
    columns = np.float32(10 ** random.uniform(-18, 0, (2, 3, length)))
    sums = jax.jit(jax.vmap(lambda ids, *values: sums_by_token(ids, values, size)))(
        tokens, *columns
    )
    expected = [
        [np.bincount(ids + 1, row, size + 1)[1:] for ids, row in zip(tokens, column, strict=True)]
        for column in columns
    ]
    np.testing.assert_allclose(sums, expected, rtol=1e-5)


def test_a_caches_distribution_has_the_values_and_gradients_of_its_scores(each_tuning):
    """The last token is held only at the far end of the cache, with the least weight."""
    stream = np.array([3, PAD, 2, 5, *[2, 3, 4, 2, 2] * 19, 2, 5], np.int32)
    model = mixtures.cache(ALPHABET, 120, decay=0.5)
    for end in len(stream) - 1, len(stream) - 2:
        expected = jax.value_and_grad(lambda m, n: m.log_probs(stream)[n])(model, end)
        found = jax.value_and_grad(lambda m, n: m.next_log_probs(stream[:n])[stream[n]])(model, end)
        assert np.isfinite(jax.tree.leaves(found)).all()
        np.testing.assert_allclose(*map(jax.tree.leaves, (found, expected)), rtol=1e-4, atol=1e-6)


def grams(stream, distances):
    sentence = []
    for token in stream.tolist():
        yield *(sentence[-d] if d <= len(sentence) else BOUNDARY for d in distances[::-1]), token
        sentence = [] if token == BOUNDARY else [*sentence, token]


def test_skip_grams_are_kneser_ney_on_the_chosen_tokens():
    counts = {3: Counter(grams(STREAM, (1, 3)))}
    for n in 2, 1:
        counts[n] = Counter(gram[1:] for gram in counts[n + 1])

    def probability(gram):
        if not gram:
            return 1 / SIZE
        after = [c for other, c in counts[len(gram)].items() if other[:-1] == gram[:-1]]
        lower, kept = probability(gram[1:]), max(counts[len(gram)][gram] - 0.75, 0)
        return (kept + 0.75 * len(after) * lower) / sum(after) if after else lower

    model = mixtures.skip_gram(STREAM, ALPHABET, [3, 1], ngram.KneserNey())
    expected = [*map(probability, grams(HELD_OUT, (1, 3)))]
    np.testing.assert_allclose(np.exp(model.log_probs(HELD_OUT)), expected, rtol=1e-5)


def test_a_class_model_is_the_product_of_its_two_factors():
    of = ["end" if n == BOUNDARY else label for n, label in enumerate(CLASSES)]
    pairs = Counter((of[v], of[w]) for v, w in grams(STREAM, (1,)))
    words = np.maximum(np.bincount(STREAM, minlength=SIZE), 1)
    expected = [
        (pairs[of[v], of[w]] + 1)
        / (sum(n for (first, _), n in pairs.items() if first == of[v]) + 4)
        * words[w]
        / sum(n for n, label in zip(words, of, strict=True) if label == of[w])
        for v, w in grams(HELD_OUT, (1,))
    ]
    model = mixtures.class_model(STREAM, ALPHABET, 10 * CLASSES - 5, 2, ngram.AddK())
    np.testing.assert_allclose(np.exp(model.log_probs(HELD_OUT)), expected, rtol=1e-5)


def test_planted_classes_are_found():
    random, groups = np.random.default_rng(0), np.array([[0, 1, 2], [3, 4, 6], [7, 8, 9]])
    columns = [*(random.choice(group, 60) for group in groups), np.full(60, 5)]
    stream, alphabet = np.stack(columns, axis=1).ravel(), jaxlm.Alphabet(10, boundary=5)
    classes = np.asarray(mixtures.induce_classes(jax.random.key(0), stream, alphabet, 3))
    assert classes[5] == 0
    assert sorted(classes[groups].tolist()) == [[1] * 3, [2] * 3, [3] * 3]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: mixtures.cache(ALPHABET, 5, decay=0), "`decay` is 0"),
        (lambda: mixtures.cache(ALPHABET, 5, bigram_weight=2), "`bigram_weight` is 2"),
        (lambda: mixtures.skip_gram(STREAM, ALPHABET, [2, 2]), "give different ones"),
        (lambda: mixtures.skip_gram(STREAM, ALPHABET, [0]), "A distance is 0"),
        (lambda: mixtures.class_model(STREAM, ALPHABET, [1, 2], 2), "one integer for each"),
        (lambda: mixtures.induce_classes(jax.random.key(0), STREAM, ALPHABET, 99), "classes is 99"),
    ],
)
def test_bad_settings(make, cause):
    with pytest.raises(jaxlm.InputError, match=cause):
        make()
