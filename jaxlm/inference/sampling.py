"""Draw sentences from a model, many at a time."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxlm.errors import InputError, check_integer, check_interval
from jaxlm.inference import blocks
from jaxlm.inference.scoring import context_window
from jaxlm.model import Ids, Model, Sampler, is_traced, last_tokens, scoring_width, signature
from jaxlm.runtime import devices, forks, tuning
from jaxlm.streams import PAD, Alphabet

# Draw from any model by building its distribution, which can then be tempered and cut.

# Within this factor of 1, float32 can divide by a temperature.
HOTTEST = 1e20


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ShapedSampler:
    """A `Sampler` whose state is the window of context, and whose attempts never fail."""

    model: Any
    temperature: Any
    top_p: Any
    top_k: int | None = field(metadata={"static": True})

    def start(self, context: Ids) -> Int[Array, " tokens"]:
        return jnp.asarray(context)

    def attempt(
        self, key: PRNGKeyArray, context: Int[Array, " size"]
    ) -> tuple[Int[Array, ""], Int[Array, " size"]]:
        log_probs = self.model.next_log_probs(context)
        logits = (log_probs - log_probs.max()) / jnp.clip(self.temperature, 1 / HOTTEST, HOTTEST)
        token = _categorical(key, _truncate(logits, self.top_k, self.top_p))
        return token, jnp.append(context, token)[1:]


def _categorical(key: Array, logits: Float[Array, " vocabulary"]) -> Int[Array, ""]:
    """Draw a group of tokens, then one of it: 2 sqrt(V) random numbers, where one stage needs V.

    The largest logit must be 0.
    """
    side = math.isqrt(len(logits) - 1) + 1
    groups = jnp.pad(logits, (0, -len(logits) % side), constant_values=-jnp.inf).reshape(-1, side)
    group_key, token_key = jax.random.split(key)
    group = jax.random.categorical(group_key, jnp.log(jnp.exp(groups).sum(axis=1)))
    return (group * side + jax.random.categorical(token_key, groups[group])).astype(jnp.int32)


def _truncate(
    logits: Float[Array, " vocabulary"], top_k: int | None, top_p: float | Array | None
) -> Float[Array, " vocabulary"]:
    """Rule out all but the likeliest tokens. Among equals, the lower id stays."""
    if top_k is None and top_p is None:
        return logits
    ranked = jnp.sort(logits)[::-1] if top_k is None else jax.lax.top_k(logits, top_k)[0]
    kept: Any = len(ranked)
    if top_p is not None:
        kept = 1 + jnp.count_nonzero(jnp.cumsum(jax.nn.softmax(ranked))[:-1] < top_p)
    above, tied = logits > ranked[kept - 1], logits == ranked[kept - 1]
    return jnp.where(above | (tied & (above.sum() + jnp.cumsum(tied) <= kept)), logits, -jnp.inf)


# Draw sentences from a model, many at a time.

# A lane counts as at least this many numbers of the working set. With more lanes than fill the
# device, most would idle while the last sentences end.
_LANE_WIDTH = 8192
# Ends a row that a model's own sampler has given up, until the row is finished.
_STALLED = PAD - 1
# A traced call cannot know whether any row will stall, so it sets aside few lanes for those.
_SPARE_LANES = 64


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

    A row that reaches `max_length` before its sentence ends holds no boundary. `is_truncated` finds
    such rows, and unless the call is traced, a warning lists them.
    """
    options: Any = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "mesh": mesh}
    rows, last = _draw(model, key, count, prompt, max_length, **options)
    if last is not None:
        warn_if_truncated(is_truncated(last, model.alphabet), max_length, "They hold no boundary")
    return rows


def sample_quietly(
    model: Model,
    key: PRNGKeyArray,
    count: int = 1,
    *,
    prompt: Any = (),
    max_length: int = 200,
    **options: Any,
) -> Int[Array, "count max_length"]:
    """`sample` without its warning, for a caller that expects truncated rows or reports them."""
    return _draw(model, key, count, prompt, max_length, **options)[0]


def is_truncated(
    rows: Int[Array | np.ndarray, "*n length"], alphabet: Alphabet
) -> Bool[Array | np.ndarray | np.bool_, "*n"]:
    """Whether each row from `sample` reached `max_length` before its sentence ended."""
    return (rows[..., -1] != PAD) & (rows[..., -1] != alphabet.boundary)


