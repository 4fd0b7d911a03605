"""What compiling finds, and its file."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.compiling.hlo import Contents, Sort
from jaxlm import InputError
from jaxlm.io import outputs
from jaxlm.io.formats import starting_with

KIND = "jaxlm's programs: compiled, not measured"
REPORT = starting_with("a report of `compile`", rb'\s*\{\s*"kind":\s*"' + KIND.encode())


@dataclass
class Memory:
    """Bytes on one device. `results` leaves out those that overwrite donated arguments."""

    arguments: int
    results: int
    scratch: int
    # Where jaxlm plans memory: the plan's name, what it allows, and what the call needs together
    # with the arrays that the host code keeps alive.
    plan: str | None = None
    planned: int | None = None
    peak: int | None = None

    @property
    def total(self) -> int:
        return self.arguments + self.results + self.scratch


@dataclass
class Program:
    """One jitted function at one set of shapes, which a job calls `calls` times."""

    job: str
    name: str
    calls: int
    # The training steps in one call.
    steps: int | None
    contents: Contents
    memory: Memory

    @property
    def flops(self) -> int:
        """The FLOPs of the matrix products in one training step, or else in one call."""
        return self.contents.matmul_flops // (self.steps or 1)


@dataclass
class Report:
    target: str
    versions: dict[str, str]
    programs: list[Program]


def save(report: Report, path: Path) -> None:
    """Write one program a line, so that a change to a program is a short diff."""
    head = json.dumps({"kind": KIND, "target": report.target, "versions": report.versions})
    lines = ",\n".join(
        json.dumps(asdict(each) | {"matmul_flops_per_step": each.steps and each.flops})
        for each in report.programs
    )
    with outputs.replacing(path, REPORT) as scratch:
        scratch.write_text(f'{head[:-1]}, "programs": [\n{lines}\n]}}\n')


def load(path: Path) -> Report:
    try:
        record = json.loads(path.read_bytes())
        if record["kind"] != KIND:
            raise ValueError("it is of another kind")
        programs = []
        for each in record["programs"]:
            contents = Contents(**each["contents"])
            contents.sorts = [Sort(**sort) for sort in each["contents"]["sorts"]]
            head = each["job"], each["name"], each["calls"], each["steps"]
            programs.append(Program(*head, contents, Memory(**each["memory"])))
        return Report(record["target"], record["versions"], programs)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"Cannot read {path} ({error}); give a report of `compile`.") from None
