"""Find the device that runs the work, and measure its memory."""

import ctypes
import math
import os
import shutil
from ctypes import byref
from pathlib import Path

import jax

from jaxlm.errors import InputError, is_exhaustion
from jaxlm.runtime import forks, memory

INSTALL = {
    "gpu": (
        'pip install "jax[cuda13]>=0.11.1" with Python 3.12 or later (or "jax[cuda12]>=0.11.1" '
        "for an NVIDIA driver older than 580)"
    ),
    "tpu": 'pip install "jax[tpu]"',
}


def current() -> jax.Device:
    """Return the device on which JAX makes new arrays."""
    forks.check()
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def find(name: str) -> jax.Device:
    """Find `cpu`, `gpu` or `tpu`, with an optional index. `auto` is JAX's own choice."""
    platform, _, index = name.partition(":")
    if platform not in ("auto", "cpu", "gpu", "tpu") or not (index or "0").isdecimal():
        raise InputError(f"The device is {name!r}; choose auto, cpu, gpu, tpu, or one like gpu:1.")
    try:
        found = jax.local_devices(backend=None if platform == "auto" else platform)
    except (RuntimeError, AssertionError) as error:
        if platform in INSTALL:
            raise InputError(
                f'JAX can use no {platform.upper()} here. Pass `device="cpu"`, or if this machine '
                f"has one, run: {INSTALL[platform]}."
            ) from None
        raise InputError(
            f"JAX cannot start ({str(error).partition(os.linesep)[0] or 'no device'}). Pass "
            f'`device="cpu"`, unset JAX_PLATFORMS, or for an NVIDIA GPU run: {INSTALL["gpu"]}.'
        ) from None
    if int(index or 0) >= len(found):
        raise InputError(f"There is no {name}; the last is {platform}:{len(found) - 1}.")
    return found[int(index or 0)]


def describe(device: jax.Device) -> str:
    if device.platform == "cpu":
        return "cpu"
    return f"{device.platform}:{device.id} ({device.device_kind})"


def has_nvidia_gpu() -> bool:
    return Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None


def peak_memory() -> int:
    """Return this process's peak memory on the current device, or for a CPU, on the host."""
    return (current().memory_stats() or {}).get("peak_bytes_in_use") or memory.peak_on_host()


def free_memory() -> int:
    """Return the free memory of the current device, which for a CPU is that of the host."""
    device = current()
    if "bytes_limit" not in (stats := device.memory_stats() or {}):
        return memory.free()
    # XLA's limit is a fraction of the whole card, even if other processes hold most of it.
    unclaimed = _unclaimed(device) if device.platform == "gpu" else None
    claimed = stats.get("pool_bytes", stats["bytes_in_use"])
    reachable = math.inf if unclaimed is None else claimed + unclaimed
    return max(int(min(stats["bytes_limit"], reachable)) - stats["bytes_in_use"], 0)


class unless_exhausted:
    """Suppress an out-of-memory error, so that the code after the block can try with less memory.

    JAX is asynchronous, so the block must wait for its results. This is a class because
    `contextlib.contextmanager` would keep the failed block's arrays alive in a reference cycle.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        return isinstance(error, RuntimeError | ValueError) and is_exhaustion(error)


def require_memory(size: int, work: str, remedy: str) -> None:
    """Refuse work that cannot fit on the current device."""
    memory.require(size, f"{work} on {describe(current())}", remedy, free_memory())


def _unclaimed(device: jax.Device) -> int | None:
    """Ask the NVIDIA driver how many bytes of a card no process holds. JAX cannot tell."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:  # This is another maker's GPU.
        return None
    card, context, free = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t()
    if cuda.cuDeviceGet(byref(card), device.local_hardware_id):
        return None
    if cuda.cuDevicePrimaryCtxRetain(byref(context), card):  # This is XLA's own context.
        return None
    cuda.cuCtxPushCurrent_v2(context)
    failed = cuda.cuMemGetInfo_v2(byref(free), byref(ctypes.c_size_t()))
    cuda.cuCtxPopCurrent_v2(byref(context))
    cuda.cuDevicePrimaryCtxRelease_v2(card)
    return None if failed else free.value
