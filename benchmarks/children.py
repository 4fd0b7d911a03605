"""Run the suite's modules as child processes, which can be stopped at any moment."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from jaxlm.bench.results import REHEARSAL

_POLL_SECONDS = 0.2


class OutOfTime(Exception):
    """The budget ended before the child did."""


@dataclass(frozen=True)
class Child:
    process: "subprocess.Popen[bytes]"
    output: IO[bytes]
    errors: IO[bytes]

    def wait(self, deadline: float, meanwhile: Callable[[], object] = lambda: None) -> int:
        """Return the exit status. The deadline is a time of `time.monotonic`."""
        while (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self.process.wait(min(left, _POLL_SECONDS))
            meanwhile()
        raise OutOfTime

    @property
    def last_output(self) -> str:
        return _last_line(self.output)

    @property
    def last_error(self) -> str:
        return _last_line(self.errors)[-400:]


@contextlib.contextmanager
def started(device: str | None, folder: Path, module: str, *arguments: str) -> Iterator[Child]:
    """Start a module in a process group of its own, and leave none of that group behind."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            env=_environment(device, folder),
            process_group=0,
        )
        try:
            yield Child(process, output, errors)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _environment(device: str | None, folder: Path) -> dict[str, str]:
    # PyTorch and child processes share the GPU with JAX.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    # The clone comes first, so that every descendant finds jaxlm there without an installation.
    paths = [str(Path(__file__).parent.parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in paths if path)
    environment["TMPDIR"] = str(folder)  # a child that is killed cannot remove its files
    if device in ("cpu", REHEARSAL):
        environment["JAX_PLATFORMS"] = "cpu"
    if device == "cpu":  # what is recorded as the CPU always has the CPU's tuning
        environment.pop("JAXLM_TUNING", None)
    return environment


def _last_line(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace").strip().rpartition("\n")[2]
