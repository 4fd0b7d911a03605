"""What a run records, and its file."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from jaxlm.errors import InputError, check_interval
from jaxlm.io import outputs
from jaxlm.io.formats import starting_with

FORMAT_VERSION = 2
_RESULTS = starting_with("a file of results", rb'\s*\{\s*"version":\s*\d+,\s*"machine":')

OK, NOT_MEASURED, FAILED, OUT_OF_MEMORY = "ok", "not measured", "failed", "out of memory"
FAILURES = FAILED, OUT_OF_MEMORY
# The device that is recorded when a CPU runs an accelerator's code paths.
REHEARSAL = "rehearsal"


@dataclass(frozen=True)
class Cost:
    """The least work that one call does.

    Attributes:
        flops: The floating-point operations. A multiplication and an addition are two.
        bytes: The bytes that the call must read and write.
        product_flops: The part of `flops` that is in matrix products.
        dtype: The dtype of most of the arithmetic.
        lookups: The number of separate reads from tables, at computed positions.
    """

    flops: float
    bytes: float
    product_flops: float = 0
    dtype: str = "float32"
    lookups: float = 0

    def __post_init__(self) -> None:
        for name in "flops", "bytes", "product_flops", "lookups":
            check_interval(f"`{name}`", getattr(self, name), 0, math.inf, "[)")


@dataclass(frozen=True)
class Roofline:
    """The cost of one call, beside the machine's limits as measured in the same race.

    Attributes:
        cost: The work of one call.
        dispatch_seconds: The time of a call that does nothing.
        bytes_per_second: The memory bandwidth, on as much data as the call moves.
        flops_per_second: The rate of a large matrix product in the cost's dtype.
        lookups_per_second: The rate of reads from a table in the cache, if the call makes any.
    """

    cost: Cost
    dispatch_seconds: float
    bytes_per_second: float
    flops_per_second: float
    lookups_per_second: float | None = None

    @property
    def floors(self) -> dict[str, float]:
        """The fewest seconds that each limit allows for a call."""
        lookups = self.cost.lookups / (self.lookups_per_second or math.inf)
        return {
            "dispatch": self.dispatch_seconds,
            "memory": max(self.cost.bytes / self.bytes_per_second, lookups),
            "arithmetic": self.cost.flops / self.flops_per_second,
        }

    @property
    def limit(self) -> str:
        """The limit that binds: `dispatch`, `memory` or `arithmetic`."""
        return max(self.floors, key=self.floors.__getitem__)


@dataclass
class Process:
    """What one process measured of a variant, in seconds and bytes.

    Attributes:
        samples: The time of one run in each round, including the wait for its result.
        first_run: The time of the first run, which is not a sample.
        compilation: The part of the first run that JAX spent on tracing and compiling.
        to_device: The time to put the inputs on the device.
        to_host: The time to fetch the result.
        peak_bytes: The peak memory.
    """

    samples: list[float] = field(default_factory=list)
    first_run: float | None = None
    compilation: float | None = None
    to_device: float | None = None
    to_host: float | None = None
    peak_bytes: int | None = None


@dataclass
class Measurement:
    """The result of one variant in one race.

    Attributes:
        study: The group of races that it belongs to.
        work: The name of the work.
        system: The name of the variant.
        device: `"cpu"`, `"gpu"` or `"tpu"`.
        status: `"ok"`, `"failed"`, `"out of memory"` or `"not measured"`. Only the first has times.
        reason: The reason for any other status.
        baseline: The variant that it is compared with.
        axis: For a point of a curve, what is varied.
        size: The point's value on that axis.
        unit: What the items are.
        items: The number of items in a run.
        padded: The number of items including padding.
        calls: The number of calls in a run.
        floor: The fewest seconds for one item that the machine's limits allow.
        details: Further facts, such as shapes.
        processes: What each process that ran the variant measured.
    """

    study: str
    work: str
    system: str
    device: str
    status: str = OK
    reason: str = ""
    baseline: str | None = None
    axis: str | None = None
    size: int | None = None
    unit: str = "token"
    items: int = 1
    padded: int | None = None
    calls: int = 1
    floor: float | None = None
    details: dict[str, Any] = field(default_factory=dict)
    processes: list[Process] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, str, int | None, str, str]:
        """What tells it from the other results of a run."""
        return self.study, self.work, self.size, self.system, self.device

    @property
    def race(self) -> str:
        """The name of its race within the study."""
        return self.work if self.size is None else f"{self.work}, {self.axis}: {self.size}"

    @property
    def samples(self) -> list[float]:
        """The seconds of each timed run."""
        return [sample for process in self.processes for sample in process.samples]

    @property
    def seconds(self) -> float:
        """The median time of a run."""
        return median(self.samples)

    @property
    def rate(self) -> float:
        """The median number of items a second."""
        return self.items / self.seconds

    @property
    def rates(self) -> tuple[float, float]:
        """The rates of the slowest and of the fastest sample."""
        return self.items / max(self.samples), self.items / min(self.samples)

    @property
    def latency(self) -> float:
        """The median seconds of one call."""
        return self.seconds / self.calls

    @property
    def share(self) -> float | None:
        """The rate as a fraction of the highest that the machine's limits allow."""
        return self.floor and self.floor * self.rate

    @property
    def roofline(self) -> Roofline | None:
        """The cost of a call and the machine's limits, if the variant had a `cost`."""
        record = self.details.get("roofline")
        return record and Roofline(**record | {"cost": Cost(**record["cost"])})

    def typical(self, name: str) -> float | None:
        """Summarise a field of `Process`. This method runs on the host.

        Args:
            name: The field, such as `"compilation"`.

        Returns:
            Its median over the processes that measured it, or `None`.
        """
        values = [value for each in self.processes if (value := getattr(each, name)) is not None]
        return median(values) if values else None


