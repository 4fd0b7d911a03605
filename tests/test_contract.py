"""What every model promises."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm import PAD, mixtures, neural, suffixes
from tests.models import ALPHABET, HELD_OUT, NAMES, TOKENIZER, altered, build

pytestmark = pytest.mark.usefixtures("each_tuning")


@pytest.fixture(params=NAMES)
def model(request):
    return build(request.param)


@pytest.fixture
def close(request):
    tolerance = 3e-2 if "bfloat16" in request.node.name else 1e-5
    return lambda actual, expected: np.testing.assert_allclose(
        actual, expected, atol=tolerance, equal_nan=False
    )


# A packed model refuses gradients, and its rounded weights are altered already.
with_free_weights = pytest.mark.parametrize(
    "model", [name for name in NAMES if name != "packed"], indirect=True
)


def reads_documents(model):
    has_triggers = getattr(model, "bag_size", 0) > 0
    return has_triggers or isinstance(
        model, mixtures.Cache | mixtures.TopicModel | suffixes.SuffixArray
    )


def distributions(model):
    return np.array([jaxlm.next_log_probs(model, HELD_OUT[:n]) for n in range(len(HELD_OUT))])


def test_has_the_interface(model):
    assert isinstance(model, jaxlm.Model)
    chex.assert_type([model.log_probs(HELD_OUT), model.next_log_probs(HELD_OUT)], jnp.float32)
    chex.assert_shape(model.next_log_probs(HELD_OUT[:0]), (ALPHABET.size,))


def test_sums_to_one(model):
    np.testing.assert_allclose(np.exp(distributions(model)).sum(axis=1), 1, atol=1e-5)


def test_the_two_queries_agree(model, close):
    close(distributions(model)[np.arange(len(HELD_OUT)), HELD_OUT], model.log_probs(HELD_OUT))
    close(model.next_log_probs(HELD_OUT[:11]), distributions(model)[11])


def test_no_prediction_sees_the_future(model):
    scores = model.log_probs(HELD_OUT)
    for n in range(len(HELD_OUT)):
        changed = np.append(HELD_OUT[:n], (HELD_OUT[n:] + 1) % ALPHABET.size)
        np.testing.assert_array_equal(model.log_probs(changed)[:n], scores[:n])


def test_context_stops_at_a_boundary_and_at_padding(model, close):
    for separator in [PAD] if reads_documents(model) else [PAD, ALPHABET.boundary]:
        joined = np.concatenate([HELD_OUT[:2], [separator], HELD_OUT], dtype=np.int32)
        close(model.log_probs(joined)[3:], model.log_probs(HELD_OUT))


def test_padding_changes_no_score(model, close):
    (batch,) = jaxlm.batches(HELD_OUT, ALPHABET, 6, length=12)
    scores = np.asarray(jax.vmap(model.log_probs)(batch.ids))
    if reads_documents(model):  # a row is a document
        close(scores.ravel(), model.log_probs(batch.ids.ravel()))
    else:
        close(scores[batch.mask], model.log_probs(HELD_OUT))
    assert (scores[~batch.mask] == 0).all()


def both(model, stream):
    return jnp.append(model.log_probs(stream), model.next_log_probs(stream))


@jax.jit
def transformed(model, streams):
    scanned = jax.lax.scan(lambda model, stream: (model, both(model, stream)), model, streams)[1]
    return scanned, jax.vmap(both, (None, 0))(model, streams)


def test_jit_vmap_and_scan_equal_eager(model, close):
    streams = np.stack([HELD_OUT, HELD_OUT[::-1]])
    for result in transformed(model, streams):
        close(result, [both(model, stream) for stream in streams])


@pytest.mark.parametrize("model", ["mle", "mlp", "cache"], indirect=True)
def test_op_by_op(model, close):
    """Every operation is compiled on its own, so one model of each family stands for the rest."""
    expected = both(model, HELD_OUT)
    with jax.disable_jit():
        close(both(model, HELD_OUT), expected)


@with_free_weights
def test_gradients_reach_the_float_leaves(model):
    grads = jax.grad(lambda model: model.log_probs(HELD_OUT).sum(), allow_int=True)(model)
    floats = [leaf for leaf in jax.tree.leaves(grads) if leaf.dtype == jnp.float32]
    chex.assert_tree_all_finite(floats)
    assert any(leaf.any() for leaf in floats)


def test_a_second_call_does_not_retrace(model):
    chex.clear_trace_counter()
    score = jax.jit(chex.assert_max_traces(lambda model, ids: model.log_probs(ids), n=1))
    halved = altered(model, lambda x: x / 2)
    assert not np.array_equal(score(model, HELD_OUT), score(halved, HELD_OUT))


def test_blocks_change_no_score(model, close):
    close(jaxlm.score_tokens(model, HELD_OUT, block_size=2), model.log_probs(HELD_OUT))


def assert_samples_follow(model):
    """The model's own distribution, renormalised."""
    drawn = jaxlm.sample(model, jax.random.key(0), 4000, prompt=HELD_OUT[:2], max_length=1)
    shares = np.bincount(drawn[:, 0], minlength=ALPHABET.size) / 4000
    log_probs = jaxlm.next_log_probs(model, HELD_OUT[:2]).astype(np.float64)
    weights = np.exp(log_probs - log_probs.max())
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.03, equal_nan=False)


def test_samples_follow_the_distribution(model):
    assert_samples_follow(model)


ALTERATIONS = {
    "halved": lambda x: x / 2,
    "a fifth more": lambda x: x * 1.2,
    "thirty times": lambda x: x * 30,
    "raised": lambda x: x + 0.2,
    "far raised": lambda x: x + 100,
    "far lowered": lambda x: x - 30,
}


@pytest.mark.parametrize(
    "alterations", [["halved"], pytest.param([*ALTERATIONS], marks=pytest.mark.slow)], ids=len
)
@with_free_weights
def test_samples_follow_altered_weights(model, alterations, request):
    assert_samples_follow(model)  # which leaves whatever a sampler keeps
    if isinstance(
        model, mixtures.Cache | mixtures.Mixture | mixtures.Tempered | mixtures.TopicModel
    ):
        alterations = alterations[:2]  # their leaves include rates, which have a range
    if "bfloat16" in request.node.name:
        alterations = alterations[:2]  # or rounding would decide among its vast logits
    for alter in map(ALTERATIONS.get, alterations):
        assert_samples_follow(altered(model, alter))


def test_survives_pickling_after_use(model):
    text_model = jaxlm.TextModel(model, TOKENIZER, {"note": 1})
    fresh = len(pickle.dumps(model))
    expected = text_model.score("a cat sat").log_prob
    assert_samples_follow(model)
    assert len(pickle.dumps(model)) == fresh
    copy, text_copy = pickle.loads(pickle.dumps((model, text_model)))
    assert text_copy.notes == {"note": 1}
    np.testing.assert_array_equal(text_copy.score("a cat sat").log_prob, expected)
    np.testing.assert_array_equal(copy.log_probs(HELD_OUT), model.log_probs(HELD_OUT))


def test_survives_saving(model, tmp_path):
    jaxlm.TextModel(model, TOKENIZER).save(tmp_path / "model")
    custom = [altered(model, jnp.zeros_like)] if isinstance(model, neural.Adapter) else []
    loaded = jaxlm.TextModel.load(tmp_path / "model", custom=custom).model
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    np.testing.assert_array_equal(loaded.log_probs(HELD_OUT), model.log_probs(HELD_OUT))
    np.testing.assert_array_equal(distributions(loaded), distributions(model))
