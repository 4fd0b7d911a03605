"""End the processes of a job together, with one status.

Each posts its status with JAX's coordinator when it is done. A thread in each reads those, and
asks who is still alive, so that it can end a process whose main thread waits for a lost one.
"""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

from jaxlm.storage import atomic

_PULSE = "jaxlm/pulse"
_POLL_SECONDS = 0.25
# A signal mostly comes to every process, and the first may still be saying what it saved.
_GRACE_SECONDS = 2
# What the error of a collective says when another process has gone.
_BROKEN = "gloo", "nccl", "unavailable", "coordination"
_REMEDY = "Check whether it was killed or ran out of memory, and start all the processes again."
_NO_COORDINATOR = f"Process 0, the coordinator, no longer answers. {_REMEDY}"


class _Watcher(threading.Thread):
    """Returns once all have succeeded. Otherwise it ends the process."""

    def __init__(self, timeout: int) -> None:
        from jax._src.distributed import global_state as state

        from jaxlm import hosts

        super().__init__(daemon=True)
        self.client, self.own, self.timeout = hosts.coordinator(), state.process_id, timeout
        self.everyone = list(range(state.num_processes))
        self.posts, self.done, self.decided = hosts.ENDED, threading.Event(), threading.Event()
        self.pulse = threading.Thread(target=self._feel_pulse, daemon=True)

    def finish(self, status: int, cause: str) -> None:
        self.done.set()
        with contextlib.suppress(RuntimeError):  # the thread too will find the coordinator gone
            self.client.key_value_set(f"{self.posts}{self.own}", f"{status} {cause}", True)
        self.join()

    def await_cause(self, error: Exception) -> None:
        """If the error may only follow from the job's end, let the thread name the cause."""
        if self.decided.is_set() or any(sign in str(error).lower() for sign in _BROKEN):
            self.join(self.timeout + 5)

    def run(self) -> None:
        try:
            self._watch()
        except RuntimeError:
            leave(1, _NO_COORDINATOR)

    def _feel_pulse(self) -> None:
        """A host that loses power closes no connection. JAX would abort after half the timeout."""
        try:
            while not self.decided.wait(_POLL_SECONDS):
                self.client.blocking_key_value_get(_PULSE, 400 * self.timeout)
        except RuntimeError:
            leave(1, _NO_COORDINATOR)

    def _watch(self) -> None:
        self.client.key_value_set(_PULSE, "", True)
        self.pulse.start()
        while (verdict := self._verdict()) is None:
            time.sleep(_POLL_SECONDS)
        self.decided.set()
        self.pulse.join()
        status, message = verdict
        if status > 128 and self.done.wait(_GRACE_SECONDS):
            message = ""
        if status:
            atomic.abandon()
        # The coordinator lives in process 0, and JAX aborts whoever outlives it.
        while self.own == 0 and len(self.client.get_live_nodes(self.everyone)) > 1:
            pass
        if status:
            self.client.shutdown()
            leave(status, message)
        sys.modules["jax"].distributed.shutdown()

    def _verdict(self) -> tuple[int, str] | None:
        alive = self.client.get_live_nodes(self.everyone)
        posts = self.client.key_value_dir_get(self.posts)
        ended = {int(key.rpartition("/")[2]): post.split(" ", 1) for key, post in posts}
        failed = [process for process in sorted(ended) if ended[process][0] != "0"]
        if self.own in failed:  # and has said why
            return int(ended[self.own][0]), ""
        if failed:
            status, cause = ended[failed[0]]
            return int(status), f"Process {failed[0]} failed: {cause}"
        if lost := {*self.everyone} - {*alive} - {*ended}:
            return 1, f"Process {min(lost)} was silent for {self.timeout} seconds. {_REMEDY}"
        return (0, "") if len(ended) == len(self.everyone) else None


_watcher: _Watcher | None = None
_leaving = threading.Lock()


def watch(timeout: int) -> None:
    """Once joined. JAX takes a process for lost after `timeout` seconds without a heartbeat."""
    global _watcher
    _watcher = _Watcher(timeout)
    _watcher.start()


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Around a command. If it joins a job, its end waits for the others, however long they take."""
    try:
        try:
            yield
        except SystemExit as stop:
            if stop.code:
                raise
        if _watcher:  # a signal that comes during this wait is a failure too
            _watcher.finish(0, "")
    except BaseException as error:
        if _watcher and _watcher.is_alive():
            if isinstance(error, Exception):
                _watcher.await_cause(error)
            _watcher.finish(*_explain(error))
        raise


def leave(status: int, message: str = "") -> NoReturn:
    """End the process at once, whatever its other threads wait for."""
    _leaving.acquire()  # for good: of two threads with the same news, one speaks
    if message:
        with contextlib.suppress(OSError):
            print(f"error: {message}", file=sys.stderr, flush=True)
    atomic.abandon()
    os._exit(status)


def _explain(error: BaseException) -> tuple[int, str]:
    """The status, and what the others say of it."""
    if isinstance(error, KeyboardInterrupt):
        error = SystemExit(128 + signal.SIGINT)
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
        return 1, f"it raised {type(error).__name__}. See its output."
    status = error.code if isinstance(error.code, int) else 1
    if status > 128:
        return status, f"a signal stopped it ({signal.strsignal(status - 128)}). Start all again."
    return status, str(error.__cause__ or f"it ended with the status {status}. See its output.")
