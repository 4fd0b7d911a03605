"""What a result file remembers, so that a run with a budget can continue from it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jaxlm
from benchmarks.machine import PEER_PACKAGES
from jaxlm.bench import results
from jaxlm.bench.results import OK, Run

UNFINISHED, DONE, LACKING = "unfinished", "done", "lacks a peer"
# In `needs`, the work between a step's races.
PREPARATION = ""

# Results in one file are compared with one another, so they must share these.
_MACHINE = "devices", "processor", "cores", "tuning"
_SOFTWARE = "jax", "jaxlib", "xla_flags", "thread_limits", "matmul_precision", "optimised"
# These may change between the commands that continue a file.
_VERSIONS = "commit", "jaxlm", "flax", "optax", "numpy", "pyarrow", *PEER_PACKAGES


@dataclass
class Progress:
    """How far one step has come."""

    state: str = UNFINISHED
    # The peers that were there when the step last ran.
    peers: list[str] = field(default_factory=list)
    # For each race that was cut off, the seconds that were too few.
    needs: dict[str, float] = field(default_factory=dict)
    # The work that failed outside any race, whose records the next attempt removes.
    failures: list[str] = field(default_factory=list)
    # How many attempts in a row measured nothing new, and the last one's budget.
    stalls: int = 0
    budget: float = 0

    def is_due(self, peers: list[str], built_in: bool) -> bool:
        """A built-in step that lacked a peer is due when one appears. Another may lack anything."""
        if self.state == LACKING:
            return not (built_in and set(peers) <= set(self.peers))
        return self.state != DONE

    def setback(self, budget: float) -> int:
        """A step that has stalled twice waits behind the others, unless the budget has grown."""
        return max(self.stalls - 1, 0) if budget <= self.budget else 0


def read(run: Run) -> dict[str, Progress]:
    return {name: Progress(**step) for name, step in run.settings.get("progress", {}).items()}


def write(run: Run, steps: dict[str, Progress]) -> None:
    run.settings["progress"] = {name: asdict(step) for name, step in steps.items()}


def earlier_run(path: Path, scale: str) -> Run | None:
    """The run to continue, if `path` holds one."""
    if not path.exists() or not path.stat().st_size:
        return None
    try:
        read(run := results.load(path))
    except (jaxlm.InputError, TypeError, AttributeError):
        raise jaxlm.InputError(
            f"{path} holds no results that this version can continue; choose another --out."
        ) from None
    if not run.settings.get("progress") and not any(m.status == OK for m in run.results):
        return None
    _check_same(path, "scale", run.settings.get("scale"), scale)
    return run


def continued(earlier: Run, now: Run, path: Path) -> Run:
    """Return the earlier run, if its conditions are those of the run that is starting."""
    if earlier.corpus and now.corpus:
        for name, old, new in (
            ("corpus", earlier.corpus, now.corpus),
            ("sampling corpus", earlier.corpus.get("sampling", {}), now.corpus["sampling"]),
        ):
            if old.get("md5") != new["md5"]:
                _check_same(path, name, _described(old), _described(new))
    for key in (*_MACHINE, *_SOFTWARE):
        _check_same(path, key, earlier.machine.get(key), now.machine.get(key))
    earlier.corpus = earlier.corpus or now.corpus
    for key in _VERSIONS:  # a file names every version that it has measured
        known = [*(earlier.machine.get(key) or "").split(", "), now.machine.get(key)]
        earlier.machine[key] = ", ".join(dict.fromkeys(filter(None, known))) or None
    return earlier


def _described(corpus: dict[str, Any]) -> str:
    return f"{corpus.get('name')} with the MD5 {corpus.get('md5')}"


def _check_same(path: Path, name: str, old: object, new: object) -> None:
    if old != new:
        raise jaxlm.InputError(
            f"Cannot continue {path}: its {name} is {old}, and this run's is {new}. Repeat its "
            "conditions, or choose another --out; `report` merges files."
        )
