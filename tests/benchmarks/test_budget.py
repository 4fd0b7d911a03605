"""`run --budget` as users run it: stopping, continuing, and rehearsing a GPU."""

import os
import shutil
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import psutil
import pytest

import jaxlm
from jaxlm.bench import results

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("brisk_children")]

ROOT = Path(__file__).parent.parent.parent
STUDY = '''"""Mine."""
import subprocess, sys
from pathlib import Path
from jaxlm.bench.variants import Absent, Variant

OWN_DATA = True
HERE = Path(__file__).parent
ONE = Variant(lambda: 1, 1)

def forever():
    child = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    (HERE / "pid").write_text(str(child.pid))
    child.wait()

def run(bench):
'''


def run(*arguments, python=sys.executable, cwd=ROOT, **variables):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    line = [python, "-m", "benchmarks", "run", "--tiny", *map(str, arguments)]
    return subprocess.run(
        line, cwd=cwd, env=environment | variables, capture_output=True, text=True
    )


def study(folder, *lines):
    (folder / "mine.py").write_text(STUDY + "".join(f"    {line}\n" for line in lines))
    return folder / "mine.py"


def test_a_run_stops_in_time_and_continues_past_a_race_that_cannot_fit(tmp_path):
    mine = study(
        tmp_path,
        'bench.race("first", {"a": ONE})',
        'bench.race("endless", {"a": ONE, "b": Variant(forever, 1)})',
        'bench.race("last", {"a": ONE})',
    )
    arguments, start = (mine, "--budget", 18, "--out", out := tmp_path / "run.json"), time.time()
    done = run(*arguments)
    assert time.time() - start < 18
    assert done.returncode == 0, done.stderr
    assert "Remaining on cpu: mine." in done.stderr
    (first,) = results.load(out).results
    assert (first.work, first.status) == ("first", "ok")
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE

    done = run(*arguments)
    if "cut off" in done.stderr:  # this run started faster, and so had more time for the race
        done = run(*arguments)
    assert (done.returncode, "Remaining on cpu: mine." in done.stderr) == (0, True), done.stderr
    kept, last = results.load(out).results
    assert (kept, last.work, last.status) == (first, "last", "ok")


def test_failures_and_missing_peers_are_tried_again_with_their_whole_race(tmp_path):
    mine = study(
        tmp_path,
        'fixed = (HERE / "fixed").exists()',
        'bench.race("good", {"a": ONE})',
        'bench.race("failing", {"a": ONE, "b": Variant(lambda: 1 / fixed, 1)})',
        'bench.race("lacking", {"a": ONE, "b": ONE if fixed else Absent("missing")})',
        "assert fixed",
    )
    arguments = mine, "--budget", 300, "--out", (out := tmp_path / "run.json")
    assert run(*arguments).returncode == 1
    before = results.load(out).results
    assert [m.status for m in before] == ["ok", "ok", "failed", "ok", "not measured", "failed"]

    (tmp_path / "fixed").touch()
    saved, refused = out.read_bytes(), run(*arguments, JAXLM_TUNING="gpu")
    assert (refused.returncode, refused.stderr.count("\n"), out.read_bytes()) == (1, 1, saved)
    assert "its tuning is None, and this run's is gpu" in refused.stderr

    done = run(*arguments)
    assert (done.returncode, "Nothing remains" in done.stderr) == (0, True), done.stderr
    after = results.load(out).results
    assert [(m.status, len(m.processes)) for m in after] == [("ok", 1)] * 5
    assert [m in before for m in after] == [True, False, False, False, False]


def test_work_that_expects_to_overrun_goes_last(tmp_path):
    slow = study(tmp_path, 'bench.has_time(10**6) and bench.race("slow", {"a": ONE})')
    slow = slow.rename(tmp_path / "slow.py")
    fast = study(tmp_path, 'bench.race("fast", {"a": ONE})')
    done = run(slow, fast, "--budget", 300, "--out", tmp_path / "run.json")
    assert done.returncode == 0, done.stderr
    assert [m.work for m in results.load(tmp_path / "run.json").results] == ["fast", "slow"]


def test_the_budget_covers_the_preparation(tmp_path):
    os.mkfifo(never_written := tmp_path / "text")
    done = run("--corpus", never_written, "--budget", 4, "--out", tmp_path / "run.json")
    assert (done.returncode, (tmp_path / "run.json").exists()) == (0, False)
    assert "ended during the preparation" in done.stderr


def test_a_rehearsal_from_a_clone_that_is_not_installed(tmp_path):
    clone, bare = tmp_path / "clone", tmp_path / "bare"
    for package in Path(jaxlm.__file__).parent, ROOT / "benchmarks":
        shutil.copytree(package, clone / package.name)
    venv.create(bare, symlinks=True)
    (site,) = bare.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in ("jaxlm", "kenlm", "nltk", "torch")):
            (site / entry.name).symlink_to(entry)

    parts = "peers:nltk", "peers:score", "peers:build", "peers:large-network"
    options = "--device", "gpu", "--budget", 900, "--out", "run.json"
    python = bare / "bin/python"
    done = run(*parts, *options, python=python, cwd=clone, JAXLM_TUNING="gpu", PYTHONPATH="")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("**Rehearsal, not a measurement.**")
    found = results.load(clone / "run.json")
    assert (found.machine["tuning"], found.machine["jaxlm"]) == ("gpu", None)
    ours = {(m.work, m.system, m.device): m for m in found.results if m.system.startswith("jaxlm")}
    assert {m.status for m in ours.values()} == {"ok"}
    assert ours.keys() == {
        ("train the large network", "jaxlm", "rehearsal"),
        ("train the medium network", "jaxlm", "cpu"),
        ("text to a saved model", "jaxlm", "rehearsal"),
        ("score ids", "jaxlm", "rehearsal"),
        ("score ids", "jaxlm, host to host", "rehearsal"),
        ("train and score a trigram", "jaxlm", "rehearsal"),
    }
    assert ours["train the large network", "jaxlm", "rehearsal"].details["products"] == "bfloat16"
    assert "not measured: nltk is not installed" in done.stdout
