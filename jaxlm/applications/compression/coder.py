"""A range coder (Martin 1979) in 32-bit integers, which codes many lanes of data in parallel.

A lane's code is a fraction in base 256, and each byte narrows the interval in which it lies. One
function both encodes and decodes, so both directions run the same compiled model. The model's
log-probabilities become frequencies by integer arithmetic that no device can round differently.
All of this arithmetic is part of the file format.
"""

import decimal
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt8, UInt32
from numpy.lib.stride_tricks import sliding_window_view

from jaxlm.inference.blocks import map_in_threads
from jaxlm.model import Ids, signature
from jaxlm.runtime import tuning
from jaxlm.streams import PAD

# Logarithms are rounded to whole ticks. This many ticks make one nat.
TICKS = 256
# The weights are halved until their sum has this many bits.
TOTAL_BITS = 18
# The weight of the most likely byte. The sum of 256 such weights fits in 32 bits.
_TOP = 1 << 23
# Float32 represents every whole number of ticks up to this many nats.
_EXACT = 1 << 15
# Unlike libm, `decimal` rounds `exp` and `ln` correctly, so its results are the same everywhere.
_DECIMAL = decimal.Context(prec=20, rounding=decimal.ROUND_HALF_EVEN, traps=[])

# Marks a byte that is to be decoded.
UNKNOWN = -1
# The maximum number of code digits that one byte takes, and the number that one step reads.
MAX_DIGITS, WORD = 3, 4
# One compiled call codes this many bytes of each lane, and may read this many digits.
_STEPS = 256
_WINDOW = MAX_DIGITS * _STEPS + WORD

# Called with the number of finished lanes and the total number of lanes.
Callback = Callable[[int, int], object]


