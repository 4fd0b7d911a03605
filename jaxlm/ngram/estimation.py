"""Apply a smoother to counts, and choose its parameters.

Input: `Counts` and a `Smoother`. Output: a `BackoffModel` that shares the counts' indexes, so its
rows are the same and in the same order.
"""

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Real

from jaxlm.errors import InputError, check_interval
from jaxlm.model import check_host_call, is_traced
from jaxlm.ngram.columns import MISSING, histogram, take, take_alone
from jaxlm.ngram.counting.counts import CARRY_BITS, CountLevel, Counts, check_counts
from jaxlm.ngram.index import capacity, matches
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.smoothers import (
    ContextCounts,
    ModifiedKneserNey,
    Smoother,
    continuation_counts,
    ranges_of,
)
from jaxlm.runtime import forks, tuning
from jaxlm.streams import PAD, as_corpus

S = TypeVar("S", bound=Smoother)

_FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
_FITTING_STEPS = 100
# This bound on the log or logit of a parameter keeps it inside its open interval in float32.
_FITTING_RANGE = 15.0
# The rounding error that is allowed in a sum of probabilities, or in a mean log-probability.
_TOLERANCE = 1e-4


def estimate(counts: Counts, smoother: Smoother | None = None) -> BackoffModel:
    """Smooth counts into a model.

    This function is pure, so `vmap` can sweep the smoother's parameters and `grad` can
    differentiate through them.

    Args:
        counts: The counts of a corpus.
        smoother: The smoother, by default `ModifiedKneserNey()`.

    Returns:
        A model with the order and the n-grams of `counts`.

    Examples:
        >>> counts = ngram.count([1, 2, 1, 0], jaxlm.Alphabet(3), order=2)
        >>> model = ngram.estimate(counts, ngram.MLE())
        >>> jnp.exp(model.log_probs(jnp.array([1, 0]))).round(3).tolist()
        [1.0, 0.5]
    """
    check_counts(counts)
    return smooth(counts, smoother)[0]


def modified_discounts(counts: Counts) -> Float[Array, "order 3"]:
    """Estimate the discounts of modified Kneser-Ney in closed form. This function is pure.

    If `n_k` n-grams have the adjusted count `k`, then `D_k = k - (k + 1) Y n_(k+1) / n_k` with
    `Y = n_1 / (n_1 + 2 n_2)` (Chen and Goodman 1998). An order whose discounts are undefined or
    outside `(0, k]` gets 0.5, 1 and 1.5. Outside `jit`, a warning names those orders.

    Args:
        counts: The counts of a corpus.

    Returns:
        `D_1`, `D_2` and `D_3` for each order, of shape `[order, 3]`.
    """
    forks.check()
    check_counts(counts)
    return _discounts(counts.levels).checked()


@forks.checked
def fit(counts: Counts, smoother: S, valid: Any) -> S:
    """Fit a smoother's parameters to held-out text. This function runs on the host.

    Args:
        counts: The counts of the training corpus.
        smoother: The smoother, whose parameters start the search.
        valid: The held-out ids, of shape `[tokens]`.

    Returns:
        The smoother whose parameters, of shape `[order]`, make `valid` most likely. A smoother
            without parameters, or a `ModifiedKneserNey`, is returned unchanged.

    Raises:
        InputError: If the search takes a smoother of your own to parameters that give no
            probability distribution, or that are worse than those at the start.
    """
    check_counts(counts)
    check_host_call("fit", "differentiate through `estimate` instead", valid)
    start = per_order(smoother, counts.order)
    stream = as_corpus(valid, counts.alphabet)
    if not is_fittable(smoother):
        return smoother
    stream = np.pad(stream, (0, capacity(len(stream)) - len(stream)), constant_values=PAD)
    held_out = *_evidence(counts, start, stream), stream != PAD, counts.alphabet.size
    fitted = _maximize(start, *held_out)
    if not _is_built_in(smoother):
        _check_masses(counts, start, "The smoother")
        _check_masses(counts, fitted, "The fitted smoother")
        if not _loss(fitted, *held_out) <= _loss(start, *held_out) + _TOLERANCE:
            raise InputError(
                f"Fitting made {type(smoother).__name__} worse on `valid`. Start from other "
                "values, or narrow their ranges with `ngram.parameter`."
            )
    return fitted


