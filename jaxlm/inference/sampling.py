"""Draw sentences from a model, many at a time."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, PRNGKeyArray

from jaxlm import devices, tuning
from jaxlm.errors import InputError, check_integer, check_interval
from jaxlm.inference import spreading
from jaxlm.inference.scoring import context_window
from jaxlm.inference.shaping import HOTTEST, ShapedSampler
from jaxlm.model import Ids, Model, Sampler, is_traced, last_tokens, scoring_width, signature
from jaxlm.text.streams import PAD

# A lane counts as at least this many numbers of the working set. With more lanes than fill the
# device, most would idle while the last sentences end.
_LANE_WIDTH = 8192


def sample(
    model: Model,
    key: PRNGKeyArray,
    count: int = 1,
    *,
    prompt: Any = (),
    max_length: int = 200,
    temperature: float | Array = 1.0,
    top_k: int | None = None,
    top_p: float | Array | None = None,
    mesh: Mesh | None = None,
) -> Int[Array, "count max_length"]:
    """`count` continuations of the ids in `prompt`, one a row, padded after the boundary.

    The distribution is tempered, cut to its `top_k` likeliest tokens, then cut to the fewest that
    hold `top_p` of what is left (Holtzman et al. 2020). A temperature of 0 takes the likeliest
    token. A row's random numbers depend on the key and the row's own number, not on `count`, nor
    on the `mesh` whose devices share the rows. Matrix products have float32 precision, so another
    `count` changes a row only if rounding decides a draw.
    """
    traced = is_traced((model, key, prompt, temperature, top_p))
    if traced and mesh is not None:
        raise InputError("A mesh is driven from the host; under jit, vmap or grad, leave it out.")
    mesh = None if traced else spreading.mesh_for(model, mesh)
    check_integer("The number of samples", count, 1)
    check_integer("The maximum length", max_length, 1)
    if top_k is not None:
        check_integer("Top-k", top_k, 1)
        top_k = min(top_k, model.alphabet.size)
    if not is_traced(temperature):
        check_interval("The temperature", float(temperature), 0, math.inf, "[)")
        top_k = 1 if temperature == 0 else top_k
        temperature = min(float(temperature), HOTTEST)
    if top_p is not None and not is_traced(top_p):
        check_interval("Top-p", float(top_p), 0, 1, "(]")
        top_p = None if top_p == 1 else top_p
    work = f"sampling {count:,} sentences of up to {max_length:,} tokens"
    devices.require_memory(16 * count * max_length, work, "Ask for fewer, or shorter ones.")

    if is_traced(prompt):
        context: Any = last_tokens(prompt, model.context_size)
    else:
        context = context_window(model, prompt)
    if mesh is not None:
        options = count, max_length, float(temperature), top_k, top_p and float(top_p)
        bits = np.asarray(jax.random.key_data(key))
        spreading.check_same(mesh, "keys or options", model, bits, context, options)
    plain = top_k is None and top_p is None and not is_traced(temperature) and temperature == 1
    sampler: Any = model._sampler() if plain and hasattr(model, "_sampler") else None
    if sampler is not None:
        width, turns = _LANE_WIDTH, 64
    else:
        sampler = ShapedSampler(model, temperature, top_p, top_k)
        width, turns = max(scoring_width(model), model.alphabet.size, _LANE_WIDTH), 8
    lanes = max(tuning.current().working_set // width, 1)
    # A lane draws `turns` sentences in one call, and between calls the host hears Ctrl-C.
    calls = -(-count // (lanes * turns))
    rows = -(-count // calls)
    shape = _Shape(rows, max_length, min(lanes, rows), model.alphabet.boundary)
    if mesh is not None:
        return _over_mesh(mesh, shape, count, (sampler, key, context))
    draw = partial(_sentences, signature(sampler), shape, sampler, key, context)
    parts = [draw(0)]
    for first in range(rows, count, rows):
        if not is_traced(parts):
            parts[-1].block_until_ready()
        parts.append(draw(first))
    return jnp.concatenate(parts)[:count]


class _Shape(NamedTuple):
    rows: int
    max_length: int
    lanes: int
    boundary: int


class _Lane(NamedTuple):
    """One sentence in the making."""

    row: Array
    length: Array
    attempts: Array
    state: Any


def _over_mesh(mesh: Mesh, shape: _Shape, count: int, given: tuple[Sampler, Array, Any]) -> Array:
    """Each device keeps the lanes that one alone would have, so that it rounds alike."""
    rows = -(-shape.rows // spreading.width(given, mesh))
    static, firsts = (signature(given[0]), shape._replace(rows=rows)), range(0, count, rows)
    parts = spreading.each_result(mesh, _sentences, static, given, np.int32, firsts)
    return jnp.asarray(np.concatenate([*parts])[:count])


@jax.jit(static_argnums=(0, 1))
def _sentences(
    _signature: int, shape: _Shape, sampler: Sampler, key: Array, context: Ids, first: int | Array
) -> Int[Array, "rows max_length"]:
    """The sentences from number `first` on. A lane that ends one begins the next, so that none
    idles while the longest is drawn.
    """
    zero, state = jnp.int32(0), sampler.start(context)

    def attempt(lane: _Lane) -> tuple[Array, _Lane]:
        own = jax.random.fold_in(jax.random.fold_in(key, first + lane.row), lane.attempts)
        # By default a GPU multiplies in float32 for one lane, and in TF32 for many.
        with jax.default_matmul_precision("float32"):
            token, state = sampler.attempt(own, lane.state)
        return token, _Lane(lane.row, lane.length + (token != PAD), lane.attempts + 1, state)

    def begin(row: Array) -> _Lane:
        return _Lane(row, zero, zero, state)

    def renew(ended: Array, row: Array, lane: _Lane) -> _Lane:
        return jax.tree.map(partial(jnp.where, ended), begin(row), lane)

    def advance(carry: tuple[_Lane, Array]) -> tuple[_Lane, Array]:
        before, tokens = carry
        drawn, lanes = jax.vmap(attempt)(before)
        tokens = tokens.at[before.row, before.length].set(drawn, mode="drop", unique_indices=True)
        ended = (drawn == shape.boundary) | (lanes.length == shape.max_length)
        rows = lanes.row.max() + jnp.cumsum(ended, dtype=jnp.int32)
        return jax.vmap(renew)(ended, rows, lanes), tokens

    lanes = jax.vmap(begin)(jnp.arange(shape.lanes, dtype=jnp.int32))
    blank = jnp.full((shape.rows, shape.max_length), PAD, jnp.int32)
    return jax.lax.while_loop(lambda c: c[0].row.min() < shape.rows, advance, (lanes, blank))[1]
