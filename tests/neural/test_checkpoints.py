import json
import os
import resource
import shutil
import signal
from dataclasses import replace
from functools import cache
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from jaxlm import InputError, neural
from jaxlm.neural import checkpoint
from tests.models import HELD_OUT, STREAM, build
from tests.neural.test_training import KEY, RECIPE, assert_same

# Of `train()`, stopped at step 6, in the middle of the second epoch.
STORED = Path(__file__).parents[1] / "stored/checkpoint-v1"


@pytest.fixture(autouse=True)
def two_steps_a_call(on_cpu, tune):
    """On a CPU, where a run repeats bit for bit."""
    tune(work_per_call=4096)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


def train(**changes):
    usual = {"model": build("mlp"), "stream": STREAM, "key": KEY, "valid": HELD_OUT}
    return neural.train(**usual | {"recipe": RECIPE} | changes)


@cache
def unbroken():
    return train()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def send(number, step):
    return lambda progress: progress.step == step and signal.raise_signal(number)


@pytest.mark.parametrize(
    "recipe",
    [neural.Recipe(epochs=20, batch_size=8, learning_rate=0.03), None],
    ids=["same", "none"],
)
def test_the_stored_checkpoint_resumes(recipe, folder):
    """Settings that are left open are those with which it began, which are no longer defaults."""
    reports = []
    assert_same(train(recipe=recipe, checkpoint=folder, report=reports.append), unbroken())
    assert (reports[0].step, os.listdir(folder)) == (8, [f"jaxlm-step-{reports[-1].step}"])


def test_signals_save_first_and_the_run_goes_on_bit_for_bit(tmp_path, request):
    """The second has a handler that would let the program go on."""
    heard, folder = [], tmp_path / "new" / "folder"
    handlers = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGTERM: lambda n, _: heard.append(n),
    }
    for number, handler in handlers.items():
        before = signal.signal(number, handler)
        request.addfinalizer(lambda number=number, before=before: signal.signal(number, before))
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint=folder, report=send(signal.SIGINT, 6))
    assert os.listdir(folder) == ["jaxlm-step-6"]
    with pytest.raises(SystemExit, match="143"):
        train(checkpoint=folder, report=send(signal.SIGTERM, 12))
    assert (os.listdir(folder), heard) == (["jaxlm-step-12"], [signal.SIGTERM])
    assert all(signal.getsignal(number) is handler for number, handler in handlers.items())
    for report in None, pytest.fail:  # a finished run takes no step
        np.testing.assert_equal(*map(arrays, (train(checkpoint=folder, report=report), unbroken())))


def arrays(run):
    return jax.device_get(jax.tree.leaves(run))


@pytest.mark.parametrize("first", [True, False])
def test_a_save_that_is_cut_off_anywhere_leaves_a_whole_checkpoint(first, tmp_path, monkeypatch):
    """A copy of the folder at one moment is what a kill would leave."""
    folder, copies = tmp_path / "run", []
    folder.mkdir()
    if not first:
        checkpoint.write_checkpoint(str(folder), 1, {"step": 1}, {"x": np.full(3, 1)})

    def after(real):
        def call(*arguments, **options):
            real(*arguments, **options)
            if not copies or copies[-1]:  # not while copying
                copies.append(None)
                copies[-1] = shutil.copytree(folder, tmp_path / str(len(copies)))

        return call

    with monkeypatch.context() as patch:
        for name in "mkdir", "rename", "rmdir":
            patch.setattr(os, name, after(getattr(os, name)))
        checkpoint.write_checkpoint(str(folder), 2, {"step": 2}, {"x": np.full(3, 2)})
    found = [checkpoint.read_checkpoint(str(copy)) for copy in copies]
    steps = [saved and (saved[0]["step"], saved[1]["x"].tolist()) for saved in found]
    assert [*dict.fromkeys(map(str, steps))] == [
        "None" if first else "(1, [1, 1, 1])",
        "(2, [2, 2, 2])",
    ]
    cut = copies[steps.index(steps[-1]) - 1]
    assert "jaxlm-unfinished" in os.listdir(cut)
    checkpoint.write_checkpoint(str(cut), 3, {}, {"x": np.zeros(1)})
    assert os.listdir(cut) == ["jaxlm-step-3"]


def test_a_full_disk_keeps_the_last_checkpoint(folder):
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    noise = {"x": np.random.default_rng(0).random(1 << 18)}
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(InputError, match=r"Cannot write a .*: File too large\. Any earlier"):
            checkpoint.write_checkpoint(str(folder), 8, {}, noise)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: {"stream": STREAM[::-1]}, "the training data"),
        (lambda: {"valid": None, "key": jax.random.key(1)}, "the validation data; the seed or key"),
        (
            lambda: {"recipe": replace(RECIPE, learning_rate=0.5)},
            r"the learning rate \(was 0.03, now 0.5\)",
        ),
        (
            lambda: {"model": replace(build("mlp"), network=build("mlp").network.copy(dropout=0))},
            r"the dropout \(was 0.1, now 0\)",
        ),
        (lambda: {"model": jax.tree.map(np.negative, build("mlp"))}, "the starting parameters"),
    ],
)
def test_another_run_is_refused(change, named, folder):
    before = contents(folder)
    with pytest.raises(InputError, match=f"What differs: {named}\\. "):
        train(checkpoint=folder, **change())
    assert contents(folder) == before


def test_an_optimizer_of_ones_own_is_told_by_its_arithmetic():
    first, same, other = (
        checkpoint.describe_run(build("mlp"), STREAM, KEY, None, {"optimizer": optimizer})
        for optimizer in (optax.sgd(optax.linear_schedule(1, 0, steps)) for steps in (9, 9, 10))
    )
    assert checkpoint.differences(first, same) == []
    assert checkpoint.differences(first, other)[0].startswith("the optimizer's settings")


def edit_record(folder, **changes):
    path = folder / "jaxlm-step-6/run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def cut_largest(folder):
    path = max(folder.rglob("d/*"), key=os.path.getsize)
    os.truncate(path, os.path.getsize(path) // 2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_record(folder, version=2), "has version 2 .* upgrade jaxlm"),
        (lambda folder: edit_record(folder, version="1"), "is damaged"),
        (lambda folder: edit_record(folder, settings={}), "is damaged .*checksum"),
        (lambda folder: (folder / "jaxlm-step-6/run.json").write_text("{"), "is damaged"),
        (lambda folder: shutil.rmtree(folder / "jaxlm-step-6/arrays"), "is damaged"),
        (cut_largest, "is damaged"),
        (
            lambda folder: (folder / "jaxlm-step-6").rename(folder / "6"),
            "holds 6 and no checkpoint of jaxlm's",
        ),
    ],
)
def test_what_cannot_be_resumed_is_refused_and_left_alone(damage, message, folder):
    damage(folder)
    before = contents(folder)
    with pytest.raises(InputError, match=message):
        train(checkpoint=folder)
    assert contents(folder) == before


def test_two_runs_do_not_share_a_folder(folder):
    with checkpoint.locked(str(folder)), pytest.raises(InputError, match="Another run"):
        train(checkpoint=folder)
