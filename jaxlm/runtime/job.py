"""Find and join a job of many processes, make its mesh, and end its processes together."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from itertools import zip_longest
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from jaxlm.errors import InputError, check_integer
from jaxlm.runtime import cluster, devices, internals, meshes
from jaxlm.runtime.cluster import Outcome

SLURM_VARIABLES = (
    "SLURM_JOB_ID",
    "SLURM_STEP_NODELIST",
    "SLURM_NTASKS",
    "SLURM_PROCID",
    "SLURM_LOCALID",
)

_PULSE = "jaxlm/pulse"
_POLL_SECONDS = 0.25
# A signal usually reaches every process, and the first may still be reporting what it saved.
_GRACE_SECONDS = 2
# The error of a collective operation has one of these words when another process has gone.
_BROKEN_CONNECTION = "gloo", "nccl", "unavailable", "coordination"
_REMEDY = "Check whether it was killed or ran out of memory, and start all the processes again."
_NO_COORDINATOR = Outcome(1, f"Process 0, the coordinator, no longer answers. {_REMEDY}")


def find(
    device: str, coordinator: str | None, processes: int | None, process_id: int | None
) -> dict[str, Any] | None:
    """Return the arguments of `jax.distributed.initialize`, or `None` if this process is alone.

    Unless the job is described by the last three arguments, Slurm or a TPU pod may describe it.
    """
    given = {"`coordinator`": coordinator, "`processes`": processes, "`process_id`": process_id}
    missing = [name for name, value in given.items() if value is None]
    if len(missing) == len(given):
        return _find_in_environment(device)
    if coordinator is None or processes is None or process_id is None:
        raise InputError(f"Many processes need {', '.join(given)}; add {' and '.join(missing)}.")
    check_integer("`processes`", processes, 1)
    check_integer("`process_id`", process_id, 0, processes - 1)
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isascii() and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise InputError(
            f"`coordinator` is {coordinator!r}; give the first process's host and a free port, "
            "such as node1:8476."
        )
    if processes == 1:
        return None
    arguments = {
        "coordinator_address": coordinator,
        "num_processes": processes,
        "process_id": process_id,
        "cluster_detection_method": "deactivate",
    }
    if host in ("localhost", "[::1]") or host.startswith("127."):
        arguments["coordinator_bind_address"] = coordinator  # JAX would listen on every interface.
    return arguments


def join(arguments: dict[str, Any], heartbeat_seconds: int, start_seconds: int) -> None:
    """Join the job that `find` describes. Call this before JAX has looked for devices.

    After `start_seconds` this raises `TimeoutError`. JAX is then still waiting in another thread,
    so the caller must end the process without the usual cleanup.
    """
    if arguments.get("process_id") == 0:
        port = arguments["coordinator_address"].rpartition(":")[2]
        _check_port(arguments.get("coordinator_bind_address", f":{port}"))
    timeouts: dict[str, Any] = {
        "heartbeat_timeout_seconds": heartbeat_seconds,
        "initialization_timeout": 2 * start_seconds,
    }
    joined: Future[None] = Future()

    def initialize() -> None:
        try:
            joined.set_result(jax.distributed.initialize(**arguments, **timeouts))
        except Exception as error:
            joined.set_exception(error)

    # JAX's own wait ignores Ctrl-C and ends in an abort, so it runs in another thread.
    threading.Thread(target=initialize, daemon=True).start()
    try:
        joined.result(start_seconds)
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"Cannot join the job ({str(error).partition(os.linesep)[0]}). Check `coordinator`, "
            "`processes` and `process_id`, or give them."
        ) from None


def make_mesh(size: int | None) -> Mesh | None:
    """Return a mesh of `size` devices of the current kind, by default all, or `None` for one.

    The devices are taken evenly from the processes, and are listed by process.
    """
    platform, processes = devices.current().platform, cluster.process_count()
    available = jax.devices(platform)
    size = size or len(available)
    if size > len(available):
        simulate = f" JAX_NUM_CPU_DEVICES={size} simulates that many." if platform == "cpu" else ""
        raise InputError(
            f"`devices` is {size}, and JAX has {len(available)} of the kind {platform}; ask for "
            f"fewer, or all.{simulate}"
        )
    owned = [[d for d in available if d.process_index == p] for p in range(processes)]
    if size < processes or not all(owned):
        raise InputError(
            f"`devices={size}` leaves one of the {processes} processes without a {platform} "
            "device; ask for more devices, or start fewer processes."
        )
    if size == 1:
        return None
    interleaved = [device for row in zip_longest(*owned) for device in row if device is not None]
    mesh = Mesh(sorted(interleaved[:size], key=lambda d: d.process_index), (meshes.AXIS,))
    if processes > 1:
        # CPUs allow only 30 seconds for their first connection, so make it while all are in step.
        zeros = np.zeros(size, np.int32)
        parts = jax.make_array_from_callback(zeros.shape, meshes.split(mesh), zeros.__getitem__)
        cluster.check_same("`devices`", size)
        parts.sum().block_until_ready()
    return mesh


class Watcher(threading.Thread):
    """A thread that ends this process when another process of the job fails or is lost.

    Every process posts its outcome to JAX's coordinator with `finish`. The thread reads the
    outcomes and asks which processes are alive. It returns once all have succeeded. Otherwise it
    calls `clean_up` and then `abort`, which must end the process at once, because the main thread
    may be waiting for a lost process. JAX considers a process lost after `heartbeat_seconds`.
    """

    def __init__(
        self,
        heartbeat_seconds: int,
        clean_up: Callable[[], object],
        abort: Callable[[int, str], object],
    ) -> None:
        super().__init__(daemon=True)
        self._timeout, self._clean_up, self._abort = heartbeat_seconds, clean_up, abort
        self._client = internals.coordinator()
        self._own, processes = internals.place_in_job()
        self._everyone = list(range(processes))
        self._finished, self._decided = threading.Event(), threading.Event()

    def finish(self, status: int, cause: str = "") -> None:
        """Post this process's outcome, and wait for the job to end."""
        self._finished.set()
        with contextlib.suppress(RuntimeError):  # The thread will also find the coordinator gone.
            cluster.post_outcome(self._own, Outcome(status, cause))
        self.join()

    def await_cause(self, error: Exception) -> None:
        """If an error may merely follow from another process's end, let the thread report that."""
        if self._decided.is_set() or any(word in str(error).lower() for word in _BROKEN_CONNECTION):
            self.join(self._timeout + 5)

    def run(self) -> None:
        try:
            self._client.key_value_set(_PULSE, "", True)
            pulse = threading.Thread(target=self._watch_coordinator, daemon=True)
            pulse.start()
            while (outcome := self._outcome_of_job()) is None:
                time.sleep(_POLL_SECONDS)
            self._decided.set()
            pulse.join()
            self._end(*outcome)
        except RuntimeError:
            self._abort(*_NO_COORDINATOR)

    def _watch_coordinator(self) -> None:
        """Notice a coordinator whose host has lost power, and so has closed no connection.

        JAX would abort after half the timeout, so each request waits for 40% of it.
        """
        try:
            while not self._decided.wait(_POLL_SECONDS):
                self._client.blocking_key_value_get(_PULSE, 400 * self._timeout)
        except RuntimeError:
            self._abort(*_NO_COORDINATOR)

    def _outcome_of_job(self) -> Outcome | None:
        alive = self._client.get_live_nodes(self._everyone)
        ended = cluster.outcomes()
        failed = [process for process in sorted(ended) if ended[process].status]
        if self._own in failed:  # This process has printed the cause already.
            return Outcome(ended[self._own].status)
        if failed:
            status, cause = ended[failed[0]]
            return Outcome(status, f"Process {failed[0]} failed: {cause}")
        if lost := set(self._everyone) - set(alive) - set(ended):
            cause = f"Process {min(lost)} was silent for {self._timeout} seconds. {_REMEDY}"
            return Outcome(1, cause)
        return Outcome(0) if len(ended) == len(self._everyone) else None

    def _end(self, status: int, cause: str) -> None:
        if status > 128 and self._finished.wait(_GRACE_SECONDS):
            cause = ""  # This process has received the same signal.
        if status:
            self._clean_up()
        # The coordinator lives in process 0, and JAX aborts any process that outlives it.
        while self._own == 0 and len(self._client.get_live_nodes(self._everyone)) > 1:
            pass
        if status:
            self._client.shutdown()
            self._abort(status, cause)
        jax.distributed.shutdown()


