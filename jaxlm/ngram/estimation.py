"""Apply a smoother to counts, and fit its parameters to held-out text."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from jaxlm.errors import InputError, check_interval
from jaxlm.model import is_traced
from jaxlm.ngram.counting.counts import CARRY_BITS, Counts, Level
from jaxlm.ngram.index import MISSING, capacity, matches, take, take_alone
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.smoothers import (
    SMOOTHERS,
    Context,
    Discounts,
    ModifiedKneserNey,
    Smoother,
    discounts_of,
)
from jaxlm.runtime import forks, tuning
from jaxlm.streams import PAD, as_corpus

# Apply a smoother to counts, giving a model in back-off form.

S = TypeVar("S", bound=Smoother)


def estimate(counts: Counts, smoother: Smoother | None = None) -> BackoffModel:
    """The model that a smoother, by default modified Kneser-Ney, makes of the counts.

    This is pure: sweep the smoother's parameters with `vmap`, or differentiate through them.
    """
    return smooth(counts, smoother)[0]


def smooth(
    counts: Counts,
    smoother: Smoother | None,
    size: int | None = None,
    dropped: Sequence[Array | None] | None = None,
) -> tuple[BackoffModel, Smoother]:
    """The model, and the smoother with the discounts that were estimated for it, if any were.

    The recursion ends in a uniform distribution of `size` ids. Dropped rows lend all they have.
    """
    smoother = ModifiedKneserNey() if smoother is None else smoother
    fused = sum(level.counts.size for level in counts.levels) <= tuning.current().fused_rows
    log_probs, log_backoffs, estimated = (_smooth_at_once if fused else _smooth)(
        counts.levels,
        per_order(smoother, counts.order),
        dropped or [None] * counts.order,
        size or counts.alphabet.size,
    )
    if estimated is not None:
        smoother = ModifiedKneserNey(estimated.checked())
    return BackoffModel(counts.indexes, log_probs, log_backoffs, counts.alphabet), smoother


def per_order(smoother: S, order: int) -> S:
    """Check a smoother's parameters where they are known, and give each a value for each order."""
    if not isinstance(smoother, tuple(SMOOTHERS.values())):
        raise InputError(f"{smoother!r} is not a smoother; give one such as ngram.KneserNey().")
    for parameter in fields(smoother):
        if (value := getattr(smoother, parameter.name)) is None:
            continue
        name, high = f"The smoother's {parameter.name}", parameter.metadata["high"]
        arrays: Any = jnp if is_traced(value) else np
        value = arrays.asarray(value, "float32")
        shape = (order, *np.shape(high))
        if value.shape not in (shape, shape[1:]):
            raise InputError(
                f"{name} has the shape {value.shape}; give {shape[1:]} for all orders, or {shape}."
            )
        if not is_traced(value):
            for item, bound in np.broadcast(value, high):
                check_interval(name, float(item), 0, float(bound), parameter.metadata["ends"])
        smoother = replace(smoother, **{parameter.name: arrays.broadcast_to(value, shape)})
    return smoother


def statistics(
    smoother: Smoother, level: Level, num_contexts: int, only: Array | None = None
) -> tuple[Real[Array, " rows"], Context]:
    """The counts that a smoother reads, of all rows or `only` some, and their sums by context.

    The sums are of integers, so exact. Those that need 64 bits are then rounded to float32, as the
    formulas would round them.
    """
    with contextlib.nullcontext() if level.carries is None else jax.enable_x64(True):
        counts = level.counts
        if level.carries is not None:
            counts = counts.astype(jnp.int64) + (level.carries.astype(jnp.int64) << CARRY_BITS)
        counts = smoother._counts(counts, level.predecessors.astype(counts.dtype))
        counts = counts if only is None else counts * only
        terms = counts, *(x.astype(jnp.int32) for x in (counts > 0, counts == 1, counts == 2))
        found = (
            counts,
            Context(*(jax.ops.segment_sum(x, level.contexts, num_contexts) for x in terms)),
        )
        return found if level.carries is None else jax.tree.map(jnp.float32, found)


def log_masses(
    smoother: Smoother, h: Context, vocabulary: int, dropped: Context | None = None
) -> tuple[Array, Array]:
    """The log back-off weight and the total of each context. An unseen one backs off whole."""

    def mass(h: Context) -> tuple[Any, Any]:
        return smoother._mass(Context(*(x.astype(jnp.float32) for x in h)), vocabulary)

    lent, total = mass(h)
    if dropped is not None:  # what some n-grams keep is their total less what they lend
        lent_by_dropped, total_of_dropped = mass(dropped)
        lent += total_of_dropped - lent_by_dropped
    seen = h.total > 0
    total = jnp.where(seen, total, 1)
    return safe_log(jnp.where(seen, lent, 1) / total), total


def interpolate(smoother: Smoother, counts: Array, total: Array, log_lower: Array) -> Array:
    """`log(kept / total + lower)`, where `lower` is what the order below adds."""
    share = smoother._kept(counts.astype(jnp.float32)) / total
    # Unlike logaddexp, this keeps the gradient of a share of 0. Where the share is 0, `lower` may
    # be too small for float32, so it is scaled to 1.
    shift = jax.lax.stop_gradient(jnp.where((share > 0) | jnp.isinf(log_lower), 0, log_lower))
    return shift + safe_log(share * jnp.exp(jnp.minimum(-shift, 80)) + jnp.exp(log_lower - shift))


