"""Measure the host's memory, and refuse work that cannot fit.

Linux would grant a large allocation and later kill the process without a message.
"""

import contextlib
import ctypes
import re
import sys
from functools import cache
from pathlib import Path

import psutil

from jaxlm.errors import InputError

_CGROUPS = Path("/sys/fs/cgroup")
_STATUS = Path("/proc/self/status")
_MEMBERSHIP = Path("/proc/self/cgroup")


def require(size: int, work: str, remedy: str, available: int | None = None) -> None:
    """Raise an error unless `size` bytes are `available`, by default in the host's memory."""
    available = free() if available is None else available
    if size > available:
        raise InputError(
            f"Out of memory: {work} needs about {size / 1e9:,.1f} GB, and "
            f"{available / 1e9:,.1f} GB are free. {remedy}"
        )


def release() -> None:
    """Return freed memory to the system. glibc may otherwise keep as much again as is in use."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def peak_on_host() -> int:
    # On Linux `getrusage` counts the parent's peak too, so it is used only where the kernel keeps
    # no high-water mark, as under gVisor.
    if _STATUS.exists() and (peak := re.search(rb"^VmHWM:\s*(\d+)", _STATUS.read_bytes(), re.M)):
        return 1024 * int(peak[1])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def free() -> int:
    """Return the bytes that this process may still take, within all the limits on it."""
    process = psutil.Process()
    used = process.memory_info()
    limits = [psutil.virtual_memory().available]
    membership = _MEMBERSHIP.read_text() if _MEMBERSHIP.exists() else ""
    for path in _limit_files(_CGROUPS, membership):
        with contextlib.suppress(OSError, ValueError):  # The file is absent, or says "max".
            limits.append(int(path.read_text()) - used.rss)
    if hasattr(process, "rlimit") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(cap - used.vms)
    return max(min(limits), 0)


@cache  # Building the paths would take much of the time of a small call to `sample`.
def _limit_files(root: Path, membership: str) -> list[Path]:
    """List the memory limits of our cgroups and their parents, which containers and jobs set."""
    files = []
    for line in membership.splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            if controllers == "":
                files.append(root / folder / "memory.max")
            elif controllers == "memory":
                files.append(root / "memory" / folder / "memory.limit_in_bytes")
    return files
