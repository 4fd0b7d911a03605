import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm import PAD
from jaxlm.mixtures.tempered import Tempered
from tests.models import TOKENIZER, Table, build

# The square roots of the rows are in the ratios 3 : 4 : 0, 1 : 1 : 1 and 1 : 2 : 2.
MODEL = Table(jnp.array([[9 / 25, 16 / 25, 0], [1 / 3, 1 / 3, 1 / 3], [1 / 9, 4 / 9, 4 / 9]]))


@pytest.mark.parametrize(("working_set", "length"), [(1 << 22, 7), (12, 8)])
def test_probabilities_by_hand_at_once_and_in_a_loop(working_set, length, tune):
    tune(working_set=working_set)
    scores = Tempered(MODEL, 2).log_probs(np.array([1, 2, 2, 0, 2, PAD, 0, 1])[:length])
    expected = [4 / 7, 1 / 3, 2 / 5, 1 / 5, 0, 1, 3 / 7, 4 / 7]
    np.testing.assert_allclose(np.exp(scores), expected[:length], rtol=1e-6)


def test_a_zero_leaves_the_gradient_whole():
    """`log P = -log(1 + r^(1/T))`, with `r` = 9/16."""
    slope = jax.grad(lambda t: Tempered(MODEL, t).log_probs(np.array([1, 2, 0, 2]))[0])(2.0)
    assert slope == pytest.approx(3 / 7 * np.log(9 / 16) / 4, rel=1e-5)


@pytest.mark.parametrize("temperature", [0, -1.0, np.nan, np.inf, 1e-60, np.ones(2)])
def test_bad_temperatures(temperature):
    with pytest.raises(jaxlm.InputError, match="temperature"):
        Tempered(MODEL, temperature)


def test_a_sweep_is_not_saved(tmp_path):
    model = build("kneser-ney")
    sweep = jax.tree.map(lambda x: x if x.ndim else jnp.stack([x, x]), Tempered(model, 2))
    with pytest.raises(jaxlm.InputError, match="batch of models"):
        jaxlm.TextModel(sweep, TOKENIZER).save(tmp_path / "model")
