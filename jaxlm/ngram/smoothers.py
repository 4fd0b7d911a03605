"""The smoothers, each a pytree of parameters and two lines of formula.

All have the form `P(w|h) = (kept(c(h,w)) + lent(h) P(w|h')) / total(h)`, where `h'` is the
context `h` without its oldest token, and the recursion ends in the uniform distribution. A
parameter is one number, or one for each order from the unigrams up. The names follow Chen and
Goodman (1998), "An empirical study of smoothing techniques for language modeling".
"""

import math
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array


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
