"""Refuse to compute in a process that was forked after JAX had started.

A fork copies JAX's runtime without its threads, so the first computation would wait forever. This
module does not import JAX, which lets `import jaxlm` watch every fork at no cost.

Most host functions are covered by the check in `devices.current`. The pure functions each carry
the `checked` decorator, because JAX has no hook that runs before a compiled program.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from jaxlm.errors import InputError
from jaxlm.runtime import internals

F = TypeVar("F", bound=Callable[..., Any])


def check() -> None:
    """Raise an error if this process has inherited a JAX runtime that cannot work."""
    if _inherited:
        raise InputError(
            "This process was forked after its parent had started JAX, so JAX would hang here. "
            'Start the workers with spawn, as in multiprocessing.get_context("spawn").Pool(), or '
            'for datasets.map with multiprocess.set_start_method("spawn", force=True). Or else '
            "let the parent only load the model, and neither compute nor read `.model`."
        )


def checked(function: F) -> F:
    """Make a function call `check` first. Apply this outside `jit`, which skips Python code."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        check()
        return function(*arguments, **keywords)

    return cast(F, call)


def _has_native_threads() -> bool:
    import psutil

    return psutil.Process().num_threads() > threading.active_count()


def _before_fork() -> None:
    """Ask JAX in the parent, because it takes a lock that the child might inherit while held."""
    global _started_before_fork
    _started_before_fork = internals.has_backend()


def _after_fork_in_child() -> None:
    global _inherited
    _inherited = _started_before_fork


# A worker may import jaxlm only after the fork. JAX then has a backend, but none of its threads.
_inherited = _started_before_fork = internals.has_backend() and not _has_native_threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
