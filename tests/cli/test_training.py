import re

import jax
import pytest

from jaxlm import memory, neural
from tests.cli.running import run


def test_train_loglinear():
    flags = "--valid text --context 2 --epochs 20 --learning-rate 4 --json"
    (trained,) = run("train", "loglinear", "text", "--out", "new", *flags.split()).rows
    assert (trained["kind"], trained["parameters"]) == ("loglinear", 2 * 10 * 10 + 10)
    perplexity = run("eval", "new", "text", "--json").rows[0]["perplexity"]
    assert 2 > perplexity == pytest.approx(trained["valid_perplexity"], rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("mlp", ("adam", 0.01, 0.1, 512, None)),
        ("mlp --optimizer sgd --negatives 4", ("sgd", 0.5, 0, 512, 4)),
        ("mlp --weight-decay 0 --learning-rate 2", ("adam", 2, 0, 512, None)),
        ("loglinear --optimizer adam --batch-size 7", ("adam", 0.01, 0, 7, None)),
    ],
)
def test_flags_reach_the_recipe(flags, expected, monkeypatch):
    recipes = []

    def train(model, stream, key, recipe, valid, **_):
        recipes.append(recipe)
        raise SystemExit

    monkeypatch.setattr(neural, "train", train)
    run("train", *flags.split(), "text", "--out", "new")
    (r,) = recipes
    assert (r.optimizer, r.learning_rate, r.weight_decay, r.batch_size, r.negatives) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("loglinear --optimizer lion", "choose one of adam, sgd"),
        ("loglinear --context 65", "from 1 to 64"),
        ("loglinear --learning-rate nan", "rate is nan"),
        ("mlp --negatives 0", "negatives is 0"),
    ],
)
def test_refusals(flags, message):
    done = run("train", *flags.split(), "text", "--out", "new")
    assert (done.status, bool(re.fullmatch(f"error: .*{message}.*\n", done.err))) == (1, True)


def test_a_model_that_fits_but_cannot_be_trained_is_never_made(folder, monkeypatch):
    def make(*arguments, real=neural.log_linear, **settings):
        model = real(*arguments, **settings)
        assert isinstance(model.weights, jax.core.Tracer)
        return model

    monkeypatch.setattr(neural, "log_linear", make)
    monkeypatch.setattr(memory, "_free_on_host", lambda: 2 * 10**9)
    (folder / "words").write_text(" ".join(map(str, range(9998))))
    done = run("train", "loglinear", "words", "--out", "new", "--device", "cpu")
    assert re.search("training 300,010,000 parameters .* about 3.6 GB, and 2.0 GB", done.err)
