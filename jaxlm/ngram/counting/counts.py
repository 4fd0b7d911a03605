"""The counts of a corpus, as the device holds them for smoothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxlm.ngram.counting.kernel import Rows
from jaxlm.ngram.index import Index, bounds, build_index, with_bounds
from jaxlm.runtime import forks
from jaxlm.streams import Alphabet

# What one carry is worth, as a power of two.
CARRY_BITS = 30


class Level(NamedTuple):
    """The rows of one order. Padding has a count of 0, and unigrams share the context 0."""

    counts: Int[Array, " rows"]
    # How many distinct tokens precede the n-gram: none at the top order, or if it starts with <s>.
    predecessors: Int[Array, " _rows"]
    # Rows one order down: the n-gram without its newest token, and without its oldest.
    contexts: Int[Array, " rows"]
    suffixes: Int[Array, " rows"]
    # Only for a corpus of 2**31 tokens or more. A count that large hands over carries until it
    # fits, which leaves it at 2**30 or more, so that it still reads as large.
    carries: Int[Array, " rows"] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Counts:
    """How often each n-gram of a corpus occurs, up to an order. An opaque pytree of integers."""

    levels: tuple[Level, ...] = field(repr=False)
    indexes: tuple[Index, ...] = field(repr=False)
    alphabet: Alphabet = field(metadata={"static": True})

    @property
    def order(self) -> int:
        return len(self.levels)

    @property
    @forks.checked
    def sizes(self) -> Int[Array, " order"]:
        """The number of distinct n-grams of each order. Every id counts as a unigram."""
        return jnp.array([self.alphabet.size, *(index.size for index in self.indexes)])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linked:
    """What `link` makes of one order above the first."""

    predecessors_below: Int[Array, " below"]
    # Below the top order, its predecessors are left for the order above to give.
    level: Level
    index: Index
    # The true bounds of the index, unless it is to keep those of the worst case.
    bounds: Int[Array, " 2"] | None


def link(rows: Rows, below: int, vocabulary: int, top: bool) -> Linked:
    """Index the rows of an order, which has `below` rows under it."""
    assert rows.suffixes is not None
    index = build_index(rows.contexts, rows.tokens, below, vocabulary)
    none = jnp.zeros_like(rows.counts if top else rows.counts[:0])
    level = Level(rows.counts, none, rows.contexts, rows.suffixes)
    return Linked(histogram(rows.suffixes, below), level, index, bounds(index))


def assemble(unigrams: Array, orders: Sequence[Linked], alphabet: Alphabet) -> Counts:
    """From the count of each id, and each higher order. This runs no program."""
    zeros = jax.device_put(np.zeros(alphabet.size, np.int32))
    levels, indexes = [Level(unigrams, zeros, zeros, zeros)], []
    for each in orders:
        levels[-1:] = levels[-1]._replace(predecessors=each.predecessors_below), each.level
        found = each.bounds
        indexes.append(each.index if found is None else with_bounds(each.index, *found.tolist()))
    return Counts(tuple(levels), tuple(indexes), alphabet)


@jax.jit(static_argnums=1)
def histogram(ids: Array, size: int) -> Array:
    return jax.ops.segment_sum(jnp.ones_like(ids), ids, size)
