"""The smoothers, and the closed-form discounts of modified Kneser-Ney."""

import math
import warnings
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxlm.model import is_traced
from jaxlm.ngram.counting.counts import Counts, Level
from jaxlm.ngram.index import tally
from jaxlm.runtime import forks

# The smoothers, each a pytree of parameters and two lines of formula.
#
# All have the form `P(w|h) = (kept(c(h,w)) + lent(h) P(w|h')) / total(h)`, where `h'` is the
# context `h` without its oldest token, and the recursion ends in the uniform distribution. A
# parameter is one number, or one for each order from the unigrams up. The names follow Chen and
# Goodman (1998), "An empirical study of smoothing techniques for language modeling".


class Context(NamedTuple):
    """What a smoother knows of a context `h`."""

    total: Array  # c(h)
    distinct: Array  # how many tokens follow it
    once: Array  # how many of them have a count of 1
    twice: Array  # and of 2


@dataclass(frozen=True)
class Smoother:
    """The type of the smoothers below, for annotations. Its hooks are private."""

    def __init_subclass__(cls) -> None:
        # Not `register_dataclass`: its tree structures compare equal across classes, and `jit`
        # would now and then run one smoother's formula for another.
        jax.tree_util.register_pytree_node(
            cls,
            lambda self: ([getattr(self, each.name) for each in fields(self)], cls.__name__),
            lambda _, parameters: cls(*parameters),
        )

    def _counts(self, counts: Array, predecessors: Array) -> Array:
        """The counts that the formula reads."""
        return counts

    def _kept(self, count: Array) -> Array:
        """What is left of an n-gram's count."""
        return count

    def _mass(self, h: Context, vocabulary: int) -> tuple[Any, Any]:
        """What a context lends to the order below, and its total."""
        raise NotImplementedError


def _parameter(default: float | None, high: Any, ends: str) -> Any:
    """A parameter that lies between 0 and `high`, in an interval whose brackets are `ends`."""
    return field(default=default, metadata={"high": high, "ends": ends})


def adjusted_counts(counts: Array, predecessors: Array) -> Array:
    """The number of distinct preceding tokens, or the raw count where nothing can precede."""
    return jnp.where(predecessors > 0, predecessors, counts)


@dataclass(frozen=True)
class MLE(Smoother):
    """`c(h,w) / c(h)`. An unseen token after a seen context has probability zero."""

    def _mass(self, h: Context, vocabulary: int) -> tuple[Any, Any]:
        return 0.0, h.total


@dataclass(frozen=True)
class AddK(Smoother):
    """`(c(h,w) + k) / (c(h) + k V)`. An unseen context is uniform."""

    k: Any = _parameter(1.0, math.inf, "()")

    def _counts(self, counts: Array, predecessors: Array) -> Array:
        # Only whole contexts are counted, so the orders that they back off to stay uniform.
        return jnp.where(predecessors > 0, 0, counts)

    def _mass(self, h: Context, vocabulary: int) -> tuple[Any, Any]:
        return self.k * vocabulary, h.total + self.k * vocabulary


@dataclass(frozen=True)
class Interpolated(Smoother):
    """`weight c(h,w) / c(h) + (1 - weight) P(w|h')`, after Jelinek and Mercer."""

    weight: Any = _parameter(0.7, 1, "[)")

    def _kept(self, count: Array) -> Array:
        return self.weight * count

    def _mass(self, h: Context, vocabulary: int) -> tuple[Any, Any]:
        return (1 - self.weight) * h.total, h.total


@dataclass(frozen=True)
class Dirichlet(Smoother):
    """`(c(h,w) + alpha P(w|h')) / (c(h) + alpha)`."""

    alpha: Any = _parameter(1.0, math.inf, "()")

    def _mass(self, h: Context, vocabulary: int) -> tuple[Any, Any]:
        return self.alpha, h.total + self.alpha


@dataclass(frozen=True)
class WittenBell(Smoother):
    """`Dirichlet`, with `alpha` the number of distinct tokens after the context."""

    def _mass(self, h: Context, vocabulary: int) -> tuple[Any, Any]:
        return h.distinct, h.total + h.distinct


