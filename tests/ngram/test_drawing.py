"""The sampler that never builds a distribution draws from that distribution."""

import re
from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import ngram
from jaxlm.ngram.drawing import running_sums
from tests.models import ALPHABET, HELD_OUT, build

pytestmark = pytest.mark.usefixtures("each_tuning")

KEY = jax.random.key(0)
DRAWS = 20_000


def assert_frequencies(counts, probabilities):
    """Within five standard deviations, and never what is impossible."""
    expected = DRAWS * np.asarray(probabilities, np.float64)
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected) + 2 * (expected > 0)).all()


@pytest.mark.parametrize("name", ["modified-kneser-ney", "mle", "add-k"])
def test_whole_sentences_are_as_frequent_as_they_are_likely(name):
    rows = np.asarray(jaxlm.sample(build(name), KEY, DRAWS, max_length=4))
    sentences, counts = zip(*Counter(map(tuple, rows)).most_common(40), strict=True)
    scores = jax.vmap(build(name).log_probs)(np.array(sentences))
    assert_frequencies(np.array(counts), np.exp(scores.sum(axis=1)))


@pytest.mark.parametrize("length", [0, 1, 2, 5, 8])
def test_any_back_off_weights_will_do(length):
    """Here a stored n-gram may be less likely than backing off, as in a pruned model."""
    model = build("kneser-ney")
    model = replace(model, _log_backoffs=tuple(weights + 1.5 for weights in model._log_backoffs))
    weights = np.exp(jaxlm.next_log_probs(model, HELD_OUT[:length]))
    drawn = jaxlm.sample(model, KEY, DRAWS, prompt=HELD_OUT[:length], max_length=1)
    assert_frequencies(np.bincount(drawn[:, 0], minlength=ALPHABET.size), weights / weights.sum())


def test_a_rare_word_after_a_common_one_keeps_its_share():
    sums = running_sums(np.log(np.array([1, 1, 0.9, 1e-8, 1], np.float32)))
    np.testing.assert_allclose(np.diff(sums) / 2**31, [1, 1, 0.9, 1e-8, 1], rtol=0.03)


def test_no_step_touches_the_whole_vocabulary():
    model = ngram.estimate(ngram.count([5, 7, 0], jaxlm.Alphabet(7919), 3), ngram.KneserNey())
    sampler = model._sampler()
    state = sampler.start(np.array([5], np.int32))
    program = jax.jit(type(sampler).attempt).lower(sampler, KEY, state).as_text()
    assert "tensor<7919x" in program
    assert not re.search(r"-> tensor<79(19|20)x", program)


def test_sampling_under_jit_leaves_no_tracer_in_the_model():
    model = replace(build("kneser-ney"))
    traced = jax.jit(lambda key: jaxlm.sample(model, key, 3))(KEY)
    np.testing.assert_array_equal(jaxlm.sample(model, KEY, 3), traced)
