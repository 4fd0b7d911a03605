import inspect
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlm
from jaxlm import neural
from jaxlm.neural.steps import make_optimizer
from jaxlm.runtime import devices
from tests.models import ALPHABET, HELD_OUT, STREAM, build

pytestmark = pytest.mark.usefixtures("each_tuning")

KEY = jax.random.key(0)
# Compilation is the cost of these tests, so they share its shapes and vary only its leaves.
RECIPE = neural.Recipe(
    epochs=20, batch_size=8, learning_rate=0.03, weight_decay=0.1, unigram_start=False
)
STEPS = 4  # in an epoch of RECIPE


def network(key=KEY, dropout=0.1):
    return neural.feed_forward(key, ALPHABET, context=3, embedding=4, hidden=8, dropout=dropout)


# Gives NaN at the step that the model's first output bias names, and otherwise does nothing.
POISON = optax.GradientTransformation(
    lambda model: model.params["output"]["bias"][0],
    lambda grads, left, _: (optax.tree.scale(jnp.where(left == 1, jnp.nan, 0), grads), left - 1),
)


def assert_same(first, second):
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


@pytest.mark.parametrize("name", ["mlp", "mlp-deep-tied", "mlp-bfloat16"])
def test_learns_and_is_seeded(name):
    model = build(name)
    run = neural.train(model, STREAM, KEY, RECIPE)
    assert (
        jaxlm.evaluate(run.model, STREAM).perplexity
        < 0.8 * jaxlm.evaluate(model, STREAM).perplexity
    )
    assert (run.epochs, run.best_epoch, run.train_loss.shape) == (20, 20, (20, STEPS))
    again = neural.train(model, STREAM, KEY, RECIPE).model
    if devices.current().platform == "cpu":
        chex.assert_trees_all_equal(run.model, again)
    else:  # a GPU adds up an embedding's gradient in any order
        chex.assert_trees_all_close(run.model, again, atol=3e-2)
    assert (
        run.train_loss[0, 0]
        != neural.train(model, STREAM, jax.random.key(1), RECIPE).train_loss[0, 0]
    )


def test_each_epoch_sees_each_token_once_in_a_new_order():
    frozen = neural.Recipe(
        epochs=2, batch_size=1, optimizer=optax.set_to_zero(), unigram_start=False
    )
    model = network(dropout=0)
    first, second = np.asarray(neural.train(model, STREAM, KEY, frozen).train_loss)
    for losses in first, second:
        np.testing.assert_allclose(np.sort(-losses), np.sort(model.log_probs(STREAM)), atol=1e-5)
    assert not np.allclose(first, second)


def test_the_public_step_is_the_trainers():
    model, optimizer = network(dropout=0), optax.sgd(0.1)
    recipe = neural.Recipe(epochs=3, batch_size=512, optimizer=optimizer, unigram_start=False)
    run = neural.train(model, STREAM, KEY, recipe)
    state, batch = optimizer.init(model), neural.examples(model, STREAM)
    step = jax.jit(neural.step, static_argnames="optimizer")
    for expected in np.ravel(run.train_loss):
        model, state, loss = step(model, state, batch, None, optimizer)
        np.testing.assert_allclose(loss, expected, rtol=1e-5)
    assert_same(model, run.model)


def test_an_optimizer_that_needs_the_loss():
    """It gets the whole gradient of a log-linear model, too."""
    recipe = neural.Recipe(epochs=5, batch_size=512, optimizer=optax.lbfgs())
    run = neural.train(neural.log_linear(ALPHABET, context=1), STREAM, KEY, recipe)
    assert (np.diff(np.ravel(run.train_loss)) < 0).all()


def test_the_default_optimizer_warms_up_and_decays():
    recipe = neural.Recipe(learning_rate=0.5, weight_decay=0.1, warmup=0.1, clip_norm=1.0)
    optimizer, params = make_optimizer(recipe, 20), {"b": jnp.ones(1), "w": jnp.ones((1, 1))}
    state, updates, advance = optimizer.init(params), [], jax.jit(optimizer.update)
    for n in range(20):  # clipping makes these gradients equal, so Adam's step is the rate
        update, state = advance(jax.tree.map(lambda p, n=n: p + n, params), state, params)
        updates.append([-update["b"].item(), -update["w"].item()])
    rates = np.array([0, 0.25, *(0.25 + 0.25 * np.cos(np.pi * np.arange(18) / 18))])
    np.testing.assert_allclose(updates, np.stack([rates, 1.1 * rates], axis=1), atol=1e-4)


