"""A range coder, its integer frequencies, and the lanes that run it in parallel."""

import decimal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import cache
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt8, UInt32
from numpy.lib.stride_tricks import sliding_window_view

from jaxlm.model import Ids
from jaxlm.runtime import tuning
from jaxlm.streams import PAD

# From log-probabilities to a coder's frequencies, with nothing that a device could round its own
# way. These numbers are part of the format of compressed files.

# Logarithms are rounded to whole ticks, of which this many make a nat.
TICKS = 256
# The weights are halved until their sum has this many bits.
TOTAL_BITS = 18
# The likeliest byte's weight. The sum of 256 such fits in 32 bits.
_TOP = 1 << 23
# Float32 holds every whole number of ticks up to this many nats.
_EXACT = 1 << 15
# Unlike libm's, its `exp` and `ln` are correctly rounded, and so the same everywhere.
_DECIMAL = decimal.Context(prec=20, rounding=decimal.ROUND_HALF_EVEN, traps=[])


def frequencies(log_probs: Float[Array, "parts 256"]) -> UInt32[Array, " 256"]:
    """Integers of at least 1, in proportion to `sum(exp(log_probs), axis=0)`.

    They add up to less than `2^TOTAL_BITS + 256`. NaN counts as minus infinity.
    """
    finite = jnp.clip(jnp.where(jnp.isnan(log_probs), -jnp.inf, log_probs), -_EXACT, _EXACT)
    ticks = jnp.round(finite * TICKS).astype(jnp.int32)
    table = jnp.asarray(_exponentials() // len(log_probs))
    weights = table.at[ticks.max() - ticks].get(mode="clip").sum(axis=0, dtype=jnp.uint32)
    bits = 32 - lax.clz(weights.sum(dtype=jnp.uint32))
    return 1 + (weights >> (jnp.maximum(bits, TOTAL_BITS) - TOTAL_BITS))


def rounded(log_weights: Float[np.ndarray, "*n"]) -> Float[np.ndarray, "*n"]:
    """Whole ticks within 128 nats of zero. Any sum of up to 256 of them is exact in float32."""
    finite = np.clip(np.nan_to_num(log_weights.astype(np.float32), nan=-128), -128, 128)
    return np.round(finite * TICKS) / TICKS


def rounded_log(weight: float) -> float:
    """The logarithm of a weight, in whole ticks."""
    return float(rounded(np.array([float(_DECIMAL.ln(decimal.Decimal.from_float(weight)))]))[0])


@cache
def _exponentials() -> UInt32[np.ndarray, " ticks"]:
    """`floor(2^23 exp(-tick / 256))`, down to the first 0."""
    powers = (_DECIMAL.exp(_DECIMAL.divide(-tick, TICKS)) for tick in range(16 * TICKS))
    table = np.array([int(_DECIMAL.multiply(power, _TOP)) for power in powers], np.uint32)
    return table[: np.count_nonzero(table) + 1]


# Arithmetic coding of bytes in 32-bit integers: the range coder of Martin (1979).
#
# A lane's code is a fraction in base 256, and each byte narrows the interval in which it lies. One
# function serves for encoding and decoding, so both run the very same compiled model.

# In the place of a byte that is to be decoded.
UNKNOWN = -1
# The most digits that a byte takes, and how many a step reads.
MAX_DIGITS, WORD = 3, 4


class Part(Protocol):
    """What the coder needs of a model."""

    @property
    def context_size(self) -> int: ...

    def next_log_probs(self, context: Ids) -> Array: ...


class Predictor(NamedTuple):
    """Models of bytes, whose weighted distributions are added as integers."""

    parts: tuple[Part, ...]
    log_weights: Float[jax.typing.ArrayLike, " parts"]

    @property
    def context_size(self) -> int:
        return max(part.context_size for part in self.parts)

    def frequencies(self, context: Int[Array, " size"]) -> UInt32[Array, " 256"]:
        log_probs = jnp.stack([part.next_log_probs(context) for part in self.parts])
        return frequencies(log_probs.astype(jnp.float32) + jnp.asarray(self.log_weights)[:, None])


class State(NamedTuple):
    """Each lane's interval, as the four digits that it has reached, and its last bytes."""

    low: Array | np.ndarray
    width: Array | np.ndarray
    context: Array | np.ndarray


class Steps(NamedTuple):
    """For each lane and step: the byte, its rise in `low`, and the digits left behind after it."""

    byte: Array | np.ndarray
    rise: Array | np.ndarray
    digits: Array | np.ndarray


def start_coder(lanes: int, context_size: int) -> State:
    low = np.zeros(lanes, np.uint32)
    return State(low, ~low, np.full((lanes, context_size), PAD, np.int32))


# Tuning picks a GPU's kernels by their times, so two processes might round differently.
@jax.jit(static_argnums=0, compiler_options={"xla_gpu_autotune_level": 0})
def advance_coder(
    _signature: int,
    predictor: Predictor,
    state: State,
    given: Int[Array, "lanes steps"],
    codes: UInt8[Array, "lanes digits"],
) -> tuple[State, Steps]:
    """Code the given bytes, and read the `UNKNOWN` ones from what is left of the codes."""

    def lane(state: State, given: Array, code: Array) -> tuple[State, Steps]:
        def step(carry: tuple[State, Array], byte: Array) -> tuple[tuple[State, Array], Steps]:
            state, position = carry
            word = code[position + jnp.arange(WORD, dtype=jnp.int32)].astype(jnp.uint32)
            word = jnp.sum(word << jnp.array([24, 16, 8, 0], jnp.uint32), dtype=jnp.uint32)
            state, taken = _narrow(predictor, state, byte, word)
            return (state, position + taken.digits), taken

        (state, _), steps = lax.scan(step, (state, jnp.int32(0)), given)
        return state, steps

    with jax.default_matmul_precision("float32"):
        return jax.vmap(lane)(state, given, codes)


def code_of(rises: UInt32[np.ndarray, " steps"], digits: UInt8[np.ndarray, " steps"]) -> bytes:
    """A point of the last interval, given that zeros follow it.

    The rises are added as one long integer, which does all the carrying.
    """
    ends = np.cumsum(digits, dtype=np.int64)
    size = int(ends[-1]) + 1
    # The rises at one position stay within one interval, so their sum fits a word.
    words = np.bincount(ends - digits, rises, size).astype(">u4")[::-1]
    low = sum(int.from_bytes(words[n::WORD][::-1].tobytes()) << 8 * n for n in range(WORD))
    return (-(-low >> 24)).to_bytes(size)


def _narrow(predictor: Predictor, state: State, given: Array, word: Array) -> tuple[State, Steps]:
    """The width is at least 2^24 before and after. `low` may wrap, since `word` does too."""
    # A byte is found a half at a time: two running sums of 16 cost far less than one of 256.
    sizes = predictor.frequencies(jnp.asarray(state.context)).reshape(16, 16)
    totals = sizes.sum(axis=1, dtype=jnp.uint32)
    unit = state.width // totals.sum(dtype=jnp.uint32)
    point = (word - state.low) // unit
    row, above = _choose(totals, point, given >> 4, given == UNKNOWN)
    column, beside = _choose(sizes[row], point - above, given & 15, given == UNKNOWN)
    byte, rise, width = 16 * row + column, unit * (above + beside), unit * sizes[row, column]
    digits = lax.clz(width) // 8
    context = jnp.append(state.context, byte)[1:]
    state = State((state.low + rise) << 8 * digits, width << 8 * digits, context)
    return state, Steps(byte.astype(jnp.uint8), rise, digits.astype(jnp.uint8))


def _choose(sizes: Array, point: Array, given: Array, unknown: Array) -> tuple[Array, Array]:
    """The given one of adjacent intervals, or else that which holds the point; and its start."""
    starts = jnp.cumsum(sizes, dtype=jnp.uint32) - sizes
    chosen = jnp.where(unknown, jnp.sum(starts[1:] <= point, dtype=jnp.int32), given)
    return chosen, starts[chosen]


# Code many pieces of data side by side, in calls of one shape.
#
# A lane that its code would not shorten is kept as it is, and is known by its length.

Advance = Callable[[State | None, np.ndarray, np.ndarray], tuple[State, Steps]]
# Hears how many lanes are done, and how many there are.
Progress = Callable[[int, int], None]

_STEPS = 256
_WINDOW = MAX_DIGITS * _STEPS + WORD


class AstrayError(ValueError):
    """A lane read past the end of its code, which was thus made with other frequencies."""


def batch_size(predictor: Predictor, lanes: int) -> int:
    """How many lanes a call takes: a power of 4, so that few shapes are compiled."""
    tuned = tuning.current()
    few, many = tuned.coder_lanes
    most = many if lanes >= 2 * many * tuned.threads else few
    most = min(most, tuned.working_set // (256 * max(predictor.context_size, 1)))
    size = 1
    while size < lanes and 4 * size <= most:
        size *= 4
    return size


def encode(
    predictor: Predictor, batch: int, pieces: Sequence[bytes], progress: Progress | None = None
) -> list[bytes]:
    """The code of each piece. None may be empty."""

    def work(advance: Advance, lanes: slice) -> list[bytes]:
        given = _matrix(pieces[lanes], batch, max(map(len, pieces[lanes]))).astype(np.int16)
        state, taken = None, []
        for first in range(0, given.shape[1], _STEPS):
            state, steps = advance(state, given[:, first:], np.zeros((batch, _WINDOW), np.uint8))
            taken.append(steps)
        _, rises, digits = (np.hstack(column) for column in zip(*taken, strict=True))
        return [
            min(piece, code_of(rise[: len(piece)], count[: len(piece)]), key=len)
            for piece, rise, count in zip(pieces[lanes], rises, digits, strict=False)
        ]

    return _in_batches(predictor, batch, len(pieces), work, progress)


def decode(
    predictor: Predictor,
    batch: int,
    codes: Sequence[bytes],
    lengths: Sequence[int],
    progress: Progress | None = None,
) -> list[bytes]:
    """The pieces of these lengths. Unless the predictor is exact, `batch` must be the encoder's."""

    def work(advance: Advance, lanes: slice) -> list[bytes]:
        some, span = codes[lanes], max(lengths[lanes])
        sizes, wanted = np.pad(
            [[*map(len, some)], lengths[lanes]], [(0, 0), (0, batch - len(some))]
        )
        digits = _matrix(some, batch, span + _WINDOW)
        unknown = (sizes < wanted)[:, None] & (np.arange(span) < wanted[:, None])
        given = np.where(unknown, np.int16(UNKNOWN), digits[:, :span])
        windows = sliding_window_view(digits, _WINDOW, axis=1)
        state, positions = None, np.zeros(batch, np.int64)
        for first in range(0, span if unknown.any() else 0, _STEPS):
            part, reading = given[:, first : first + _STEPS], unknown[:, first : first + _STEPS]
            state, steps = advance(state, part, windows[np.arange(batch), positions])
            part[:] = steps.byte[:, : part.shape[1]]
            positions += np.sum(steps.digits[:, : part.shape[1]], 1, np.int64, where=reading)
            if np.any(positions >= np.maximum(sizes, 1)):
                raise AstrayError
        rows = given.astype(np.uint8)
        return [row[:length].tobytes() for row, length in zip(rows, lengths[lanes], strict=False)]

    return _in_batches(predictor, batch, len(codes), work, progress)


def _in_batches(
    predictor: Predictor,
    batch: int,
    lanes: int,
    work: Callable[[Advance, slice], list[bytes]],
    progress: Progress | None,
) -> list[bytes]:
    """Each thread takes whole batches. An error or Ctrl-C stops all at their next call."""
    if not lanes:
        return []
    start, stopped = start_coder(batch, predictor.context_size), threading.Event()
    blank = np.zeros((batch, _STEPS), np.int16), np.zeros((batch, _WINDOW), np.uint8)
    # Compiled here, because JAX's settings, the default device among them, belong to one thread.
    signature = hash(jax.tree.structure(predictor))  # see `jaxlm.model.signature`
    compiled = advance_coder.lower(signature, predictor, start, *blank).compile()

    def advance(state: State | None, given: np.ndarray, codes: np.ndarray) -> tuple[State, Steps]:
        if stopped.is_set():
            raise CancelledError
        given = np.pad(given[:, :_STEPS], [(0, 0), (0, max(_STEPS - given.shape[1], 0))])
        state, steps = compiled(predictor, state or start, given, codes)
        return state, jax.device_get(steps)

    results: list[bytes] = []
    with ThreadPoolExecutor(tuning.current().threads) as pool:
        try:
            for some in pool.map(
                lambda n: work(advance, slice(n, n + batch)), range(0, lanes, batch)
            ):
                results += some
                if progress:
                    progress(len(results), lanes)
        finally:
            stopped.set()
    return results


def _matrix(rows: Sequence[bytes], height: int, width: int) -> np.ndarray:
    """Padded with zeros."""
    padded = b"".join(row.ljust(width, b"\0") for row in rows).ljust(height * width, b"\0")
    return np.frombuffer(padded, np.uint8).reshape(height, width)
