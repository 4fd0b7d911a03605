"""Check that two variants give the same answer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.errors import InputError

# A value in a coarse dtype, such as bfloat16, may be off by this many of its rounding steps.
_ROUNDINGS = 4


class Answer(NamedTuple):
    """Every number of a result, and the relative error that each may have. An integer has none."""

    values: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, result: Any, tolerance: float) -> "Answer":
        """Lay the leaves end to end, so that a list of scalars can equal an array."""
        leaves = [*map(_numbers, jax.tree.leaves(result))]
        if not sum(sizes := [leaf.size for leaf in leaves]):
            raise InputError("It returns nothing; return the result, so that no work is skipped.")
        errors = np.array([_error(leaf.dtype, tolerance) for leaf in leaves], np.float32)
        wide = np.complex128 if any(map(np.iscomplexobj, leaves)) else np.float64
        values = np.concatenate([leaf.astype(wide) for leaf in leaves])
        if np.isnan(values).all():
            raise InputError("It returns only NaN; fix the computation or its inputs.")
        return cls(values, errors.repeat(sizes))

    def start(self, size: int) -> "Answer":
        return Answer(self.values[:size], self.errors[:size])

    def check(self, expected: "Answer") -> None:
        """Integers must be equal. The error of a float is relative to the largest finite float."""
        values, wanted = self.values, expected.values
        if len(values) != len(wanted):
            cause = f"It gives {len(values):,} values, where {len(wanted):,} are expected"
        else:
            errors = np.maximum(self.errors, expected.errors)
            scale = np.abs(wanted).max(where=np.isfinite(wanted) & (errors > 0), initial=0)
            close = np.isclose(values, wanted, rtol=0, atol=errors * scale, equal_nan=True)
            if close.all():
                return
            n = int(close.argmin())
            cause = f"Its value {n} is {values[n]:.9g}, where {wanted[n]:.9g} is expected"
        raise InputError(
            f"{cause}. If it has a lower precision, give it a `tolerance`; if it does other work, "
            "`compare=False`."
        )


def _numbers(leaf: Any) -> np.ndarray:
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    if (array := np.asarray(leaf).ravel()).dtype.kind in "OSU":
        raise InputError(
            f"Its result holds a {type(leaf).__name__}; return numbers, or give an `answer` that "
            "turns the result into numbers."
        )
    return array


def _error(dtype: np.dtype, tolerance: float) -> float:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0
    return max(tolerance, _ROUNDINGS * float(jnp.finfo(dtype).eps))
