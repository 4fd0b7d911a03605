"""Set up the process for a command: JAX's device and compilation cache, and the job, if any.

All of jaxlm's changes to JAX's process-wide settings are made here, and none by the library.
"""

import contextlib
import glob
import os
import re
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from jaxlm.cli.options import Cluster, flags
from jaxlm.errors import InputError, check_integer
from jaxlm.io import outputs

# The limits of the compilation cache. Every command lists the folder, so each entry costs time.
CACHE_BYTES, CACHE_ENTRIES = 500_000_000, 4000
# The entries are JAX's programs, and the measurements of XLA's autotuner on a GPU.
_ENTRY_PATTERNS = "*-cache", "xla_gpu_per_fusion_autotune_cache_dir/*.textproto"
_UNREADABLE = r"Error reading persistent compilation cache entry for '([^'/]+)'"

# The `job.Watcher` of the job that this process has joined.
_watcher: Any = None
_aborting = threading.Lock()


def start_jax(name: str, cache: bool = True) -> str:
    """Make the named device JAX's default, and return its description."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    from jaxlm.runtime import devices

    if name == "cpu":
        jax.config.update("jax_platforms", "cpu")  # This leaves a GPU's memory to others.
    if cache:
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


def start_cluster(name: str, cluster: Cluster) -> tuple[str, Any]:
    """Join the job if there is one, and start JAX.

    Returns a description of the devices, and their mesh, which is `None` for one device.
    """
    if not (given := flags(cluster)):
        return start_jax(name), None
    wanted = "all" if cluster.devices is None else cluster.devices
    if wanted != "all" and not (wanted.isdecimal() and len(wanted) < 10 and int(wanted)):
        raise InputError(f"--devices is {wanted!r}; give a whole number from 1, or all.")
    if ":" in name and (wanted != "1" or len(given) > 1):
        raise InputError(
            f"--device {name} is one device, and {next(iter(given))} asks for several. "
            f"Give --device {name.partition(':')[0]}; CUDA_VISIBLE_DEVICES chooses among GPUs."
        )
    from jaxlm.runtime import job
    from jaxlm.runtime.cluster import process_count

    join_job(name, cluster)
    description = start_jax(name)
    if process_count() > 1 and description == "cpu":
        _hide_native_output()
    mesh = job.make_mesh(None if wanted == "all" else int(wanted))
    if mesh is not None:
        description = f"{mesh.size} x {re.sub(':[0-9]+', '', description, count=1)}"
    if process_count() > 1:
        description += f" in {process_count()} processes"
    return description, mesh


def join_job(device: str, cluster: Cluster) -> None:
    """Join the job that the flags, Slurm or a TPU pod describe, and start to watch it."""
    global _watcher
    import jax

    from jaxlm.runtime import job

    arguments = job.find(device, cluster.coordinator, cluster.processes, cluster.process_id)
    if arguments is None or jax.distributed.is_initialized():
        return
    heartbeat, patience = _seconds("JAXLM_TIMEOUT", 20), _seconds("JAXLM_START_TIMEOUT", 300)
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    # JAX then reports a lost process and does not abort, so the watcher can end this one cleanly.
    jax.config.update("jax_enable_recoverability", True)
    if jax.config.values["jax_logging_level"] in (None, "NOTSET"):
        jax.config.update("jax_logging_level", "ERROR")  # XLA would warn about that setting.
    try:
        job.join(arguments, heartbeat, patience)
    except TimeoutError:
        _abort(
            1,
            f"The processes did not all meet within {patience} seconds. Start each with the same "
            "--coordinator and --processes and its own --process-id, or raise JAXLM_START_TIMEOUT.",
        )
    _watcher = job.Watcher(heartbeat, outputs.abandon, _abort)
    _watcher.start()


@contextlib.contextmanager
def ending_together() -> Iterator[None]:
    """Wrap a command so that, if it joins a job, all the processes end with the same status."""
    try:
        try:
            yield
        except SystemExit as stop:
            if stop.code:
                raise
        if _watcher:  # A signal that arrives during this wait is a failure too.
            _watcher.finish(0)
    except BaseException as error:
        if _watcher and _watcher.is_alive():
            if isinstance(error, Exception):
                _watcher.await_cause(error)
            _watcher.finish(*_status_and_cause(error))
        raise


def _status_and_cause(error: BaseException) -> tuple[int, str]:
    """Return this process's exit status, and the cause that the other processes should print."""
    if isinstance(error, KeyboardInterrupt):
        error = SystemExit(128 + signal.SIGINT)
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
        return 1, f"it raised {type(error).__name__}. See its output."
    status = error.code if isinstance(error.code, int) else 1
    if status > 128:
        return status, f"a signal stopped it ({signal.strsignal(status - 128)}). Start all again."
    return status, str(error.__cause__ or f"it ended with the status {status}. See its output.")


def _abort(status: int, message: str) -> NoReturn:
    """End the process at once, whatever its other threads are waiting for."""
    _aborting.acquire()  # The lock is never released, so only one thread prints its message.
    if message:
        with contextlib.suppress(OSError):
            print(f"error: {message}", file=sys.stderr, flush=True)
    outputs.abandon()
    os._exit(status)


def _seconds(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    check_integer(variable, int(text) if text.isdecimal() else text, 2, 10**6)
    return int(text)


def _hide_native_output() -> None:
    """Keep Gloo, which connects CPUs, from announcing its connections among the results."""
    sys.stdout.flush()
    if sys.stdout is sys.__stdout__:
        sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _start_cache() -> None:
    """Cache compiled programs in jaxlm's own folder, unless the user has chosen another."""
    import jax

    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A full disk or another process can damage an entry. JAX then compiles the program again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    with contextlib.suppress(OSError, RuntimeError):  # A read-only home folder only costs time.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxlm"
        if jax.config.jax_compilation_cache_dir not in (None, str(folder)):
            return
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            warnings.filterwarnings("always", _UNREADABLE)
            warnings.showwarning = partial(discard_or_show, folder, warnings.showwarning)
            trim_cache(folder)


def trim_cache(folder: Path) -> None:
    """Remove the least recently used entries until the rest are within both limits.

    JAX's own limit reads the whole folder on every write, under a lock that all readers wait for.
    No lock is needed here, because an entry that vanishes only costs another process a compilation.
    """
    entries = []
    for pattern in _ENTRY_PATTERNS:
        for path in folder.glob(pattern):
            with contextlib.suppress(OSError):
                status = path.stat()
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total = 0
    for number, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        if total > CACHE_BYTES or number > CACHE_ENTRIES:
            with contextlib.suppress(OSError):
                path.unlink()


def discard_or_show(
    folder: Path, show: Callable[..., None], message: Warning | str, *details: Any
) -> None:
    """Remove the cache entry that a warning calls unreadable, and show any other warning.

    JAX warns before it compiles the program, and then writes the entry again only if it is absent.
    The warning names the program but not its shapes, so all the program's entries are removed.
    """
    if unreadable := re.match(_UNREADABLE, str(message)):
        for path in folder.glob(f"{glob.escape(unreadable[1])}-*-cache"):
            with contextlib.suppress(OSError):
                path.unlink()
    else:
        show(message, *details)
