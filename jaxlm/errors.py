"""The exception for bad input, the checks that raise it, and the limits that they enforce.

A check's `name` is the subject of its message. The library passes a Python argument in backticks,
such as "`min_count`", and the command line rewrites that as the flag which sets the argument.
A remedy that some commands lack gets a sentence of its own, as `cli.output.as_flags` describes.
"""

import math
import numbers
from collections.abc import Collection
from typing import SupportsFloat

# Every order adds a lookup to each compiled query.
MAX_ORDER = 32
# The sizes of a packed model's weights.
MIN_BITS, MAX_BITS = 2, 16
# Positions, rows and ids are int32, with a margin for padding. That limits the tokens that are held
# at once, the n-grams of one order, and the vocabulary.
MAX_TOKENS = 2_000_000_000
MAX_ROWS = 2_000_000_000
MAX_VOCABULARY = 2_000_000_000
# A smaller memory budget is almost certainly a number whose unit was left out.
MIN_MEMORY = 1 << 15
MAX_SEED = 2**32 - 1
# A line or a record is held in memory whole. The longest in common use is text8, at 100 MB.
MAX_LINE_BYTES = 1 << 27
# The smoothers' names, which are checked before JAX is imported, and their classes in `ngram`.
SMOOTHERS = {
    "mle": "MLE",
    "add-k": "AddK",
    "interpolated": "Interpolated",
    "dirichlet": "Dirichlet",
    "witten-bell": "WittenBell",
    "katz": "Katz",
    "absolute": "Absolute",
    "kneser-ney": "KneserNey",
    "modified-kneser-ney": "ModifiedKneserNey",
}


class InputError(ValueError):
    """A file or an argument cannot be used. The message gives the cause and a remedy."""


def is_exhaustion(error: BaseException) -> bool:
    """Return whether JAX raised this error because a device ran out of memory."""
    signs = "RESOURCE_EXHAUSTED", "Out of memory"
    return not isinstance(error, InputError) and any(sign in str(error) for sign in signs)


def check_integer(name: str, value: object, low: int, high: int = 2**31 - 1) -> None:
    """Refuse anything but an integer from `low` to `high`, both included."""
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        shown = repr(value) if isinstance(value, str) else value
        raise InputError(f"{name} is {shown}; give a whole number from {low:,} to {high:,}.")


def check_interval(name: str, value: float, low: float, high: float, ends: str) -> None:
    """Refuse NaN, and any number outside an interval whose brackets are `ends`, as in "(]"."""
    if not isinstance(value, SupportsFloat):
        raise InputError(f"{name} is {value!r:.40}; give a number.")
    if low < value < high or (value == low and "[" in ends) or (value == high and "]" in ends):
        return
    wanted = f"{'at least' if '[' in ends else 'above'} {low:g}"
    if high < math.inf:
        wanted += f" and {'at most' if ']' in ends else 'below'} {high:g}"
    raise InputError(f"{name} is {value:g}; give a finite number that is {wanted}.")


def check_perplexity_bounds(low: float, high: float) -> None:
    check_interval("`min_perplexity`", low, 0, math.inf, "[]")
    check_interval("`max_perplexity`", high, 0, math.inf, "[]")
    if low > high:
        raise InputError("The bounds let nothing pass; give `min_perplexity` <= `max_perplexity`.")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; choose one of {', '.join(choices)}.")


def check_line(size: int, name: str, place: int, noun: str = "line") -> None:
    """Refuse a line or record of `size` bytes, at `place` in the file `name`, if it is too long."""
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
