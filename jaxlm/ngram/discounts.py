"""The closed-form discounts of modified Kneser-Ney."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxlm import forks
from jaxlm.model import is_traced
from jaxlm.ngram.counts import Counts, Level
from jaxlm.ngram.smoothers import adjusted_counts
from jaxlm.ngram.sums import tally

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
    return discounts_of(counts._levels).checked()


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
