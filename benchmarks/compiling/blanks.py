"""Full-size arrays that take no memory, and the memory that they would take on a device."""

import math
import mmap
from collections import defaultdict
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding


def on_host(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array of zeros, or of `True`. The system gives it no pages until they are written."""
    if dtype == np.bool_:
        return np.ones(shape, dtype)
    size = math.prod(shape)
    pages = mmap.mmap(-1, max(size * np.dtype(dtype).itemsize, 1), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(pages, dtype, size).reshape(shape)


def on_device(like: Any, place: jax.Device | NamedSharding) -> jax.Array:
    """The same as a JAX array with the shape and type of `like`. A CPU adopts it without a copy."""
    if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        bits = jax.eval_shape(jax.random.key_data, like)
        return jax.random.wrap_key_data(on_device(bits, place))
    if not isinstance(place, NamedSharding):
        return jax.device_put(on_host(like.shape, like.dtype), place, may_alias=True)
    shard = like.update(shape=place.shard_shape(like.shape), sharding=None)
    shards = [on_device(shard, device) for device in place.mesh.devices.flat]
    return jax.make_array_from_single_device_arrays(like.shape, place, shards)


def held() -> defaultdict[jax.Device, int]:
    """The bytes of the live arrays on each device. Arrays that share a buffer count once."""
    buffers = {}
    for array in jax.live_arrays():
        for n in range(count := len(array.devices())):
            shard = array if count == 1 else array.addressable_data(n)
            buffers[shard.device, shard.unsafe_buffer_pointer()] = shard.nbytes
    totals: defaultdict[jax.Device, int] = defaultdict(int)
    for (device, _), size in buffers.items():
        totals[device] += size
    return totals