def warn_if_truncated(truncated: Any, max_length: int, mark: str) -> None:
    """`mark` tells the user how to recognise the truncated samples."""
    if len(found := np.flatnonzero(truncated)):
        listed = ", ".join(map(str, found[:8])) + (", ..." if len(found) > 8 else "")
        warnings.warn(
            f"{len(found):,} of {len(truncated):,} samples (at index {listed}) were truncated at "
            f"the maximum length of {max_length:,}. {mark}; raise the maximum to let them end.",
            stacklevel=3,
        )


def _draw(
    model: Model,
    key: PRNGKeyArray,
    count: int,
    prompt: Any,
    max_length: int,
    *,
    temperature: float | Array = 1.0,
    top_k: int | None = None,
    top_p: float | Array | None = None,
    mesh: Mesh | None = None,
) -> tuple[Array, np.ndarray | None]:
    """The rows of `sample`; and unless they are traced, their last column on the host."""
    forks.check()
    traced = is_traced((model, key, prompt, temperature, top_p))
    if traced and mesh is not None:
        raise InputError("A mesh is driven from the host; under jit, vmap or grad, leave it out.")
    mesh = None if traced else blocks.mesh_for(model, mesh)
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
        blocks.check_same(mesh, "keys or options", model, bits, context, options)
    plain = top_k is None and top_p is None and not is_traced(temperature) and temperature == 1
    fast = model.fast_sampler() if plain and hasattr(model, "fast_sampler") else None
    general = ShapedSampler(model, temperature, top_p, top_k)

    def shape_for(width: int, turns: int) -> _Shape:
        """A lane draws `turns` sentences in one call, and between calls the host hears Ctrl-C."""
        lanes = max(tuning.current().working_set // width, 1)
        rows = -(-count // -(-count // (lanes * turns)))
        return _Shape(rows, max_length, min(lanes, rows), model.alphabet.boundary)

    def run(shape: _Shape, samplers: _Samplers) -> tuple[Array, np.ndarray | None]:
        rows = _in_calls(shape, count, (samplers, key, context), mesh)
        return rows, None if is_traced(rows) else jax.device_get(lax.index_in_dim(rows, -1, 1))

    wide = shape_for(max(scoring_width(model), model.alphabet.size, _LANE_WIDTH), turns=8)
    if fast is None:
        return run(wide, _Samplers(None, general))
    narrow = shape_for(_LANE_WIDTH, turns=64)
    if not traced:  # rows seldom stall, so the code that finishes them is compiled only on demand
        rows, last = run(narrow, _Samplers(fast, None))
        if last is not None and (last == _STALLED).any():
            return run(wide, _Samplers(fast, general))
        if last is not None:
            return rows, last
    spare = min(wide.lanes, _SPARE_LANES)
    return run(narrow._replace(spare_lanes=spare), _Samplers(fast, general))


class _Shape(NamedTuple):
    rows: int
    max_length: int
    lanes: int
    boundary: int
    # How many lanes finish the stalled rows, if fewer than `lanes`.
    spare_lanes: int | None = None


class _Samplers(NamedTuple):
    """The model's own sampler begins every row, and the general one finishes what is left."""

    fast: Sampler | None
    general: ShapedSampler | None


class _Lane(NamedTuple):
    """One sentence in the making. `turn` counts the sentences that were begun before it."""

    turn: Array
    length: Array
    attempts: Array
    state: Any


def _in_calls(
    shape: _Shape, count: int, given: tuple[_Samplers, Array, Any], mesh: Mesh | None
) -> Array:
    """Each device of a mesh keeps the lanes that one alone would have, so that it rounds alike."""
    rows = -(-shape.rows // blocks.mesh_width(given, mesh))
    static, firsts = (signature(given[0]), shape._replace(rows=rows)), range(0, count, rows)
    if mesh is not None:
        results = blocks.each_result(mesh, _sentences, static, given, np.int32, firsts)
        return jnp.asarray(np.concatenate([*results])[:count])
    parts: list[Array] = []
    for first in firsts:
        if parts and not is_traced(parts[-1]):
            parts[-1].block_until_ready()
        parts.append(_sentences(*static, *given, first))
    return parts[0] if rows == count else jnp.concatenate(parts)[:count]


@jax.jit(static_argnums=(0, 1))
def _sentences(
    _signature: int,
    shape: _Shape,
    samplers: _Samplers,
    key: Array,
    context: Array,
    first: int | Array,
) -> Int[Array, "rows max_length"]:
    """The sentences from number `first` on."""
    fast, general = samplers
    sampler: Any = fast or general
    zero, state = jnp.int32(0), sampler.start(context)

    def begin(turn: Array) -> _Lane:
        return _Lane(turn, zero, zero, state)

    # A model that sums to one needs fewer attempts for a token than it has orders.
    patience = None if fast is None else 4 * (len(context) + 1)
    blank = jnp.full((shape.rows, shape.max_length), PAD, jnp.int32)
    tokens = _fill(blank, shape, sampler, key, first, begin, patience=patience)
    if fast is None or general is None:
        return tokens
    return _finish(tokens, shape, general, key, context, first)


def _finish(
    tokens: Array, shape: _Shape, sampler: Sampler, key: Array, context: Array, first: int | Array
) -> Int[Array, "rows max_length"]:
    """Continue the stalled rows. Their rejected proposals say nothing about the next token, so the
    sentences still follow the model's distribution exactly.
    """
    stalled = tokens[:, -1] == _STALLED
    queue = jnp.flatnonzero(stalled, size=shape.rows).astype(jnp.int32)

    def begin(turn: Array) -> _Lane:
        drawn = tokens[queue[turn]]
        length = jnp.sum(drawn > PAD, dtype=jnp.int32)
        window = lax.dynamic_slice_in_dim(jnp.append(context, drawn), length, len(context))
        return _Lane(turn, length, length, sampler.start(window))

    shape = shape._replace(lanes=shape.spare_lanes or shape.lanes)
    cleared = jnp.maximum(tokens, PAD)
    return _fill(cleared, shape, sampler, key, first, begin, queue=(queue, stalled.sum()))


def _fill(
    tokens: Array,
    shape: _Shape,
    sampler: Sampler,
    key: Array,
    first: int | Array,
    begin: Callable[[Array], _Lane],
    patience: int | None = None,
    queue: tuple[Array, Array] | None = None,
) -> Int[Array, "rows max_length"]:
    """Draw into every row, or into those of a `queue`, which is row numbers and their count.

    A lane that ends one sentence begins the next, so that none idles while the longest is drawn.
    It gives up a row that has taken well over `patience` attempts a token, and marks it stalled.
    """
    turns = shape.rows if queue is None else queue[1]

    def row_of(turn: Array) -> Array:
        return turn if queue is None else jnp.where(turn < turns, queue[0][turn], shape.rows + turn)

    def attempt(lane: _Lane) -> tuple[Array, _Lane]:
        own = jax.random.fold_in(jax.random.fold_in(key, first + row_of(lane.turn)), lane.attempts)
        # By default a GPU multiplies in float32 for one lane, and in TF32 for many.
        with jax.default_matmul_precision("float32"):
            token, state = sampler.attempt(own, lane.state)
        return token, _Lane(lane.turn, lane.length + (token != PAD), lane.attempts + 1, state)

    def renew(ended: Array, turn: Array, lane: _Lane) -> _Lane:
        return jax.tree.map(partial(jnp.where, ended), begin(turn), lane)

    def advance(carry: tuple[_Lane, Array]) -> tuple[_Lane, Array]:
        before, tokens = carry
        drawn, lanes = jax.vmap(attempt)(before)
        ended = (drawn == shape.boundary) | (lanes.length == shape.max_length)
        places = before.length
        if patience is not None:
            stalls = (drawn == PAD) & (lax.div(before.attempts, np.int32(patience)) > places + 16)
            drawn, ended = jnp.where(stalls, _STALLED, drawn), ended | stalls
            places = jnp.where(stalls, shape.max_length - 1, places)
        tokens = tokens.at[row_of(before.turn), places].set(drawn, mode="drop", unique_indices=True)
        following = lanes.turn.max() + jnp.cumsum(ended, dtype=jnp.int32)
        return jax.vmap(renew)(ended, following, lanes), tokens

    lanes = jax.vmap(begin)(jnp.arange(shape.lanes, dtype=jnp.int32))
    return lax.while_loop(lambda carry: carry[0].turn.min() < turns, advance, (lanes, tokens))[1]
