"""Many devices as one row, over which work and tables are split."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxlm.errors import InputError

AXIS = "devices"


def flat(mesh: Any) -> Mesh | None:
    """The devices of a user's mesh, of any shape, along `AXIS`."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise InputError(
            f"The mesh is a {type(mesh).__name__}; give one such as "
            'jax.make_mesh((jax.device_count(),), ("devices",)).'
        )
    return Mesh(np.ravel(mesh.devices), (AXIS,))


def split(mesh: Mesh) -> NamedSharding:
    """Equal parts of the first axis."""
    return NamedSharding(mesh, jax.P(AXIS))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, jax.P())


def holding(tree: Any) -> Mesh | None:
    """The mesh over which some part of a pytree is split, if any is."""
    for part in jax.tree.leaves(tree, _is_table):
        if _is_table(part):
            return flat(part.mesh)
        if _is_concrete(part) and not part.is_fully_replicated:
            return flat(getattr(part.sharding, "mesh", None))
    return None


def replicate(tree: Any, mesh: Mesh | None) -> Any:
    """With its arrays on every device, unless it is split already. Copies that exist are reused,
    and each process supplies its own.
    """
    if mesh is None or holding(tree):
        return tree
    everywhere = replicated(mesh)

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            leaf = jax.device_put(leaf, mesh.local_devices[0])
        if not _is_concrete(leaf) or leaf.sharding == everywhere:
            return leaf
        held = {shard.device: shard.data for shard in leaf.addressable_shards}
        some = next(iter(held.values()))
        copies = [jax.device_put(held.get(device, some), device) for device in mesh.local_devices]
        return jax.make_array_from_single_device_arrays(leaf.shape, everywhere, copies)

    return jax.tree.map(copy, tree)


def _is_table(node: Any) -> bool:
    """A sharded table names its mesh, so that it is known under `jit` too."""
    return isinstance(getattr(node, "mesh", None), Mesh)


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