@dataclass
class Run:
    """Measurements, and the conditions under which they were made.

    Attributes:
        machine: The hardware, and the versions and settings of the software.
        corpus: The name, size and checksum of the text, if one was read.
        settings: The scale, the seed and the date.
        studies: The description of each study.
        results: The measurements.
    """

    machine: dict[str, Any]
    corpus: dict[str, Any]
    settings: dict[str, Any]
    studies: dict[str, str] = field(default_factory=dict)
    results: list[Measurement] = field(default_factory=list)

    def add(self, found: Iterable[Measurement]) -> None:
        """Add measurements. This method runs on the host.

        Args:
            found: The new results. The samples of a repeated one are pooled with the earlier
                samples, and a failure stands beside them.
        """
        known = {(old.key, old.status): old for old in self.results}
        for new in found:
            if (old := known.setdefault((new.key, new.status), new)) is new:
                self.results.append(new)
            else:
                old.processes += new.processes


def parse_measurement(record: dict[str, Any]) -> Measurement:
    processes = [Process(**process) for process in record["processes"]]
    found = Measurement(**record)
    found.processes = processes
    amounts = [*found.samples, found.items, found.calls, found.size or 1, found.floor or 1]
    if found.status == OK and not (found.samples and all(0 < x < math.inf for x in amounts)):
        raise ValueError(f"{found.work!r} lacks positive samples and sizes")
    if not all(isinstance(name, str) for name in (*found.key[:2], *found.key[3:], found.unit)):
        raise ValueError("a name is not text")
    return found


def check_output(path: Path, inputs: Iterable[Path | None]) -> None:
    outputs.guard(path, _RESULTS, inputs)


def save(run: Run, path: Path) -> None:
    """One measurement a line. The earlier file stays until the new one is whole."""
    record = {"version": FORMAT_VERSION, **asdict(run)}
    lines = ",\n".join(map(json.dumps, record.pop("results")))
    with outputs.replacing(path, _RESULTS) as scratch:
        scratch.write_text(f'{json.dumps(record, indent=1)[:-2]},\n "results": [\n{lines}\n]}}\n')


def load(path: str | os.PathLike[str]) -> Run:
    """Read a result file. This function runs on the host.

    Args:
        path: A file that `export` or the benchmark suite wrote.

    Returns:
        The run.
    """
    try:
        record = json.loads(Path(path).read_bytes())
        if record["version"] <= FORMAT_VERSION:
            parts = (dict(record[name]) for name in ("machine", "corpus", "settings", "studies"))
            machine, corpus, settings, studies = parts
            found = [parse_measurement(result) for result in record["results"]]
            return Run(machine, corpus, settings, studies, found)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"Cannot read {path} ({error}); give the JSON file of a benchmark run."
        ) from None
    raise InputError(f"{path} comes from a newer jaxlm; upgrade to read it.")
