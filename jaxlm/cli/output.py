"""Print results to standard output, and notes and progress to standard error.

In a job of many processes, only the first one prints.
"""

import contextlib
import math
import re
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from jaxlm.io.outputs import STDOUT, to_json

# The time between progress lines when standard error is not a terminal.
LOG_SECONDS = 30.0
# The library's arguments whose flags have another name.
_FLAG_NAMES = {"max_size": "--max-vocab", "mesh": "--devices", "vocabulary": "--vocab"}
# The library's calls that a command of another name makes.
_COMMANDS = {"`TextModel.load(path, encoding=NAME)`": "`jaxlm convert IN OUT --encoding NAME`"}
_ARGUMENT = re.compile(r"`(\w+)(?:=([^`]+))?`")
# A sentence after the first that offers a further remedy. A full stop inside backticks is no end.
_ADVICE = re.compile(r"(?<=\.) (To|If|In Python,) (?:[^.`]|`[^`]*`)*\.")


def as_flags(message: str, flags: Collection[str]) -> str:
    """Rewrite the Python arguments in a library message as the flags that set them.

    The library writes `min_count`, `skip_bad=True` or `unit="char"`, in backticks. These become
    --min-count, --skip-bad and --unit char, if the running command has them among its `flags`.

    Advice that the command's user cannot follow is left out: a later sentence that starts with
    "In Python,", or that starts with "To" or "If" and names an argument for which there is no flag.
    """

    def rewrite(match: re.Match[str]) -> str:
        name, value = match.groups()
        dashed = name.replace("_", "-")
        if value == "False":
            names = [f"--no-{dashed}"]
        else:
            names = [_FLAG_NAMES.get(name, ""), f"--{dashed}"]
        if (flag := next((each for each in names if each in flags), None)) is None:
            return match[0]
        if value in (None, "True", "False"):
            return flag
        if value[0] in "\"'":
            return f"{flag} {value[1:-1]}"
        return f"{flag} {value.strip('[]()').replace(' ', '')}"

    def if_usable(advice: re.Match[str]) -> str:
        needs_python = advice[1] == "In Python," or _ARGUMENT.search(advice[0])
        return "" if needs_python else advice[0]

    for call, command in _COMMANDS.items():
        message = message.replace(call, command)
    return _ADVICE.sub(if_usable, _ARGUMENT.sub(rewrite, message))


def note(message: str) -> None:
    if is_first():
        print(message, file=sys.stderr)


def print_lines(lines: Iterable[str]) -> None:
    if is_first():
        print("\n".join([*lines, ""]), end="", flush=True)


def print_record(record: Mapping[str, Any], as_json: bool) -> None:
    """Print a JSON object, or else two columns of names and values.

    The record of a file that was written to standard output goes to standard error.
    """
    if not is_first():
        return
    stream = sys.stderr if record.get("file") == STDOUT else sys.stdout
    if as_json:
        print(to_json(record), file=stream)
        return
    width = max(map(len, record))
    for name, value in record.items():
        has_rows = isinstance(value, list) and any(isinstance(item, dict) for item in value)
        lines = map(format_value, value if has_rows else [value])
        print(f"{name:<{width}}  " + f"\n{'':<{width}}  ".join(lines), file=stream)


def printable(text: str) -> str:
    """Escape the line breaks of a text, and any bytes that are not UTF-8."""
    line = text.replace("\n", "\\n").replace("\r", "\\r")
    return line.encode(errors="surrogateescape").decode(errors="backslashreplace")


def format_value(value: Any) -> str:
    """Return a number, a list or a dictionary as one short line of text."""
    if isinstance(value, dict):
        return f"({', '.join(f'{name} {format_value(item)}' for name, item in value.items())})"
    if isinstance(value, list | tuple):
        nested = any(isinstance(item, list | tuple) for item in value)
        return (", " if nested else " ").join(map(format_value, value))
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:.2f}" if 1e4 <= abs(value) < 1e15 else f"{value:.6g}"
    return str(value)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function `show(stage, done, total)`, which reports how far the work has come.

    On a terminal it draws a bar, which is erased at the end. Anywhere else, such as in a log file,
    the latest report is printed as a line at regular intervals.
    """
    if not (is_first() and sys.stderr and sys.stderr.isatty()):
        with _logged() if is_first() else contextlib.nullcontext(lambda *_: None) as show:
            yield show
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("working", total=None)
        yield lambda stage, done, total: bar.update(
            task, description=stage, completed=done, total=total
        )


@contextlib.contextmanager
def _logged() -> Iterator[Callable[[str, int, int], None]]:
    """Print from a thread, because one stage of the work may run for minutes without a report."""
    finished, start, latest = threading.Event(), time.monotonic(), "working"

    def show(stage: str, done: int, total: int) -> None:
        nonlocal latest
        latest = f"{stage}, {min(done / total, 1):.0%} done" if done and total else stage

    def log() -> None:
        while not finished.wait(LOG_SECONDS):
            elapsed = timedelta(seconds=round(time.monotonic() - start))
            with contextlib.suppress(OSError):  # An unwritable log must not stop the work.
                sys.stderr.write(f"progress: {latest} after {elapsed}\n")

    thread = threading.Thread(target=log, daemon=True)
    thread.start()
    try:
        yield show
    finally:
        finished.set()
        thread.join()


def is_first() -> bool:
    """Return whether this is a job's first process, without importing NumPy for `--help`."""
    from jaxlm.runtime import cluster

    return cluster.is_first()
