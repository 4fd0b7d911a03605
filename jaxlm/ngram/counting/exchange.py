"""Send each n-gram to the one device that counts it.

A window is the `order` tokens from a position on. Its first two choose the device, which so gets
every n-gram that starts there together with its contexts. The commonest pair of words is far
rarer than the commonest word, which evens the load.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxlm.ngram.counting.counts import histogram
from jaxlm.ngram.counting.kernel import sort_groups
from jaxlm.ngram.index import mulhi, scramble, take
from jaxlm.runtime import meshes
from jaxlm.streams import PAD

# A parcel holds this much more than an even share, so that one turn usually sends everything.
_SLACK = 1.125


class Turn(NamedTuple):
    """What each of this process's devices received: windows end to end, some of them padding."""

    windows: list[Int[Array, " _ids"]]
    # Over the whole mesh: the real windows that each device got, and all that left a device.
    loads: Int[np.ndarray, " devices"]
    sent_bytes: int


def turns(chunks: Sequence[np.ndarray], mesh: Mesh, order: int, boundary: int) -> Iterator[Turn]:
    """Exchange one chunk from each local device. Parcels are of one size, so on skewed text this
    takes more turns, and never more memory.
    """
    placed = [jax.device_put(*pair) for pair in zip(chunks, mesh.local_devices, strict=True)]
    shape = (mesh.size * len(chunks[0]),)
    ids = jax.make_array_from_single_device_arrays(shape, meshes.split(mesh), placed)
    parcel, first = int(_SLACK * len(chunks[0]) / mesh.size) + 1, 0
    while True:
        windows, due = _exchange(mesh, order, parcel, ids, boundary, first)
        left = np.asarray(due.addressable_data(0), np.int64) - first
        sent = windows.nbytes * (mesh.size - 1) // mesh.size
        own = [shard.data for shard in windows.addressable_shards]
        yield Turn(own, left.clip(0, parcel).sum(axis=0), sent)
        if left.max() <= parcel:
            return
        first += parcel


@jax.jit(static_argnums=(0, 1, 2))
def _exchange(
    mesh: Mesh, order: int, parcel: int, ids: Array, boundary: int | Array, first: int | Array
) -> tuple[Array, Int[Array, "senders receivers"]]:
    """Of the windows due to each device, send those from number `first` on."""
    split, whole = jax.P(meshes.AXIS), jax.P()

    @partial(
        jax.shard_map,
        mesh=mesh,
        in_specs=(split, whole, whole),
        check_vma=False,
        out_specs=(split, whole),
    )
    def exchange(ids: Array, boundary: Array, first: Array) -> tuple[Array, Array]:
        size = len(ids) - order + 1
        head, second = jnp.where(ids[:size] == PAD, boundary, ids[:size]), ids[1 : size + 1]
        pair = scramble((scramble(head) >> 1).astype(jnp.int32) ^ second)
        owners = jnp.where(second == PAD, mesh.size, mulhi(pair, jnp.uint32(mesh.size)))
        zeros = jnp.zeros_like(head)
        positions = sort_groups(zeros, zeros + size, owners)
        due = histogram(owners.astype(jnp.int32), mesh.size)
        ranks = first + jnp.arange(parcel)
        starts = take(positions, (jnp.cumsum(due) - due)[:, None] + ranks)
        windows = take(ids, starts[..., None] + jnp.arange(order))
        windows = jnp.where((ranks < due[:, None])[..., None], windows, PAD)
        return lax.all_to_all(windows, meshes.AXIS, 0, 0).ravel(), lax.all_gather(due, meshes.AXIS)

    return exchange(ids, boundary, first)
