"""Split a model's n-gram tables over many devices, when they outgrow one."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh

from jaxlm.errors import InputError
from jaxlm.model import Model, check_model, is_traced
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.sharded_table import ShardedTable
from jaxlm.runtime import cluster, devices, memory, meshes, tuning
from jaxlm.runtime.transfers import to_host, tree_to_device

M = TypeVar("M", bound=Model)
F = TypeVar("F", bound=Callable[..., Model])


def shard(model: M, mesh: Mesh) -> M:
    """The same model, with an equal share of every n-gram table's rows on each device.

    It gives the same scores and samples. Of a model made of models, the other parts are copied to
    every device. All the processes of a job make this call, each with the whole model.
    """
    check_model(model)
    if (row := meshes.flat(mesh)) is None:
        raise InputError("There is no mesh to split the model over; give one from jax.make_mesh.")
    if is_traced(model):
        raise InputError("shard works on the host; call it outside jit, vmap and grad.")
    tables = jax.tree.leaves([*filter(_is_backoff, jax.tree.leaves(model, _is_backoff))])
    if not tables or any(table.ndim != 1 for table in tables):
        what = "batch of models" if tables else type(model).__name__
        raise InputError(f"This {what} cannot be sharded; give a model that has n-gram tables.")
    _require_room(sum(table.nbytes for table in tables), row, "the model")

    def split(table: Any) -> ShardedTable:
        if not _is_sharded(table):
            return ShardedTable.of(to_host(table), row)
        return table if table.mesh == row else ShardedTable.of(table.whole(), row)

    def place(part: Any) -> Any:
        if _is_backoff(part):
            return jax.tree.map(split, part, is_leaf=_is_sharded)
        if not isinstance(part, jax.Array | np.ndarray):
            return part
        whole = np.asarray(part)
        return jax.make_array_from_callback(whole.shape, meshes.replicated(row), whole.__getitem__)

    return jax.tree.map(place, model, is_leaf=_is_backoff)


def placed(model: M) -> M:
    """With its NumPy arrays on the current device. A CPU needs no more memory for them."""
    if not tuning.current().host_memory:
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(model) if isinstance(leaf, np.ndarray))
        _require_room(_with_room(size), None, "the model")
    return tree_to_device(model)


def fits_one_device(size: int, mesh: Mesh | None) -> bool:
    """Whether tables of `size` bytes fit on each device of the mesh, or on the current one."""
    return _with_room(size) <= _least_free(mesh)


def outgrows(size: int, mesh: Mesh | None, work: str) -> bool:
    """Whether tables of `size` bytes need the mesh. Those that it cannot hold are refused."""
    if fits_one_device(size, mesh):
        return False
    _require_room(_with_room(size), mesh, work)
    return mesh is not None


def gathered(model: M) -> M:
    """With its sharded tables whole, on the host. All the processes of a job make this call."""
    return jax.tree.map(lambda x: x.whole() if _is_sharded(x) else x, model, is_leaf=_is_sharded)


def keeps_shards(rebuild: F) -> F:
    """Let a host function from an n-gram model to another take a sharded one, and give one."""

    @functools.wraps(rebuild)
    def through_host(model: Any, *args: Any, **kwargs: Any) -> Model:
        if not (_is_backoff(model) and _is_sharded(table := model.stored_log_probs[0])):
            return rebuild(model, *args, **kwargs)
        with jax.default_device(devices.find("cpu")):
            result = rebuild(jax.device_put(gathered(model), may_alias=True), *args, **kwargs)
        return shard(result, table.mesh)

    return cast(F, through_host)


def _require_room(size: int, mesh: Mesh | None, work: str) -> None:
    count, device = 1 if mesh is None else mesh.size, devices.current()
    where = f"{count} devices" if count > 1 else devices.describe(device)
    remedy = "Free some memory, or prune the model."
    if device.platform != "cpu":
        remedy += " Scoring and sampling can also split its n-grams over more --devices."
    memory.require(size, f"{work} on {where}", remedy, count * _least_free(mesh))


def _with_room(size: int) -> int:
    """Tables are padded, and the sampler keeps a sum for each row."""
    return size * 5 // 4


def _least_free(mesh: Mesh | None) -> int:
    """Over all the processes of a job, which must decide alike."""
    if mesh is None:
        return devices.free_memory()
    free = []
    for device in mesh.local_devices:
        with jax.default_device(device):
            free.append(devices.free_memory())
    return int(np.concatenate(cluster.gather(np.array(free, np.int64))).min())


def _is_backoff(node: object) -> bool:
    return isinstance(node, BackoffModel)


def _is_sharded(node: object) -> bool:
    return isinstance(node, ShardedTable)
