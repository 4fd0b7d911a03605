"""The counts of a corpus, as the device holds them for smoothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxlm.ngram.grouping import Rows
from jaxlm.ngram.index import Index
from jaxlm.text.streams import Alphabet

# What one carry is worth, as a power of two.
CARRY_BITS = 30


class Level(NamedTuple):
    """The rows of one order. Padding has a count of 0, and unigrams share the context 0."""

    counts: Int[Array, " rows"]
    # How many distinct tokens precede the n-gram: none at the top order, or if it starts with <s>.
    predecessors: Int[Array, " rows"]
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

    _levels: tuple[Level, ...] = field(repr=False)
    _indexes: tuple[Index, ...] = field(repr=False)
    alphabet: Alphabet = field(metadata={"static": True})

    @property
    def order(self) -> int:
        return len(self._levels)

    @property
    def sizes(self) -> Int[Array, " order"]:
        """The number of distinct n-grams of each order. Every id counts as a unigram."""
        return jnp.array([self.alphabet.size, *(index.size for index in self._indexes)])


def linked(unigrams: Array, tables: Sequence[tuple[Rows, Index]], alphabet: Alphabet) -> Counts:
    """From the count of each id, and the rows and index of each higher order."""
    empty = jnp.zeros(alphabet.size, jnp.int32)
    orders = [Rows(empty, empty, unigrams, empty), *(rows for rows, _ in tables)]
    links = [rows.suffixes for rows in orders if rows.suffixes is not None]
    levels = tuple(
        Level(rows.counts, histogram(above, len(rows.counts)), rows.contexts, suffixes)
        for rows, suffixes, above in zip(orders, links, [*links[1:], empty[:0]], strict=True)
    )
    return Counts(levels, tuple(index for _, index in tables), alphabet)


@jax.jit(static_argnums=1)
def histogram(ids: Array, size: int) -> Array:
    return jax.ops.segment_sum(jnp.ones_like(ids), ids, size)
