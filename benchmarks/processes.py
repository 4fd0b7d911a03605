"""Run a program to its end, and see what it took."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jaxlm


class Finished(NamedTuple):
    seconds: float
    peak_bytes: int
    output: bytes
    errors: bytes


def run(*command: object, stdin: Path | None = None, **environment: str) -> Finished:
    arguments = [str(part) for part in command]
    with (
        open(stdin or os.devnull, "rb") as source,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as errors,
    ):
        start = time.perf_counter()
        with subprocess.Popen(
            arguments, stdin=source, stdout=output, stderr=errors, env=os.environ | environment
        ) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status:
            reason = errors.read().decode(errors="replace").strip()[-600:]
            raise jaxlm.InputError(f"`{' '.join(arguments):.200}` failed:\n{reason}")
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Finished(seconds, peak_bytes, output.read(), errors.read())