def smooth(
    counts: Counts,
    smoother: Smoother | None,
    size: int | None = None,
    dropped: Sequence[Array | None] | None = None,
) -> tuple[BackoffModel, Smoother]:
    """Return the model, and the smoother with any discounts that were estimated for it.

    The recursion ends in a uniform distribution over `size` ids. The rows that are marked as
    `dropped` give all their mass to the order below.
    """
    smoother = ModifiedKneserNey() if smoother is None else smoother
    fused = sum(level.counts.size for level in counts.levels) <= tuning.current().fused_rows
    log_probs, log_backoffs, estimated = (_smooth_at_once if fused else _smooth)(
        counts.levels,
        per_order(smoother, counts.order),
        dropped or [None] * counts.order,
        size or counts.alphabet.size,
    )
    if isinstance(smoother, ModifiedKneserNey) and estimated is not None:
        smoother = replace(smoother, discounts=estimated.checked())
    if not (_is_built_in(smoother) or is_traced((log_probs, log_backoffs))):
        _check_masses(counts, per_order(smoother, counts.order), "The smoother")
    return BackoffModel(counts.indexes, log_probs, log_backoffs, counts.alphabet), smoother


def is_fittable(smoother: Smoother) -> bool:
    return bool(ranges_of(smoother)) and not isinstance(smoother, ModifiedKneserNey)


def per_order(smoother: S, order: int) -> S:
    """Give each parameter a value for each order, and check those that are not traced."""
    if not isinstance(smoother, Smoother):
        raise InputError(f"{smoother!r} is not a smoother; give one such as ngram.KneserNey().")
    slots = dict(inspect.getmembers(type(smoother), inspect.ismemberdescriptor))
    if extra := {*vars(smoother), *slots} - {each.name for each in fields(smoother)}:
        raise InputError(
            f"The smoother's {min(extra)} would be lost, because it is not a field. Declare the "
            "class with @dataclass(frozen=True), and make each parameter a field."
        )
    for field, (high, ends) in ranges_of(smoother).items():
        if (value := getattr(smoother, field)) is None:
            continue
        name = f"The smoother's {field}"
        arrays: Any = jnp if is_traced(value) else np
        try:
            value = arrays.asarray(value, "float32")
        except (TypeError, ValueError):
            raise InputError(f"{name} is {value!r}; give a number, or one per order.") from None
        shape = (order, *np.shape(high))
        if value.shape not in (shape, shape[1:]):
            raise InputError(
                f"{name} has the shape {value.shape}; give {shape[1:]} for all orders, or {shape}."
            )
        if not is_traced(value):
            for item, bound in np.broadcast(value, np.float32(high)):
                check_interval(name, float(item), 0, float(bound), ends)
        smoother = replace(smoother, **{field: arrays.broadcast_to(value, shape)})
    return smoother


def safe_log(x: Array) -> Array:
    """Return the logarithm, with a gradient of 0 instead of NaN at 0."""
    return jnp.where(x > 0, jnp.log(jnp.where(x > 0, x, 1)), -jnp.inf)


def _is_built_in(smoother: Smoother) -> bool:
    """The built-in formulas are valid over their whole ranges, so they need no further checks."""
    return type(smoother).__module__ == Smoother.__module__


def _check_masses(counts: Counts, smoother: Smoother, name: str) -> None:
    """Refuse a smoother that does not give a probability distribution after every context."""
    below = 1
    for n, level in enumerate(counts.levels):
        own, backoffs = map(np.asarray, _shares(smoother, n, level, below, counts.alphabet.size))
        contexts = np.asarray(level.contexts)
        real = contexts != MISSING
        sums = backoffs + np.bincount(contexts[real], own[real], below)
        if not ((own[real] >= 0).all() and np.allclose(sums, 1, 0, _TOLERANCE)):
            shown = jax.tree.map(lambda values: np.asarray(values).tolist(), smoother)
            raise InputError(
                f"{name} {shown} gives probabilities of order {n + 1} that are negative or do not "
                "sum to 1. Declare the ranges in which its formula holds with `ngram.parameter`, "
                "and make each total equal the reserved mass plus the discounted counts."
            )
        below = len(contexts)


@jax.jit(static_argnames=("num_contexts", "vocabulary"))
def _shares(
    smoother: Smoother, n: int | Array, level: CountLevel, num_contexts: int, vocabulary: int
) -> tuple[Array, Array]:
    """Return the probability that each n-gram of one order keeps, and that each context leaves."""
    smoother = jax.tree.map(lambda values: values[n], smoother)
    counts, h = _statistics(smoother, level, num_contexts)
    log_backoffs, totals = _log_backoffs(smoother, h, vocabulary)
    own = smoother.discounted(counts.astype(jnp.float32)) / take(totals, level.contexts)
    return own, jnp.exp(log_backoffs)


