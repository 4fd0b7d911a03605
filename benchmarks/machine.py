"""Describe the machine. This starts JAX on every device, so it runs as a process of its own."""

import contextlib
import json
import os
import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

PLATFORMS = ("cpu", "gpu", "tpu")
PEER_PACKAGES = "torch", "kenlm", "nltk", "pyctcdecode"
PACKAGES = "jaxlm", "jax", "jaxlib", "flax", "optax", "numpy", "pyarrow", *PEER_PACKAGES
KENLM_PROGRAMS = "lmplz", "build_binary", "kenlm_benchmark"


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe() -> dict[str, Any]:
    import jax

    devices = {}
    for name in PLATFORMS:
        with contextlib.suppress(RuntimeError, AssertionError):
            devices[name] = jax.devices(name)[0].device_kind
    return {
        "devices": devices,
        "processor": _processor(),
        "cores": cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{name: _version(name) for name in PACKAGES},
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "thread_limits": {k: v for k, v in os.environ.items() if k.endswith("_NUM_THREADS")},
        "matmul_precision": jax.config.jax_default_matmul_precision or "default",
        "optimised": not jax.config.read("jax_disable_most_optimizations"),
        "compilation_cache": jax.config.jax_compilation_cache_dir is not None,
        "commit": _commit(),
    }


def peers(machine: dict[str, Any]) -> list[str]:
    """The peers that a machine's description and `PATH` offer."""
    packages = [f"{name} {machine[name]}" for name in PEER_PACKAGES if machine.get(name)]
    return packages + [name for name in KENLM_PROGRAMS if shutil.which(name)]


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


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


if __name__ == "__main__":
    print(json.dumps(describe()))
