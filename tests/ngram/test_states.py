import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm import PAD, ngram
from jaxlm.ngram.packed import renormalized
from tests.models import ALPHABET, HELD_OUT, build

MODELS = {
    "kneser-ney": lambda: build("kneser-ney"),
    "mle": lambda: build("mle"),
    "unigram": lambda: build("unigram"),
    "packed": lambda: renormalized(ngram.pack(build("kneser-ney"), bits=2)),
}


@jax.jit
def walk(model, stream):
    """Score every id at each position, and go on from the state after the stream's own."""

    def step(state, token):
        scores, states = ngram.score_step(model, state, jnp.arange(ALPHABET.size))
        return states[token], scores

    return jax.lax.scan(step, ngram.start_state(model), stream)[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_steps_give_the_scores_of_whole_contexts(name):
    model, places = MODELS[name](), np.arange(len(HELD_OUT))
    expected = jaxlm.score_next(model, np.tile(HELD_OUT, (len(places), 1)), places)
    np.testing.assert_allclose(walk(model, HELD_OUT), expected, atol=1e-5)


def test_an_id_outside_the_alphabet_is_impossible_and_starts_a_sentence():
    model = build("kneser-ney")
    start = ngram.start_state(model)
    _, states = ngram.score_step(model, start, [[2] * 3, [3] * 3])
    scores, states = ngram.score_step(model, states, [[PAD, -7, ALPHABET.size]] * 2)
    assert scores.tolist() == [[-np.inf] * 3] * 2
    assert states.tolist() == [[start.tolist()] * 3] * 2


@pytest.mark.parametrize(
    ("name", "state", "tokens", "message"),
    [
        ("cache", [0, -1], 2, "Only an n-gram model has states, not a Cache.*score_next"),
        ("mle", [0], 2, r"`state` has the shape \(1,\), but .* 2 numbers"),
        ("mle", [[0, -1]] * 2, [2, 3, 4], r"`tokens` has the shape \(3,\); give \(2,\)"),
        ("mle", [0, -1], 2.5, "`tokens` is not an array of integers"),
    ],
)
def test_bad_arguments(name, state, tokens, message):
    with pytest.raises(jaxlm.InputError, match=message):
        ngram.score_step(build(name), state, tokens)
