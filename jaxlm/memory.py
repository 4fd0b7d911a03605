"""Refuse work that cannot fit. Linux would grant the memory, then kill us without a word."""

from pathlib import Path

import psutil

from jaxlm.errors import InputError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require(size: int, work: str, remedy: str, free: int | None = None) -> None:
    """Raise unless `size` bytes fit in `free`, by default the host's free memory."""
    free = _free_on_host() if free is None else free
    if size > free:
        raise InputError(
            f"Out of memory: {work} needs about {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB "
            f"are free. {remedy}"
        )


def _free_on_host() -> int:
    process = psutil.Process()
    used = process.memory_info()
    room = [psutil.virtual_memory().available]
    for path in map(Path, _CGROUP_LIMITS):
        if path.exists() and (limit := path.read_text().strip()).isdecimal():
            room.append(int(limit) - used.rss)
    if hasattr(process, "rlimit") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        room.append(cap - used.vms)
    return max(min(room), 0)
