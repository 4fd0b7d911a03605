"""Fit a smoother's parameters to held-out text."""

import math
from dataclasses import fields
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlm import forks
from jaxlm.ngram.counts import Counts
from jaxlm.ngram.estimation import interpolate, log_masses, per_order, statistics
from jaxlm.ngram.index import MISSING, capacity, matches, take
from jaxlm.ngram.smoothers import Context, ModifiedKneserNey, Smoother
from jaxlm.text.streams import PAD, as_corpus

S = TypeVar("S", bound=Smoother)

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
    found += matches(counts._indexes, stream, counts.alphabet.boundary)
    orders, num_contexts = [], 1
    for level, (context, row) in zip(counts._levels, found, strict=True):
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
