"""Count the n-grams of a stream."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxlm import devices
from jaxlm.errors import InputError, check_integer
from jaxlm.limits import MAX_ORDER, check_tokens
from jaxlm.model import Ids, is_traced
from jaxlm.ngram.grouping import Rows, extend, group_unigrams
from jaxlm.ngram.index import Index, build_index, capacity, tighten
from jaxlm.text.streams import PAD, Alphabet
from jaxlm.transfers import checked_corpus

# Peak bytes for each token: to start counting, and for one more order. Then bytes for each row.
_GROUPING_BYTES = 80
_STEP_BYTES = 45
_SMOOTHING_BYTES = 16
_REMEDY = "Use a lower order, a smaller vocabulary, or less text."


class Level(NamedTuple):
    """The rows of one order. Padding has a count of 0, and unigrams share the context 0."""

    counts: Int[Array, " rows"]
    # How many distinct tokens precede the n-gram: none at the top order, or if it starts with <s>.
    predecessors: Int[Array, " rows"]
    # Rows one order down: the n-gram without its newest token, and without its oldest.
    contexts: Int[Array, " rows"]
    suffixes: Int[Array, " rows"]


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


def count(stream: Any, alphabet: Alphabet, order: int) -> Counts:
    """Count the n-grams of every order up to `order`, into tables sized to fit them."""
    check_integer("The order", order, 1, MAX_ORDER)
    if is_traced(stream):
        raise InputError("count sizes its tables on the host; under jit, call count_padded.")
    check_tokens(np.size(stream))
    stream = checked_corpus(stream, alphabet)
    slots = capacity(max(len(stream) + 2, alphabet.size))
    work = f"counting {len(stream):,} tokens over {alphabet.size:,} ids"
    devices.require_memory(slots * _GROUPING_BYTES, work, _REMEDY)
    arrays: Any = np if isinstance(stream, np.ndarray) else jnp
    padded = jnp.asarray(arrays.pad(stream, (1, slots - len(stream) - 1), constant_values=PAD))

    tables, sizes = [], [alphabet.size]
    for rows in _rows(padded, alphabet, order):
        sizes.append(capacity(int(_size(rows))))
        rows, index = _table(rows, sizes[-1], sizes[-2], alphabet.size)
        tables.append((rows, tighten(index)))
        needed = slots * _STEP_BYTES if len(sizes) < order else 0
        devices.require_memory(needed + sum(sizes) * _SMOOTHING_BYTES, work, _REMEDY)
    return _link(padded, tables, alphabet)


def count_padded(stream: Ids, alphabet: Alphabet, order: int) -> Counts:
    """`count` as a pure function, for use under `jit` and `vmap`. The ids are not checked.

    Every table has a row for each token of the stream; `Counts.sizes` says how many are real.
    """
    check_integer("The order", order, 1, MAX_ORDER)
    tokens = np.size(stream)
    check_tokens(tokens)
    slots = max(tokens + 2, alphabet.size)
    padded = jnp.pad(jnp.asarray(stream, jnp.int32), (1, slots - tokens - 1), constant_values=PAD)
    tables = [
        _table(rows, slots, slots if n else alphabet.size, alphabet.size)
        for n, rows in enumerate(_rows(padded, alphabet, order))
    ]
    return _link(padded, tables, alphabet)


def _rows(padded: Array, alphabet: Alphabet, order: int) -> Iterator[Rows]:
    """The rows of orders 2 and up, from a stream that starts and ends with padding.

    Each order's rows are overwritten by the next's.
    """
    if order > 1:
        groups = group_unigrams(padded, alphabet.boundary)
        rows = Rows(*(jnp.empty_like(padded) for _ in Rows._fields))
        for _ in range(order - 1):
            groups, rows = extend(groups, rows, padded, alphabet.boundary)
            yield rows


@jax.jit
def _size(rows: Rows) -> Array:
    return jnp.count_nonzero(rows.counts)


@jax.jit(static_argnums=(1, 2, 3))
def _table(rows: Rows, size: int, num_contexts: int, vocabulary: int) -> tuple[Rows, Index]:
    """The first `size` rows and their index, which takes over their tokens."""
    rows = jax.tree.map(lambda column: column[:size], rows)
    index = build_index(rows.contexts, rows.tokens, num_contexts, vocabulary)
    return rows._replace(tokens=rows.tokens[:0]), index


def _link(padded: Array, tables: list[tuple[Rows, Index]], alphabet: Alphabet) -> Counts:
    empty = jnp.zeros(alphabet.size, jnp.int32)
    unigrams = Rows(empty, empty, _histogram(padded, alphabet.size), empty)
    orders = [unigrams, *(rows for rows, _ in tables)]
    above = [*(rows.suffixes for rows in orders[1:]), empty[:0]]
    levels = tuple(
        Level(rows.counts, _histogram(suffixes, len(rows.counts)), rows.contexts, rows.suffixes)
        for rows, suffixes in zip(orders, above, strict=True)
    )
    return Counts(levels, tuple(index for _, index in tables), alphabet)


@jax.jit(static_argnums=1)
def _histogram(ids: Array, size: int) -> Array:
    return jax.ops.segment_sum(jnp.ones_like(ids), ids, size)
