"""Run a pure function on many inputs over a mesh, one input to a device.

A model is copied to every device, and the devices exchange nothing but results. One that is
sharded stays as it is, and all its devices work on each input together.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxlm.runtime import cluster, meshes
from jaxlm.runtime.meshes import AXIS

# Some inputs are made and copied while another is worked on.
IN_FLIGHT = 3


def mesh_for(model: Any, mesh: Any) -> Mesh | None:
    """A sharded model works on its own mesh, whichever is given."""
    given = meshes.flat(mesh)
    return meshes.holding(model) or given


def mesh_width(model: Any, mesh: Mesh | None) -> int:
    """How many inputs are worked on at once."""
    return 1 if mesh is None or meshes.holding(model) else mesh.size


def check_same(mesh: Mesh, what: str, model: Any, *values: Any) -> None:
    """Processes that differ in their work would wait for each other, or mix their results."""
    if mesh.is_multi_process:
        cluster.check_same("models", [np.shape(leaf) for leaf in jax.tree.leaves(model)])
        cluster.check_same(what, *values)


def each_result(
    mesh: Mesh,
    function: Callable[..., Array],
    static: tuple[Any, ...],
    shared: tuple[Any, ...],
    make: Callable[[int], Any],
    starts: range,
) -> Iterator[np.ndarray]:
    """`function(*static, *shared, make(start))` for each start, in every process. To fill the
    last step, `make` is also asked for starts past the end.
    """
    size, example = mesh_width(shared, mesh), np.asarray(make(starts.start))
    layout = meshes.split(mesh) if size > 1 else meshes.replicated(mesh)
    shared, shape = meshes.replicate(shared, mesh), (size, *example.shape)
    with jax.set_mesh(mesh):  # in place of any that the caller has set
        like = jax.ShapeDtypeStruct(shape, example.dtype, sharding=layout)
        step = _step.lower(function, static, mesh, shared, like).compile()
    if mesh.is_multi_process:
        cluster.wait()

    def own(first: int, index: tuple[slice, ...]) -> np.ndarray:
        return np.asarray(make(first + (index[0].start or 0) * starts.step))[None]

    pending: deque[tuple[Array, int]] = deque()
    for done in range(0, len(starts), size):
        inputs = jax.make_array_from_callback(shape, layout, partial(own, starts[done]))
        pending.append((step(shared, inputs), len(starts) - done))
        while pending and (len(pending) == IN_FLIGHT or done + size >= len(starts)):
            results, real = pending.popleft()
            yield from np.asarray(results)[:real]


@jax.jit(static_argnums=(0, 1, 2))
def _step(
    function: Callable[..., Array], static: tuple[Any, ...], mesh: Mesh, shared: Any, inputs: Array
) -> Array:
    def one(shared: Any, inputs: Array) -> Array:
        return function(*static, *shared, inputs[0])[None]

    if len(inputs) > 1:  # unchecked, because a model's loops need not know that they are mapped
        specs: Any = {"in_specs": (jax.P(), jax.P(AXIS)), "out_specs": jax.P(AXIS)}
        results = jax.shard_map(one, mesh=mesh, check_vma=False, **specs)(shared, inputs)
    else:
        results = one(shared, inputs)
    if mesh.is_multi_process:
        return jax.lax.with_sharding_constraint(results, meshes.replicated(mesh))
    return results
