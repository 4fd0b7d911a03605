"""Start JAX for a command: the devices, their memory, and the compilation cache."""

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from jaxlm.cli import job
from jaxlm.cli.options import Cluster, flags
from jaxlm.errors import InputError

_UNREADABLE = r"Error reading persistent compilation cache entry for '([^'/]+)'"


def check_shared(*paths: str) -> None:
    """Of input that every process reads whole."""
    from jaxlm.runtime.cluster import process_count

    if "-" in paths and process_count() > 1:
        raise InputError("Many processes cannot share standard input; give each the same file.")


def start_cluster(name: str, cluster: Cluster) -> tuple[str, Any]:
    """`start_jax`, after joining the job if there is one. Also the mesh, unless of one device."""
    if not flags(cluster):
        return start_jax(name), None
    wanted = cluster.devices if cluster.devices is not None else "all"
    if wanted != "all" and not (wanted.isdecimal() and len(wanted) < 10 and int(wanted)):
        raise InputError(f"--devices is {wanted!r}; give a whole number from 1, or all.")
    if ":" in name and (wanted != "1" or len(flags(cluster)) > 1):
        raise InputError(
            f"--device {name} is one device, and {next(iter(flags(cluster)))} asks for several. "
            f"Give --device {name.partition(':')[0]}; CUDA_VISIBLE_DEVICES chooses among GPUs."
        )
    job.join(name, cluster)
    description = start_jax(name)
    from jax.sharding import Mesh

    from jaxlm.runtime import meshes
    from jaxlm.runtime.cluster import process_count

    if process_count() > 1 and description == "cpu":
        _hide_native_output()
    if len(chosen := _choose(wanted)) == 1:
        return description, None
    description = f"{len(chosen)} x {re.sub(':[0-9]+', '', description, count=1)}"
    mesh = Mesh(chosen, (meshes.AXIS,))
    if process_count() > 1:
        description += f" in {process_count()} processes"
        _connect(mesh)
    return description, mesh


def start_jax(name: str) -> str:
    """Make the named device the default, and describe it."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    from jaxlm.runtime import devices

    if name == "cpu":
        jax.config.update("jax_platforms", "cpu")  # leave a GPU's memory to others
    _start_cache()

    device = devices.find(name)
    if name == "auto" and device.platform == "cpu" and devices.has_nvidia_gpu():
        warnings.warn(
            "This machine has an NVIDIA GPU that JAX is not using. Pass --device cpu to hide this "
            f"warning, or run: {devices.INSTALL['gpu']}.",
            stacklevel=2,
        )
    jax.config.update("jax_default_device", device)
    return devices.describe(device)


def _start_cache() -> None:
    """Cache compiled programs in jaxlm's own folder, unless the user has chosen one."""
    import jax

    from jaxlm.runtime import compilation_cache

    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A full disk or another process can spoil an entry. JAX then compiles the program again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    with contextlib.suppress(OSError, RuntimeError):  # a read-only home only costs time
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxlm"
        if jax.config.jax_compilation_cache_dir not in (None, str(folder)):
            return
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            warnings.filterwarnings("always", _UNREADABLE)
            warnings.showwarning = partial(_discard_or_show, folder, warnings.showwarning)
            compilation_cache.trim(folder)


def _discard_or_show(
    folder: Path, show: Callable[..., None], message: Warning | str, *details: Any
) -> None:
    """JAX warns of an unreadable entry before it compiles, and then writes the entry if absent."""
    from jaxlm.runtime import compilation_cache

    if unreadable := re.match(_UNREADABLE, str(message)):
        compilation_cache.discard(folder, unreadable[1])
    else:
        show(message, *details)


def _choose(wanted: str) -> list[Any]:
    """Devices of the current kind, taken evenly from the processes, and listed by process."""
    import jax

    from jaxlm.runtime import devices
    from jaxlm.runtime.cluster import process_count

    platform = devices.current().platform
    found = jax.devices(platform)
    count = len(found) if wanted == "all" else int(wanted)
    if count > len(found):
        simulate = f" JAX_NUM_CPU_DEVICES={count} simulates that many." * (platform == "cpu")
        raise InputError(
            f"--devices is {count}, and JAX has {len(found)} of the kind {platform}; ask for "
            f"fewer, or all.{simulate}"
        )
    owned = [[d for d in found if d.process_index == p] for p in range(process_count())]
    if count < len(owned) or not all(owned):
        raise InputError(
            f"--devices {wanted} leaves one of the {len(owned)} processes without a {platform} "
            "device; ask for more devices, or start fewer processes."
        )
    in_turns = [device for turn in zip_longest(*owned) for device in turn if device is not None]
    return sorted(in_turns[:count], key=lambda device: device.process_index)


def _connect(mesh: Any) -> None:
    """Now, while the processes are in step: CPUs allow only 30 seconds for their first meeting."""
    import jax
    import numpy as np

    from jaxlm.runtime import meshes
    from jaxlm.runtime.cluster import check_same

    zeros = np.zeros(mesh.size, np.int32)
    parts = jax.make_array_from_callback(zeros.shape, meshes.split(mesh), zeros.__getitem__)
    check_same("--devices", mesh.size)
    parts.sum().block_until_ready()


def _hide_native_output() -> None:
    """Gloo, which links CPUs, announces its connections on standard output, among the results."""
    sys.stdout.flush()
    if sys.stdout is sys.__stdout__:
        sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
