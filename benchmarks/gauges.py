"""What a stretch of work costs besides its time: compilation and memory."""

import contextlib
import ctypes
import re
from collections.abc import Iterator
from pathlib import Path

import jax

from benchmarks.results import Process

_STATUS, _RESET = Path("/proc/self/status"), Path("/proc/self/clear_refs")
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
    """The same on an accelerator. Its peak cannot be reset, so only work that raises it has one."""
    device = jax.devices(platform)[0]
    before = device.memory_stats() or {}
    yield
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use", 0)
    if peak > before.get("peak_bytes_in_use", peak):
        process.peak_bytes = peak - before["bytes_in_use"]


def _resident(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", _STATUS.read_text())[0])
