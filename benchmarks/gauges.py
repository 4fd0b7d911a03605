"""What a stretch of work costs besides its time: compilation and memory."""

import contextlib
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
def memory(process: Process, platform: str, first: bool) -> Iterator[None]:
    """Record the most that the work adds to the memory in use, where that can be known.

    Linux can reset a process's peak, so on a CPU the compiler's own memory, in the first run, is
    left out. An accelerator's peak only ever rises, so it tells only of work that raises it.
    """
    if platform == "cpu" and (first or not _reset()):
        yield
        return
    used, earlier_peak = _usage(platform)
    yield
    if (peak := _usage(platform)[1]) > earlier_peak:
        process.peak_bytes = max(process.peak_bytes or 0, peak - used)


def _reset() -> bool:
    with contextlib.suppress(OSError):
        return bool(_RESET.write_text("5"))
    return False


def _usage(platform: str) -> tuple[int, int]:
    if platform == "cpu":
        sizes = dict(re.findall(r"(VmRSS|VmHWM):\s*(\d+)", _STATUS.read_text()))
        return 1024 * int(sizes["VmRSS"]), 1024 * int(sizes["VmHWM"])
    stats = jax.devices(platform)[0].memory_stats() or {}
    return stats.get("bytes_in_use", 0), stats.get("peak_bytes_in_use", 0)
