"""Many devices, and streams of many rounds."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxlm import PAD, InputError, neural
from jaxlm.neural import batches, training
from jaxlm.neural.batches import Rounds, examples_at
from jaxlm.text.encode import histogram
from tests.models import ALPHABET, HELD_OUT, STREAM, build
from tests.neural.test_training import KEY, RECIPE, assert_same

PLAIN = neural.Recipe(optimizer="sgd", weight_decay=0, learning_rate=1.0, epochs=2, batch_size=6)
# Three rounds of six blocks, the last of which lie past the end.
LONG = np.random.default_rng(0).integers(0, ALPHABET.size, 63).astype(np.int32)


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr(batches, "ROUND_TOKENS", 24)
    monkeypatch.setattr(batches, "BLOCK_TOKENS", 4)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("mlp", replace(RECIPE, patience=2)),
        ("mlp", replace(RECIPE, negatives=4, batch_size=7, epochs=2)),
        ("loglinear", replace(PLAIN, clip_norm=0.1)),
    ],
)
@pytest.mark.slow
def test_a_mesh_trains_as_one_device_does(name, recipe, mesh, monkeypatch):
    """With dropout and early stopping; then sampled and by rows, on batches that split unevenly."""
    alone, calls = neural.train(build(name), STREAM, KEY, recipe, HELD_OUT), []

    def take_steps(model, *arguments, real=training.take_steps):
        if not calls:
            calls.append(real.lower(model, *arguments).compile().as_text())
        return real(model, *arguments)

    monkeypatch.setattr(training, "take_steps", take_steps)
    model = build(name)
    with jax.set_mesh(mesh):
        shared = neural.train(model, STREAM, KEY, recipe, HELD_OUT, mesh=mesh)
    assert_same(shared, alone)
    assert "all-reduce" in calls[0]
    assert len(shared.train_loss.devices()) == 1


def test_an_epoch_of_many_rounds_holds_each_example_once(short_rounds):
    model, layout = build("loglinear"), Rounds.of(len(LONG), 6)
    stream = np.arange(1, len(LONG) + 1)
    feed = batches.load_rounds(stream, layout, model.context_size, KEY, 0, None)
    cut = jax.jit(examples_at)
    six = [np.dstack(cut(model, *next(feed)[:2])).reshape(-1, 3) for _ in range(6)]
    feed.close()
    for epoch in np.concatenate(six[:3]), np.concatenate(six[3:]):
        real = epoch[epoch[:, -1] != PAD]
        expected = np.maximum(stream[:, None] + [-2, -1, 0], 0)
        np.testing.assert_array_equal(real[real[:, -1].argsort()], expected)
    assert {*six[0][:, -1]} not in [{*later[:, -1]} for later in six[3:]]


def test_a_map_trains_as_an_array_does_and_resumes(short_rounds, mesh, tmp_path, monkeypatch):
    """In narrow ids, on a mesh, and with a history of one entry to four steps."""
    LONG.astype(np.uint16).tofile(tmp_path / "ids")
    mapped = np.memmap(tmp_path / "ids", np.uint16, "r")
    monkeypatch.setattr(training, "MAX_HISTORY", 3)
    model = build("loglinear")

    def train(**options):
        return neural.train(model, mapped, KEY, PLAIN, checkpoint=tmp_path / "run", **options)

    with pytest.raises(ZeroDivisionError):
        train(report=lambda progress: 1 / (progress.step - 8), checkpoint_every=0, mesh=mesh)
    reports = []
    run, pure = train(report=reports.append, mesh=mesh), neural.train_pure(model, LONG, KEY, PLAIN)
    assert [progress.step for progress in reports] == [8, 12, 16, 20, 24]
    assert_same(run.model, pure.model)
    losses = np.asarray(pure.train_loss)
    means = [part.mean(axis=1) for part in np.split(losses, 3, axis=1)]
    np.testing.assert_allclose(run.train_loss, np.transpose(means), atol=1e-4)
    assert reports[-1].loss == pytest.approx(losses[-1].mean(), abs=1e-4)


def test_blocks_are_read_past_two_billion_tokens(tmp_path):
    length, size = 2**32 + 5, batches.BLOCK_TOKENS
    sparse = np.memmap(tmp_path / "ids", np.uint8, "w+", shape=length)
    sparse[-7:] = range(1, 8)
    layout = Rounds.of(length, 512)
    dealt = np.ravel([batches.choose_blocks(layout, KEY, 0, n) for n in range(layout.count)])
    np.testing.assert_array_equal(np.sort(dealt), np.arange(len(dealt)))
    assert layout.blocks * size <= batches.ROUND_TOKENS < length <= len(dealt) * size
    tokens = batches.read_blocks(sparse, [length // size], size, 2, batches.NO_POSITIONS)
    assert tokens[:8].tolist() == [*range(1, 8), PAD]


def test_ids_are_checked_and_counted_in_any_width():
    counts = histogram(np.int8([3, PAD, 3, 0, 127]), 128)
    assert counts[[0, 1, 3, 127]].tolist() == [1, 0, 2, 1]
    with pytest.raises(InputError, match="The id 4294967297 at position 1"):
        neural.train(build("mlp"), np.int64([1, 2**32 + 1]), KEY)
