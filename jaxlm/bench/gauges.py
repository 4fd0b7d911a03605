"""What a stretch of work costs besides its time: compilation and memory."""

import contextlib
import ctypes
import gc
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxlm.bench.results import Process
from jaxlm.runtime import devices

_STATUS, _RESET = Path("/proc/self/status"), Path("/proc/self/clear_refs")
_THREADS = Path("/proc/self/task")
# The longest wait for other threads to come to rest. An accelerator's driver may spin for ever,
# and frees its buffers quickly.
_HOST_SECONDS, _DEVICE_SECONDS = 2, 0.05
_COMPILING = "/jax/core/compile/"


@contextlib.contextmanager
def compilation(process: Process) -> Iterator[None]:
    """Record the time that JAX spends tracing, lowering and compiling."""
    spans: list[tuple[float, float]] = []

    def listen(event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event.startswith(_COMPILING):
            spans.append((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)
    process.compilation = reached = 0.0
    for start, end in sorted(spans):  # traces nest
        process.compilation += max(end - max(start, reached), 0)
        reached = max(reached, end)


@contextlib.contextmanager
def host_memory(process: Process) -> Iterator[None]:
    """Record the most that the work adds to this process's resident memory, on Linux."""
    with _settled(_HOST_SECONDS):
        try:
            ctypes.CDLL(None).malloc_trim(0)  # or the work could reuse freed memory unseen
            _RESET.write_text("5")
            used, _ = _resident("VmRSS"), _resident("VmHWM")  # a sandbox may lack either field
        except (OSError, AttributeError, IndexError):
            yield
            return
        yield
    if process.peak_bytes is None:  # which another process's own figure would have set
        process.peak_bytes = max(_resident("VmHWM") - used, 0)


@contextlib.contextmanager
def device_memory(process: Process, platform: str) -> Iterator[None]:
    """Record the work's peak on an accelerator, which is known only if it exceeds earlier ones."""
    device = devices.current()
    with contextlib.nullcontext() if platform == "cpu" else _settled(_DEVICE_SECONDS):
        before = device.memory_stats() or {}
        yield
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use", 0)
    if peak > before.get("peak_bytes_in_use", peak):
        process.peak_bytes = peak - before["bytes_in_use"]


@contextlib.contextmanager
def _settled(seconds: float) -> Iterator[None]:
    """Keep what earlier work has left from being freed in the block, where it would hide as much
    of the block's own memory.

    XLA's threads drop a computation's buffers only after they have reported its result as ready.
    JAX releases the NumPy arrays that it borrowed at the next garbage collection. Reference cycles
    are frozen, which is far quicker than collecting them.
    """
    _wait_for_other_threads(seconds)
    gc.collect(0)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _wait_for_other_threads(seconds: float) -> None:
    """Wait until no other thread of this process has run for a few milliseconds."""
    own, deadline = str(threading.get_native_id()), time.monotonic() + seconds
    quiet = 0
    while quiet < 3 and time.monotonic() < deadline:
        time.sleep(0.001)
        others = (path for path in _THREADS.glob("*") if path.name != own)
        quiet = 0 if any(map(_is_running, others)) else quiet + 1


def _is_running(thread: Path) -> bool:
    """A thread that waits for a core, or inside the kernel, counts too."""
    try:
        return (thread / "stat").read_text().rpartition(")")[2].split()[0] in "RD"
    except OSError:  # it has ended
        return False


def _resident(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", _STATUS.read_text())[0])
