"""Follow a worker's log, and enter each race in the results as soon as it is complete."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.progress import DONE, LACKING, PREPARATION, UNFINISHED, Progress
from benchmarks.schedule import Step
from jaxlm.bench import results
from jaxlm.bench.results import FAILED, NOT_MEASURED, OK, Measurement, Run


@dataclass
class _Attempt:
    """One step in one process."""

    step: Step
    progress: Progress
    start: float
    # The race that is running or else `PREPARATION`, when it began, and what it has recorded.
    since: float
    race: str = PREPARATION
    pending: list[Measurement] = field(default_factory=list)
    # The statuses of its measurements, and the names of the worker's other events.
    seen: set[str] = field(default_factory=set)
    gained: bool = False


@dataclass
class Journal:
    """The log of one process that was given `steps`. Without a budget, samples are pooled.

    With a budget a race replaces its earlier self whole, so no ratio spans two machines.
    """

    log: Path
    steps: list[Step]
    run: Run
    progress: dict[str, Progress]
    budget: float | None
    peers: list[str]
    save: Callable[[], object]
    # How many of the steps have ended, and those that expected to overrun and did not start.
    ended: int = 0
    postponed: list[Step] = field(default_factory=list)
    _lines: int = 0
    _size: int = 0
    _attempt: _Attempt | None = None

    @property
    def is_in_a_step(self) -> bool:
        return self._attempt is not None

    def follow(self) -> None:
        if (size := self.log.stat().st_size) == self._size:
            return
        changed = False
        for line in self.log.read_text().split("\n")[self._lines : -1]:  # the last may be partial
            changed |= self._enter(**json.loads(line))
            self._lines += 1
        self._size = size
        if changed:
            self.save()

    def cut_off(self) -> None:
        """The budget has ended the process. That is no failure, but a lower bound on the time."""
        if attempt := self._attempt:
            now, needs = time.monotonic(), attempt.progress.needs
            needs[attempt.race] = max(round(now - attempt.since, 1), needs.get(attempt.race, 0))
            attempt.seen.add("cut off")
            self._end(attempt, now)

    def died(self, status: str, reason: str) -> None:
        if self.ended < len(self.steps):
            attempt = self._attempt or self._begin(time.monotonic())
            step = attempt.step
            work = step.part or "the study"
            self._commit(attempt, [Measurement(step.study, work, "", step.device, status, reason)])
            self._end(attempt, time.monotonic())

    def _enter(self, event: str, at: float, value: Any) -> bool:
        """Return whether there is something new to save."""
        attempt = self._attempt or self._begin(at)
        if event == "race":
            attempt.race, attempt.since = value, at
            return False
        if event == "result":
            attempt.pending.append(_parsed(value, attempt.step))
            if attempt.race != PREPARATION:
                return False
        if event in ("result", "raced"):
            self._commit(attempt, attempt.pending)
            if event == "raced":
                attempt.progress.needs.pop(attempt.race, None)
            attempt.race, attempt.since, attempt.pending = PREPARATION, at, []
        elif event == "end":
            self._end(attempt, at)
        else:
            attempt.seen.add(event)
            return False
        return True

    def _begin(self, at: float) -> _Attempt:
        step = self.steps[self.ended]
        progress = self.progress.setdefault(step.name, Progress())
        if self.budget is not None:
            stale = {(step.study, work, None, "", step.device) for work in progress.failures}
            self.run.results = [m for m in self.run.results if m.key not in stale]
            progress.state, progress.failures = UNFINISHED, []
        self._attempt = _Attempt(step, progress, at, at)
        return self._attempt

    def _commit(self, attempt: _Attempt, found: list[Measurement]) -> None:
        attempt.seen |= {m.status for m in found}
        known = {m.key for m in self.run.results if m.status == OK}
        attempt.gained |= any(m.status == OK and m.key not in known for m in found)
        if self.budget is not None:
            if any(m.baseline for m in found):
                races = {(m.study, m.race, m.device) for m in found}
                kept = [m for m in self.run.results if (m.study, m.race, m.device) not in races]
            else:
                attempt.progress.failures += [m.work for m in found if m.status != OK]
                kept = [m for m in self.run.results if m.key not in {new.key for new in found}]
            self.run.results = kept
        self.run.add(found)

    def _end(self, attempt: _Attempt, at: float) -> None:
        step, progress = attempt.step, attempt.progress
        obstacles = attempt.seen & {*results.FAILURES, "cut off", "postponed", "skipped"}
        progress.peers = self.peers
        if not obstacles:
            progress.state = LACKING if NOT_MEASURED in attempt.seen else DONE
            progress.needs = {}
        if "postponed" in obstacles:
            self.postponed.append(step)
        else:
            progress.stalls = 0 if attempt.gained or not obstacles else progress.stalls + 1
            progress.budget = self.budget or 0
        turn = f", process {step.process + 1} of {step.processes}" if step.processes > 1 else ""
        outcome = ", ".join([f"{at - attempt.start:.0f} s", *sorted(obstacles)])
        print(f"{step.name}{turn}: {outcome}", file=sys.stderr, flush=True)
        self.ended, self._attempt = self.ended + 1, None


def _parsed(record: dict[str, Any], step: Step) -> Measurement:
    try:
        return results.parse_measurement(record)
    except (ValueError, TypeError) as error:
        return Measurement(step.study, str(record["work"]), "", step.device, FAILED, str(error))
