"""Place a model on one device, or shard its n-gram tables over a mesh if they outgrow one."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh

from jaxlm.errors import InputError
from jaxlm.model import Model, check_host_call, check_model, is_traced
from jaxlm.ngram.columns import ShardedColumn, as_column, gathered
from jaxlm.ngram.model import BackoffModel
from jaxlm.runtime import cluster, devices, memory, meshes, tuning
from jaxlm.runtime.transfers import to_host, tree_to_device

M = TypeVar("M", bound=Model)
F = TypeVar("F", bound=Callable[..., Model])


def shard(model: M, mesh: Mesh) -> M:
    """Give each device of a mesh an equal part of the rows of every n-gram table.

    This function runs on the host. Every process of a job must call it with the whole model.

    Args:
        model: A `BackoffModel`, or a model that contains one. Its other parts are replicated.
        mesh: The devices, in a mesh of any shape.

    Returns:
        A model of the same type, which gives the same scores and samples.
    """
    check_model(model)
    check_host_call("shard", "shard the model outside jit and pass the result in", model)
    if (flat := meshes.flat(mesh)) is None:
        raise InputError("There is no mesh to shard the model over; give one from jax.make_mesh.")
    ngrams = [*filter(_is_backoff, jax.tree.leaves(model, _is_backoff))]
    if any(map(_is_packed, ngrams)):
        raise InputError(
            "A PackedModel cannot be sharded, so it must fit on each device. Free some memory, "
            "pack it with fewer `bits`, or shard the model that it was packed from."
        )
    arrays = jax.tree.leaves(ngrams)
    if not arrays or any(array.ndim != 1 for array in arrays):
        what = "batch of models" if arrays else type(model).__name__
        raise InputError(f"This {what} cannot be sharded; give a model that has n-gram tables.")
    _require_memory(sum(array.nbytes for array in arrays), flat, "the model")

    def split(values: Any) -> Any:
        if (column := as_column(values)).mesh == flat:
            return column
        return ShardedColumn.from_host(to_host(column.gathered()), flat)

    def place(part: Any) -> Any:
        if _is_backoff(part):
            return jax.tree.map(split, part, is_leaf=meshes.is_sharded)
        return meshes.replicate(part, flat)

    return jax.tree.map(place, model, is_leaf=_is_backoff)


def placed(model: M) -> M:
    """Move a model's NumPy arrays to the current device. A CPU needs no more memory for them."""
    if not tuning.current().host_memory:
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(model) if isinstance(leaf, np.ndarray))
        _require_memory(_with_margin(size), None, "the model")
    return tree_to_device(model)


def fits_one_device(size: int, mesh: Mesh) -> bool:
    """Return whether `size` bytes of tables fit on each device of a mesh."""
    return _with_margin(size) <= _least_free(mesh)


def outgrows(size: int, mesh: Mesh, work: str) -> bool:
    """Return whether `size` bytes of tables need the mesh. Refuse them if it is too small."""
    if fits_one_device(size, mesh):
        return False
    _require_memory(_with_margin(size), mesh, work)
    return True


def keeps_shards(rebuild: F) -> F:
    """Let a host function that rebuilds an n-gram model accept and return a sharded model.

    A packed model is unpacked first, and the result is not packed.
    """

    @functools.wraps(rebuild)
    def through_host(model: Any, *args: Any, **kwargs: Any) -> Model:
        model = model.unpack() if _is_packed(model) and not is_traced(model) else model
        mesh = as_column(model.stored_log_probs[0]).mesh if _is_backoff(model) else None
        if mesh is None or is_traced(model):  # `rebuild` reports a traced model.
            return rebuild(model, *args, **kwargs)
        with jax.default_device(devices.find("cpu")):
            result = rebuild(jax.device_put(gathered(model), may_alias=True), *args, **kwargs)
        return shard(result, mesh)

    return cast(F, through_host)


def _require_memory(size: int, mesh: Mesh | None, work: str) -> None:
    count, device = 1 if mesh is None else mesh.size, devices.current()
    where = f"{count} devices" if count > 1 else devices.describe(device)
    remedy = "Free some memory, or prune the model."
    if device.platform != "cpu":
        remedy += " Scoring and sampling can also shard its n-grams over more devices with `mesh`."
    memory.require(size, f"{work} on {where}", remedy, count * _least_free(mesh))


def _with_margin(size: int) -> int:
    """Allow for the tables' padding, and for the sampler's sum for each row."""
    return size * 5 // 4


def _least_free(mesh: Mesh | None) -> int:
    """Return the least free memory on any process's device, so that all processes decide alike."""
    if mesh is None:
        return devices.free_memory()
    free = []
    for device in mesh.local_devices:
        with jax.default_device(device):
            free.append(devices.free_memory())
    return int(np.concatenate(cluster.gather(np.array(free, np.int64))).min())


def _is_packed(node: Any) -> bool:
    return _is_backoff(node) and node.is_packed


def _is_backoff(node: object) -> bool:
    return isinstance(node, BackoffModel)
