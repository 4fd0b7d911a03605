"""Map a pure function over blocks of one shape, which bounds memory and compiles only once.

On one device, several host threads prepare blocks and fetch results. On a mesh, the model is
replicated and each device takes its own block, so the devices exchange nothing but results. A
sharded model stays as it is, and all its devices work on each block together.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxlm.model import Ids, Model, distribution_width, signature
from jaxlm.runtime import cluster, meshes, tuning
from jaxlm.runtime.threads import prefetch
from jaxlm.streams import PAD

Pure = Callable[..., Array]


class BlockFunction:
    """`function(*static, *operands, block)` as a function of the block alone.

    The operands are inspected and placed once, which takes longer than a call on a small block.
    """

    def __init__(
        self,
        function: Pure,
        operands: tuple[Any, ...],
        *,
        static: tuple[Any, ...] = (),
        mesh: Mesh | None = None,
    ) -> None:
        self.key, self.mesh = (signature(operands), function, static), mesh_for(operands, mesh)
        self.operands = operands if self.mesh else jax.tree.map(_on_device, operands)

    def __call__(self, block: Any) -> Array:
        """Compute one block, without the mesh."""
        return _apply(*self.key, self.operands, block)

    def map(
        self,
        block: Callable[[int], Any],
        starts: range,
        fetch: Callable[[int, Any], Any] = lambda _, result: np.asarray(result),
    ) -> Iterator[Any]:
        """Compute `block(start)` for each start, and yield the results in order.

        `fetch(start, result)` brings a result to the host, and its value is what is yielded. Both
        `block` and `fetch` may run in other threads. To fill the last step on a mesh, `block` is
        also called with starts past the end. Every process of a job receives all the results.
        """
        key, operands = self.key, self.operands
        if not starts:
            return iter(())
        if self.mesh is not None:
            return map(fetch, starts, _map_on_mesh(key, operands, block, starts, self.mesh))
        if len(starts) == 1:
            return iter([fetch(starts[0], self(block(starts[0])))])
        # Compile in this thread, because JAX's settings, such as matmul precision, are per thread.
        program = partial(_apply.lower(*key, operands, block(starts[0])).compile(), operands)
        return map_in_threads(program, lambda call, start: fetch(start, call(block(start))), starts)


def map_in_threads(
    program: Callable[..., Any], work: Callable[[Any, int], Any], starts: range
) -> Iterator[Any]:
    """Run `work(call, start)` for each start in the device's host threads, and yield in order.

    `call` runs `program`. After an error or Ctrl-C it raises instead, so all threads stop promptly.
    """
    workers, stopped, work = tuning.current().threads, threading.Event(), tuning.carried(work)

    def call(*arguments: Any) -> Any:
        if stopped.is_set():
            raise CancelledError
        return program(*arguments)

    with ThreadPoolExecutor(workers) as pool:
        try:
            for future in prefetch((pool.submit(work, call, n) for n in starts), 2 * workers):
                yield future.result()
        finally:
            stopped.set()


def mesh_for(model: Any, mesh: Any) -> Mesh | None:
    """Return the mesh to work on. A sharded model uses its own, whichever mesh is given."""
    given = meshes.flat(mesh)
    return meshes.mesh_of(model) or given


def on_mesh(model: Any, mesh: Mesh | None) -> Any:
    """Replicate a model on a mesh, unless some part of the model is sharded already."""
    return model if mesh is None or meshes.mesh_of(model) else meshes.replicate(model, mesh)


def blocks_per_step(model: Any, mesh: Mesh | None) -> int:
    """Return how many blocks the devices process at the same time."""
    return 1 if mesh is None or meshes.mesh_of(model) else mesh.size


def check_same(mesh: Mesh, what: str, model: Any, *values: Any) -> None:
    """Check that all processes have the same work. Otherwise they would hang or mix results."""
    if mesh.is_multi_process:
        cluster.check_same("models", [np.shape(leaf) for leaf in jax.tree.leaves(model)])
        cluster.check_same(what, *values)


def with_context(stream: np.ndarray, start: int, size: int, context: int) -> np.ndarray:
    """Return `size` ids from `start`, preceded by `context` ids, and padded outside the stream."""
    ids = np.full(context + size, PAD, np.int32)
    real = stream[max(start - context, 0) : start + size]
    ids[max(context - start, 0) :][: len(real)] = real
    return ids


def query_positions(
    query: Pure,
    width: int,
    model: Model,
    stream: Int[np.ndarray, " tokens"],
    *arguments: Any,
    places: Int[np.ndarray, " places"] | None = None,
    mesh: Mesh | None = None,
) -> Iterator[tuple[Int[np.ndarray, " _block"], np.ndarray]]:
    """Evaluate a query at every position of a checked stream, or only at `places`.

    `query(model, contexts, tokens, *arguments)` returns one row for each position, and holds about
    `width` numbers in memory for it. Yield the tokens and the rows of each block.
    """
    tokens = stream if places is None else stream[places]
    context, mesh = model.context_size, mesh_for(model, mesh)
    size = _fitted(_max_positions(width), len(tokens), model, mesh)

    def block(start: int) -> np.ndarray:
        if places is None:
            return with_context(stream, start, size, context)
        windows = with_context(places, start, size, 0)[:, None] + np.arange(-context, 1)
        return np.where(windows < 0, PAD, stream.take(windows, mode="clip"))

    def fetch(start: int, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        return tokens[start : start + size], np.asarray(rows)[: len(tokens) - start]

    function = BlockFunction(_query, (model, arguments), static=(query,), mesh=mesh)
    return function.map(block, range(0, len(tokens), size), fetch)


class Positions(NamedTuple):
    """The positions of a checked stream that are being scored: all of them, or only `places`."""

    stream: Any
    mesh: Mesh | None = None
    places: Int[np.ndarray, " places"] | None = None


def map_stream(
    function: Pure, width: int, model: Model, stream: np.ndarray, mesh: Mesh | None = None
) -> np.ndarray:
    """Evaluate `function(model, ids)` in blocks, on a checked stream that is not empty.

    The function returns one row for each id, and holds about `width` numbers in memory for it.
    """
    context, mesh = model.context_size, mesh_for(model, mesh)
    size = _fitted(max(_max_positions(width), 4 * context), len(stream), model, mesh)
    program = BlockFunction(_after_context, (model,), static=(function,), mesh=mesh)
    block = partial(with_context, stream, size=size, context=context)
    return np.concatenate([*program.map(block, range(0, len(stream), size))])[: len(stream)]


def map_rows(function: Pure, width: int, model: Model, rows: np.ndarray) -> np.ndarray:
    """Evaluate `function(model, rows)` in blocks, on one or more independent rows of ids.

    The function returns one row for each, and holds about `width` numbers in memory for it.
    """
    size = _fitted(_max_positions(width), len(rows), model, None)
    padding = [(0, -len(rows) % size)] + [(0, 0)] * (rows.ndim - 1)
    blocks = np.pad(rows, padding, constant_values=PAD).reshape(-1, size, *rows.shape[1:])
    results = BlockFunction(function, (model,)).map(blocks.__getitem__, range(len(blocks)))
    return np.concatenate([*results])[: len(rows)]


def map_positions(query: Pure, model: Model, stream: Ids, width: int | None = None) -> Array:
    """The pure counterpart of `query_positions`. It loops over the blocks on the device."""
    context, length = model.context_size, np.size(stream)
    steps = max(-(-length // _max_positions(width or distribution_width(model))), 1)
    size = -(-length // steps)
    ids = jnp.asarray(stream, jnp.int32)
    ids = jnp.pad(ids, (context, steps * size - length), constant_values=PAD)
    if steps == 1:
        return _query(query, model, (), ids)

    def step(start: Array) -> Array:
        return _query(query, model, (), jax.lax.dynamic_slice_in_dim(ids, start, context + size))

    return jnp.concatenate(jax.lax.map(step, size * jnp.arange(steps)))[:length]


def _on_device(leaf: Any) -> Any:
    """A scalar costs less to pass with each call than to place."""
    return jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf


def _max_positions(width: int) -> int:
    return max(tuning.current().working_set // width, 1)


def _fitted(size: int, tokens: int, model: Model, mesh: Mesh | None) -> int:
    """Shrink a block for a short text, in steps so large that few shapes are compiled."""
    while size // 16 >= max(tokens // blocks_per_step(model, mesh), 32):
        size //= 16
    return size


def _after_context(function: Pure, model: Model, ids: Array) -> Array:
    return function(model, ids)[model.context_size :]


def _query(query: Pure, model: Model, arguments: Any, ids: Int[Array, "*ids"]) -> Array:
    """`ids` either start with the first position's context, or have one row for each position."""
    if ids.ndim == 2:
        return query(model, ids[:, :-1], ids[:, -1], *arguments)
    size = model.context_size
    contexts = ids[jnp.arange(len(ids) - size)[:, None] + jnp.arange(size)]
    return query(model, contexts, ids[size:], *arguments)


