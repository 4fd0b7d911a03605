"""Arithmetic coding of bytes in 32-bit integers: the range coder of Martin (1979).

A lane's code is a fraction in base 256, and each byte narrows the interval in which it lies. One
function serves for encoding and decoding, so both run the very same compiled model.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt8, UInt32

from jaxlm.inference.frequencies import frequencies
from jaxlm.model import Ids
from jaxlm.text.streams import PAD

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


def start(lanes: int, context_size: int) -> State:
    low = np.zeros(lanes, np.uint32)
    return State(low, ~low, np.full((lanes, context_size), PAD, np.int32))


# Tuning picks a GPU's kernels by their times, so two processes might round differently.
@jax.jit(static_argnums=0, compiler_options={"xla_gpu_autotune_level": 0})
def advance(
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