def _smooth(
    levels: tuple[Level, ...], smoother: Smoother, dropped: Sequence[Array | None], vocabulary: int
) -> tuple[tuple[Array, ...], tuple[Array, ...], Discounts | None]:
    """The weights of all orders, and the discounts if they had to be estimated."""
    estimated = None
    if isinstance(smoother, ModifiedKneserNey) and smoother.discounts is None:
        estimated = discounts_of(levels)
        smoother = ModifiedKneserNey(estimated.values)
    uniform = jax.device_put(np.full(1, -math.log(vocabulary), np.float32))
    log_probs, log_backoffs = [uniform], []
    for n, level in enumerate(levels):
        probs, backoffs = _weights(smoother, n, level, dropped[n], log_probs[-1], vocabulary)
        log_probs.append(probs)
        log_backoffs.append(backoffs)
    return tuple(log_probs[1:]), tuple(log_backoffs[1:]), estimated


_smooth_at_once = jax.jit(_smooth, static_argnames="vocabulary")


@jax.jit(static_argnames="vocabulary", inline=True)
def _weights(
    smoother: Smoother,
    n: int | Array,
    level: Level,
    dropped: Array | None,
    lower: Float[Array, " below"],
    vocabulary: int,
) -> tuple[Float[Array, " rows"], Float[Array, " below"]]:
    """The log-probabilities of one order, and the log back-off weights of its contexts."""
    smoother = jax.tree.map(lambda values: values[n], smoother)
    counts, h = statistics(smoother, level, len(lower))
    lost = None
    if dropped is not None:
        lost, counts = statistics(smoother, level, len(lower), dropped)[1], counts * ~dropped
    log_backoffs, totals = log_masses(smoother, h, vocabulary, lost)
    log_lower = take(log_backoffs, level.contexts) + take_alone(lower, level.suffixes)
    return interpolate(smoother, counts, take(totals, level.contexts), log_lower), log_backoffs


def safe_log(x: Array) -> Array:
    """A logarithm whose gradient at 0 is 0, not NaN."""
    return jnp.where(x > 0, jnp.log(jnp.where(x > 0, x, 1)), -jnp.inf)


# Fit a smoother's parameters to held-out text.

_STEPS = 100
# Bounds the log or logit of a parameter, which keeps it inside its open interval in float32.
_RANGE = 15.0


def is_fittable(smoother: Smoother) -> bool:
    return bool(fields(smoother)) and not isinstance(smoother, ModifiedKneserNey)


@forks.checked
def fit(counts: Counts, smoother: S, valid: Any) -> S:
    """The smoother whose parameters, one for each order, make the stream `valid` most likely.

    The search starts from the given parameters. Smoothers without any, and the discounts of
    modified Kneser-Ney, are returned as they are.
    """
    start = per_order(smoother, counts.order)
    stream = as_corpus(valid, counts.alphabet)
    if not is_fittable(smoother):
        return smoother
    stream = np.pad(stream, (0, capacity(len(stream)) - len(stream)), constant_values=PAD)
    return _maximise(start, *_evidence(counts, start, stream), stream != PAD, counts.alphabet.size)


@jax.jit
def _evidence(counts: Counts, smoother: Smoother, stream: Array) -> tuple[Array, Context]:
    """What the formula reads at each order and position, so that no step touches the tables."""
    found = [(jnp.zeros_like(stream), stream)]
    found += matches(counts.indexes, stream, counts.alphabet.boundary)
    orders, num_contexts = [], 1
    for level, (context, row) in zip(counts.levels, found, strict=True):
        adjusted, h = statistics(smoother, level, num_contexts)
        orders.append((_or_zero(adjusted, row), Context(*(_or_zero(x, context) for x in h))))
        num_contexts = len(adjusted)
    return jax.tree.map(lambda *rows: jnp.stack(rows), *orders)


def _or_zero(table: Array, row: Array) -> Array:
    return jnp.where(row == MISSING, 0, take(table, row))


@jax.jit(static_argnames="vocabulary")
def _maximise(start: S, counts: Array, contexts: Context, real: Array, vocabulary: int) -> S:
    import optax  # slow to import, and only fitting needs it

    (parameter,) = fields(start)
    bounded = parameter.metadata["high"] == 1
    free, bind = (jax.scipy.special.logit, jax.nn.sigmoid) if bounded else (jnp.log, jnp.exp)

    def raise_order(lower: Array, order: tuple[S, Array, Context]) -> tuple[Array, None]:
        smoother, count, h = order
        log_backoff, total = log_masses(smoother, h, vocabulary)
        return interpolate(smoother, count, total, log_backoff + lower), None

    def loss(x: S) -> Array:
        uniform = jnp.full(len(real), -math.log(vocabulary), jnp.float32)
        orders = jax.tree.map(bind, x), counts, contexts
        return -jnp.mean(jax.lax.scan(raise_order, uniform, orders)[0], where=real)

    # Rprop reads only the gradient's sign, so one setting suits parameters of any scale.
    optimizer = optax.rprop(0.1, max_step_size=1.0)

    def confine(x: S) -> S:
        return jax.tree.map(lambda value: jnp.clip(value, -_RANGE, _RANGE), x)

    def step(_: Array, carry: tuple[S, Any]) -> tuple[S, Any]:
        x, state = carry
        updates, state = optimizer.update(jax.grad(loss)(x), state)
        return confine(optax.apply_updates(x, updates)), state

    x = confine(jax.tree.map(free, start))
    x, _ = jax.lax.fori_loop(0, _STEPS, step, (x, optimizer.init(x)))
    return jax.tree.map(bind, x)
