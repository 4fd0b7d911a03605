import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from unittest import mock

import chex
import pytest

import jaxlm
from jaxlm.neural import checkpoint, training
from tests.cli.running import run
from tests.cli.test_process import COMMAND, PIPES
from tests.models import TEXT

pytestmark = pytest.mark.slow

TRAIN = "train", "loglinear", "text", "--epochs", "30", "--device", "cpu"


def interrupted(*command):
    """Run a command that gets Ctrl-C as its first epoch ends."""

    def end_epoch(*arguments, real=training.end_epoch):
        signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with mock.patch.object(training, "end_epoch", end_epoch):
            return run(*command)
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_run_that_is_killed_and_interrupted_ends_as_an_unbroken_one(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    assert run(*TRAIN, "--out", "unbroken").status == 0
    command = [*TRAIN, "--out", "new", "--checkpoint", "saved"]
    with subprocess.Popen([*COMMAND, *command, "--checkpoint-every", "0"], **PIPES) as process:
        try:
            assert any(line.startswith("epoch 3/") for line in process.stderr)
        finally:
            process.kill()
    assert (process.returncode, os.path.exists("new")) == (-signal.SIGKILL, False)
    step = checkpoint.last_step("saved")
    assert 4 <= step < 58

    done = interrupted(*command)
    assert (done.status, os.path.exists("new")) == (130, False)
    assert f"Step {step + 2} is saved in saved; run the same command to resume." in done.err

    assert len(re.findall("^epoch", run(*command).err, re.M)) == 30 - (step + 2) // 2
    assert Path("new").read_bytes() == Path("unbroken").read_bytes()


def test_a_full_disk_gives_one_error_and_no_traceback():
    """Orbax writes the arrays concurrently, and each write that fails would print a traceback."""
    small_files = ["sh", "-c", 'ulimit -f 1024; exec "$@"', "sh"]
    flags = "--context 8 --embedding 64 --hidden 2048 --checkpoint saved --out new --device cpu"
    command = [*small_files, *COMMAND, "train", "mlp", "text", *flags.split()]
    done = subprocess.run(command, **PIPES)
    assert done.returncode == 1
    assert re.fullmatch("error: Cannot write a checkpoint .*File too large.*\n", done.stderr)


def test_a_run_that_began_with_other_defaults_keeps_them(folder):
    """The release's defaults trained another network, and held out nothing from this corpus."""
    stored = Path(__file__).parents[1] / "stored/defaults-v1"
    (folder / "long").write_text(150 * TEXT)
    shutil.copytree(stored / "checkpoint", "saved")
    flags = "--hidden 8 --out new --checkpoint saved --device cpu --json"
    (notes,) = run("train", "mlp", "long", *flags.split()).rows
    assert (notes["context"], notes["epochs_run"], notes["holdout"]) == (8, 10, 0)
    resumed, unbroken = (jaxlm.TextModel.load(path) for path in ("new", stored / "unbroken.jaxlm"))
    chex.assert_trees_all_close(resumed.model.params, unbroken.model.params, atol=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--checkpoint .", "holds model and no checkpoint"),
        ("--checkpoint text", "Not a directory"),
        ("--checkpoint new", "lies at or in new"),
        ("--checkpoint gs://bucket/run", "on a mounted disk"),
        ("--checkpoint-every 5", "needs a checkpoint folder"),
        ("--checkpoint saved --checkpoint-every nan", "--checkpoint-every is nan"),
    ],
)
def test_refusals(flags, message):
    done = run(*TRAIN, "--out", "new", *flags.split())
    assert (done.status, bool(re.fullmatch(f"error: .*{message}.*\n", done.err))) == (1, True)
    assert sorted(os.listdir()) == ["model", "text"]