def _map_on_mesh(
    key: tuple[Any, ...], operands: Any, block: Callable[[int], Any], starts: range, mesh: Mesh
) -> Iterator[np.ndarray]:
    count, example = blocks_per_step(operands, mesh), np.asarray(block(starts[0]))
    sharding = meshes.split(mesh) if count > 1 else meshes.replicated(mesh)
    operands, shape = on_mesh(operands, mesh), (count, *example.shape)
    with jax.set_mesh(mesh):  # This overrides any mesh that the caller has set.
        like = jax.ShapeDtypeStruct(shape, example.dtype, sharding=sharding)
        program = _step.lower(key, mesh, operands, like).compile()
    if mesh.is_multi_process:
        cluster.wait()

    def dispatch(first: int) -> tuple[int, Array]:
        def shard(index: Any) -> np.ndarray:
            return np.asarray(block(starts[first] + (index[0].start or 0) * starts.step))[None]

        return first, program(operands, jax.make_array_from_callback(shape, sharding, shard))

    for first, results in prefetch(map(dispatch, range(0, len(starts), count)), 2):
        yield from np.asarray(results)[: len(starts) - first]


@jax.jit(static_argnums=(0, 1, 2))
def _apply(_signature: int, function: Pure, static: Any, operands: Any, block: Array) -> Array:
    return function(*static, *operands, block)


@jax.jit(static_argnums=(0, 1))
def _step(key: tuple[Any, ...], mesh: Mesh, operands: Any, blocks: Array) -> Array:
    """Apply the function to one block on each device, or to one block on all of them."""

    def on_device(operands: Any, blocks: Array) -> Array:
        return _apply(*key, operands, blocks[0])[None]

    if len(blocks) > 1:
        # `check_vma` is off so that a model's loops need not know that they run under `shard_map`.
        specs: Any = {"in_specs": (jax.P(), jax.P(meshes.AXIS)), "out_specs": jax.P(meshes.AXIS)}
        results = jax.shard_map(on_device, mesh=mesh, check_vma=False, **specs)(operands, blocks)
    else:
        results = on_device(operands, blocks)
    if mesh.is_multi_process:
        return jax.lax.with_sharding_constraint(results, meshes.replicated(mesh))
    return results
