"""Columns that hold a few bits for each row, and are decoded as they are read.

Each is a pytree and a `Column`, so the queries and the sampler read it as they read a plain array.
Its leaves are flat arrays, which a model file maps into memory.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxlm.errors import InputError
from jaxlm.ngram.columns import Column, take, take_alone, unfused
from jaxlm.ngram.quantization import quantize
from jaxlm.runtime import threads
from jaxlm.runtime.transfers import adoptable, padded, to_host

# The bits in a word. Rows are packed in groups of this many, so that a group fills whole words.
WORD = 32


def padded_rows(rows: int) -> int:
    """Round a number of rows up to one or more whole groups."""
    return max(-(-rows // WORD), 1) * WORD


def code_bits(rows: int, bits: int) -> int:
    """Return the size of a weight's code. A short column needs no more levels than it has rows."""
    return min(bits, (padded_rows(rows) - 1).bit_length())


class PackedColumn(Column):
    """A column whose subclass defines `__len__`, `take` and `decoded`."""

    def __len__(self) -> int:
        raise NotImplementedError

    def decoded(self) -> np.ndarray:
        """Return every row as a plain array on the host."""
        raise NotImplementedError

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Decode rows on the host, where `tables_of` slices a column as it would an array."""
        return self.decoded()[rows]

    @property
    def rows_per_device(self) -> int:
        return len(self)

    def windows(self, size: int, row: Array) -> Array:
        first = jnp.clip(row, 0, len(self) - size).astype(jnp.int32)
        return self.take(first[..., None] + jnp.arange(size, dtype=jnp.int32))

    def to_array(self) -> Array:
        return self.take(jnp.arange(len(self), dtype=jnp.int32))

    def scan(self, function: Callable[..., Any]) -> Any:
        return Column(self.to_array()).scan(function)

    def _clipped(self, row: Array) -> UInt32[Array, "*n"]:
        return jnp.clip(row, 0, len(self) - 1).astype(jnp.uint32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Fields(PackedColumn):
    """Integers of `bits` bits each, laid end to end from the lowest bit of the first word.

    One spare word follows them, so that any row can be read from two consecutive words.
    """

    words: UInt32[Array, " words"]
    bits: int = field(metadata={"static": True})

    @classmethod
    def of(cls, values: np.ndarray, bits: int) -> "Fields":
        """Pack integers on the host, and pad them with zeros."""
        words: Any = adoptable(padded_rows(len(values)) // WORD * bits + 1, np.uint32)
        words[-1] = 0

        def fill(part: slice) -> None:
            whole = padded(values[part], padded_rows(part.stop - part.start), 0)
            packed, first = _packed(whole, bits), part.start // WORD * bits
            words[first : first + len(packed)] = packed

        threads.each(fill, threads.slices(len(values)))
        return cls(words, bits)

    def __len__(self) -> int:
        return (len(self.words) - 1) // self.bits * WORD

    @jax.jit(inline=True)
    def take(self, row: Array) -> Array:
        (group, place), bits = _by_word(self._clipped(row)), self.bits
        # `row * bits` may exceed 32 bits, so the group and the place in it are multiplied apart.
        word, shift = _by_word(place * bits)
        word += group * bits
        value = _read(self.words, word) >> shift
        if WORD % bits:
            value |= _read(self.words, word + 1) << 1 << (WORD - 1 - shift)
        return (value & jnp.uint32((1 << bits) - 1)).astype(jnp.int32)

    def decoded(self) -> np.ndarray:
        words = to_host(self.words)[:-1].reshape(-1, self.bits)
        values = np.empty((len(words), WORD), np.uint32)
        for n in range(WORD):
            word, shift = divmod(n * self.bits, WORD)
            values[:, n] = words[:, word] >> shift
            if shift + self.bits > WORD:
                values[:, n] |= words[:, word + 1] << (WORD - shift)
        values &= (1 << self.bits) - 1
        return values.view(np.int32).ravel()

    def map(self, function: Callable[..., Array], *operands: Any) -> "Fields":
        words = _packed(function(self.to_array(), 0, *operands), self.bits)
        return Fields(jnp.pad(words, (0, 1)), self.bits)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Quantized(PackedColumn):
    """Weights, each of which is stored as its place in a short table of levels."""

    codes: Fields
    levels: Float[Array, " levels"]

    @classmethod
    def of(cls, weights: np.ndarray, bits: int) -> "Quantized":
        """Round weights to at most `bits` bits on the host."""
        bits = code_bits(len(weights), bits)
        codes, levels = quantize(weights, 1 << bits)
        return cls(Fields.of(codes, bits), cast(Array, levels))

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, row: Array) -> Array:
        return _read(_untrainable(self.levels), self.codes.take(row).astype(jnp.uint32))

    def decoded(self) -> np.ndarray:
        return to_host(self.levels)[self.codes.decoded()]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Offsets(PackedColumn):
    """Rising integers, most of which exceed the one before by the same `usual` step.

    Most contexts have one continuation, or none in a pruned model. A bit marks each row that has
    another step, and only those rows have an entry in `excess`. The value of a row is
    `usual * row + excess[k]`, where `k` is the number of marked rows before it.
    """

    # Two words for each group of rows: its marks, and the number of marks in all earlier groups.
    marks: UInt32[Array, " words"]
    excess: Int[Array, " marked_and_one"]
    usual: int = field(metadata={"static": True})
    rows: int = field(metadata={"static": True})

    @classmethod
    def of(cls, steps: np.ndarray) -> "Offsets":
        """Pack the running sums of `steps` on the host, starting with 0."""
        usual = int(np.count_nonzero(steps == 1) > np.count_nonzero(steps == 0))
        marked = padded(steps != usual, padded_rows(len(steps) + 1), False)
        masks = np.packbits(marked, bitorder="little").view("<u4")
        marks: Any = adoptable(2 * len(masks), np.uint32)
        counts = np.bitwise_count(masks)
        marks[::2], marks[1::2] = masks, counts.cumsum() - counts
        sums = np.cumsum(steps[steps != usual] - usual, dtype=np.int32)
        excess: Any = padded(sums, len(sums) + 1, 0, before=1)
        return cls(marks, excess, usual, len(steps) + 1)

    def __len__(self) -> int:
        return self.rows

    def take(self, row: Array) -> Array:
        return self._take_step(take, row)[0]

    @jax.jit(inline=True)
    def take_step(self, row: Array) -> tuple[Array, Array]:
        value, step = self._take_step(take_alone, row)
        return unfused((value, jnp.where((row >= 0) & (row < self.rows - 1), step, 0)))

    def _take_step(self, read: Callable[[Array, Array], Array], row: Array) -> tuple[Array, Array]:
        row = self._clipped(row)
        group, bit = _by_word(row)
        mask = read(self.marks, 2 * group.astype(jnp.int32))
        rank = _read(self.marks, 2 * group + 1) + lax.population_count(mask & ((1 << bit) - 1))
        low = read(self.excess, rank.astype(jnp.int32))
        high = take(self.excess, (rank + ((mask >> bit) & 1)).astype(jnp.int32))
        return self.usual * row.astype(jnp.int32) + low, self.usual + high - low

    def last(self) -> Any:
        return self.usual * (self.rows - 1) + self.excess[-1]

    def decoded(self) -> np.ndarray:
        masks = to_host(self.marks)[::2].astype("<u4").view(np.uint8)
        marked = np.unpackbits(masks, count=self.rows, bitorder="little")
        ranks = np.cumsum(marked, dtype=np.int32) - marked
        return self.usual * np.arange(self.rows, dtype=np.int32) + to_host(self.excess)[ranks]


def _by_word(place: UInt32[Array, "*n"]) -> tuple[Array, Array]:
    """Return `divmod(place, WORD)`, which as a division takes far longer to compile."""
    return place >> 5, place & (WORD - 1)


def _read(values: Array, place: UInt32[Array, "*n"]) -> Array:
    return jnp.asarray(values).at[place].get(mode="promise_in_bounds")


def _packed(values: Any, bits: int) -> Any:
    """Return the words of whole groups of integers, which are on the host or on a device."""
    groups, words = values.astype(np.uint32).reshape(-1, WORD), [0] * bits
    for n in range(WORD):
        word, shift = divmod(n * bits, WORD)
        words[word] |= groups[:, n] << shift
        if shift + bits > WORD:
            words[word + 1] |= groups[:, n] >> (WORD - shift)
    return values.__array_namespace__().stack(words, axis=1).ravel()


@jax.custom_jvp
def _untrainable(levels: Array) -> Array:
    return levels


@_untrainable.defjvp
def _refuse_gradient(_primals: Any, _tangents: Any) -> Any:
    raise InputError(
        "A PackedModel cannot be trained or differentiated, because its weights are quantised. "
        "Train the model before you pack it, or call its `unpack()`."
    )