def frequencies(log_probs: Float[Array, "parts 256"]) -> UInt32[Array, " 256"]:
    """Return integers of at least 1, in proportion to `sum(exp(log_probs), axis=0)`.

    They add up to less than `2^TOTAL_BITS + 256`. NaN counts as minus infinity.
    """
    finite = jnp.clip(jnp.where(jnp.isnan(log_probs), -jnp.inf, log_probs), -_EXACT, _EXACT)
    ticks = jnp.round(finite * TICKS).astype(jnp.int32)
    table = jnp.asarray(_exponentials() // len(log_probs))
    weights = table.at[ticks.max() - ticks].get(mode="clip").sum(axis=0, dtype=jnp.uint32)
    bits = 32 - lax.clz(weights.sum(dtype=jnp.uint32))
    return 1 + (weights >> (jnp.maximum(bits, TOTAL_BITS) - TOTAL_BITS))


def rounded(log_weights: Float[np.ndarray, "*n"]) -> Float[np.ndarray, "*n"]:
    """Round to whole ticks within 128 nats of zero, so that sums of 256 are exact in float32."""
    finite = np.clip(np.nan_to_num(log_weights.astype(np.float32), nan=-128), -128, 128)
    return np.round(finite * TICKS) / TICKS


def rounded_log(weight: float) -> float:
    """Return the logarithm of a weight, rounded to whole ticks."""
    return float(rounded(np.array([float(_DECIMAL.ln(decimal.Decimal.from_float(weight)))]))[0])


@cache
def _exponentials() -> UInt32[np.ndarray, " ticks"]:
    """Tabulate `floor(2^23 exp(-tick / 256))`, up to and including the first 0."""
    powers = (_DECIMAL.exp(_DECIMAL.divide(-tick, TICKS)) for tick in range(16 * TICKS))
    table = np.array([int(_DECIMAL.multiply(power, _TOP)) for power in powers], np.uint32)
    return table[: np.count_nonzero(table) + 1]


class Part(Protocol):
    """The part of the `Model` interface that the coder uses."""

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
    """The last four digits of each lane's interval, and the lane's most recent bytes."""

    low: Array | np.ndarray
    width: Array | np.ndarray
    context: Array | np.ndarray


class Steps(NamedTuple):
    """For each lane and step: the byte, the increase in `low`, and the digits then shifted out."""

    byte: Array | np.ndarray
    rise: Array | np.ndarray
    digits: Array | np.ndarray


def start_coder(lanes: int, context_size: int) -> State:
    low = np.zeros(lanes, np.uint32)
    return State(low, ~low, np.full((lanes, context_size), PAD, np.int32))


# Autotuning picks GPU kernels by timing them, so with it two processes might round differently.
@jax.jit(static_argnums=0, compiler_options={"xla_gpu_autotune_level": 0})
def advance_coder(
    _signature: int,
    predictor: Predictor,
    state: State,
    given: Int[Array, "lanes steps"],
    codes: UInt8[Array, "lanes digits"],
) -> tuple[State, Steps]:
    """Encode the given bytes, and decode the `UNKNOWN` ones from the remainder of the codes."""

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
    """Return a code that lies in the final interval when zeros are appended to it.

    The increases in `low` are added as one Python integer, which propagates the carries.
    """
    ends = np.cumsum(digits, dtype=np.int64)
    size = int(ends[-1]) + 1
    # The increases at one position stay within one interval, so their sum fits in a word.
    words = np.bincount(ends - digits, rises, size).astype(">u4")[::-1]
    low = sum(int.from_bytes(words[n::WORD][::-1].tobytes()) << 8 * n for n in range(WORD))
    return (-(-low >> 24)).to_bytes(size)


def _narrow(predictor: Predictor, state: State, given: Array, word: Array) -> tuple[State, Steps]:
    """Code one byte. The width stays at least 2^24. `low` may wrap around, as `word` does."""
    # A byte is found four bits at a time: two cumulative sums of 16 cost far less than one of 256.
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
    """Return the index and start of the given interval, or if unknown, of the one at `point`."""
    starts = jnp.cumsum(sizes, dtype=jnp.uint32) - sizes
    chosen = jnp.where(unknown, jnp.sum(starts[1:] <= point, dtype=jnp.int32), given)
    return chosen, starts[chosen]


# Advances a batch of lanes by `_STEPS` bytes. A state of `None` starts the lanes.
Advance = Callable[[State | None, np.ndarray, np.ndarray], tuple[State, Steps]]


class _OverrunError(ValueError):
    """A lane read past the end of its code, so the code was made with other frequencies."""


def batch_size(predictor: Predictor, lanes: int) -> int:
    """Return the number of lanes per call. It is a power of 4, so that few shapes are compiled."""
    tuned = tuning.current()
    few, many = tuned.coder_lanes
    most = many if lanes >= 2 * many * tuned.threads else few
    most = min(most, tuned.working_set // (256 * max(predictor.context_size, 1)))
    size = 1
    while size < lanes and 4 * size <= most:
        size *= 4
    return size


def encode(
    predictor: Predictor, batch: int, pieces: Sequence[bytes], progress: Callback | None = None
) -> list[bytes]:
    """Return the code of each non-empty piece, or the piece itself if its code is no shorter."""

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
    progress: Callback | None = None,
) -> list[bytes]:
    """Restore pieces of the given lengths. An inexact predictor needs the encoder's `batch`.

    With other frequencies than the encoder's, the result is wrong or empty, so check it.
    """

    def work(advance: Advance, lanes: slice) -> list[bytes]:
        some, span = codes[lanes], max(lengths[lanes])
        sizes = np.pad([*map(len, some)], (0, batch - len(some)))
        wanted = np.pad(lengths[lanes], (0, batch - len(some)))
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
                raise _OverrunError
        rows = given.astype(np.uint8)
        return [row[:length].tobytes() for row, length in zip(rows, lengths[lanes], strict=False)]

    try:
        return _in_batches(predictor, batch, len(codes), work, progress)
    except _OverrunError:
        return []


def _in_batches(
    predictor: Predictor,
    batch: int,
    lanes: int,
    work: Callable[[Advance, slice], list[bytes]],
    progress: Callback | None,
) -> list[bytes]:
    """Run `work` on each batch of lanes, on several threads, and join the results in order."""
    if not lanes:
        return []
    start = start_coder(batch, predictor.context_size)
    blank = np.zeros((batch, _STEPS), np.int16), np.zeros((batch, _WINDOW), np.uint8)
    # Compile on this thread, because JAX's settings, such as the default device, are thread-local.
    compiled = advance_coder.lower(signature(predictor), predictor, start, *blank).compile()

    def advance(state: State | None, given: np.ndarray, codes: np.ndarray) -> tuple[State, Steps]:
        given = np.pad(given[:, :_STEPS], [(0, 0), (0, max(_STEPS - given.shape[1], 0))])
        state, steps = compiled(predictor, state or start, given, codes)
        return state, jax.device_get(steps)

    results: list[bytes] = []
    starts = range(0, lanes, batch)
    for some in map_in_threads(advance, lambda call, n: work(call, slice(n, n + batch)), starts):
        results += some
        if progress:
            progress(len(results), lanes)
    return results


def _matrix(rows: Sequence[bytes], height: int, width: int) -> np.ndarray:
    """Stack byte strings into a matrix, padded with zeros."""
    padded = b"".join(row.ljust(width, b"\0") for row in rows).ljust(height * width, b"\0")
    return np.frombuffer(padded, np.uint8).reshape(height, width)