@pytest.mark.parametrize("trainer", [neural.train, neural.train_pure])
@pytest.mark.parametrize("name", ["learning_rate", "weight_decay", "clip_norm", "warmup"])
def test_a_setting_that_an_optax_optimizer_would_ignore_is_refused(name, trainer):
    recipe = neural.Recipe(optimizer=optax.adam(0.1), **{name: 0.01})
    with pytest.raises(jaxlm.InputError, match=f"would ignore the recipe's `{name}`"):
        trainer(build("mlp"), STREAM, KEY, recipe)


def test_an_optimizer_that_was_not_made_is_refused():
    with pytest.raises(jaxlm.InputError, match="`optimizer` is a function"):
        neural.train(build("mlp"), STREAM, KEY, neural.Recipe(optimizer=optax.adam))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (neural.train, (STREAM, KEY)),
        (neural.default_recipe, (100,)),
        (neural.examples, (STREAM,)),
        (neural.loss, (None,)),
        (neural.step, ((), None, None, optax.sgd(1))),
        (neural.neighbours, (0,)),
    ],
)
def test_a_text_model_is_not_taken_for_its_model(function, arguments):
    text_model = jaxlm.TextModel(build("mlp"), jaxlm.id_tokenizer(ALPHABET))
    with pytest.raises(jaxlm.InputError, match=r"`\.model`"):
        inspect.unwrap(function)(text_model, *arguments)  # without the tests' own type checks


def test_a_count_model_cannot_be_trained():
    with pytest.raises(jaxlm.InputError, match="has no `logits`"):
        inspect.unwrap(neural.train)(build("mle"), STREAM, KEY)


def test_patience_without_validation_gets_a_warning():
    with pytest.warns(UserWarning, match="`patience` has no effect"):
        assert neural.train(build("mlp"), STREAM, KEY, replace(RECIPE, patience=1)).epochs == 20


def test_stops_early_with_the_best_model():
    recipe = replace(RECIPE, patience=2)
    run = neural.train(network(), STREAM, KEY, recipe, HELD_OUT)
    assert run.epochs == run.best_epoch + 2 < 20
    assert np.nanargmin(run.valid_loss) + 1 == run.best_epoch
    assert np.isnan(run.valid_loss[run.epochs :]).all()
    best = -jaxlm.evaluate(run.model, HELD_OUT).log_likelihood_per_token
    assert best == pytest.approx(np.nanmin(run.valid_loss), rel=1e-5)
    assert_same(run, neural.train_pure(network(), STREAM, KEY, recipe, HELD_OUT))


def test_an_epoch_in_many_calls_is_the_same(tune):
    model, reports = build("mlp"), []
    whole = neural.train(model, STREAM, KEY, RECIPE, HELD_OUT)
    tune(working_set=1, work_per_call=4096)
    assert_same(whole, neural.train(model, STREAM, KEY, RECIPE, HELD_OUT, report=reports.append))
    assert [(p.epoch, p.step, p.valid_loss is None) for p in reports[:3]] == [
        (1, 2, True),
        (1, 4, False),
        (2, 6, True),
    ]


@pytest.mark.parametrize(("poisoned", "named"), [(6, 7), (8, 8), (80, 80)])
def test_names_the_step_that_diverges(poisoned, named):
    """A broken update shows in the next loss, or in the check that ends its epoch."""
    model, recipe = (
        network(),
        replace(RECIPE, optimizer=POISON, learning_rate=None, weight_decay=None),
    )
    model.params["output"]["bias"] += poisoned
    with pytest.raises(jaxlm.InputError, match=f"finite at step {named} "):
        neural.train(model, STREAM, KEY, recipe)
    run = neural.train_pure(model, STREAM, KEY, recipe)
    assert run.diverged_at == named
    chex.assert_tree_all_finite(run.model)


def test_vmap_trains_many_seeds_and_rates():
    def train(trainer, key, rate):
        recipe = replace(RECIPE, learning_rate=rate, patience=1)
        return trainer(network(key), STREAM, key, recipe, HELD_OUT)

    keys, rates = jax.random.split(KEY, 2), [0.003, 0.3]
    runs = jax.vmap(lambda key, rate: train(neural.train_pure, key, rate))(keys, jnp.array(rates))
    assert runs.epochs[0] != runs.epochs[1]
    for n in range(2):
        assert_same(
            jax.tree.map(lambda x, n=n: np.asarray(x)[n], runs),
            train(neural.train, keys[n], rates[n]),
        )
    with pytest.raises(jaxlm.InputError, match="call `train_pure`"):
        jax.vmap(lambda key: train(neural.train, key, 0.1))(keys)
