"""The command as users run it: every study at its tiny size, and studies of their own."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import studies
from jaxlm.bench import results
from jaxlm.bench.report import page

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_cpu", "brisk_children")]

ROOT = Path(__file__).parent.parent.parent
WORKS = {
    "arpa": 2,
    "batching": 14,
    "calls": 2,
    "classify": 1,
    "compact": 2,
    "counting": 2,
    "decoding": 2,
    "devices": 5,
    "limits": 6,
    "peers": 9,
    "scaling": 3,
    "sharing": 1,
    "stages": 5,
    "suffixes": 6,
    "sweeps": 2,
    "tricks": 3,
}
OWN = '''"""Mine."""
import os, signal
from jaxlm.bench import Variant

def run(bench):
    bench.race("add", {"sum": Variant(lambda x: x.sum(), 5, (bench.corpus.stream,))})
'''
# The example of the first release's docs, which must keep working as it is.
RELEASED = '''"""Two ways to count the sentences of a stream."""

import jax

from benchmarks.variants import Variant


def run(bench):
    for tokens in bench.pick(tiny=[100], quick=[10_000], full=[10_000, 1_000_000]):
        stream = bench.corpus.sized(tokens).stream
        variants = {
            "NumPy": Variant(lambda: (stream == 0).sum(), len(stream)),
            "JAX": Variant(jax.jit(lambda ids: (ids == 0).sum()), len(stream), inputs=(stream,)),
        }
        bench.race("count sentences", variants, at=("tokens", tokens), dtype="int32")
'''


def command(*arguments):
    line = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    return subprocess.run(line, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("study", "scale"), [*((name, "--tiny") for name in WORKS), ("peers", "--quick")]
)
def test_a_built_in_study(study, scale, tmp_path):
    assert {*WORKS, "quality"} == {*studies.built_in()}
    done = command("run", study, scale, "--out", tmp_path / "run.json")
    assert done.returncode == 0, done.stderr
    run = results.load(tmp_path / "run.json")
    assert done.stdout.strip() == page.markdown({"run": run})
    measured = [m for m in run.results if m.status == results.OK and m.device == "cpu"]
    assert len({m.work for m in measured}) == WORKS[study]
    absent = [m for m in run.results if m.status != results.OK]
    peers = "arpa", "calls", "compact", "decoding", "peers", "sharing", "suffixes"
    may_be_absent = *peers, "scaling", "stages"
    assert all(m.study in may_be_absent and m.reason for m in absent)
    assert run.settings["sizes"].startswith(f"A {scale[2:]} run")
    assert all({"tokens", "vocabulary", "dtype"} & {*m.details} for m in measured)
    if study == "limits":
        assert all(m.roofline for m in measured if m.system == "jaxlm")
    if study == "peers":
        systems = {m.system for m in measured}
        assert ("NLTK" in systems) == bool(importlib.util.find_spec("nltk"))
        assert ("lmplz + build_binary" in systems) == bool(shutil.which("lmplz"))


def test_the_quality_study(data, tmp_path):
    done = command("run", "quality", "--tiny", "--data", data, "--out", tmp_path / "run.json")
    assert done.returncode == 0, done.stderr
    found = results.load(tmp_path / "run.json").results
    scores = {m.system: m.details["score"] for m in found if m.status == results.OK}
    assert (len(scores), len(found)) == (32, 36)
    for name in "skip-gram", "classes", "log-linear", "unbounded n-gram", "feed-forward":
        parts = scores[name]["valid"], scores["5-gram"]["valid"]
        assert scores[f"{name} and 5-gram"]["valid"] < 1.001 * min(parts)


def test_studies_that_die_lose_no_other_result(tmp_path):
    endings = {
        "killed": "os.kill(os.getpid(), signal.SIGKILL)",
        "raising": "raise KeyError('oops')",
        "sound": "pass",
    }
    for name, ending in endings.items():
        (tmp_path / f"{name}.py").write_text(f"{OWN}    {ending}\n")
    (tmp_path / "text").write_text("a b <unk>\n\nb c")
    files = [tmp_path / f"{name}.py" for name in endings]
    options = "--corpus", tmp_path / "text", "--trace", tmp_path / "traces", "--device", "cpu"
    done = command("run", *files, "--tiny", *options, "--out", tmp_path / "run.json")
    assert done.returncode == 1
    assert "oops" in done.stderr
    assert "Traceback" not in done.stderr
    run = results.load(tmp_path / "run.json")
    assert [m.status for m in run.results] == ["ok", "out of memory", "ok", "failed", "ok"]
    assert (run.corpus["tokens"], run.studies["sound"]) == (7, "Mine.")
    assert list((tmp_path / "traces/sound/cpu/add").rglob("*.xplane.pb"))

    assert command("report", tmp_path / "run.json", "--out", tmp_path / "page").returncode == 0
    assert "out of memory" in (tmp_path / "page/index.html").read_text()
    assert "| sound | add |" in command("compare", *[tmp_path / "run.json"] * 2).stdout


def test_an_interrupted_run_keeps_what_it_measured(tmp_path):
    (tmp_path / "mine.py").write_text(f"{OWN}    os.kill(os.getppid(), 15); signal.pause()")
    done = command("run", tmp_path / "mine.py", "--tiny", "--out", tmp_path / "run.json")
    assert done.returncode == 143
    assert [m.status for m in results.load(tmp_path / "run.json").results] == ["ok"]


def test_the_study_in_the_docs_and_in_the_released_docs(tmp_path):
    manual = (ROOT / "docs/benchmark-suite.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", manual, re.S)
    (mine := tmp_path / "mine.py").write_text(code)
    (released := tmp_path / "released.py").write_text(RELEASED)
    done = command("run", mine, released, "--tiny", "--out", tmp_path / "run.json")
    assert done.returncode == 0, done.stderr
    found = results.load(tmp_path / "run.json").results
    assert [(m.study, m.race, m.system, m.status) for m in found] == [
        (study, "count sentences, tokens: 100", system, "ok")
        for study in ("mine", "released")
        for system in ("NumPy", "JAX")
    ]
    assert "times NumPy" in done.stdout


def test_the_parent_process_starts_no_backend(tmp_path):
    """It would take an accelerator from the studies. Here, starting a backend is an error."""
    (tmp_path / "mine.py").write_text(OWN)
    program = (
        "import jax, runpy; jax.config.update('jax_platforms', 'none');"
        "runpy.run_module('benchmarks', run_name='__main__')"
    )
    arguments = "run", tmp_path / "mine.py", "--tiny", "--out", tmp_path / "run.json"
    line = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_missing_device_is_not_measured(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    done = command("run", "tricks", "--tiny", "--device", "tpu", "--out", tmp_path / "run.json")
    assert done.returncode == 0
    assert "not measured: JAX finds no TPU" in done.stdout
    assert json.loads((tmp_path / "run.json").read_text())["results"][0]["processes"] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run nothing --out {}/kept.json", "no study 'nothing'; choose from arpa, batching"),
        ("run {}/empty.py --out {}/kept.json", "defines no function run"),
        ("run --device fpga --out {}/kept.json", "choose cpu, gpu or tpu"),
        ("run --corpus {}/empty.py --out {}/kept.json", "no tokens"),
        ("run --corpus {}/kept.json --out {}/kept.json", "would overwrite"),
        ("run --data {}/notes.txt --out {}/kept.json", "is not a folder"),
        ("run --out {}/notes.txt", "is not a file of results"),
        ("run --out {}/notes.json", "is not a file of results"),
        ("run --budget 60 --out {}/kept.json", "no results that this version can continue"),
        ("run --budget 0 --out {}/kept.json", "give a positive number of seconds"),
        ("run peers:build --out {}/kept.json", "Only a run with --budget"),
        ("run peers:all --budget 60 --out {}/kept.json", "no part 'all'; choose from"),
        ("run --out {}/no/file", "Cannot write"),
        ("report {}/kept.json", "give the JSON file of a benchmark run"),
        ("report tests/stored/results-v2.json --out {}/kept.json", "Check the path"),
        ("report tests/stored/results-v2.json --out {}", "index.html exists and is not a page"),
    ],
)
def test_bad_input(arguments, cause, tmp_path):
    (tmp_path / "kept.json").write_text('{"version": 2, "machine": "cut short')
    for name in "notes.txt", "notes.json", "index.html":
        (tmp_path / name).write_text("precious")
    (tmp_path / "empty.py").touch()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = command(*arguments.replace("{}", str(tmp_path)).split())
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert cause in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
