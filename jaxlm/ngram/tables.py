"""A back-off model as plain tables on the host, for work that changes its size."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxlm import devices, threads, tuning
from jaxlm.errors import InputError
from jaxlm.ngram.index import MISSING, MULTIPLIER, Index, capacity, with_bounds
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.sharding import gathered
from jaxlm.text.streams import PAD, Alphabet
from jaxlm.transfers import adoptable, to_device, tree_to_host

Rows = Int[np.ndarray, " _rows"]


class Table(NamedTuple):
    """The rows of one order, sorted as its index is. Unigrams share the context 0."""

    contexts: Int[np.ndarray, " rows"]
    tokens: Int[np.ndarray, " rows"]
    log_probs: Float[np.ndarray, " rows"]
    # Zeros at the top order.
    log_backoffs: Float[np.ndarray, " rows"]


def tables_of(model: object) -> list[Table]:
    if not isinstance(model, BackoffModel) or np.ndim(model._log_probs[0]) != 1:
        raise InputError(f"This needs one n-gram model, and got a {type(model).__name__}.")
    model = tree_to_host(gathered(model))
    size = model.alphabet.size
    keys = [(np.zeros(size, np.int32), np.arange(size, dtype=np.int32))]
    for index in model._indexes:
        starts = index.starts[: len(keys[-1][0]) + 1]
        contexts = np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
        keys.append((contexts, index.tokens[: len(contexts)]))
    backoffs = *model._log_backoffs, np.zeros(len(keys[-1][0]), np.float32)
    return [
        Table(contexts, tokens, log_probs[: len(tokens)], log_backoffs[: len(tokens)])
        for (contexts, tokens), log_probs, log_backoffs in zip(
            keys, model._log_probs, backoffs, strict=True
        )
    ]


def model_of(
    tables: Sequence[Table], alphabet: Alphabet, indexes: Sequence[Index] = ()
) -> BackoffModel:
    """`indexes` are those that have been built already, from order 2 up."""
    indexes = [*indexes]
    for table in tables[len(indexes) + 1 :]:
        indexes.append(index_of(table, indexes, alphabet))
    sizes = [alphabet.size, *(len(index.tokens) for index in indexes)]

    def placed(columns: list[np.ndarray]) -> tuple[jax.Array, ...]:
        narrow = (column.astype(np.float32, copy=False) for column in columns)
        return tuple(to_device(column, sizes[n], 0) for n, column in enumerate(narrow))

    log_probs, log_backoffs = [t.log_probs for t in tables], [t.log_backoffs for t in tables[:-1]]
    weights = placed(log_probs), placed(log_backoffs)
    return BackoffModel(tuple(indexes), *weights, alphabet, _is_lopsided(tables))


def index_of(table: Table, lower: Sequence[Index], alphabet: Alphabet) -> Index:
    """`build_index` and `with_bounds` on the host, where no new size needs a compilation."""
    rows, contexts = len(table.tokens), len(lower[-1].tokens) if lower else alphabet.size
    size = capacity(rows)
    devices.require_memory(20 * size, f"indexing {rows:,} n-grams", "Use a smaller model.")
    starts, buckets = adoptable(contexts + 1, np.int32), adoptable(size + 1, np.int32)

    def bucket(part: slice) -> np.ndarray:
        start, stop = starts.take(table.contexts[part]), starts[1:].take(table.contexts[part])
        return start + (scrambled(table.tokens[part]) * (stop - start).astype("u8") >> 32).view(
            "i8"
        )

    width = _fill_offsets(starts, table.contexts.__getitem__, rows)
    window = _fill_offsets(buckets, bucket, rows)
    firsts, heads = jax.device_put((starts, buckets), may_alias=True)
    index = Index(to_device(table.tokens, size, PAD), firsts, heads, None, alphabet.size)
    return with_bounds(index, window, width)


def scrambled(tokens: Rows) -> np.ndarray:
    return tokens.astype(np.uint32) * np.uint32(MULTIPLIER)


def restricted(tables: Sequence[Table], kept: Sequence[Bool[np.ndarray, " _rows"]]) -> list[Table]:
    """Only the kept rows, among which must be their contexts. Their order is unchanged."""
    result, places = [], np.zeros(1, np.int32)
    for table, keep in zip(tables, kept, strict=True):
        rest = Table(*(column[keep] for column in table))
        result.append(rest._replace(contexts=places.take(rest.contexts)))
        places = np.cumsum(keep, dtype=np.int32) - 1
    return result


def find_rows(index: Index, contexts: Rows, tokens: Rows) -> Rows:
    """`Index.find` for any number of n-grams, in blocks of one shape."""
    size = min(tuning.current().working_set >> 7, capacity(len(index.tokens)))
    rows = np.empty(len(tokens), np.int32)

    def block(column: np.ndarray, start: int) -> np.ndarray:
        part = column[start : start + size]
        return np.pad(part, (0, size - len(part))) if len(part) < size else part

    def fill(start: int) -> None:
        found = find(index, block(contexts, start), block(tokens, start))
        rows[start : start + size] = np.asarray(found)[: len(rows) - start]

    # Compiled here, because JAX's settings belong to one thread.
    ids = jax.ShapeDtypeStruct((size,), jnp.int32)
    find = _find.lower(index, ids, ids).compile()
    threads.each(fill, range(0, len(rows), size))
    return rows


def suffix_rows(index: Index | None, lower: Rows, contexts: Rows, tokens: Rows) -> Rows:
    """The row of each n-gram without its oldest token, given those of the order below and that
    order's index. Bigrams have neither.
    """
    if index is None:
        return tokens
    shorter = np.empty_like(contexts)

    def fill(part: slice) -> None:
        rows = lower.take(contexts[part], mode="clip") if len(lower) else MISSING
        shorter[part] = np.where(contexts[part] == MISSING, MISSING, rows)

    threads.each(fill, threads.slices(len(contexts)))
    return find_rows(index, shorter, tokens)


def _fill_offsets(offsets: Rows, segments: Callable[[slice], np.ndarray], rows: int) -> int:
    """Fill in where each run of the rows' sorted segment ids starts. Return the longest run."""
    offsets[:] = 0
    for part in threads.slices(rows):
        if len(ids := segments(part)):
            offsets[ids[0] + 1 : ids[-1] + 2] += np.bincount(ids - ids[0])
    longest = int(offsets.max())
    np.cumsum(offsets, out=offsets)
    return longest


def _is_lopsided(tables: Sequence[Table]) -> bool:
    """Whether drawing by rejection could overflow its sums, or take thousands of attempts."""
    gain, log_backoffs = 0.0, np.array([-np.inf], np.float32)
    for table in tables:
        stored = np.zeros(len(log_backoffs), np.float32)
        for part in threads.slices(len(table.tokens)):
            np.add.at(stored, table.contexts[part], np.exp(table.log_probs[part], dtype="f4"))
        if stored.max(initial=0) > 1.5 or ((stored < 0.01) & (log_backoffs < -5)).any():
            return True
        gain, log_backoffs = gain + float(log_backoffs.max(initial=0)), table.log_backoffs
    return bool(gain > 10)


_find = jax.jit(Index.find)
