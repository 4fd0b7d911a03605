"""The loss and the compiler options of a large step on a CPU."""

from dataclasses import replace

import chex
import jax
import numpy as np
import optax
import pytest

from jaxlm import PAD, Alphabet, neural
from jaxlm.neural import steps, training
from jaxlm.neural.dense import dense_loss
from jaxlm.runtime import tuning
from tests.models import HELD_OUT, STREAM, build
from tests.neural.test_training import KEY, RECIPE, assert_same

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.mark.parametrize("name", ["mlp", pytest.param("mlp-deep-tied", marks=pytest.mark.slow)])
def test_the_loss_and_gradient_are_those_of_the_plain_softmax(name):
    """With dropout and padding, and then with biases whose exponentials overflow."""
    model = build(name)
    batch = neural.examples(model, np.append(STREAM, np.int32([PAD, PAD])))

    @jax.jit
    def both(bias):
        biased = model.with_bias(lambda _: bias)
        return [jax.value_and_grad(loss)(biased, batch, KEY) for loss in (dense_loss, neural.loss)]

    for spread in 1, 200:
        bias = np.linspace(-spread, spread, model.alphabet.size, dtype=np.float32)
        chex.assert_trees_all_close(*both(bias), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("record", "batch_size", "dtype", "large"),
    [
        (tuning.CPU, 1024, "float32", True),
        (tuning.CPU, 16, "float32", False),
        (tuning.CPU, 1024, "bfloat16", False),
        (tuning.H100, 1024, "float32", False),
    ],
)
def test_which_steps_take_the_dense_loss(record, batch_size, dtype, large):
    model = jax.eval_shape(lambda: neural.feed_forward(KEY, Alphabet(10_000), dtype=dtype))
    recipe = neural.Recipe(batch_size=batch_size, optimizer=optax.identity())
    with tuning.using(record):
        step = steps.choose_step(model, None, recipe, 10)
    assert (step.keywords["loss"] is dense_loss) == large


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", [RECIPE, neural.Recipe(epochs=1, batch_size=64, optimizer=optax.lbfgs())]
)
def test_a_large_step_trains_as_a_small_one_does(recipe, tune):
    arguments = build("mlp"), STREAM, KEY, recipe, HELD_OUT
    expected = neural.train(*arguments)
    tune(large_step=0)
    assert_same(run := neural.train(*arguments), expected)
    assert_same(neural.train_pure(*arguments), expected)
    chex.assert_trees_all_equal(neural.train(*arguments), run)


@pytest.mark.slow
def test_devices_share_a_large_step_without_gathering_its_logits(tune, mesh, monkeypatch):
    arguments, programs = (build("mlp"), STREAM, KEY, replace(RECIPE, epochs=1), HELD_OUT), []
    expected = neural.train(*arguments)

    def take_steps_with(options):
        def take_steps(*inputs):
            programs.append(steps.take_steps_with(options).lower(*inputs).compile().as_text())
            return steps.take_steps_with(options)(*inputs)

        return take_steps

    monkeypatch.setattr(training, "take_steps_with", take_steps_with)
    tune(large_step=0, large_step_options=(("xla_cpu_experimental_ynn_fusion_type", ""),))
    assert_same(neural.train(*arguments, mesh=mesh), expected)
    assert "all-reduce" in programs[0]
    assert "all-gather" not in programs[0]
    assert "ynn_fusion" not in programs[0]


def test_an_option_is_left_out_only_if_xla_does_not_know_it():
    assert steps.supported((("xla_cpu_no_such_option", "1"),)) == ()
    assert steps.supported(tuning.CPU.large_step_options) == tuning.CPU.large_step_options
