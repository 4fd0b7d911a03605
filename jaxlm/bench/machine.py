"""Describe the machine and the software that a run measures."""

import contextlib
import os
import platform
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxlm.bench.corpus import SEED
from jaxlm.bench.results import Run
from jaxlm.runtime.threads import cores

PLATFORMS = "cpu", "gpu", "tpu"
_PACKAGES = "jaxlm", "jax", "jaxlib", "flax", "optax", "numpy", "pyarrow"


def describe() -> dict[str, Any]:
    """Return the `machine` of a result file. This starts JAX on every device."""
    devices = {}
    for name in PLATFORMS:
        with contextlib.suppress(RuntimeError, AssertionError):
            devices[name] = jax.local_devices(backend=name)[0].device_kind
    return {
        "devices": devices,
        "processor": _processor(),
        "cores": cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{name: version(name) for name in _PACKAGES},
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "thread_limits": {k: v for k, v in os.environ.items() if k.endswith("_NUM_THREADS")},
        "matmul_precision": jax.config.jax_default_matmul_precision or "default",
        "optimised": not jax.config.read("jax_disable_most_optimizations"),
        "compilation_cache": jax.config.jax_compilation_cache_dir is not None
        and jax.config.jax_enable_compilation_cache,
        "tuning": os.environ.get("JAXLM_TUNING") or None,
    }


def new_run(study: str, about: str) -> Run:
    """Return an empty run of this machine."""
    settings = {"scale": "full", "seed": SEED, "date": str(date.today())}
    return Run(describe(), {}, settings, {study: about})


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()