@dataclass(frozen=True)
class Absolute(Smoother):
    """`(max(c(h,w) - discount, 0) + discount distinct(h) P(w|h')) / c(h)`."""

    discount: Any = _parameter(0.75, 1, "(]")

    def _kept(self, count: Array) -> Array:
        return jnp.where(count > 0, count - self.discount, 0)

    def _mass(self, h: Context, vocabulary: int) -> tuple[Any, Any]:
        return self.discount * h.distinct, h.total


@dataclass(frozen=True)
class KneserNey(Absolute):
    """`Absolute` on adjusted counts."""

    def _counts(self, counts: Array, predecessors: Array) -> Array:
        return adjusted_counts(counts, predecessors)


@dataclass(frozen=True)
class ModifiedKneserNey(Smoother):
    """Kneser-Ney with three discounts, for adjusted counts of 1, 2, and 3 or more.

    `discounts` has the shape `[3]` or `[order, 3]`. By default they are estimated from the
    counts, which gives KenLM's model.
    """

    discounts: Any = _parameter(None, (1, 2, 3), "(]")

    def _counts(self, counts: Array, predecessors: Array) -> Array:
        return adjusted_counts(counts, predecessors)

    def _kept(self, count: Array) -> Array:
        d1, d2, d3 = self.discounts
        return count - jnp.where(count > 2, d3, jnp.where(count > 1, d2, d1 * count))

    def _mass(self, h: Context, vocabulary: int) -> tuple[Any, Any]:
        d1, d2, d3 = self.discounts
        return d1 * h.once + d2 * h.twice + d3 * (h.distinct - h.once - h.twice), h.total


SMOOTHERS: dict[str, type[Smoother]] = {
    "mle": MLE,
    "add-k": AddK,
    "interpolated": Interpolated,
    "dirichlet": Dirichlet,
    "witten-bell": WittenBell,
    "absolute": Absolute,
    "kneser-ney": KneserNey,
    "modified-kneser-ney": ModifiedKneserNey,
}


# The closed-form discounts of modified Kneser-Ney.

_FALLBACK = (0.5, 1.0, 1.5)


class Discounts(NamedTuple):
    """The discounts of each order, and whether they could be estimated from its counts."""

    values: Float[Array, "order 3"]
    usable: Bool[Array, " order"]

    def checked(self) -> Float[Array, "order 3"]:
        """The values. Outside `jit`, a warning names the orders that fell back."""
        if not is_traced(self.usable) and len(orders := np.flatnonzero(~np.asarray(self.usable))):
            warnings.warn(
                f"Using the discounts 0.5, 1 and 1.5 at order {', '.join(map(str, orders + 1))}: "
                "too few rare n-grams to estimate them, as is usual for characters and small "
                "corpora.",
                stacklevel=3,
            )
        return self.values


def modified_discounts(counts: Counts) -> Float[Array, "order 3"]:
    """`D_k = k - (k + 1) Y n_(k+1) / n_k` with `Y = n_1 / (n_1 + 2 n_2)` (Chen and Goodman 1998).

    `n_k` n-grams have the adjusted count `k`. An order whose discounts are undefined or outside
    `(0, k]` takes 0.5, 1 and 1.5; outside `jit`, a warning names those orders.
    """
    forks.check()
    return discounts_of(counts.levels).checked()


@jax.jit(inline=True)
def discounts_of(levels: tuple[Level, ...]) -> Discounts:
    adjusted = [adjusted_counts(level.counts, level.predecessors) for level in levels]
    n = jnp.array([tally(a - 1, 4) for a in adjusted], "float32")
    k = jnp.arange(1, 4, dtype=jnp.float32)
    # Over one denominator, a discount of exactly 0 cannot round to a tiny positive one.
    below = (n[:, :1] + 2 * n[:, 1:2]) * n[:, :3]
    above = k * below - (k + 1) * n[:, :1] * n[:, 1:]
    usable = jnp.all((n[:, :3] > 0) & (above > 0), axis=1)
    estimated = jnp.minimum(above / jnp.maximum(below, 1), k)
    fallback = jnp.array(_FALLBACK, jnp.float32)
    return Discounts(jnp.where(usable[:, None], estimated, fallback), usable)
