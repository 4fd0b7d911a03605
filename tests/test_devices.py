import jax
import pytest

import jaxlm
from jaxlm import devices, memory, neural, ngram
from tests.models import ALPHABET, STREAM, build


def test_follows_the_default_device():
    cpu = devices.find("cpu:0")
    with jax.default_device(cpu):
        assert devices.describe(devices.current()) == "cpu"


@pytest.mark.parametrize(
    "work",
    [
        lambda model: jaxlm.read_text(__file__),
        lambda model: jaxlm.tokenize("word " * 20),
        lambda model: ngram.count(STREAM, ALPHABET, 3),
        lambda model: neural.feed_forward(jax.random.key(0), ALPHABET),
        lambda model: neural.train(model, STREAM, jax.random.key(0)),
        lambda model: jaxlm.sample(model, jax.random.key(0)),
    ],
)
def test_work_that_cannot_fit_is_refused_first(work, monkeypatch):
    model = build("mlp")
    monkeypatch.setattr(memory, "_free_on_host", lambda: 100)
    monkeypatch.setattr(devices, "current", lambda: devices.find("cpu"))
    with pytest.raises(jaxlm.InputError, match=r"Out of memory: .* needs about"):
        work(model)


def test_a_container_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "limit").write_text("1000\n")
    monkeypatch.setattr(memory, "_CGROUP_LIMITS", [tmp_path / "limit"])
    assert memory._free_on_host() == 0
