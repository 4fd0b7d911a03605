"""Count the n-grams of a stream."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxlm.errors import MAX_ORDER, MAX_TOKENS, MIN_MEMORY, InputError, check_integer, check_tokens
from jaxlm.model import Ids, is_traced
from jaxlm.ngram.counting.chunked import Chunks, Progress
from jaxlm.ngram.counting.counts import Counts, Linked, assemble, histogram, link
from jaxlm.ngram.counting.kernel import Groups, Rows, extend, group_unigrams, spare_rows
from jaxlm.ngram.counting.merge import MODEL_BYTES, counts_of
from jaxlm.ngram.index import capacity, work_size
from jaxlm.runtime import devices, forks, meshes, threads, tuning
from jaxlm.runtime.transfers import checked_corpus, to_device, to_host
from jaxlm.streams import PAD, Alphabet

# Peak bytes of counting at once: for each token, each row that waits, and each finished row.
_GROUPING_BYTES, _WAITING_BYTES, _ROW_BYTES = 80, 16, 28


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
    chunks, and so is one for which the device turns out to have no room. With a mesh, each device
    counts a share of the n-grams. The result is the same.
    """
    check_integer("The order", order, 1, MAX_ORDER)
    if memory is not None:
        check_integer("The memory, in bytes,", memory, MIN_MEMORY, 2**62)
    if is_traced(stream):
        raise InputError("count sizes its tables on the host; under jit, call count_padded.")
    stream, mesh = checked_corpus(stream, alphabet), meshes.flat(mesh)
    if mesh is None and fits_at_once(len(stream), alphabet.size, order, memory):
        with devices.unless_exhausted():
            counts = jax.block_until_ready(_at_once(stream, alphabet, order))
            if report:
                report(Progress((int(to_host(counts.levels[0].counts).sum()),), len(stream), 0))
            return counts
        memory = max(planned_bytes(len(stream), alphabet.size, order) // 4, MIN_MEMORY)
    chunks = Chunks(to_host(stream), alphabet, order, memory, mesh)
    with jax.set_mesh(None):  # one that the caller has set would clash with work on one device
        chunks.check_size(MODEL_BYTES)
        return counts_of(chunks.tally(report), alphabet)


@forks.checked
def count_padded(stream: Ids, alphabet: Alphabet, order: int) -> Counts:
    """`count` as a pure function, for use under `jit` and `vmap`. The ids are not checked.

    Every table has a row for each token of the stream; `Counts.sizes` says how many are real.
    """
    check_integer("The order", order, 1, MAX_ORDER)
    tokens = np.size(stream)
    check_tokens(tokens)
    slots = max(tokens + 2, alphabet.size)
    padded = jnp.pad(jnp.asarray(stream, jnp.int32), (1, slots - tokens - 1), constant_values=PAD)
    sizes = alphabet.size, *[slots] * (order - 1)
    rows = [rows for rows, _ in _orders(padded, alphabet.boundary, order, reuse=False)]
    unigrams, orders = _linked(padded, rows, sizes, alphabet.size, top=True)
    return assemble(unigrams, [replace(each, bounds=None) for each in orders], alphabet)


def prepare(tokens: int, order: int, memory: int | None) -> None:
    """Compile what `count` needs for a stream of about this length, while its text is being read.

    These programs depend on neither the vocabulary nor the number of distinct n-grams.
    """
    if order == 1 or not fits_at_once(tokens, tokens, order, memory):
        return
    slots = _slots(tokens, 0)
    column = jax.ShapeDtypeStruct((slots,), jnp.int32)
    spare = None if _waits(slots, order) else Rows._make([column] * len(Rows._fields))
    programs = (
        lambda: group_unigrams.lower(column, 0),
        lambda: extend.lower(Groups._make([column] * len(Groups._fields)), spare, column, 0),
    )
    threads.each(tuning.carried(lambda lower: lower().compile()), programs)


def planned_bytes(tokens: int, vocabulary: int, order: int) -> int:
    """The peak of counting at once and smoothing, if no n-gram were to repeat."""
    slots = _slots(tokens, vocabulary)
    rows = vocabulary + sum(min(tokens, vocabulary**n) for n in range(2, order + 1))
    waiting = slots * (order - 1) if _waits(slots, order) else 0
    counting = slots * _GROUPING_BYTES + waiting * _WAITING_BYTES + rows * _ROW_BYTES
    return max(counting, rows * MODEL_BYTES)


def fits_at_once(tokens: int, vocabulary: int, order: int, memory: int | None) -> bool:
    peak = planned_bytes(tokens, vocabulary, order)
    return tokens <= MAX_TOKENS and peak <= min(memory or peak, devices.free_memory())


def _slots(tokens: int, vocabulary: int) -> int:
    return work_size(max(tokens + 2, vocabulary))


def _waits(slots: int, order: int) -> bool:
    """Whether all orders wait to be linked by one program. Otherwise each is linked at once, which
    compiles more, but lets the next order reuse its memory.
    """
    return slots * (order - 1) <= tuning.current().fused_rows


def _at_once(stream: Array | np.ndarray, alphabet: Alphabet, order: int) -> Counts:
    slots = _slots(len(stream), alphabet.size)
    if isinstance(stream, np.ndarray):
        padded = to_device(stream, slots, PAD, before=1)
    else:
        padded = jnp.pad(stream, (1, slots - len(stream) - 1), constant_values=PAD)
    if _waits(slots, order):
        found = [*_orders(padded, alphabet.boundary, order, reuse=False)]
        waiting = [rows for rows, _ in found]
        sizes = alphabet.size, *(capacity(int(size)) for _, size in found)
        unigrams, orders = _linked(padded, waiting, sizes, alphabet.size, top=True)
        return assemble(unigrams, orders, alphabet)
    unigrams, orders, below = histogram(padded, alphabet.size), [], alphabet.size
    for n, (rows, size) in enumerate(_orders(padded, alphabet.boundary, order, reuse=True), 2):
        sizes = below, capacity(int(size))
        orders += _linked(None, [rows], sizes, alphabet.size, top=n == order)[1]
        below = sizes[1]
    return assemble(unigrams, orders, alphabet)


def _orders(padded: Array, boundary: int, order: int, reuse: bool) -> Iterator[tuple[Rows, Array]]:
    """The rows of orders 2 and up and their number, from a stream that starts and ends with
    padding. With `reuse`, each order's rows are overwritten by the next order's.
    """
    if order > 1:
        groups = group_unigrams(padded, boundary)
        rows = spare_rows(groups) if reuse else None
        for _ in range(order - 1):
            groups, rows, size = extend(groups, rows if reuse else None, padded, boundary)
            yield rows, size


@jax.jit(static_argnames=("sizes", "vocabulary", "top"))
def _linked(
    stream: Array | None, orders: list[Rows], sizes: tuple[int, ...], vocabulary: int, top: bool
) -> tuple[Any, list[Linked]]:
    """The unigram counts of the stream, if there is one, and consecutive orders cut to size and
    linked. The `sizes` start with that of the order below. `top` says that no order follows.
    """
    linked = [
        link(rows.resized(sizes[n]), sizes[n - 1], vocabulary, top and n == len(orders))
        for n, rows in enumerate(orders, 1)
    ]
    return None if stream is None else histogram(stream, vocabulary), linked
