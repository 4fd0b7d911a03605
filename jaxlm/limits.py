"""The largest problems that jaxlm takes."""

from jaxlm.errors import InputError

# Every order adds a look-up to each compiled query.
MAX_ORDER = 32
# Positions, counts and ids are int32, and a padded table must stay below 2**31 rows.
MAX_TOKENS = 2_000_000_000
MAX_VOCABULARY = 2_000_000_000
MAX_SEED = 2**32 - 1


def check_tokens(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise InputError(
            f"The text has {tokens:,} tokens, and the limit is {MAX_TOKENS:,}; use a part of it."
        )
