"""The few private names of JAX that jaxlm needs, because nothing public does their job.

Importing this module does not import JAX.
"""

import importlib
import sys
from operator import attrgetter
from types import ModuleType
from typing import Any


def imported_jax() -> ModuleType | None:
    """Return the `jax` module if it is ready for use, without importing it.

    An `import` statement would take seconds, or wait for another thread that is importing JAX. A
    process that has not imported JAX has neither started a backend nor joined a job.
    """
    jax = sys.modules.get("jax")
    return jax if getattr(jax, "distributed", None) else None


def has_backend() -> bool:
    """Return whether JAX has started a backend. Every public way to ask would start one."""
    return bool(imported_jax()) and _find("xla_bridge", "backends_are_initialized")()


def coordinator() -> Any:
    """Return the client of the job's key-value store, which Orbax reaches in the same way."""
    return _find("distributed", "global_state.client")


def place_in_job() -> tuple[int, int]:
    """Return `jax.process_index()` and `jax.process_count()`, without starting a backend."""
    index = _find("distributed", "global_state.process_id")
    return index, _find("distributed", "global_state.num_processes")


def is_cloud_tpu_vm() -> bool:
    """Return whether this is a Cloud TPU machine, without starting a backend."""
    return _find("cloud_tpu_init", "running_in_cloud_tpu_vm")


def _find(module: str, name: str) -> Any:
    try:
        return attrgetter(name)(importlib.import_module(f"jax._src.{module}"))
    except (ImportError, AttributeError) as error:
        version = importlib.import_module("jax").__version__
        raise ImportError(
            f"jaxlm needs jax._src.{module}.{name}, which JAX {version} does not have. Upgrade "
            "jaxlm, or install an earlier JAX."
        ) from error
