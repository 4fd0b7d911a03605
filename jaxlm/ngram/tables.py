"""A back-off model as NumPy tables on the host, for work that changes its size.

On the host a new size needs no compilation, so this module repeats the index's construction and
search in NumPy. Exporting, pruning and normalizing a model all go through these tables.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxlm.errors import InputError
from jaxlm.model import Model, check_model
from jaxlm.ngram.columns import MISSING, gathered
from jaxlm.ngram.index import MULTIPLIER, Index, capacity, with_bounds
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.sharding import keeps_shards, placed
from jaxlm.runtime import memory, threads
from jaxlm.runtime.transfers import adoptable, padded, tree_to_host
from jaxlm.streams import PAD, Alphabet

RowIndices = Int[np.ndarray, " _rows"]

# The peak host memory for each n-gram while a model is normalized.
_NORMALIZING_BYTES = 70


class NgramTable(NamedTuple):
    """The keys and weights of one order, on the host, in index order and without padding."""

    # Unigrams share the context 0.
    contexts: Int[np.ndarray, " rows"]
    tokens: Int[np.ndarray, " rows"]
    log_probs: Float[np.ndarray, " rows"]
    # At the top order these are zeros.
    log_backoffs: Float[np.ndarray, " rows"]


def tables_of(model: object) -> list[NgramTable]:
    check_model(model)
    if not isinstance(model, BackoffModel) or jax.tree.leaves(model.stored_log_probs)[0].ndim != 1:
        raise InputError(f"This needs one n-gram model, and got a {type(model).__name__}.")
    model = tree_to_host(gathered(model))
    size = model.alphabet.size
    keys = [(np.zeros(size, np.int32), np.arange(size, dtype=np.int32))]
    for index in model.indexes:
        starts = index.starts[: len(keys[-1][0]) + 1]
        contexts = np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
        keys.append((contexts, index.tokens[: len(contexts)]))
    backoffs = *model.log_backoffs, np.zeros(len(keys[-1][0]), np.float32)
    return [
        NgramTable(contexts, tokens, log_probs[: len(tokens)], log_backoffs[: len(tokens)])
        for (contexts, tokens), log_probs, log_backoffs in zip(
            keys, model.stored_log_probs, backoffs, strict=True
        )
    ]


def model_of(
    tables: Sequence[NgramTable], alphabet: Alphabet, indexes: Sequence[Index] = ()
) -> BackoffModel:
    """Make a model on the current device. `indexes` are any already built, from order 2 up."""
    indexes = [*indexes]
    for table in tables[len(indexes) + 1 :]:
        indexes.append(index_of(table.contexts, table.tokens, indexes, alphabet))
    sizes = [alphabet.size, *(len(index.tokens) for index in indexes)]

    def weights(columns: list[np.ndarray]) -> tuple[Any, ...]:
        narrow = (column.astype(np.float32, copy=False) for column in columns)
        return tuple(padded(column, sizes[n], 0) for n, column in enumerate(narrow))

    log_probs, log_backoffs = [t.log_probs for t in tables], [t.log_backoffs for t in tables[:-1]]
    return placed(BackoffModel(tuple(indexes), weights(log_probs), weights(log_backoffs), alphabet))


def index_of(
    contexts: RowIndices, tokens: RowIndices, lower: Sequence[Index], alphabet: Alphabet
) -> Index:
    """Index one order, given the indexes below it. This is `build_index` for the host."""
    rows, num_contexts = len(tokens), len(lower[-1].tokens) if lower else alphabet.size
    size = capacity(rows)
    starts, buckets = adoptable(num_contexts + 1, np.int32), adoptable(size + 1, np.int32)

    def bucket(part: slice) -> np.ndarray:
        start, stop = starts.take(contexts[part]), starts[1:].take(contexts[part])
        return _bucket(start, stop, tokens[part])

    width = _fill_offsets(starts, contexts.__getitem__, rows)
    window = _fill_offsets(buckets, bucket, rows)
    columns: Any = padded(tokens, size, PAD), starts, buckets, None, alphabet.size
    return with_bounds(Index(*columns), window, width)


def scrambled(tokens: RowIndices) -> np.ndarray:
    return tokens.astype(np.uint32) * np.uint32(MULTIPLIER)


def sort_keys(contexts: RowIndices, tokens: RowIndices) -> np.ndarray:
    """Return a distinct integer for each n-gram of one order, which increases in index order."""
    return contexts.astype(np.uint64) << 32 | scrambled(tokens)


def restricted(
    tables: Sequence[NgramTable], kept: Sequence[Bool[np.ndarray, " _rows"]]
) -> list[NgramTable]:
    """Select rows without reordering them. The context of every kept row must be kept too."""
    result, places = [], np.zeros(1, np.int32)
    for table, keep in zip(tables, kept, strict=True):
        rest = NgramTable(*(column[keep] for column in table))
        result.append(rest._replace(contexts=places.take(rest.contexts)))
        places = np.cumsum(keep, dtype=np.int32) - 1
    return result


def find_rows(index: Index, contexts: RowIndices, tokens: RowIndices) -> RowIndices:
    """Return the row of each n-gram, or `MISSING`. This is `Index.find` for the host."""
    stored, starts, buckets = map(np.asarray, (index.tokens, index.starts, index.buckets))
    start, stop = starts.take(contexts, mode="clip"), starts.take(contexts + 1, mode="clip")
    # Most contexts have one row. They all read bucket 0, which saves a cache miss.
    bucket = _bucket(start, stop, tokens)
    bucket *= stop - start > 1
    rows = np.maximum(buckets.take(bucket, mode="clip"), start)
    left = np.flatnonzero(stored.take(rows, mode="clip") != tokens)
    row, token, end = rows.take(left), tokens.take(left), buckets[1:].take(bucket.take(left))
    while len(left):  # A bucket holds one row on average.
        row += 1
        inside = row < end
        rows[left] = np.where(inside, row, MISSING)
        more = np.flatnonzero(inside & (stored.take(row, mode="clip") != token))
        left, row, token, end = (x.take(more) for x in (left, row, token, end))
    rows[rows >= stop] = MISSING
    return rows


def suffix_rows(
    index: Index | None, lower: RowIndices, contexts: RowIndices, tokens: RowIndices
) -> RowIndices:
    """Return the row of each n-gram without its oldest token.

    `index` and `lower` are the index and the suffix rows of the order below. Bigrams need neither.
    """
    if index is None:
        return tokens
    on_host, rows = tree_to_host(index), np.empty_like(contexts)

    def fill(part: slice) -> None:
        rows[part] = find_rows(on_host, lower.take(contexts[part]), tokens[part])

    threads.each(fill, threads.slices(len(rows)))
    return rows


def _fill_offsets(offsets: RowIndices, segments: Callable[[slice], np.ndarray], rows: int) -> int:
    """Given sorted segment ids, write where each segment starts. Return the longest length."""

    def fill(part: slice) -> None:
        """Write the starts that lie in `part`. That needs the id of the row before it too."""
        before = max(part.start - 1, 0)
        ids = segments(slice(before, part.stop))
        offsets[ids[0] + 1 : ids[-1] + 1] = before + np.bincount(ids - ids[0])[:-1].cumsum()
        if part.start == 0:
            offsets[: ids[0] + 1] = 0
        if part.stop == rows:
            offsets[ids[-1] + 1 :] = rows

    def longest(part: slice) -> int:
        return int(np.diff(offsets[part.start : part.stop + 1]).max())

    if not rows:
        offsets[:] = 0
        return 0
    threads.each(fill, threads.slices(rows))
    return max(threads.each(longest, threads.slices(len(offsets) - 1)))


def _bucket(start: RowIndices, stop: RowIndices, tokens: RowIndices) -> RowIndices:
    """Return the bucket of each token among the rows of a context."""
    return start + (scrambled(tokens) * (stop - start).astype(np.uint64) >> 32).view(np.int64)


class NormalizedTable(NamedTuple):
    """The exact probabilities of one order, for pruning and mixing: on the host, in index order.

    They are float64, because `unseen_mass` is a small difference of large sums.
    """

    contexts: RowIndices
    suffixes: RowIndices
    probs: np.ndarray
    # For each context: its back-off weight, and the probability that the order below gives to the
    # tokens that are not stored after the context.
    backoffs: np.ndarray
    unseen_mass: np.ndarray

    @property
    def reserved(self) -> np.ndarray:
        """The probability that each context gives to the tokens that are not stored after it."""
        return self.backoffs * self.unseen_mass


def unigram_table(weights: np.ndarray) -> NormalizedTable:
    """Return the unigrams whose probabilities are proportional to `weights`."""
    zeros = np.zeros(len(weights), np.int32)
    return NormalizedTable(zeros, zeros, weights / weights.sum(), np.zeros(1), np.zeros(1))


def table_above(
    lower: NormalizedTable,
    contexts: RowIndices,
    suffixes: RowIndices,
    weights: np.ndarray,
    reserved: np.ndarray,
) -> NormalizedTable:
    """Return the next order, with back-off weights that make every context sum to one.

    A context's probability is divided in proportion to the `weights` of its n-grams, and to what it
    has `reserved` for backing off.
    """
    unseen = _unseen_mass(lower, contexts, suffixes)
    totals = np.bincount(contexts, weights, len(unseen)) + np.where(unseen > 0, reserved, 0)
    probs = quotient(weights, totals[contexts], 0)
    backoffs = quotient(reserved, totals * unseen, 1)
    return NormalizedTable(contexts, suffixes, probs, backoffs, unseen)


def quotient(top: np.ndarray, bottom: np.ndarray, otherwise: np.ndarray | float) -> np.ndarray:
    """Divide where the divisor is positive, and use `otherwise` elsewhere."""
    return np.divide(top, bottom, out=np.full(len(top), otherwise, np.float64), where=bottom > 0)


def _unseen_mass(lower: NormalizedTable, contexts: RowIndices, suffixes: RowIndices) -> np.ndarray:
    return remainder(contexts, lower.probs[suffixes], len(lower.probs))


def remainder(contexts: RowIndices, probs: np.ndarray, size: int) -> np.ndarray:
    """Return what the probabilities of each of `size` contexts leave of 1."""
    rest = 1.0 - np.bincount(contexts, probs, size)
    rest[rest < 1e-12] = 0  # This is rounding error in a context that has every token.
    return rest


def normalized_tables(model: BackoffModel, tables: list[NgramTable]) -> list[NormalizedTable]:
    """Divide each context's distribution by its total, which preserves the back-off form."""
    probs = np.exp(tables[0].log_probs, dtype=np.float64)
    totals, orders = probs.sum(keepdims=True), [unigram_table(probs)]
    for (below, table), index in zip(pairwise(tables), (None, *model.indexes), strict=False):
        lower, size = orders[-1], len(below.tokens)
        suffixes = suffix_rows(index, lower.suffixes, table.contexts, table.tokens)
        probs = np.exp(table.log_probs, dtype=np.float64)
        unseen = _unseen_mass(lower, table.contexts, suffixes)
        backoffs = np.exp(below.log_backoffs, dtype=np.float64) * totals[lower.suffixes]
        totals = np.bincount(table.contexts, probs, size) + backoffs * unseen
        if not ((totals > 0) & (totals < np.inf)).all():
            raise InputError(
                f"After some {len(orders)}-gram the model's probabilities add up to zero or "
                "infinity, so it cannot be pruned or mixed. Fix that n-gram's back-off weight."
            )
        probs /= totals[table.contexts]
        orders.append(NormalizedTable(table.contexts, suffixes, probs, backoffs / totals, unseen))
    return orders


def logarithms(orders: Sequence[NormalizedTable]) -> list[NgramTable]:
    """Return the tables from which `model_of` makes a model."""
    tables, tokens = [], np.arange(len(orders[0].probs), dtype=np.int32)
    backoffs = [*(order.backoffs for order in orders[1:]), np.ones(len(orders[-1].probs), "f4")]
    for n, (order, weights) in enumerate(zip(orders, backoffs, strict=True)):
        tokens = tokens[order.suffixes] if n else tokens
        with np.errstate(divide="ignore"):
            logs = (np.log(x).astype(np.float32) for x in (order.probs, weights))
            tables.append(NgramTable(order.contexts, tokens, *logs))
    return tables


@keeps_shards
def normalized(model: Model) -> Model:
    """Make a back-off model sum to one, as an imported one may not. Other models already do."""
    if not isinstance(model, BackoffModel):
        return model
    tables = tables_of(model)
    rows = sum(len(table.tokens) for table in tables)
    memory.require(
        _NORMALIZING_BYTES * rows, f"normalizing {rows:,} n-grams", "Prune the model first."
    )
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        orders = normalized_tables(model, tables)
    return model_of(logarithms(orders), model.alphabet, model.indexes)
