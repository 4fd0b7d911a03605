"""Join a job of many processes: by the flags, or as Slurm or a TPU pod says."""

import os
import socket
import threading
from concurrent.futures import Future
from typing import Any

from jaxlm.cli import job
from jaxlm.cli.options import Cluster, flags
from jaxlm.errors import InputError, check_integer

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
        job.leave(
            1,
            f"The processes did not all meet within {patience} seconds. Start each with the same "
            "--coordinator and --processes and its own --process-id, or raise JAXLM_START_TIMEOUT.",
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"Cannot join the job ({str(error).partition(os.linesep)[0]}). Check --coordinator, "
            "--processes and --process-id, or give them."
        ) from None
    job.watch(timeout)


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
