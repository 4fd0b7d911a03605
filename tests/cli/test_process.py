"""What only a real process shows."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "jaxlm"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def test_demo():
    script = Path(sys.executable).with_name("jaxlm")  # which a clone that is not installed lacks
    done = subprocess.run(
        [*([script] if script.exists() else COMMAND), "demo"], check=True, **PIPES
    )
    rows = re.findall(r"^(.*?) +(\d+\.\d\d) +[\d,]+  \S", done.stdout, re.M)
    assert [name for name, _ in rows] == ["bigram", "Kneser-Ney 5-gram", "feed-forward"]
    bigram, *better = (float(perplexity) for _, perplexity in rows)
    assert max(better) < 7.5 < bigram < 11
    assert re.search(r"[\d,]+ times as fast as a jitted per-token loop", done.stdout)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_the_old_model(folder, stop, request, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    # A background job ignores SIGINT, and its children would inherit that.
    handler = signal.signal(stop, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(stop, handler))
    before = (folder / "model").read_bytes()
    arguments = ["train", "mlp", "text", "--out", "model", "--epochs", "1000000"]
    with subprocess.Popen(COMMAND + arguments, **PIPES) as process:
        assert any(line.startswith("epoch") for line in process.stderr)
        process.send_signal(stop)
        try:
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode in (128 + stop, -stop)
    assert "Traceback" not in errors
    assert ((folder / "model").read_bytes(), len(os.listdir())) == (before, 2)


def test_standard_input_is_not_overwritten(folder):
    with (folder / "text").open() as text:
        done = subprocess.run(
            [*COMMAND, "train", "ngram", "-", "--out", "text"], stdin=text, **PIPES
        )
    assert (done.returncode, "would overwrite" in done.stderr) == (1, True)


@pytest.mark.parametrize("command", ["eval model text", "score model many.jsonl --field text"])
def test_a_closed_pipe_is_quiet(command):
    Path("many.jsonl").write_text('{"text": "the cat"}\n' * 9999)
    with subprocess.Popen([*COMMAND, *command.split(), "--device", "cpu"], **PIPES) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_a_closed_standard_output():
    done = subprocess.run(["sh", "-c", '"$@" >&-', "-", *COMMAND, "info", "model"], **PIPES)
    assert (done.returncode, "Standard output is closed" in done.stderr) == (1, True)
