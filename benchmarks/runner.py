"""Run studies in processes of their own, so that none can spoil or lose another's results."""

import ast
import json
import math
import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, field
from datetime import date
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import jaxlm
from benchmarks import STARTED, children, machine, progress, schedule, studies
from benchmarks.children import OutOfTime
from benchmarks.journal import Journal
from benchmarks.progress import Progress
from benchmarks.schedule import Step
from jaxlm.bench import results
from jaxlm.bench.corpus import SEED
from jaxlm.bench.results import FAILED, NOT_MEASURED, OUT_OF_MEMORY, REHEARSAL, Measurement, Run

# What the studies give up in a shorter run, for the report.
_REDUCED = {
    "quick": (
        "A quick run uses at most 200,000 tokens of the corpus and the first lines of any other "
        "data, lower n-gram orders, smaller batches and matrices, and fewer steps, points and "
        "samples, but it keeps whole sentences and the shapes of the networks."
    ),
    "tiny": (
        "A tiny run only checks that the studies work: it uses 2,000 tokens, bigrams, toy networks "
        "and one sample, and the batching study cuts every sentence to two tokens."
    ),
}


@dataclass(frozen=True)
class Plan:
    studies: dict[str, Path]
    device: str | None
    scale: str
    corpus: Path | None
    sampling_corpus: Path | None
    trace: Path | None
    data: Path | None
    # The seconds that the whole command may take, and the parts to run of studies not run whole.
    budget: float | None = None
    parts: dict[str, list[str]] = field(default_factory=dict)

    @property
    def deadline(self) -> float:
        """When work stops. The rest is for ending processes and removing gigabytes of files."""
        if self.budget is None:
            return math.inf
        return STARTED + self.budget - min(1.5 + self.budget / 50, 10)


class Outcome(NamedTuple):
    run: Run
    remaining: list[Step]


def run(plan: Plan, out: Path) -> Outcome:
    """Save after every race. Raise `OutOfTime` if the budget ends before any study can start."""
    headers = {name: _header(path) for name, path in plan.studies.items()}
    earlier = None if plan.budget is None else progress.earlier_run(out, plan.scale)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        found = _start(plan, folder, not all(h.get("OWN_DATA") for h in headers.values()))
        peers = machine.peers(found.machine) + ([f"data in {plan.data}"] if plan.data else [])
        found = progress.continued(earlier, found, out) if earlier else found
        found.studies |= {name: header["__doc__"] for name, header in headers.items()}
        runner = _Runner(plan, found, out, folder, peers, progress.read(found))
        return Outcome(found, runner.take(_steps(plan, headers, found)))


@dataclass(frozen=True)
class _Runner:
    plan: Plan
    found: Run
    out: Path
    folder: Path
    peers: list[str]
    progress: dict[str, Progress]

    def take(self, steps: list[Step]) -> list[Step]:
        """Take the steps that are due, and return those that are still unfinished."""
        budget, own = self.plan.budget, _own(self.plan)
        due = [s for s in steps if self._of(s).is_due(self.peers, s.study not in own)]
        due.sort(key=lambda step: self._of(step).setback(budget or 0))
        try:
            self._in_turn(self._in_turn(due, insist=False), insist=True)
        except OutOfTime:
            pass
        finally:
            self._save()
        return [step for step in due if self._of(step).state == progress.UNFINISHED]

    def _of(self, step: Step) -> Progress:
        return self.progress.get(step.name, Progress())

    def _save(self) -> None:
        if self.plan.budget is not None:
            progress.write(self.found, self.progress)
        if self.found.results or self.found.settings.get("progress"):
            results.save(self.found, self.out)

    def _in_turn(self, steps: list[Step], insist: bool) -> list[Step]:
        """Return the steps that put themselves off, because they expected to overrun."""
        postponed: list[Step] = []
        while steps:
            _, shared = next(groupby(steps, lambda step: (step.group, step.device)))
            journal = self._work([*shared], insist)
            steps, postponed = steps[journal.ended :], postponed + journal.postponed
        return postponed

    def _work(self, steps: list[Step], insist: bool) -> Journal:
        """Run one process and enter what it measured, even if the run is interrupted."""
        plan, log = self.plan, self.folder / "log.jsonl"
        if time.monotonic() >= plan.deadline:
            raise OutOfTime
        log.write_text("")
        journal = Journal(
            log, steps, self.found, self.progress, plan.budget, self.peers, self._save
        )
        job = json.dumps(self._job(steps, insist) | {"log": log}, default=str)
        try:
            with children.started(steps[0].device, self.folder, "benchmarks.worker", job) as child:
                status, error = child.wait(plan.deadline, journal.follow), child.last_error
        except OutOfTime:
            journal.follow()
            journal.cut_off()
            raise
        finally:
            journal.follow()
        if status == -signal.SIGKILL:
            reason = "the process was killed, which is how the system reclaims memory"
            journal.died(OUT_OF_MEMORY, reason)
        elif status or not journal.ended or journal.is_in_a_step:
            journal.died(FAILED, f"the process ended with status {status}: {error}")
        self._save()
        return journal

    def _job(self, steps: list[Step], insist: bool) -> dict[str, Any]:
        plan, first, earlier = self.plan, steps[0], self.folder / "earlier.json"
        compiled: object = None
        if plan.budget is not None:  # each process compiles for the later ones
            results.save(self.found, earlier)
            compiled = os.environ.get("JAX_COMPILATION_CACHE_DIR")
            compiled = compiled or self.folder / f"compiled-{first.device}"
        elif first.processes > 1:  # the first compiles for the rest
            compiled = self.folder / f"compiled-{first.study}-{first.device}"

        def task(step: Step) -> dict[str, Any]:
            budget = {"deadline": plan.deadline, "earlier": earlier, "needs": self._of(step).needs}
            budget |= {"outline": step.outline, "insist": insist}
            where = {"path": plan.studies[step.study], "part": step.part}
            return where | {"budget": None if plan.budget is None else budget}

        return {
            "steps": [task(step) for step in steps],
            "compiled": compiled,
            **{name: getattr(first, name) for name in ("device", "process", "processes")},
            **{"scale": plan.scale, "folder": self.folder, "trace": plan.trace, "data": plan.data},
        }