def _find_in_environment(device: str) -> dict[str, Any] | None:
    if all(name in os.environ for name in SLURM_VARIABLES):
        if os.environ["SLURM_NTASKS"] == "1" or _typed_in_slurm_shell():
            return None
        return {"cluster_detection_method": "slurm", "local_device_ids": _slurm_gpus(device)}
    # A TPU machine that skips the metadata server and lists no workers is not part of a pod.
    listed = "TPU_SKIP_MDS_QUERY" not in os.environ or "TPU_WORKER_ID" in os.environ
    on_pod = internals.is_cloud_tpu_vm() and device in ("auto", "tpu") and listed
    return {} if on_pod else None


def _typed_in_slurm_shell() -> bool:
    """Return whether the shell of `srun --pty bash` started this process, so that it has no peers.

    The variable alone does not tell, because the tasks of an `srun` in that shell inherit it. Such
    tasks have no terminal. The first task of `srun --pty jaxlm` has one, but is in the process
    group that leads the session, while an interactive shell gives each command a new group.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    return psutil.Process().terminal() is not None and os.getpgrp() != os.getsid(0)


def _slurm_gpus(device: str) -> tuple[()] | None:
    """Return JAX's `local_device_ids`: `()` takes every visible GPU, and `None` lets JAX choose.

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


def _check_port(address: str) -> None:
    """Refuse a port that is taken. JAX would crash, or share the port with another job."""
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if "[" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise InputError(
            f"Cannot listen on port {port}: {cause}. Give `coordinator` another port."
        ) from None
