"""Start JAX for a command: the device, its memory, and the compilation cache."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any

from jaxlm.cli.options import Cluster


def start_cluster(name: str, cluster: Cluster) -> tuple[str, Any]:
    """`start_jax`, and the mesh if there are several devices."""
    description = start_jax(name)
    if cluster.devices is None:
        return description, None
    import jax

    from jaxlm import devices, meshes

    found = jax.devices(devices.current().platform)
    found = found if cluster.devices == "all" else found[: int(cluster.devices)]
    return description, jax.make_mesh((len(found),), (meshes.AXIS,), devices=found)


def start_jax(name: str) -> str:
    """Make the named device the default, and describe it."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    from jaxlm import devices

    if name == "cpu":
        jax.config.update("jax_platforms", "cpu")  # leave a GPU's memory to others
    if jax.config.jax_compilation_cache_dir is None:
        with contextlib.suppress(OSError, RuntimeError):  # a read-only home only costs time
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxlm"
            cache.mkdir(parents=True, exist_ok=True)
            if os.access(cache, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A full disk or another process can spoil an entry. JAX then compiles, which is all we need.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")

    device = devices.find(name)
    if name == "auto" and device.platform == "cpu" and devices.has_nvidia_gpu():
        warnings.warn(
            "This machine has an NVIDIA GPU that JAX is not using. Pass --device cpu to hide this "
            f"warning, or run: {devices.INSTALL['gpu']}.",
            stacklevel=2,
        )
    jax.config.update("jax_default_device", device)
    return devices.describe(device)
