"""The cards to compile for, and how to start XLA's GPU compiler without one."""

import os
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies

from jaxlm import InputError
from jaxlm.errors import check_choice
from jaxlm.runtime import tuning

# The size of the mesh in the jobs that use one.
DEVICES = 8

_JAX = "jax", "jaxlib", "jax-cuda13-pjrt", "jax-cuda13-plugin"
_TOOLKIT = "nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-runtime"
# Earlier plugins ask a card how much scratch memory a radix sort needs.
_OLDEST = 0, 12, 1
_INSTALL = (
    "On Linux with Python 3.12 or later, run this in jaxlm's folder, preferably in a new "
    "environment: pip install '.[compile]'. It installs "
    f"{', '.join(_JAX + _TOOLKIT)}, which need no card or driver."
)


class Target(NamedTuple):
    """A card. `device_info` is the `gpu_device_info` of XLA's `GpuTargetConfigProto`."""

    name: str
    memory: int
    tuning: tuning.Tuning
    device_info: str

    @property
    def usable_memory(self) -> int:
        """The share of the card that JAX takes by default."""
        return self.memory * 3 // 4


TARGETS = {
    "h100": Target(
        "NVIDIA H100 80GB HBM3",
        84_942_979_072,
        tuning.H100,
        """
        cuda_compute_capability { major: 9 } cub_version: "3.1.2"
        core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
        shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
        shared_memory_per_core: 233472
        registers_per_core_limit: 65536 registers_per_block_limit: 65536
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        memory_bandwidth: 3352320000000 l2_cache_size: 52428800
        """,
    )
}


def find(name: str) -> Target:
    check_choice("The target", name, TARGETS)
    return TARGETS[name]


def versions() -> dict[str, str]:
    """The versions of the compiler's packages. An `InputError` says what is left to install."""
    found = {}
    for name in _JAX + _TOOLKIT:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            raise InputError(
                f"Compiling for a GPU needs JAX's CUDA plugin, and {name} is missing. {_INSTALL}"
            ) from None
    if len({found[name] for name in _JAX}) > 1 or jax.__version_info__ < _OLDEST:
        raise InputError(
            "Compiling for a GPU needs JAX and its CUDA plugin in one version, "
            f"{'.'.join(map(str, _OLDEST))} or later, and this environment has "
            f"{', '.join(f'{name} {found[name]}' for name in _JAX)}. {_INSTALL}"
        )
    return found


def start(target: Target) -> list[jax.Device]:
    """Return devices that can compile but not run. Call this before JAX makes any array."""
    versions()
    toolkit = Path(str(metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")))
    # Autotuning times kernels on a card. The caller's own flags would change the figures.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 --xla_gpu_cuda_data_dir='{toolkit}'"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    jax.config.update("jax_enable_compilation_cache", False)  # a cached program emits no PTX
    description = f"""
        platform_name: "CUDA" device_description_str: "{target.name}"
        gpu_device_info {{
            name: "{target.name}" device_memory_size: {target.memory} {target.device_info}
        }}
    """
    try:
        return topologies.get_topology_desc(
            platform="cuda", target_config=description, topology=f"1x1x{DEVICES}"
        ).devices
    except RuntimeError as error:
        raise InputError(f"JAX's CUDA plugin does not start ({error}). {_INSTALL}") from None
