"""Run studies, each in processes of its own, so that none can spoil or lose another's results."""

import ast
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import jaxlm
from benchmarks import corpus, results
from benchmarks.results import FAILED, NOT_MEASURED, OUT_OF_MEMORY, Measurement, Run

_TOKENS = {"tiny": 2_000, "quick": 200_000, "full": 10_000_000}
_SAMPLING_TOKENS = 1_000_000
_HEADLINE_PROCESSES = 3


@dataclass(frozen=True)
class Plan:
    studies: dict[str, Path]
    device: str | None
    scale: str
    corpus: Path | None
    sampling_corpus: Path | None
    trace: Path | None
    data: Path | None


def run(plan: Plan, out: Path) -> Run:
    """Save after every process."""
    headers = {name: _header(path) for name, path in plan.studies.items()}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        needed = not all(header.get("OWN_DATA") for header in headers.values())
        corpora = _prepare(plan, folder) if needed else {}
        settings = {"scale": plan.scale, "seed": corpus.SEED, "date": str(date.today())}
        found = Run(_machine(plan.device), corpora, settings)
        present = found.machine["devices"]
        for study, header in headers.items():
            found.studies[study] = header["__doc__"]
            wanted = [plan.device] if plan.device else present
            repeated = header.get("HEADLINE") and plan.scale == "full"
            processes = _HEADLINE_PROCESSES if repeated else 1
            for device in dict.fromkeys([*(["cpu"] if header.get("BESIDE_CPU") else []), *wanted]):
                if device not in present:
                    found.add([_absent(study, device)])
                    results.save(found, out)
                for process in range(processes if device in present else 0):
                    try:
                        _work(plan, study, device, (process, processes), folder, found)
                    finally:
                        if found.results:
                            results.save(found, out)
    return found


def _header(path: Path) -> dict[str, Any]:
    """A study's docstring and flags, read without running it."""
    try:
        module = ast.parse(path.read_bytes(), path.name)
    except (SyntaxError, ValueError) as error:
        raise jaxlm.InputError(f"The study {path} is not Python ({error}); mend it.") from None
    if not any(isinstance(node, ast.FunctionDef) and node.name == "run" for node in module.body):
        raise jaxlm.InputError(f"The study {path} defines no function run(bench); add one.")
    flags = {
        ast.unparse(node.targets[0]): node.value.value
        for node in module.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    }
    return flags | {"__doc__": ast.get_docstring(module) or ""}


def _prepare(plan: Plan, folder: Path) -> dict[str, Any]:
    def read(path: Path) -> corpus.Corpus:
        text = corpus.read(path)
        return text if plan.scale == "full" else text.sized(min(len(text), _TOKENS[plan.scale]))

    main = read(plan.corpus) if plan.corpus else corpus.generate(_TOKENS[plan.scale])
    name = plan.corpus.name if plan.corpus else "generated"
    small, small_name = main.sized(min(len(main), _SAMPLING_TOKENS)), name
    if plan.sampling_corpus:
        small, small_name = read(plan.sampling_corpus), plan.sampling_corpus.name
    main.save(folder / "corpus.npz")
    small.save(folder / "sampling.npz")
    return main.describe(name) | {"sampling": small.describe(small_name)}


def _machine(device: str | None) -> dict[str, Any]:
    done = _python(device, "benchmarks.machine")
    machine = json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else {}
    if not machine.get("devices"):
        reason = _last_line(done.stderr) if done.returncode else "it finds no device"
        raise jaxlm.InputError(f"JAX cannot start ({reason}); check XLA_FLAGS and JAX_PLATFORMS.")
    return machine


def _absent(study: str, device: str) -> Measurement:
    reason = f"JAX finds no {device.upper()}; install JAX for it, or pass another --device"
    print(f"{study} on {device}: not measured. {reason}.", file=sys.stderr)
    return Measurement(study, "the study", "", device, NOT_MEASURED, reason)


def _work(
    plan: Plan, study: str, device: str, turn: tuple[int, int], folder: Path, found: Run
) -> None:
    """Run one process and add what it measured, even if the run is interrupted."""
    (process, processes), log, start = turn, folder / "log.jsonl", time.perf_counter()
    print(f"{study} on {device}, process {process + 1} of {processes}", end="", file=sys.stderr)
    sys.stderr.flush()
    log.write_text("")
    job: dict[str, Any] = {"path": plan.studies[study], "log": log, "folder": folder}
    job |= {"trace": plan.trace, "data": plan.data}
    settings = {"device": device, "scale": plan.scale, "process": process, "processes": processes}
    try:
        done = _python(device, "benchmarks.worker", json.dumps(job | settings, default=str))
    finally:
        print(f": {time.perf_counter() - start:.0f} s", file=sys.stderr)
        found.add(_logged(log, study, device))
    if done.returncode == -signal.SIGKILL:
        reason = "the process was killed, which is how the system reclaims memory"
        found.add([Measurement(study, "the study", "", device, OUT_OF_MEMORY, reason)])
    elif done.returncode:
        reason = f"the process ended with status {done.returncode}: {_last_line(done.stderr)}"
        found.add([Measurement(study, "the study", "", device, FAILED, reason)])


def _logged(log: Path, study: str, device: str) -> Iterator[Measurement]:
    for line in log.read_text().split("\n")[:-1]:  # a kill may cut the last short
        record = json.loads(line)
        try:
            yield results.parse_measurement(record)
        except (ValueError, TypeError) as error:
            yield Measurement(study, str(record["work"]), "", device, FAILED, str(error))


def _python(device: str | None, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run a module in a process group of its own, and leave none of that group behind."""
    paths = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    # PyTorch and child processes share the GPU with JAX.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    if device == "cpu":
        environment["JAX_PLATFORMS"] = "cpu"
    command = [sys.executable, "-m", *arguments]
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            env=environment,
            process_group=0,
        )
        try:
            child.wait()
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        output.seek(0)
        errors.seek(0)
        texts = (file.read().decode(errors="replace") for file in (output, errors))
        return subprocess.CompletedProcess(command, child.returncode, *texts)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][-300:]
