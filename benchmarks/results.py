"""What a run records, its file, and its table."""

import json
import math
import os
import platform
import subprocess
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import jaxlm

FORMAT_VERSION = 1


@dataclass
class Measurement:
    """One system's costs for one piece of work. Without samples, it was not measured."""

    work: str
    system: str
    unit: str
    samples: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    file_bytes: int | None = None


def check_same(what: str, ours: float, theirs: float) -> None:
    if not math.isclose(ours, theirs, rel_tol=1e-4):
        raise jaxlm.InputError(
            f"jaxlm gives {ours} for {what} and its peer {theirs}, so their times do not compare. "
            "Use a corpus without blank lines that ends with a newline."
        )


def record(found: list[Measurement], corpus: dict[str, Any], device: str) -> dict[str, Any]:
    import jax

    installed = {package.name: package.version for package in metadata.distributions()}
    machine = {
        "device": jax.devices(device)[0].device_kind,
        "processor": _processor(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        **{name: installed.get(name) for name in ("jaxlm", "jax", "numpy", "pyarrow", "torch")},
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "commit": _commit(),
    }
    measurements = [asdict(measurement) for measurement in found]
    return {
        "version": FORMAT_VERSION,
        "machine": machine,
        "corpus": corpus,
        "results": measurements,
    }


def check_output(path: Path, corpus: Path | None) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise jaxlm.InputError(f"Cannot write {path}; name a file in a writable folder.")
    if corpus and corpus.resolve() == path.resolve():
        raise jaxlm.InputError(f"Writing {path} would overwrite the corpus; choose another name.")


def save(run: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(run, indent=1) + "\n")


def load(path: Path) -> dict[str, Any]:
    try:
        run = json.loads(path.read_bytes())
        newer = run["version"] > FORMAT_VERSION
        if not newer:
            table(run)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise jaxlm.InputError(
            f"Cannot read {path} ({error}); give a file that `run` wrote."
        ) from None
    if newer:
        raise jaxlm.InputError(f"{path} comes from a newer jaxlm; upgrade to read it.")
    return run


def table(run: dict[str, Any]) -> str:
    """Medians and ranges, in Markdown. The ratio is a system's cost over jaxlm's."""
    found = [Measurement(**result) for result in run["results"]]
    ours = {m.work: median(m.samples) for m in found if m.system == "jaxlm"}
    rows = [["Work", "System", "Median", "Range", "Ratio", "Peak memory", "File"], ["---"] * 7]
    for m in found:
        cells = ["not measured", "", ""]
        if m.samples:
            middle = median(m.samples)
            spread = f"{min(m.samples):.4g} to {max(m.samples):.4g}"
            cells = [f"{middle:.4g} {m.unit}", spread, f"{middle / ours[m.work]:.2f}"]
        sizes = [f"{size / 1e6:,.0f} MB" if size else "" for size in (m.peak_bytes, m.file_bytes)]
        rows.append([m.work, m.system, *cells, *sizes])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def _commit() -> str | None:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None