class _Discounts(NamedTuple):
    """The discounts of each order, and whether its counts were enough to estimate them."""

    values: Float[Array, "order 3"]
    usable: Bool[Array, " order"]

    def checked(self) -> Float[Array, "order 3"]:
        """Return the values. Outside `jit`, warn about the orders that use the fallback."""
        if not is_traced(self.usable) and len(orders := np.flatnonzero(~np.asarray(self.usable))):
            warnings.warn(
                f"Using the discounts 0.5, 1 and 1.5 at order {', '.join(map(str, orders + 1))}: "
                "too few rare n-grams to estimate them, as is usual for characters and small "
                "corpora.",
                stacklevel=3,
            )
        return self.values


@jax.jit(inline=True)
def _discounts(levels: tuple[CountLevel, ...]) -> _Discounts:
    adjusted = [continuation_counts(level.counts, level.predecessors) for level in levels]
    n = jnp.array([histogram(counts - 1, 4) for counts in adjusted], "float32")
    k = jnp.arange(1, 4, dtype=jnp.float32)
    # With one common denominator, a discount of exactly 0 cannot round to a tiny positive one.
    below = (n[:, :1] + 2 * n[:, 1:2]) * n[:, :3]
    above = k * below - (k + 1) * n[:, :1] * n[:, 1:]
    usable = jnp.all((n[:, :3] > 0) & (above > 0), axis=1)
    estimated = jnp.minimum(above / jnp.maximum(below, 1), k)
    fallback = jnp.array(_FALLBACK_DISCOUNTS, jnp.float32)
    return _Discounts(jnp.where(usable[:, None], estimated, fallback), usable)


def _smooth(
    levels: tuple[CountLevel, ...],
    smoother: Smoother,
    dropped: Sequence[Array | None],
    vocabulary: int,
) -> tuple[tuple[Array, ...], tuple[Array, ...], _Discounts | None]:
    """Return the weights of all orders, and the discounts if they had to be estimated."""
    estimated = None
    if isinstance(smoother, ModifiedKneserNey) and smoother.discounts is None:
        estimated = _discounts(levels)
        smoother = replace(smoother, discounts=estimated.values)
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
    level: CountLevel,
    dropped: Array | None,
    lower: Float[Array, " below"],
    vocabulary: int,
) -> tuple[Float[Array, " rows"], Float[Array, " below"]]:
    """Return the log-probabilities of one order, and the log back-off weights of its contexts."""
    smoother = jax.tree.map(lambda values: values[n], smoother)
    counts, h = _statistics(smoother, level, len(lower))
    lost = None
    if dropped is not None:
        lost, counts = _statistics(smoother, level, len(lower), dropped)[1], counts * ~dropped
    log_backoffs, totals = _log_backoffs(smoother, h, vocabulary, lost)
    log_lower = take(log_backoffs, level.contexts) + take_alone(lower, level.suffixes)
    return _interpolate(smoother, counts, take(totals, level.contexts), log_lower), log_backoffs


def _statistics(
    smoother: Smoother, level: CountLevel, num_contexts: int, only: Array | None = None
) -> tuple[Real[Array, " rows"], ContextCounts]:
    """Return the adjusted counts of all rows, or of `only` some, and their sums by context.

    The sums are of integers, so they are exact. Sums that need 64 bits are then rounded to float32,
    as the formulas would round them.
    """
    with contextlib.nullcontext() if level.carries is None else jax.enable_x64(True):
        counts = level.counts
        if level.carries is not None:
            counts = counts.astype(jnp.int64) + (level.carries.astype(jnp.int64) << CARRY_BITS)
        counts = smoother.adjusted(counts, level.predecessors.astype(counts.dtype))
        counts = counts if only is None else counts * only
        terms = counts, *(x.astype(jnp.int32) for x in (counts > 0, counts == 1, counts == 2))
        h = ContextCounts(*(jax.ops.segment_sum(x, level.contexts, num_contexts) for x in terms))
        return (counts, h) if level.carries is None else jax.tree.map(jnp.float32, (counts, h))


