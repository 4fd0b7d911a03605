"""Run steps on one device, and log each race as soon as it is complete."""

import json
import os
import runpy
import sys
import time
import warnings
from collections import defaultdict
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import jax

from benchmarks.bench import Bench
from benchmarks.budget import Budget
from benchmarks.progress import PREPARATION
from jaxlm.bench import results
from jaxlm.bench.results import FAILURES, REHEARSAL, Measurement


def main(
    steps: list[dict[str, Any]], log: str, device: str, compiled: str | None, **settings: Any
) -> None:
    """Stop after a step with a failure, which may have left the device unusable."""
    platform = "cpu" if device == REHEARSAL else device
    jax.config.update("jax_default_device", platform)
    warnings.filterwarnings("ignore", "Using the discounts|.* are unknown to the model")
    warnings.filterwarnings("ignore", ".* were truncated at the maximum length")
    if compiled:
        jax.config.update("jax_compilation_cache_dir", compiled)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    settings |= {name: Path(x) for name in ("folder", "trace", "data") if (x := settings[name])}
    settings |= {"device": platform, "rehearsal": device == REHEARSAL}
    statuses: set[str] = set()
    with open(log, "w", buffering=1) as file:

        def announce(event: str, value: Any = None) -> None:
            line = {"event": event, "at": time.monotonic(), "value": value}
            print(json.dumps(line, default=_plain), file=file)

        def record(result: Measurement) -> None:
            for process in result.processes if settings["process"] else ():
                process.first_run = process.compilation = None
            statuses.add(result.status)
            announce("result", asdict(result))

        for step in steps:
            announce("begin")
            study = Path(step["path"]).stem
            budget = step["budget"] and _budget(study, device, **step["budget"])
            bench = Bench(study, record=record, announce=announce, budget=budget, **settings)
            _run(bench, step["path"], step["part"])
            announce("end")
            if statuses.intersection(FAILURES):
                return


def _run(bench: Bench, path: str, part: str | None) -> None:
    if bench.budget and bench.budget.is_too_short_for(PREPARATION):
        bench.announce("skipped", None)
        return
    with bench.part(part or "the study"):
        module = _module(path)
        (module["PARTS"][part] if part else module["run"])(bench)


@cache
def _module(path: str) -> dict[str, Any]:
    return runpy.run_path(path)


def _budget(study: str, device: str, earlier: str, **settings: Any) -> Budget:
    races: dict[str, dict[str, Measurement]] = defaultdict(dict)
    for m in results.load(Path(earlier)).results:
        if (m.study, m.device) == (study, device):
            races[m.race][m.system] = m
    return Budget(earlier=dict(races), **settings)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


if __name__ == "__main__":
    main(**(job := json.loads(sys.argv[1])))
    if job["steps"][0]["budget"]:
        os._exit(0)  # JAX and PyTorch take seconds to shut down
