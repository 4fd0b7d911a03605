"""Send each n-gram to the one device that counts it.

Input: one chunk of the stream for each device. Output: on each device, the windows that it owns,
end to end and unsorted. A window is the `order` tokens that start at a position.

The first two tokens of a window choose its device, which therefore gets each of its n-grams
together with that n-gram's contexts. The most common pair of words is far rarer than the most
common word, so choosing by pairs balances the load.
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

from jaxlm.ngram.columns import histogram, take
from jaxlm.ngram.counting.kernel import sort_groups
from jaxlm.ngram.index import mulhi, scramble
from jaxlm.runtime import meshes
from jaxlm.streams import PAD

# A buffer is this many times the average load, so that one round usually sends everything.
_SLACK = 1.125


class Round(NamedTuple):
    """The result of one all-to-all exchange."""

    # What each device of this process received. Some windows are padding.
    windows: list[Int[Array, " _ids"]]
    # Over the whole mesh: the real windows that each device received, and the bytes sent.
    loads: Int[np.ndarray, " devices"]
    sent_bytes: int


def rounds(chunks: Sequence[np.ndarray], mesh: Mesh, order: int, boundary: int) -> Iterator[Round]:
    """Exchange one chunk from each local device.

    The all-to-all buffers have a fixed size, so skewed data needs more rounds but no more memory.
    """
    placed = [jax.device_put(*pair) for pair in zip(chunks, mesh.local_devices, strict=True)]
    shape = (mesh.size * len(chunks[0]),)
    ids = jax.make_array_from_single_device_arrays(shape, meshes.split(mesh), placed)
    buffer, first = int(_SLACK * len(chunks[0]) / mesh.size) + 1, 0
    while True:
        windows, due = _exchange(mesh, order, buffer, ids, boundary, first)
        left = np.asarray(due.addressable_data(0), np.int64) - first
        sent = windows.nbytes * (mesh.size - 1) // mesh.size
        own = [shard.data for shard in windows.addressable_shards]
        yield Round(own, left.clip(0, buffer).sum(axis=0), sent)
        if left.max() <= buffer:
            return
        first += buffer


@jax.jit(static_argnums=(0, 1, 2))
def _exchange(
    mesh: Mesh, order: int, buffer: int, ids: Array, boundary: int | Array, first: int | Array
) -> tuple[Array, Int[Array, "senders receivers"]]:
    """Send each device the next `buffer` of its windows, from number `first` on."""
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
        ranks = first + jnp.arange(buffer)
        starts = take(positions, (jnp.cumsum(due) - due)[:, None] + ranks)
        windows = take(ids, starts[..., None] + jnp.arange(order))
        windows = jnp.where((ranks < due[:, None])[..., None], windows, PAD)
        return lax.all_to_all(windows, meshes.AXIS, 0, 0).ravel(), lax.all_gather(due, meshes.AXIS)

    return exchange(ids, boundary, first)
