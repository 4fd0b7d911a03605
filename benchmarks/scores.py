"""Run jaxlm's commands on public data, and record how good their results are."""

import contextlib
import io
import json
import runpy
import shutil
import sys
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks import processes
from benchmarks.bench import Bench
from jaxlm.bench.results import NOT_MEASURED, Measurement, Process


class Goal(NamedTuple):
    """A published result or a baseline, and our target: at most that, unless `at_least`."""

    reference: float | None = None
    target: float | None = None
    at_least: bool = False


class Done(NamedTuple):
    command: str
    record: dict[str, Any]
    costs: Process


@dataclass(frozen=True)
class Workshop:
    """A folder with a copy of the data, in which commands run as a user would type them."""

    bench: Bench

    @property
    def folder(self) -> Path:
        return self.bench.folder / f"{self.bench.study}-{self.bench.place}"

    def fetch(self, work: str, files: list[str]) -> bool:
        """Whether the data has those files. A run that is not full takes their first lines."""
        data = self.bench.data
        if data is None or not all((data / name).is_file() for name in files):
            self.absent(work, "", Goal(), "", f"--data must name a folder with {', '.join(files)}")
            return False
        for name in files:
            (copy := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(data / name, "rb") as source:
                copy.write_bytes(b"".join(islice(source, self.bench.pick(12, 400, None))))
        return True

    def jaxlm(self, command: str) -> Done:
        """In a full run each is a process of its own. Shorter runs cannot wait for those."""
        arguments = [*command.split(), "--device", self.bench.device, "--json"]
        with contextlib.chdir(self.folder):
            if self.bench.scale == "full":
                shutil.rmtree(cache := self.folder / "compiled", ignore_errors=True)
                program = sys.executable, "-m", "jaxlm", *arguments
                done = processes.run(*program, JAX_COMPILATION_CACHE_DIR=str(cache))
                output, costs = done.output.decode(), Process([done.seconds])
                costs.peak_bytes = done.peak_bytes
            else:
                start = time.perf_counter()
                output, costs = self._here(arguments), Process([time.perf_counter() - start])
        return Done(command, json.loads(output), costs)

    def score(
        self, work: str, name: str, measure: str, test: float, goal: Goal, made: Done, **more: float
    ) -> None:
        result = self._blank(work, name, goal, made.command)
        result.details["score"] |= {"measure": measure, "test": test, **more}
        result.processes = [made.costs]
        self.bench.record(result)

    def absent(self, work: str, name: str, goal: Goal, command: str, reason: str) -> None:
        result = self._blank(work, name, goal, command)
        result.status, result.reason = NOT_MEASURED, reason
        self.bench.record(result)

    def _blank(self, work: str, name: str, goal: Goal, command: str) -> Measurement:
        """Goals are for the whole data."""
        score = {"command": command, **(goal._asdict() if self.bench.scale == "full" else {})}
        study, device = self.bench.study, self.bench.place
        return Measurement(study, work, name, device, unit="run", details={"score": score})

    def _here(self, arguments: list[str]) -> str:
        with (
            contextlib.redirect_stdout(io.StringIO()) as output,
            contextlib.redirect_stderr(io.StringIO()) as errors,
            mock.patch.object(sys, "argv", ["jaxlm", *arguments]),
            mock.patch.dict("os.environ", XDG_CACHE_HOME=str(self.folder)),
        ):
            try:
                runpy.run_module("jaxlm", run_name="__main__")
            except SystemExit as stop:
                if stop.code:
                    raise RuntimeError(errors.getvalue()[-300:]) from None
        return output.getvalue()
