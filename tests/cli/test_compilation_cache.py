import os
import subprocess
from pathlib import Path

import pytest

from jaxlm.cli import startup
from tests.cli.test_process import COMMAND, PIPES

OWN = Path("home/jaxlm")


def evaluate(**variables):
    inherited = {name: value for name, value in os.environ.items() if "_CACHE_" not in name}
    variables = inherited | {"XDG_CACHE_HOME": str(OWN.parent.absolute())} | variables
    command = [*COMMAND, "eval", "model", "text", "--device", "cpu"]
    done = subprocess.run(command, env=variables, **PIPES)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


def entry(path, size, read, written=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    os.truncate(path, size)
    os.utime(path, (read, written))
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: bytes(len(data))],
    ids=["cut", "empty", "zeroed"],
)
def test_a_damaged_entry_is_rewritten(damage):
    expected = evaluate()
    damaged = {path: damage(data) for path, data in contents(OWN).items()}
    assert damaged
    for path, data in damaged.items():
        path.write_bytes(data)
    assert evaluate() == expected
    rewritten = contents(OWN)
    assert rewritten
    assert not rewritten.items() & damaged.items()


@pytest.mark.slow
def test_only_jaxlms_own_folder_is_tidied():
    chosen = Path("chosen")
    evaluate(JAX_COMPILATION_CACHE_DIR=str(chosen.absolute()))
    damaged = [entry(path, 10, 1) for path in [*chosen.iterdir()]]
    ours, theirs = (
        entry(place / "f-0-cache", startup.CACHE_BYTES + 1, 1) for place in (OWN, chosen)
    )
    evaluate(JAX_COMPILATION_CACHE_DIR=str(chosen.absolute()))
    assert {path.stat().st_size for path in damaged} == {10}
    evaluate()
    assert (ours.exists(), theirs.exists()) == (False, True)


@pytest.mark.parametrize(("limit", "value"), [("CACHE_BYTES", 20_001), ("CACHE_ENTRIES", 3)])
def test_the_least_recently_used_entries_go_first(limit, value, monkeypatch):
    monkeypatch.setattr(startup, limit, value)
    kept = [
        entry(OWN / "read-0-cache", 10_000, read=9),
        entry(OWN / "written-0-cache", 10_000, read=1, written=8),
        entry(OWN / "tiny-0-cache", 1, read=7),
        entry(OWN / "notes.txt", 99_000, read=1),
    ]
    entry(OWN / "tiny-1-cache", 1, read=6)
    entry(OWN / "xla_gpu_per_fusion_autotune_cache_dir/0.textproto", 100, read=5)
    (OWN / "vanished-0-cache").symlink_to("nothing")
    startup.trim_cache(OWN)
    assert {path for path in OWN.rglob("*") if path.is_file()} == {*kept}


def test_other_programs_are_not_discarded():
    for name in "jit_f-0-cache", "jit_f-1-cache", "jit_fg-0-cache":
        entry(OWN / name, 1, 1)
    warning = "Error reading persistent compilation cache entry for 'jit_f': it is damaged"
    startup.discard_or_show(OWN, pytest.fail, warning)
    assert os.listdir(OWN) == ["jit_fg-0-cache"]
