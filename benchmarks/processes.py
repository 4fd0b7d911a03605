"""Run a program to its end, and see what it took.

A child's peak memory starts from its parent's, so this file, run as a small script, stands between.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Finished(NamedTuple):
    seconds: float
    peak_bytes: int
    output: bytes
    errors: bytes


def run(*command: object, stdin: Path | None = None, **environment: str) -> Finished:
    arguments = [str(part) for part in command]
    with open(stdin or os.devnull, "rb") as source, tempfile.NamedTemporaryFile("r") as costs:
        done = subprocess.run(
            [sys.executable, "-I", "-S", __file__, costs.name, *arguments],
            stdin=source,
            capture_output=True,
            env=os.environ | environment,
        )
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip()[-300:]
            raise RuntimeError(f"{Path(arguments[0]).name} failed: {reason}")
        seconds, peak_bytes = costs.read().split()
    return Finished(float(seconds), int(peak_bytes), done.stdout, done.stderr)


def _watch(costs: str, *command: str) -> int | str:
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    Path(costs).write_text(f"{time.perf_counter() - start} {peak_bytes}")
    code = os.waitstatus_to_exitcode(status)
    return "killed, most likely for being out of memory" if code == -9 else code


if __name__ == "__main__":
    sys.exit(_watch(*sys.argv[1:]))
