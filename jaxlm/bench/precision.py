"""The arithmetic in which a device multiplies matrices, which may be coarser than their dtype."""

import jax

from jaxlm.runtime import devices


def products(dtype: str = "float32") -> str:
    """Name the arithmetic of products of `dtype`, on the current device and at JAX's precision."""
    device, precision = devices.current(), jax.config.jax_default_matmul_precision or "default"
    if dtype != "float32" or device.platform == "cpu" or precision in ("float32", "highest"):
        return dtype
    if precision not in ("default", "bfloat16", "high", "tensorfloat32"):
        return precision  # the name of an algorithm
    if device.platform == "tpu":
        return "bfloat16" if precision in ("default", "bfloat16") else "three bfloat16 passes"
    # NVIDIA's cards have TF32 from compute capability 8. AMD's give a name here, not a number.
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if not major.isdecimal():
        return "the device's default"
    return "TF32" if int(major) >= 8 else "float32"
