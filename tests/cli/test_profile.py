from itertools import count

import pytest

import jaxlm
from jaxlm.applications import profiling
from tests.cli.running import run
from tests.models import ALPHABET, TOKENIZER, build


@pytest.mark.parametrize("name", ["kneser-ney", "mlp"])
def test_the_figures_follow_from_the_clock(name, monkeypatch, tune):
    """Every call takes two seconds on this clock."""
    jaxlm.TextModel(model := build(name), TOKENIZER).save("model")
    monkeypatch.setattr(profiling, "time", type("", (), {"perf_counter": count(0, 2).__next__}))
    tune(working_set=10 * model.scoring_width)
    (record,) = run("profile", "model", "--json", "--count", 6, "--max-length", 1).rows
    size = ALPHABET.size
    # The text has 10 unigrams, 18 bigrams and 19 trigrams.
    parameters = {"kneser-ney": 2 * (10 + 18) + 19, "mlp": size * 4 + 13 * 8 + 9 * size}[name]
    assert record["parameters"] == parameters
    assert record["peak_bytes"] > record["model_bytes"] >= 4 * parameters
    assert record["first_token_seconds"] == record["last_token_seconds"] == 2
    assert record["sampled_tokens_per_second"] == 6 / 2
    assert record["scored_tokens_per_second"] == 80 / 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["text"], "not a jaxlm model"), (["model", "--count", 0], "--count is 0")],
)
def test_bad_input(arguments, cause):
    done = run("profile", *arguments)
    assert (done.status, done.out) == (1, "")
    assert cause in done.err
