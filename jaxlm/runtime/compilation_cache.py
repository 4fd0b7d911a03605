"""Maintain a folder in which JAX caches compiled programs.

JAX never replaces an entry, even one that it cannot read. Its own size limit reads the whole
folder on every write, under a lock that all readers wait for. These functions take no lock,
because an entry that vanishes only costs another process a compilation.
"""

import contextlib
import glob
from pathlib import Path

MAX_BYTES = 500_000_000
# Every command lists the folder as it starts, which takes longer with each entry.
MAX_ENTRIES = 4000
# The entries are JAX's programs, and the measurements of XLA's autotuner on a GPU.
_ENTRIES = "*-cache", "xla_gpu_per_fusion_autotune_cache_dir/*.textproto"


def trim(folder: Path) -> None:
    """Remove the least recently used entries until the rest are within both limits."""
    entries = []
    for pattern in _ENTRIES:
        for path in folder.glob(pattern):
            with contextlib.suppress(OSError):
                status = path.stat()
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total = 0
    for number, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        if total > MAX_BYTES or number > MAX_ENTRIES:
            _remove(path)


def discard(folder: Path, program: str) -> None:
    """Remove a program's entries for all shapes. JAX does not say which one it could not read."""
    for path in folder.glob(f"{glob.escape(program)}-*-cache"):
        _remove(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
