"""Join a job of many processes, and end them together."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NoReturn

from jaxlm.cli.options import Cluster, flags
from jaxlm.errors import InputError, check_integer
from jaxlm.io import outputs

# End the processes of a job together, with one status.
#
# Each posts its status with JAX's coordinator when it is done. A thread in each reads those, and
# asks who is still alive, so that it can end a process whose main thread waits for a lost one.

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

        from jaxlm.runtime import cluster

        super().__init__(daemon=True)
        self.client, self.own, self.timeout = cluster.coordinator(), state.process_id, timeout
        self.everyone = list(range(state.num_processes))
        self.posts, self.done, self.decided = cluster.ENDED, threading.Event(), threading.Event()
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
            outputs.abandon()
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
    outputs.abandon()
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


# Join a job of many processes: by the flags, or as Slurm or a TPU pod says.

_FLAGS = "--coordinator", "--processes", "--process-id"
_SLURM = "SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"


def join(device: str, cluster: Cluster) -> None:
    """Before JAX has looked for devices. Alone, a process joins nothing."""
    import jax

    arguments = _by_flags(cluster) if flags(cluster).keys() & _FLAGS else _detected(device)
    if arguments is None or jax.distributed.is_initialized():
        return
    timeout, patience = _seconds("JAXLM_TIMEOUT", 20), _seconds("JAXLM_START_TIMEOUT", 300)
    if cluster.process_id == 0:
        _check_port(arguments.get("coordinator_bind_address") or f":{_address(cluster)[1]}")
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    # JAX then reports a lost process and does not abort, so that `job` can end this one in order.
    jax.config.update("jax_enable_recoverability", True)
    if jax.config.values["jax_logging_level"] in (None, "NOTSET"):  # or XLA remarks on that
        jax.config.update("jax_logging_level", "ERROR")
    arguments |= {"heartbeat_timeout_seconds": timeout, "initialization_timeout": 2 * patience}
    joined: Future[None] = Future()

    def initialize() -> None:
        try:
            joined.set_result(jax.distributed.initialize(**arguments))
        except Exception as error:
            joined.set_exception(error)

    # On a thread, because JAX's own wait hears no Ctrl-C and ends in an abort.
    threading.Thread(target=initialize, daemon=True).start()
    try:
        joined.result(patience)
    except TimeoutError:
        leave(
            1,
            f"The processes did not all meet within {patience} seconds. Start each with the same "
            "--coordinator and --processes and its own --process-id, or raise JAXLM_START_TIMEOUT.",
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"Cannot join the job ({str(error).partition(os.linesep)[0]}). Check --coordinator, "
            "--processes and --process-id, or give them."
        ) from None
    watch(timeout)


def _by_flags(cluster: Cluster) -> dict[str, Any] | None:
    if missing := [flag for flag in _FLAGS if flag not in flags(cluster)]:
        raise InputError(f"Many processes need {', '.join(_FLAGS)}; add {' and '.join(missing)}.")
    check_integer("--processes", cluster.processes, 1)
    check_integer("--process-id", cluster.process_id, 0, (cluster.processes or 1) - 1)
    host, _ = _address(cluster)
    arguments = {
        "coordinator_address": cluster.coordinator,
        "num_processes": cluster.processes,
        "process_id": cluster.process_id,
        "cluster_detection_method": "deactivate",
    }
    if host in ("localhost", "[::1]") or host.startswith("127."):  # JAX would listen to everyone
        arguments["coordinator_bind_address"] = cluster.coordinator
    return arguments if cluster.processes != 1 else None


def _detected(device: str) -> dict[str, Any] | None:
    from jax._src import cloud_tpu_init

    if all(name in os.environ for name in _SLURM):
        if os.environ["SLURM_NTASKS"] == "1" or _typed_in_slurm_shell():
            return None
        return {"cluster_detection_method": "slurm", "local_device_ids": _slurm_gpus(device)}
    # A TPU machine that skips the metadata server and lists no workers is part of no pod.
    listed = "TPU_SKIP_MDS_QUERY" not in os.environ or "TPU_WORKER_ID" in os.environ
    on_pod = cloud_tpu_init.running_in_cloud_tpu_vm and device in ("auto", "tpu") and listed
    return {} if on_pod else None


def _typed_in_slurm_shell() -> bool:
    """Whether the shell of `srun --pty bash` started this process, which therefore has no peers.

    The variable alone does not tell, because the tasks of an `srun` in that shell inherit it. Such
    tasks have no terminal. The first task of `srun --pty jaxlm` has one, but is in the process
    group that leads the session, while an interactive shell gives each command a new group.
    """
    import psutil

    if "SLURM_PTY_PORT" not in os.environ:
        return False
    return psutil.Process().terminal() is not None and os.getpgrp() != os.getsid(0)


def _slurm_gpus(device: str) -> tuple[()] | None:
    """JAX's `local_device_ids`: `()` takes every visible GPU, and `None` leaves the choice to JAX.

    JAX gives a node's n-th task the n-th visible GPU, which is right only if the tasks of a node
    all see the same GPUs.
    """
    variable = os.environ.get
    if variable("JAX_LOCAL_DEVICE_IDS"):
        return None
    visible = len([name for name in variable("CUDA_VISIBLE_DEVICES", "").split(",") if name])
    alone = variable("SLURM_NTASKS") == variable("SLURM_STEP_NUM_NODES")
    if alone or visible == 1 or str(visible) == variable("SLURM_GPUS_PER_TASK"):
        return ()
    if device != "cpu" and 0 < visible <= (task := int(os.environ["SLURM_LOCALID"])):
        raise InputError(
            f"This node runs at least {task + 1} Slurm tasks, and this task sees {visible} GPUs. "
            "Give srun --gpus-per-task or --ntasks-per-node 1, or set JAX_LOCAL_DEVICE_IDS."
        )
    return None


def _address(cluster: Cluster) -> tuple[str, int]:
    host, _, port = (cluster.coordinator or "").rpartition(":")
    if not (host and port.isascii() and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise InputError(
            f"--coordinator is {cluster.coordinator!r}; give the first process's host and a free "
            "port, such as node1:8476."
        )
    return host, int(port)


def _check_port(address: str) -> None:
    """JAX would crash on a port that is taken, or share it with another job."""
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if "[" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise InputError(
            f"Cannot listen on port {port}: {cause}. Give --coordinator another port."
        ) from None


def _seconds(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    seconds = int(text) if text.isdecimal() else text
    check_integer(variable, seconds, 2, 10**6)
    return int(seconds)
