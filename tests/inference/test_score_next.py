import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm import PAD, ngram
from tests.models import HELD_OUT, Table, build

BUFFERS = np.tile(HELD_OUT[:6], (2, 3, 1))
LENGTHS = np.array([[0, 1, 2], [3, 4, 6]])


def large():
    """With so many ids that candidates are looked up one by one."""
    return ngram.estimate(ngram.count(HELD_OUT, jaxlm.Alphabet(500), 3))


@pytest.mark.parametrize(
    "make",
    [large, lambda: build("unigram"), lambda: build("mlp"), lambda: Table(jnp.eye(12) + 0.5)],
    ids=["n-gram", "unigram", "mlp", "a user's"],
)
def test_each_hypothesis_gets_its_own_distribution(make):
    model = make()
    expected = np.array(
        [[jaxlm.next_log_probs(model, HELD_OUT[:n]) for n in row] for row in LENGTHS]
    )
    filled = np.arange(6) < LENGTHS[..., None]
    score = jax.jit(jaxlm.score_next)
    np.testing.assert_allclose(score(model, BUFFERS, LENGTHS), expected, atol=1e-5)
    np.testing.assert_allclose(score(model, np.where(filled, BUFFERS, PAD)), expected, atol=1e-5)
    some = score(model, BUFFERS, LENGTHS, candidates=np.array([3, 0, 9999, PAD]))
    np.testing.assert_allclose(some[..., :2], expected[..., [3, 0]], atol=1e-5)
    assert np.isneginf(some[..., 2:]).all()


def test_inside_a_scan():
    model, ids = build("kneser-ney"), np.stack([HELD_OUT, HELD_OUT[::-1]])

    def step(model, n):
        return model, jaxlm.score_next(model, ids, n, candidates=jnp.asarray(ids)[:, n, None])

    found = jax.lax.scan(step, model, jnp.arange(len(HELD_OUT)))[1][..., 0].T
    np.testing.assert_allclose(found, jax.vmap(model.log_probs)(ids), atol=1e-5)


def test_an_id_that_the_model_lacks_starts_the_sentence():
    model = build("kneser-ney")
    found = jaxlm.score_next(model, np.array([[3, 9999, 2], [PAD, PAD, 2]]))
    np.testing.assert_allclose(found, [jaxlm.next_log_probs(model, [2])] * 2, atol=1e-6)
    empty = jaxlm.score_next(model, np.zeros((1, 0), np.int32))
    np.testing.assert_allclose(empty[0], jaxlm.next_log_probs(model), atol=1e-6)


def test_shapes_that_do_not_fit():
    with pytest.raises(jaxlm.InputError, match=r"`lengths` has the shape \(2,\); give \(2, 3\)"):
        jaxlm.score_next(build("mle"), BUFFERS, np.array([1, 2]))


def test_lists_are_arrays_and_floats_are_not_ids():
    model = build("kneser-ney")
    found = jaxlm.score_next(model, [[3, 2]], [1], candidates=[2])
    assert found[0, 0] == pytest.approx(jaxlm.next_log_probs(model, [3])[2])
    for bad in [[3.5]], [[3], [3, 2]]:
        with pytest.raises(jaxlm.InputError, match="not an array of integers"):
            jaxlm.score_next(model, bad)
