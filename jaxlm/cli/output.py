"""Results to standard output; notes and progress to standard error. Of many processes, only the
first prints.
"""

import contextlib
import math
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from jaxlm.io.rows import to_json

if TYPE_CHECKING:
    from rich.progress import Task

# The time between progress lines when standard error is not a terminal.
LOG_SECONDS = 30.0
# The arguments whose flags have another name.
_FLAG_NAMES = {"max_size": "--max-vocab", "mesh": "--devices"}


def note(message: str) -> None:
    if _speaks():
        print(message, file=sys.stderr)


def as_flags(message: str, flags: Collection[str]) -> str:
    """Rewrite the Python arguments in a library message as those of `flags` that set them.

    The library writes `min_count`, `skip_bad=True` or `unit="char"` in backticks.
    """

    def rewrite(found: re.Match[str]) -> str:
        name, value = found.groups()
        flag = _FLAG_NAMES.get(name, f"--{name.replace('_', '-')}")
        if flag not in flags:
            return found[0]
        return flag if value in (None, "True") else f"{flag} {value.strip(chr(34))}"

    return re.sub(r"`(\w+)(?:=([^`]+))?`", rewrite, message)


def print_lines(lines: Iterable[str]) -> None:
    if _speaks():
        print("\n".join([*lines, ""]), end="", flush=True)


def print_record(record: Mapping[str, Any], as_json: bool) -> None:
    if not _speaks():
        return
    if as_json:
        print(to_json(record))
        return
    width = max(map(len, record))
    for name, value in record.items():
        listed = isinstance(value, list) and any(isinstance(item, dict) for item in value)
        lines = map(_format, value if listed else [value])
        print(f"{name:<{width}}  " + f"\n{'':<{width}}  ".join(lines))


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Give `show(task, done, total)`, which reports how far the work has come.

    On a terminal it draws a bar, which is erased at the end. Anywhere else, such as in a log file,
    the latest report is printed as a line at regular intervals.
    """
    from rich.console import Console
    from rich.progress import Progress

    console, speaks = Console(stderr=True), _speaks()
    bar = Progress(console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("working", total=None)
    with contextlib.ExitStack() as stack:
        if speaks:
            stack.enter_context(bar if console.is_terminal else _logged(bar.tasks[0]))
        yield lambda name, done, total: bar.update(
            task, description=name, completed=done, total=total
        )


@contextlib.contextmanager
def _logged(task: "Task") -> Iterator[None]:
    """Print from a thread, because one stage of the work may run for minutes without a report."""
    finished = threading.Event()

    def log() -> None:
        while not finished.wait(LOG_SECONDS):
            share = f", {task.percentage:.0f}% done" if task.completed else ""
            elapsed = timedelta(seconds=round(task.elapsed or 0))
            with contextlib.suppress(OSError):  # a log that cannot be written stops no work
                sys.stderr.write(f"progress: {task.description}{share} after {elapsed}\n")

    thread = threading.Thread(target=log, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _speaks() -> bool:
    from jaxlm.runtime import cluster

    return cluster.is_first()


def _format(value: Any) -> str:
    if isinstance(value, dict):
        return f"({', '.join(f'{name} {_format(item)}' for name, item in value.items())})"
    if isinstance(value, list | tuple):
        nested = any(isinstance(item, list | tuple) for item in value)
        return (", " if nested else " ").join(map(_format, value))
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:.2f}" if 1e4 <= abs(value) < 1e15 else f"{value:.6g}"
    return str(value)