def _own(plan: Plan) -> set[str]:
    """The studies that are the user's own."""
    known = {name: path.resolve() for name, path in studies.built_in().items()}
    return {name for name, path in plan.studies.items() if known.get(name) != path}


def _steps(plan: Plan, headers: dict[str, dict[str, Any]], found: Run) -> list[Step]:
    """A device that is missing gets no steps, and is recorded as not measured."""
    present, own = [*found.machine["devices"]], _own(plan)
    wanted = [plan.device] if plan.device else present
    if found.machine.get("tuning") == "gpu" and present == ["cpu"] and plan.device != "tpu":
        wanted = [REHEARSAL]
    missing = [device for device in wanted if device not in (*present, "cpu", REHEARSAL)]
    found.add(_absent(study, device) for device in missing for study in headers)
    described = {
        name: schedule.Study(
            built_in=name not in own,
            headline=bool(header.get("HEADLINE")),
            beside_cpu=bool(header.get("BESIDE_CPU")),
            parts=tuple(plan.parts.get(name, ())),
        )
        for name, header in headers.items()
    }
    if plan.budget is None:
        steps = schedule.in_turn(described, wanted, repeat=plan.scale == "full")
        return [step for step in steps if step.device not in missing]
    return [] if missing else schedule.by_importance(described, wanted)


def _header(path: Path) -> dict[str, Any]:
    """A study's docstring and flags, read without running it."""
    try:
        module = ast.parse(path.read_bytes(), path.name)
    except (SyntaxError, ValueError) as error:
        raise jaxlm.InputError(f"The study {path} is not Python ({error}); fix it.") from None
    if not any(isinstance(node, ast.FunctionDef) and node.name == "run" for node in module.body):
        raise jaxlm.InputError(f"The study {path} defines no function run(bench); add one.")
    flags = {
        ast.unparse(node.targets[0]): node.value.value
        for node in module.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    }
    return flags | {"__doc__": ast.get_docstring(module) or ""}


def _start(plan: Plan, folder: Path, reads_corpus: bool) -> Run:
    """Describe the machine, and meanwhile prepare the corpora."""
    with children.started(plan.device, folder, "benchmarks.machine") as child:
        corpora = _corpora(plan, folder) if reads_corpus else {}
        status = child.wait(plan.deadline)
        described = {} if status else json.loads(child.last_output)
        if not described.get("devices"):
            reason = child.last_error if status else "it finds no device"
            raise jaxlm.InputError(
                f"JAX cannot start ({reason}); check XLA_FLAGS and JAX_PLATFORMS."
            )
    described["tuning"] = os.environ.get("JAXLM_TUNING") or None  # which a CPU's child lacks
    settings = {"scale": plan.scale, "seed": SEED, "date": str(date.today())}
    if plan.scale in _REDUCED:
        settings["sizes"] = _REDUCED[plan.scale]
    return Run(described, corpora, settings)


def _corpora(plan: Plan, folder: Path) -> dict[str, Any]:
    job = json.dumps([folder, plan.scale, plan.corpus, plan.sampling_corpus], default=str)
    with children.started("cpu", folder, "benchmarks.preparation", job) as child:
        if child.wait(plan.deadline):
            raise jaxlm.InputError(
                f"Cannot prepare the corpus ({child.last_error or 'the process was killed'}); "
                "check the file, the free memory and the space for temporary files."
            )
        corpora = json.loads(child.last_output)
    if "error" in corpora:
        raise jaxlm.InputError(corpora["error"])
    return corpora


def _absent(study: str, device: str) -> Measurement:
    reason = f"JAX finds no {device.upper()}; install JAX for it, or pass another --device"
    print(f"{study} on {device}: not measured. {reason}.", file=sys.stderr)
    return Measurement(study, "the study", "", device, NOT_MEASURED, reason)
