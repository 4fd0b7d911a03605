"""Ask a model about every position of a stream, for work that needs more than `log_probs`."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxlm.inference.blocks import each_result, mesh_for, mesh_width
from jaxlm.inference.decoding import score_next
from jaxlm.inference.scoring import with_context
from jaxlm.model import Ids, Model, scoring_width, signature
from jaxlm.runtime import threads, tuning
from jaxlm.streams import PAD

# `query(model, contexts, tokens, *arguments)` is pure, and gives a row for each position.
Query = Callable[..., Array]


def distribution_width(model: Model) -> int:
    """About how many numbers one call of `next_log_probs` holds."""
    return max(model.alphabet.size, scoring_width(model)) + model.context_size


def map_positions(query: Query, model: Model, stream: Ids) -> Array:
    """The rows of a query, as a pure function. A long stream goes in a loop, to bound memory."""
    size, length = model.context_size, np.size(stream)
    steps = max(-(-length // _most(distribution_width(model))), 1)
    block = -(-length // steps)
    ids = jnp.asarray(stream, jnp.int32)
    ids = jnp.pad(ids, (size, steps * block - length), constant_values=PAD)
    if steps == 1:
        return _ask(query, model, ids)

    def step(start: Array) -> Array:
        return _ask(query, model, jax.lax.dynamic_slice_in_dim(ids, start, size + block))

    return jnp.concatenate(jax.lax.map(step, block * jnp.arange(steps)))[:length]


def each_block(
    query: Query,
    width: int,
    model: Model,
    stream: Int[np.ndarray, " tokens"],
    *arguments: Any,
    places: Int[np.ndarray, " places"] | None = None,
    mesh: Mesh | None = None,
) -> Iterator[tuple[Int[np.ndarray, " _block"], np.ndarray]]:
    """The tokens of a checked stream and their rows, a block at a time, on the host. The query
    holds about `width` numbers for each position. With `places`, only those positions are asked.
    """
    asked = stream if places is None else stream[places]
    size, block, mesh = model.context_size, _most(width), mesh_for(model, mesh)
    while block // 16 >= max(len(asked) // mesh_width(model, mesh), 32):
        block //= 16
    starts, static = range(0, len(asked), block), (signature(model), query)

    def ids(start: int) -> np.ndarray:
        if places is None:
            return with_context(stream, start, block, size)
        where = with_context(places, start, block, 0)[:, None] + np.arange(-size, 1)
        return np.where(where < 0, PAD, stream.take(where, mode="clip"))

    def cut(start: int, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        tokens = asked[start : start + block]
        return tokens, np.asarray(rows)[: len(tokens)]

    if mesh is not None:
        results = each_result(mesh, _ask_any, static, (model, arguments), ids, starts)
        return map(cut, starts, results)
    model, shape = jax.device_put(model), jax.ShapeDtypeStruct(ids(0).shape, np.int32)
    # Compiled here, because JAX's settings, the default device among them, belong to one thread.
    ask = _ask_any.lower(*static, model, arguments, shape).compile()
    return threads.streamed(
        lambda start: cut(start, ask(model, arguments, ids(start))),
        starts,
        tuning.current().threads,
    )


def token_log_probs(
    model: Model,
    stream: Int[np.ndarray, " tokens"],
    token: int,
    places: Int[np.ndarray, " places"],
    mesh: Mesh | None = None,
) -> Float[np.ndarray, " places"]:
    """The log-probability that `token` would have at each of some places of a checked stream."""
    mesh = mesh_for(model, mesh)
    if hasattr(model, "score_by_parts"):
        return model.score_by_parts(lambda part: token_log_probs(part, stream, token, places, mesh))
    alone, among_all = (model.context_size + 1) * scoring_width(model), distribution_width(model)
    query, width = (_alone, alone) if alone < among_all else (_among_all, among_all)
    blocks = each_block(query, width, model, stream, np.int32(token), places=places, mesh=mesh)
    return np.concatenate([np.zeros(0), *(rows for _, rows in blocks)])


def _alone(model: Model, contexts: Array, _: Array, token: Array) -> Array:
    return score_next(model, contexts, model.context_size, candidates=token)[:, 0]


def _among_all(model: Model, contexts: Array, _: Array, token: Array) -> Array:
    return jax.vmap(model.next_log_probs)(contexts)[:, token]


def _most(width: int) -> int:
    return max(tuning.current().working_set // width, 1)


def _ask(query: Query, model: Model, ids: Int[Array, "*ids"], *arguments: Any) -> Array:
    """`ids` start with the context of the first position, or have a row for each position."""
    if ids.ndim == 2:
        return query(model, ids[:, :-1], ids[:, -1], *arguments)
    size = model.context_size
    contexts = ids[jnp.arange(len(ids) - size)[:, None] + jnp.arange(size)]
    return query(model, contexts, ids[size:], *arguments)


@jax.jit(static_argnums=(0, 1))
def _ask_any(_signature: int, query: Query, model: Model, arguments: Any, ids: Array) -> Array:
    return _ask(query, model, ids, *arguments)
