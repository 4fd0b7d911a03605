"""Settings chosen from the corpus, and the part of it that is held out."""

from dataclasses import replace
from functools import partial
from importlib.resources import files

import jax
import numpy as np
import optax
import pytest

import jaxlm
from jaxlm import PAD, InputError, neural, ngram
from jaxlm.neural import batches
from jaxlm.neural.batches import Rounds
from tests.models import ALPHABET, STREAM, build
from tests.neural.test_training import KEY, RECIPE, assert_same

_ = PAD


def defaults(size, tokens):
    alphabet = jaxlm.Alphabet(size)
    settings = neural.default_network(alphabet, tokens)
    model = jax.eval_shape(partial(neural.feed_forward, KEY, alphabet, **settings))
    return model, neural.default_recipe(model, tokens)


@pytest.mark.parametrize("size", [1, 256, 877_000])
def test_more_text_gets_a_larger_network_and_batch_and_a_bounded_holdout(size):
    lengths = 1, 10**4, 10**7, 10**11
    models, recipes = zip(*(defaults(size, tokens) for tokens in lengths), strict=True)
    parameters = [sum(leaf.size for leaf in jax.tree.leaves(model)) for model in models]
    batches = [recipe.batch_size for recipe in recipes]
    assert (parameters, batches) == (sorted(parameters), sorted(batches))
    assert parameters[-1] < 10**8
    assert [recipe.epochs for recipe in recipes[2:]] == [4, 1]
    assert all(bool(recipe.negatives) == (size > 256) for recipe in recipes)
    held = [recipe.holdout * tokens for recipe, tokens in zip(recipes, lengths, strict=True)]
    assert held == pytest.approx([0, 500, 16_000, 16_000])


def test_given_settings_win():
    given = replace(RECIPE, weight_decay=0, warmup=0, negatives=0, holdout=0, optimizer="sgd")
    assert neural.default_recipe(defaults(10_000, 10**6)[0], 10**6, given) == given


def test_an_optax_optimizer_gets_no_settings_that_it_would_ignore():
    recipe = neural.default_recipe(build("mlp"), 10**6, neural.Recipe(optimizer=optax.sgd(1)))
    assert (recipe.learning_rate, recipe.weight_decay, recipe.warmup) == (None, None, None)
    assert neural.default_recipe(build("mlp"), 10**6, recipe) == recipe


def test_whole_sentences_are_held_out_where_a_passage_has_any():
    rest, valid = batches.split_passages(np.int32([[2, 0, 3, 4, 0, 5], [2, 3, 0, _, 5, 6]]), 0)
    assert rest.tolist() == [[2, 0, _, _, _, 5], [2, _, _, _, _, _]]
    assert valid.tolist() == [_, _, 3, 4, 0, _, _, 3, 0, _, 5, 6]


@pytest.mark.parametrize("round_size", [1 << 24, 1000])
def test_each_token_of_a_map_is_either_trained_on_or_held_out(round_size, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "ROUND_TOKENS", round_size)
    monkeypatch.setattr(batches, "BLOCK_TOKENS", 100)
    ids = np.arange(3000, dtype=np.uint16)
    ids[::7] = 0
    ids.tofile(tmp_path / "ids")
    stream, layout = np.memmap(tmp_path / "ids", np.uint16, "r"), Rounds.of(3000, 100)
    held_out, valid = batches.hold_out(stream, 0.3, 0)
    assert np.histogram(held_out, 3, (0, 3000))[0] == pytest.approx([300] * 3, abs=14)

    feed = batches.load_rounds(stream, layout, 2, KEY, 0, None, held_out)
    epoch = [jax.device_get(next(feed)[:2]) for _ in range(layout.count)]
    feed.close()
    seen = np.concatenate([valid, *(tokens[places[places >= 0]] for tokens, places in epoch)])
    np.testing.assert_array_equal(np.sort(seen[seen != PAD]), np.sort(ids))


@pytest.mark.slow
def test_a_held_out_part_stops_training_early_in_both_trainers():
    stream = np.random.default_rng(0).integers(0, ALPHABET.size, 100, np.int32)
    recipe = replace(RECIPE, holdout=0.3, patience=2, unigram_start=True)
    run = neural.train(build("mlp"), stream, KEY, recipe)
    assert run.epochs == run.best_epoch + 2 < 20
    valid = batches.hold_out(stream, 0.3, 0)[1]
    best = -jaxlm.evaluate(run.model, valid).log_likelihood_per_token
    assert best == pytest.approx(np.nanmin(run.valid_loss), rel=1e-5)
    assert_same(run, neural.train_pure(build("mlp"), stream, KEY, recipe))


def test_a_holdout_that_cannot_be_made_is_refused():
    with pytest.raises(InputError, match="leaves nothing to validate on"):
        neural.train(build("mlp"), STREAM, KEY, neural.Recipe(holdout=0.01))
    with pytest.raises(InputError, match="leaves nothing to validate on"):
        neural.train(build("mlp"), np.int32([2, 0] + [_] * 20), KEY, neural.Recipe(holdout=0.2))
    with pytest.raises(InputError, match="none is held out"):
        neural.train(build("mlp"), STREAM, KEY, neural.Recipe(holdout=0.5), STREAM)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp", "mlp-deep-tied", "loglinear"])
def test_only_an_untrained_bias_starts_from_the_unigram(name):
    def started(model):
        return neural.train(model, STREAM, KEY, frozen).model.next_log_probs(STREAM)

    frozen = neural.Recipe(epochs=1, optimizer=optax.set_to_zero())
    blank = jax.tree.map(np.zeros_like, build(name))
    counts = np.maximum(np.bincount(STREAM, minlength=ALPHABET.size), 0.5)
    np.testing.assert_allclose(np.exp(started(blank)), counts / counts.sum(), rtol=1e-5)
    uniform = blank.with_bias(np.ones_like)
    np.testing.assert_allclose(np.exp(started(uniform)), 1 / ALPHABET.size, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("make", [partial(neural.feed_forward, KEY), neural.log_linear])
def test_the_defaults_beat_a_unigram_on_a_tiny_corpus(make):
    names = files("jaxlm").joinpath("data/names.txt").read_text().split()
    tokenizer, stream = jaxlm.tokenize(names[::100], unit="char")
    test = tokenizer.encode(names[5::10])
    unigram = ngram.estimate(ngram.count(stream, tokenizer.alphabet, 1), ngram.AddK())
    model = neural.train(make(tokenizer.alphabet), stream, KEY).model
    assert jaxlm.evaluate(model, test).perplexity < 0.9 * jaxlm.evaluate(unigram, test).perplexity
