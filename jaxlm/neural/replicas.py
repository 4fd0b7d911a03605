"""Data parallelism: each device holds the whole model and takes a part of each batch.

XLA adds up the gradients. Without a mesh, these functions leave all on one device.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxlm.runtime import meshes


def split(batch: Any, mesh: Mesh | None) -> Any:
    """Under `jit`: a part of the examples to each device. The parts need not be equal."""
    return batch if mesh is None else jax.lax.with_sharding_constraint(batch, meshes.split(mesh))


def whole(tree: Any, mesh: Mesh | None) -> Any:
    """Under `jit`: all of it on every device."""
    return tree if mesh is None else jax.lax.with_sharding_constraint(tree, meshes.replicated(mesh))


def in_parallel(loss: Callable[..., Any], mesh: Mesh | None) -> Callable[..., Any]:
    return lambda model, batch, key: loss(model, split(batch, mesh), key)


def place(tree: Any, mesh: Mesh | None) -> Any:
    """Put on every device what each process holds already."""
    if mesh is None:
        return jax.tree.map(jnp.asarray, tree)

    def replicate(leaf: Any) -> jax.Array:
        if is_key(leaf):
            data = replicate(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        leaf = np.asarray(leaf)
        return jax.make_array_from_callback(leaf.shape, meshes.replicated(mesh), leaf.__getitem__)

    return jax.tree.map(replicate, tree)


def local(tree: Any, mesh: Mesh | None) -> Any:
    """One copy on the default device, which a process can use without the others."""
    return tree if mesh is None else jax.device_put(jax.device_get(tree))


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
