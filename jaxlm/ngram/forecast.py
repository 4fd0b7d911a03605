"""Estimate how many distinct n-grams a corpus has, in one pass and a few kilobytes.

Each n-gram hashes to a register and to a number, and a register keeps its least number. The more
distinct n-grams, the smaller those are (Lumbroso 2010). The standard error is under 1%.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

from jaxlm.text.streams import PAD

_REGISTER_BITS = 14
_EMPTY = np.uint32(2**32 - 1)


def blank(order: int) -> UInt32[np.ndarray, "orders registers"]:
    return np.full((order - 1, 1 << _REGISTER_BITS), _EMPTY)


@jax.jit
def sketch(
    least: UInt32[Array | np.ndarray, "orders registers"],
    ids: Int[Array | np.ndarray, " ids"],
    boundary: int | Array,
) -> UInt32[Array, "orders registers"]:
    """Add the n-grams that start in a chunk, at each order from 2."""
    size = len(ids) - len(least)
    first = jnp.where(ids[:size] == PAD, boundary, ids[:size]).astype(jnp.uint32)
    register, number, growing = _mix(first), _mix(~first), jnp.ones(size, bool)
    orders = []
    for n, row in enumerate(least, 1):
        token = ids[n : n + size]
        growing &= token != PAD
        register = _mix(register + token.astype(jnp.uint32))
        number = _mix(number ^ register)
        orders.append(
            row.at[register >> 32 - _REGISTER_BITS].min(jnp.where(growing, number, _EMPTY))
        )
        growing &= token != boundary
    return jnp.stack(orders)


def distinct(least: UInt32[np.ndarray, "orders registers"]) -> list[int]:
    """The likeliest number at each order, if a register's numbers are a Poisson process."""
    rate = np.count_nonzero(least != _EMPTY, axis=1) / ((least + 0.5) / 2**32).sum(axis=1)
    return np.round(rate * least.shape[1]).astype(np.int64).tolist()


def _mix(x: Array) -> Array:
    """The last step of MurmurHash3, in which every bit stirs all the others."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16
