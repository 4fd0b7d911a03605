import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxlm
from benchmarks import results

ROOT = Path(__file__).parent.parent.parent


def test_a_quick_run(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "run", "--quick", "--out", tmp_path / "run.json"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    run = results.load(tmp_path / "run.json")
    assert printed.strip() == results.table(run)
    measured = [result["system"] for result in run["results"] if result["samples"]]
    assert measured.count("jaxlm") == 4
    assert ("lmplz + build_binary" in measured) == bool(shutil.which("lmplz"))
    assert printed.count("not measured") == len(run["results"]) - len(measured)
    assert run["corpus"]["tokens"] == 21_000


def test_the_docs_show_the_stored_results():
    table = results.table(results.load(ROOT / "benchmarks/runs/cpu.json"))
    assert table in (ROOT / "docs/benchmarks.md").read_text()


def test_every_released_version_opens(tmp_path):
    run = results.load(ROOT / "tests/stored/results-v1.json")
    assert "| build | jaxlm | 5.191 s |" in results.table(run)
    (tmp_path / "newer").write_text(json.dumps(run | {"version": 99}))
    with pytest.raises(jaxlm.InputError, match="newer"):
        results.load(tmp_path / "newer")


def test_different_answers_are_not_compared():
    with pytest.raises(jaxlm.InputError, match="do not compare"):
        results.check_same("the total", -100.0, -100.1)
