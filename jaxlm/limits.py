"""The largest problems that jaxlm takes."""

from jaxlm.errors import InputError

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
