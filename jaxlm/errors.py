"""The exception that jaxlm raises for bad input, the checks that raise it, and the size limits."""

import math
import numbers
from collections.abc import Collection

# The one exception that jaxlm raises for bad input, and the checks that share its wording.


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


# The largest problems that jaxlm takes.

# Every order adds a look-up to each compiled query.
MAX_ORDER = 32
# Positions, rows and ids are int32, with room for padding. So many tokens can be held at once,
# and so many n-grams of one order.
MAX_TOKENS = 2_000_000_000
MAX_ROWS = 2_000_000_000
MAX_VOCABULARY = 2_000_000_000
# A smaller budget is surely a number without its unit.
MIN_MEMORY = 1 << 15
MAX_SEED = 2**32 - 1
# A line or a record is held whole. The longest in common use is text8, one line of 100 MB.
MAX_LINE_BYTES = 1 << 27


def check_line(size: int, name: str, place: int, noun: str = "line") -> None:
    if size > MAX_LINE_BYTES:
        raise InputError(
            f"{name}, {noun} {place}: a line or record is longer than the limit of "
            f"{MAX_LINE_BYTES >> 20} MiB. Break it into shorter ones, or if it is CSV, look for a "
            "quotation mark that is never closed."
        )


def check_tokens(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise InputError(
            f"The text has {tokens:,} tokens, and the limit is {MAX_TOKENS:,}; use a part of it."
        )


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(
            f"One order has about {rows:,} distinct n-grams, and the limit is {MAX_ROWS:,}. Use a "
            "lower order, a smaller vocabulary, or less text."
        )
