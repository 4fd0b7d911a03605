"""Count the n-grams of a stream."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxlm import devices, meshes
from jaxlm.errors import InputError, check_integer
from jaxlm.limits import MAX_ORDER, MAX_TOKENS, MIN_MEMORY, check_tokens
from jaxlm.model import Ids, is_traced
from jaxlm.ngram.chunks import Chunks, Progress
from jaxlm.ngram.counts import Counts, histogram, linked
from jaxlm.ngram.grouping import Rows, extend, group_unigrams
from jaxlm.ngram.index import Index, build_index, capacity, tighten
from jaxlm.ngram.merging import MODEL_BYTES, counts_of
from jaxlm.text.streams import PAD, Alphabet
from jaxlm.transfers import checked_corpus

# Peak bytes of counting at once: for each token, and for each row.
_GROUPING_BYTES, _ROW_BYTES = 80, 24


def count(
    stream: Any,
    alphabet: Alphabet,
    order: int,
    *,
    memory: int | None = None,
    mesh: Mesh | None = None,
    report: Callable[[Progress], object] | None = None,
) -> Counts:
    """Count the n-grams of every order up to `order`, into tables sized to fit them.

    A stream that needs more than `memory` bytes, by default what the device has, is counted in
    chunks. With a mesh, each device counts a share of the n-grams. The result is the same.
    """
    check_integer("The order", order, 1, MAX_ORDER)
    if memory is not None:
        check_integer("The memory, in bytes,", memory, MIN_MEMORY, 2**62)
    if is_traced(stream):
        raise InputError("count sizes its tables on the host; under jit, call count_padded.")
    stream, mesh = checked_corpus(stream, alphabet), meshes.flat(mesh)
    if mesh is None and fits_at_once(len(stream), alphabet, order, memory):
        counts = _at_once(stream, alphabet, order)
        if report:
            report(Progress((int((stream != PAD).sum()),), len(stream), 0))
        return counts
    chunks = Chunks(np.asarray(stream), alphabet, order, memory, mesh)
    chunks.check_size(MODEL_BYTES)
    return counts_of(chunks.tally(report), alphabet)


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
    return linked(histogram(padded, alphabet.size), tables, alphabet)


def fits_at_once(tokens: int, alphabet: Alphabet, order: int, memory: int | None) -> bool:
    """Whether it would, within the budget and the device, though no n-gram were to repeat."""
    slots = max(tokens, alphabet.size)
    rows = alphabet.size + sum(min(tokens, alphabet.size**n) for n in range(2, order + 1))
    peak = max(slots * _GROUPING_BYTES + rows * _ROW_BYTES, rows * MODEL_BYTES)
    return tokens <= MAX_TOKENS and peak <= min(memory or peak, devices.free_memory())


def _at_once(stream: Array | np.ndarray, alphabet: Alphabet, order: int) -> Counts:
    slots = capacity(max(len(stream) + 2, alphabet.size))
    arrays: Any = np if isinstance(stream, np.ndarray) else jnp
    padded = jnp.asarray(arrays.pad(stream, (1, slots - len(stream) - 1), constant_values=PAD))
    tables, sizes = [], [alphabet.size]
    for rows in _rows(padded, alphabet, order):
        sizes.append(capacity(int(_size(rows))))
        rows, index = _table(rows, sizes[-1], sizes[-2], alphabet.size)
        tables.append((rows, tighten(index)))
    return linked(histogram(padded, alphabet.size), tables, alphabet)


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
