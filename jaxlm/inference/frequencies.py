"""From log-probabilities to a coder's frequencies, with nothing that a device could round its own
way. These numbers are part of the format of compressed files.
"""

import decimal
from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32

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
