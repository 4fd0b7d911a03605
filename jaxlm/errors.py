"""The one exception that jaxlm raises for bad input, and the checks that share its wording."""

import math
import numbers
from collections.abc import Collection


class InputError(ValueError):
    """A file or an argument that cannot be used. The message gives the cause and a remedy."""


def is_exhaustion(error: BaseException) -> bool:
    """Whether JAX raised this because a device ran out of memory."""
    signs = "RESOURCE_EXHAUSTED", "Out of memory"
    return not isinstance(error, InputError) and any(sign in str(error) for sign in signs)


def check_integer(name: str, value: object, low: int, high: int = 2**31 - 1) -> None:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} is {value}; give a whole number from {low:,} to {high:,}.")


def check_interval(name: str, value: float, low: float, high: float, ends: str) -> None:
    """Refuse a value, NaN included, outside an interval whose brackets are `ends`, as in "(]"."""
    if low < value < high or (value == low and "[" in ends) or (value == high and "]" in ends):
        return
    wanted = f"{'at least' if '[' in ends else 'above'} {low:g}"
    if high < math.inf:
        wanted += f" and {'at most' if ']' in ends else 'below'} {high:g}"
    raise InputError(f"{name} is {value:g}; give a finite number that is {wanted}.")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; choose one of {', '.join(choices)}.")
