import chex
import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import neural
from jaxlm.neural.softmax import target_log_probs
from tests.models import ALPHABET, HELD_OUT, build

KEY = jax.random.key(0)


def test_windows_fill_with_the_boundary():
    contexts, targets = neural.examples(build("mlp"), np.array([2, 3, 4, 5, 0, 6, -1, 7]))
    expected = ["000", "002", "023", "234", "345", "000", "006", "000"]
    assert ["".join(map(str, row)) for row in contexts.tolist()] == expected
    assert targets.tolist() == [2, 3, 4, 5, 0, 6, -1, 7]


@pytest.mark.parametrize("name", ["mlp", "mlp-deep-tied"])
def test_equals_the_formula(name):
    model = jax.tree.map(lambda leaf: leaf + 0.1, build(name))
    p = jax.device_get(model.params)

    def layer(x, name):
        return x @ p[name]["kernel"] + p[name]["bias"]

    x = p["embedding"][[0, 2, 3]].ravel()
    if name == "mlp":
        logits = layer(np.maximum(layer(x, "hidden_0"), 0), "output")
    else:
        x = np.tanh(layer(np.tanh(layer(x, "hidden_0")), "hidden_1"))
        logits = p["embedding"] @ layer(x, "projection") + p["bias"]
    expected = logits - np.log(np.exp(logits).sum())
    np.testing.assert_allclose(jaxlm.next_log_probs(model, [2, 3]), expected, atol=1e-5)


def test_xavier_bounds():
    params = neural.feed_forward(KEY, ALPHABET, initializer="xavier").params
    for matrix in params["embedding"], params["hidden_0"]["kernel"], params["output"]["kernel"]:
        assert 0.95 < np.abs(matrix).max() / np.sqrt(6 / sum(matrix.shape)) <= 1


def test_bfloat16_is_only_the_arithmetic():
    narrow, wide = build("mlp-bfloat16"), build("mlp")
    chex.assert_trees_all_equal(narrow.params, wide.params, strict=True)
    assert 0 < np.abs(narrow.log_probs(HELD_OUT) - wide.log_probs(HELD_OUT)).max() < 0.05


def test_dropout_needs_a_key():
    model = build("mlp")
    batch = neural.examples(model, HELD_OUT)
    np.testing.assert_allclose(neural.loss(model, batch), -model.log_probs(HELD_OUT).mean(), 1e-6)
    assert neural.loss(model, batch, KEY) != neural.loss(model, batch)


def test_padding_changes_no_loss_or_gradient():
    model = build("mlp")
    (batch,) = jaxlm.batches(HELD_OUT, ALPHABET, 7)
    padded, flat = (
        jax.value_and_grad(neural.loss)(model, neural.examples(model, ids))
        for ids in (batch.ids, HELD_OUT)
    )
    chex.assert_trees_all_close(padded, flat, atol=1e-6)


def test_the_written_gradient_is_that_of_the_softmax():
    logits, targets = jax.random.normal(jax.random.key(0), (3, 5)), np.array([4, jaxlm.PAD, 0])

    def plain(logits):
        return jax.nn.log_softmax(logits)[np.arange(3), targets] * (targets >= 0)

    def ours(logits):
        return target_log_probs(logits, jax.numpy.asarray(targets))

    for derivative in (jax.jacrev, jax.jacfwd, jax.hessian):
        expected = jax.jit(derivative(plain))(logits)
        np.testing.assert_allclose(jax.jit(derivative(ours))(logits), expected, atol=1e-6)
