"""Results to standard output; notes and progress to standard error. Of many processes, only the
first prints.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jaxlm.text.rows import to_json as to_json


def note(message: str) -> None:
    if _speaks():
        print(message, file=sys.stderr)


def print_lines(lines: Iterable[str]) -> None:
    if _speaks():
        print("\n".join([*lines, ""]), end="", flush=True)


def visible(token: str) -> str:
    """A token for a column of text: quoted if it is a space, or holds anything unprintable."""
    return token if token.isprintable() and token != " " else repr(token)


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
    """Give `show(task, done, total)`. The bar is drawn only on a terminal, and then erased."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    hidden = not (console.is_terminal and _speaks())
    bar = Progress(console=console, transient=True, redirect_stdout=False, disable=hidden)
    with contextlib.nullcontext() if hidden else bar:  # stopping a disabled bar may print a line
        task = bar.add_task("", total=None)
        yield lambda name, done, total: bar.update(
            task, description=name, completed=done, total=total
        )


def _speaks() -> bool:
    from jaxlm import hosts

    return hosts.is_first()


def _format(value: Any) -> str:
    if isinstance(value, dict):
        return f"({', '.join(f'{name} {_format(item)}' for name, item in value.items())})"
    if isinstance(value, list | tuple):
        nested = any(isinstance(item, list | tuple) for item in value)
        return (", " if nested else " ").join(map(_format, value))
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:.2f}" if 1e4 <= abs(value) < 1e15 else f"{value:.6g}"
    return str(value)
