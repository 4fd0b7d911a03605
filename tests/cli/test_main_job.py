"""The main job through the command line. CI also runs it on the oldest declared dependencies."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxlm
from jaxlm.neural import checkpoint
from tests.cli.running import run
from tests.cli.test_resuming import interrupted

pytestmark = pytest.mark.slow

PACKAGE = Path(jaxlm.__file__).parent


@pytest.fixture(autouse=True)
def names(folder):
    lines = (PACKAGE / "data/names.txt").read_text().splitlines(True)
    Path("train.txt").write_text("".join(lines[::4]))
    Path("test.txt").write_text("".join(lines[1::100]))


def succeed(command):
    done = run(*command.split())
    assert done.status == 0, done.err
    return done


def test_an_ngram_model_is_trained_scored_and_sampled():
    succeed("train ngram train.txt --unit char --out names.jaxlm")
    [pooled] = succeed("eval names.jaxlm test.txt --json").rows
    assert 5 < pooled["perplexity"] < 12
    rows = succeed("score names.jaxlm test.txt --json").rows
    assert math.fsum(row["log_prob"] for row in rows) == pytest.approx(pooled["log_likelihood"])
    samples = succeed("sample names.jaxlm --count 20 --seed 0").out.splitlines()
    assert len(samples) == 20
    assert len({*samples}) > 10


def test_a_network_resumes_from_its_checkpoint():
    train = "train mlp train.txt --unit char --epochs 3 --device cpu"
    resumable = f"{train} --out resumed.jaxlm --checkpoint saved"
    succeed(f"{train} --out unbroken.jaxlm")
    stopped = interrupted(*resumable.split())
    assert stopped.status == 130, stopped.err
    assert checkpoint.last_step("saved")

    assert succeed(resumable).err.count("\nepoch ") == 2
    assert Path("resumed.jaxlm").read_bytes() == Path("unbroken.jaxlm").read_bytes()
    assert succeed("eval resumed.jaxlm test.txt --json").rows[0]["perplexity"] < 25


@pytest.mark.parametrize("model", ["bytes.jaxlm", "mixed.jaxlm"])
def test_a_file_is_compressed_and_restored(model):
    succeed("train ngram train.txt --unit byte --order 3 --out bytes.jaxlm")
    succeed("mix bytes.jaxlm --cache 50 --weights 0.9,0.1 --out mixed.jaxlm")
    [packed] = succeed(f"compress {model} test.txt --out test.jlz --json").rows
    assert packed["bits_per_byte"] < 5
    succeed(f"decompress {model} test.jlz --out restored.txt")
    assert Path("restored.txt").read_bytes() == Path("test.txt").read_bytes()


def test_a_clone_that_is_not_installed():
    """`-S` hides site-packages, and links bring back all that is there but jaxlm."""
    shutil.copytree(PACKAGE, "clone/jaxlm")
    os.mkdir("libraries")
    for folder in map(Path, sys.path):
        for path in folder.glob("*") if folder.name.endswith("-packages") else ():
            link = Path("libraries", path.name)
            if "jaxlm" not in path.name and not link.exists():
                link.symlink_to(path)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(["clone", "libraries"])}

    def output(*arguments):
        command = [sys.executable, "-S", "-m", "jaxlm", *arguments]
        return subprocess.check_output(command, env=variables, text=True)

    assert output("--version") == f"jaxlm {jaxlm.__version__}\n"
    assert "perplexity" in output("eval", "model", "text", "--device", "cpu")
