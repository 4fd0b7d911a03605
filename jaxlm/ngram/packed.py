"""A back-off model with quantised weights and a packed index, which it reads without unpacking.

The rows are those of the `BackoffModel` that was packed, in the same order, so the two share their
queries and their sampler. Only the columns and the search for a token differ.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxlm.errors import MAX_BITS, MIN_BITS, InputError, check_integer
from jaxlm.model import Model, Stored, check_host_call
from jaxlm.ngram.columns import MISSING, search_loop, take, unfused
from jaxlm.ngram.index import bucket_of, capacity, scramble
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.packed_columns import WORD, Fields, Offsets, Quantized, code_bits, padded_rows
from jaxlm.ngram.sharding import placed
from jaxlm.ngram.tables import (
    NgramTable,
    model_of,
    normalized,
    normalized_tables,
    scrambled,
    tables_of,
)
from jaxlm.runtime import devices, memory, threads
from jaxlm.runtime.transfers import padded, tree_to_host
from jaxlm.streams import PAD, Alphabet

# Model files record this version. It must change whenever the packing or `scramble` changes.
LAYOUT_VERSION = 1
# The peak host memory for each n-gram while a model is packed, unpacked or normalized.
_PACKING_BYTES, _UNPACKING_BYTES, _NORMALIZING_BYTES = 24, 40, 100


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PackedIndex:
    """An `Index` without its table of buckets.

    A context's rows are sorted by a hash, so a token's row is near its bucket: among `n` rows,
    within about `sqrt(n)`. A binary search around the bucket takes half the steps of a full one.
    """

    tokens: Fields
    starts: Offsets
    # Every row is among the `2 ** steps` rows that are centred on its bucket.
    steps: int = field(metadata={"static": True})
    # An upper bound on the rows in one context.
    width: int = field(metadata={"static": True})

    @property
    def size(self) -> Int[Array | np.integer, ""]:
        """The number of real rows."""
        return self.starts.last()

    def span(self, context: Int[Array, "*n"]) -> tuple[Int[Array, "*n"], Int[Array, "*n"]]:
        """Return each context's first row and number of rows. A missing context has no rows."""
        return self.starts.take_step(context)

    def find(self, context: Int[Array, " n"], token: Int[Array, " n"]) -> Int[Array, " n"]:
        """Return the row of each n-gram, or `MISSING`. Whole keys are compared."""
        start, size = self.span(context)
        bucket, half = bucket_of(start, size, token), 1 << (self.steps - 1)
        first = jnp.maximum(bucket - half, start)
        first, last = unfused((first, start + size - 1))

        def halve(step: int | Array, row: Array) -> Array:
            later = jnp.minimum(row + (jnp.int32(half) >> jnp.int32(step)), last)
            return jnp.where(scramble(self.tokens.take(later)) <= scramble(token), later, row)

        row = search_loop(self.steps, halve, first)
        return unfused(jnp.where((size > 0) & (self.tokens.take(row) == token), row, MISSING))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PackedModel(BackoffModel):
    """A `BackoffModel` in about a third of the memory, as `pack` makes it.

    It has the same n-grams, but its weights above the unigrams are rounded, so its distributions
    sum to one only approximately. It cannot be differentiated or sharded.

    Attributes:
        alphabet: The ids that the model predicts.
        bits: The number of bits in each rounded weight.
    """

    bits: int = field(metadata={"static": True})
    # What the weights add up to after the contexts of each length from 0, if the model has been
    # normalized. Changing the weights instead would undo their rounding.
    log_totals: tuple[Any, ...] = field(default=(), repr=False)
    is_packed: ClassVar[bool] = True

    def divide_by_totals(
        self, scores: Array, contexts: list[Array], stream: Array | None = None
    ) -> Array:
        if not self.log_totals:
            return scores
        total = self.log_totals[0][0]
        for column, row in zip(self.log_totals[1:], contexts, strict=True):
            total = jnp.where(row == MISSING, total, take(column, row))
        return scores - (total if stream is None else jnp.where(stream == PAD, 0, total))

    def without_start(self) -> BackoffModel:
        """Make a model for scoring fragments of sentences. This method is pure.

        Returns:
            A packed model in which a sentence's first token has no context, not even `<s>`. It is
                not renormalized.
        """
        return BackoffModel.without_start(replace(self, log_totals=()))

    def unpack(self) -> BackoffModel:
        """Expand the tables, whose weights stay rounded. This method runs on the host.

        Returns:
            A plain `BackoffModel` that gives the same scores.
        """
        check_host_call("unpack", "unpack the model beforehand", self)
        _require_memory(self, _UNPACKING_BYTES, "unpacking")
        model = model_of(tables_of(self), self.alphabet)
        return cast(BackoffModel, normalized(model)) if self.log_totals else model

    def summary(self, summarize: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        return super().summary(summarize) | {"bits": self.bits}

    def to_stored(self) -> Stored:
        model: Any = tree_to_host(self)
        weights = {f"{n}/probs": x for n, x in enumerate(model.stored_log_probs, 1)}
        weights |= {f"{n}/backoffs": x for n, x in enumerate(model.log_backoffs, 1)}
        weights |= {f"{n}/totals": x for n, x in enumerate(model.log_totals)}
        arrays: dict[str, Any] = {}
        for name, column in weights.items():
            if isinstance(column, Quantized):
                arrays |= {f"{name}/codes": column.codes.words, f"{name}/levels": column.levels}
            else:
                arrays[name] = column
        for n, index in enumerate(model.indexes, 2):
            arrays[f"{n}/tokens"] = index.tokens.words
            arrays[f"{n}/marks"], arrays[f"{n}/excess"] = index.starts.marks, index.starts.excess
        orders = [[index.starts.usual, index.steps, index.width] for index in model.indexes]
        return Stored({"layout": LAYOUT_VERSION, "bits": self.bits, "orders": orders}, arrays)

    @classmethod
    def from_stored(cls, stored: Stored, alphabet: Alphabet) -> "PackedModel":
        stored.check_settings("layout", "bits", "orders")
        if stored.settings["layout"] != LAYOUT_VERSION:
            raise NotImplementedError(f"packed layout {stored.settings['layout']}")
        bits, orders, arrays = stored.settings["bits"], stored.settings["orders"], stored.arrays
        _check_setting(bits, MIN_BITS, MAX_BITS)

        def read(name: str, length: int, dtype: str) -> Any:
            if (array := arrays.pop(name)).shape != (length,) or array.dtype != dtype:
                raise ValueError("the tables differ in size")
            return array

        def fields(name: str, rows: int, bits: int) -> Fields:
            return Fields(read(name, rows // WORD * bits + 1, "uint32"), bits)

        def weights(n: int, name: str, rows: int, bits: int = bits) -> Any:
            if n <= 1:
                return read(f"{n}/{name}", rows, "float32")
            codes = fields(f"{n}/{name}/codes", rows, code_bits(rows, bits))
            return Quantized(codes, read(f"{n}/{name}/levels", 1 << codes.bits, "float32"))

        rows, indexes, log_backoffs = alphabet.size, [], []
        log_probs = [weights(1, "probs", rows)]
        log_totals = [weights(0, "totals", 1)] if "0/totals" in arrays else []
        for n, (usual, steps, width) in enumerate(orders, 2):
            _check_setting(usual, 0, 1)
            _check_setting(steps, 1, 31)
            _check_setting(width, 1, alphabet.size)
            log_backoffs.append(weights(n - 1, "backoffs", rows))
            if log_totals:
                log_totals.append(weights(n - 1, "totals", rows, MAX_BITS))
            marks = read(f"{n}/marks", padded_rows(rows + 1) // WORD * 2, "uint32")
            excess = read(f"{n}/excess", int(np.bitwise_count(marks[::2]).sum()) + 1, "int32")
            starts = Offsets(marks, excess, usual, rows + 1)
            rows = padded_rows(int(starts.last()))
            tokens = fields(f"{n}/tokens", rows, _token_bits(alphabet))
            indexes.append(PackedIndex(tokens, starts, steps, width))
            log_probs.append(weights(n, "probs", rows))
        if arrays:
            raise ValueError("there are more tables than orders")
        packed: Any = tuple(indexes)
        return cls(packed, tuple(log_probs), tuple(log_backoffs), alphabet, bits, tuple(log_totals))


def pack(model: BackoffModel, bits: int = 8) -> PackedModel:
    """Quantise the weights of an n-gram model, and pack its index. This function runs on the host.

    For a `TextModel`, which may also hold a mixture, use `jaxlm.pack`.

    Args:
        model: An n-gram model.
        bits: The size of each probability and back-off weight above the unigrams, from 2 to 16.

    Returns:
        The packed model, on the current device.

    Examples:
        >>> tokenizer, stream = jaxlm.tokenize(["a b", "a c"])
        >>> model = ngram.estimate(ngram.count(stream, tokenizer.alphabet, 2), ngram.AddK(1))
        >>> round(jaxlm.evaluate(ngram.pack(model, bits=4), stream).perplexity, 2)
        2.9
    """
    check_integer("`bits`", bits, MIN_BITS, MAX_BITS)
    check_host_call("pack", "pack the model outside jit and pass the result in", model)
    if isinstance(model, PackedModel) and model.log_totals:  # Its tables lack the division.
        model = model.unpack()
    (unigrams, *tables), alphabet, bits = tables_of(model), model.alphabet, int(bits)
    _require_memory(model, _PACKING_BYTES, "packing")

    def quantized(weights: np.ndarray) -> Quantized:
        if not (weights < np.inf).all():
            raise InputError("The model has a weight that is NaN or infinite; estimate it again.")
        return Quantized.of(weights, bits)

    contexts = [alphabet.size, *(padded_rows(len(table.tokens)) for table in tables)]
    indexes = [_index(table, size, alphabet) for table, size in zip(tables, contexts, strict=False)]
    log_probs = _exact(unigrams.log_probs), *(quantized(table.log_probs) for table in tables)
    log_backoffs = _exact(unigrams.log_backoffs), *(quantized(t.log_backoffs) for t in tables[:-1])
    columns: tuple[Any, Any, Any] = tuple(indexes), log_probs, log_backoffs[: len(tables)]
    return placed(PackedModel(*columns, alphabet, bits))


def renormalized(model: Model) -> Model:
    """Make a back-off model sum to one, as `normalized` does, but keep a packed model packed."""
    if not isinstance(model, PackedModel):
        return normalized(model)
    return model if model.log_totals else placed(_with_totals(model))


def _with_totals(model: PackedModel) -> PackedModel:
    """Add up each context's probabilities. Sixteen bits hold the sums to about six digits."""
    _require_memory(model, _NORMALIZING_BYTES, "normalizing")
    tables = tables_of(model)
    with jax.default_device(devices.find("cpu")), np.errstate(all="ignore"):
        orders = normalized_tables(model_of(tables, model.alphabet), tables)
    totals = [np.exp(tables[0].log_probs, dtype=np.float64).sum(keepdims=True)]
    for (below, table), (lower, order) in zip(pairwise(tables), pairwise(orders), strict=True):
        stored = np.bincount(table.contexts, np.exp(table.log_probs), len(below.tokens))
        backed_off = np.exp(below.log_backoffs) * totals[-1][lower.suffixes] * order.unseen_mass
        totals.append(stored + backed_off)
    logs = [np.log(total).astype(np.float32) for total in totals]
    columns = *map(_exact, logs[:2]), *(Quantized.of(log, MAX_BITS) for log in logs[2:])
    return replace(model, log_totals=columns)


def _exact(weights: np.ndarray) -> np.ndarray:
    """Copy weights, so that they do not keep the original model's file or memory in use."""
    return padded(weights.astype(np.float32, copy=False), len(weights), 0)


def _index(table: NgramTable, contexts: int, alphabet: Alphabet) -> PackedIndex:
    sizes = np.bincount(table.contexts, minlength=contexts)
    starts = np.cumsum(sizes) - sizes

    def reach(part: slice) -> int:
        """Return the farthest that a row lies from its bucket."""
        own, hashes = table.contexts[part], scrambled(table.tokens[part])
        buckets = starts[own] + (hashes * sizes[own] >> 32)
        return int(np.abs(np.arange(part.start, part.stop) - buckets).max(initial=0))

    steps = max(threads.each(reach, threads.slices(len(table.tokens)))).bit_length() + 1
    tokens = Fields.of(table.tokens, _token_bits(alphabet))
    width = min(capacity(int(sizes.max())), alphabet.size)
    return PackedIndex(tokens, Offsets.of(sizes), steps, width)


def _token_bits(alphabet: Alphabet) -> int:
    """`without_start` hides n-grams under the id `alphabet.size`, so that must fit too."""
    return int(alphabet.size).bit_length()


def _require_memory(model: BackoffModel, bytes_per_row: int, work: str) -> None:
    rows = sum(map(len, model.stored_log_probs))
    remedy = "Free some memory, or use a pruned model."
    memory.require(bytes_per_row * rows, f"{work} about {rows:,} n-grams", remedy)


def _check_setting(value: Any, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ValueError("a setting is out of range")