def _log_backoffs(
    smoother: Smoother, h: ContextCounts, vocabulary: int, dropped: ContextCounts | None = None
) -> tuple[Array, Array]:
    """Return each context's log back-off weight and total. An unseen context has a weight of 1."""

    def masses(h: ContextCounts) -> tuple[Any, Any]:
        return smoother.masses(ContextCounts(*(x.astype(jnp.float32) for x in h)), vocabulary)

    reserved, total = masses(h)
    if dropped is not None:  # The dropped n-grams would have kept their total minus their reserve.
        dropped_reserve, dropped_total = masses(dropped)
        reserved += dropped_total - dropped_reserve
    seen = h.total > 0
    total = jnp.where(seen, total, 1)
    return safe_log(jnp.where(seen, reserved, 1) / total), total


def _interpolate(smoother: Smoother, counts: Array, total: Array, log_lower: Array) -> Array:
    """Return `log(discounted / total + lower)`, where `lower` is what the order below adds."""
    own = smoother.discounted(counts.astype(jnp.float32)) / total
    # Unlike `logaddexp`, this keeps the gradient where `own` is 0. There `lower` may be too small
    # for float32, so it is scaled to 1.
    shift = jax.lax.stop_gradient(jnp.where((own > 0) | jnp.isinf(log_lower), 0, log_lower))
    return shift + safe_log(own * jnp.exp(jnp.minimum(-shift, 80)) + jnp.exp(log_lower - shift))


@jax.jit
def _evidence(counts: Counts, smoother: Smoother, stream: Array) -> tuple[Array, ContextCounts]:
    """Look up what the formula reads at each order and position, so that fitting needs no table."""

    def read(column: Array, row: Array) -> Array:
        return jnp.where(row == MISSING, 0, take(column, row))

    found = [(jnp.zeros_like(stream), stream)]
    found += matches(counts.indexes, stream, counts.alphabet.boundary)
    orders, num_contexts = [], 1
    for level, (context, row) in zip(counts.levels, found, strict=True):
        adjusted, h = _statistics(smoother, level, num_contexts)
        orders.append((read(adjusted, row), ContextCounts(*(read(x, context) for x in h))))
        num_contexts = len(adjusted)
    return jax.tree.map(lambda *rows: jnp.stack(rows), *orders)


@jax.jit(static_argnames="vocabulary", inline=True)
def _loss(
    smoother: S, counts: Array, contexts: ContextCounts, real: Array, vocabulary: int
) -> Array:
    """Return the mean negative log-probability of the real positions, from their `_evidence`."""

    def raise_order(lower: Array, order: tuple[S, Array, ContextCounts]) -> tuple[Array, None]:
        smoother, count, h = order
        log_backoff, total = _log_backoffs(smoother, h, vocabulary)
        return _interpolate(smoother, count, total, log_backoff + lower), None

    uniform = jnp.full(len(real), -math.log(vocabulary), jnp.float32)
    orders = smoother, counts, contexts
    return -jnp.mean(jax.lax.scan(raise_order, uniform, orders)[0], where=real)


@jax.jit(static_argnames="vocabulary")
def _maximize(start: S, counts: Array, contexts: ContextCounts, real: Array, vocabulary: int) -> S:
    import optax  # It is slow to import, and only fitting needs it.

    def transform(x: S, form: Callable[[Array, Any], Array]) -> S:
        for name, (high, _) in ranges_of(x).items():
            if (value := getattr(x, name)) is not None:
                x = replace(x, **{name: form(value, np.float32(high))})
        return x

    def unbounded(value: Array, high: Any) -> Array:
        return jax.scipy.special.logit(value / high) if np.isfinite(high).all() else jnp.log(value)

    def bounded(value: Array, high: Any) -> Array:
        return high * jax.nn.sigmoid(value) if np.isfinite(high).all() else jnp.exp(value)

    def loss(x: S) -> Array:
        return _loss(transform(x, bounded), counts, contexts, real, vocabulary)

    # Rprop reads only the gradient's sign, so one setting suits parameters of any scale.
    optimizer = optax.rprop(0.1, max_step_size=1.0)

    def clip(x: S) -> S:
        return jax.tree.map(lambda value: jnp.clip(value, -_FITTING_RANGE, _FITTING_RANGE), x)

    def step(_: Array, carry: tuple[S, Any]) -> tuple[S, Any]:
        x, state = carry
        updates, state = optimizer.update(jax.grad(loss)(x), state)
        return clip(optax.apply_updates(x, updates)), state

    x = clip(transform(start, unbounded))
    x, _ = jax.lax.fori_loop(0, _FITTING_STEPS, step, (x, optimizer.init(x)))
    return transform(x, bounded)
