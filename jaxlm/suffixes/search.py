"""Find phrases among sorted suffixes.

The suffixes that start with a phrase occupy a range of slots, which is called a `Match`. A token's
match is read from a table, and any other is found by binary search. The text is never needed: the
token at a position is `w` exactly if the position's rank lies within the match of `w`.

Two matches can be joined with one search that compares single ranks, however long their phrases
are. Doubling with such joins finds the longest match at every position of a text in a time that
grows only with the logarithm of its length.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxlm.ngram.columns import take, take_alone
from jaxlm.runtime import tuning
from jaxlm.streams import PAD, Alphabet

# The symbol that ends the sorted text. It occurs once, and sorts before `PAD` and every id.
END = PAD - 1


class Match(NamedTuple):
    """The suffixes in the slots from `low` up to `high`, which share `length` first tokens."""

    low: Int[Array, "*n"]
    high: Int[Array, "*n"]
    length: Int[Array, "*n"]

    @property
    def size(self) -> Int[Array, "*n"]:
        return self.high - self.low

    def map(self, function: Callable[[Array], Array]) -> "Match":
        return Match._make(map(function, self))

    def where(self, condition: Bool[Array, "..."], otherwise: Any = (0, 0, 0)) -> "Match":
        """Keep the matches where `condition` holds. By default, the others match nothing."""
        return Match._make(map(partial(jnp.where, condition), self, otherwise))

    def at(self, places: Int[Array, " _places"]) -> "Match":
        """Select from a vector of matches. Nothing matches before the vector's start."""
        return self.map(partial(take, row=places)).where(places >= 0)


class Suffixes(NamedTuple):
    """The sorted suffixes of a text that consists of `PAD`, a stream and `END`."""

    # The suffix array: the position at which the suffix in each slot starts.
    positions: Int[Array | np.ndarray, " slots"]
    # Its inverse: the slot of the suffix that starts at each position.
    ranks: Int[Array | np.ndarray, " slots"]
    # The suffixes that start with the id `w` have the slots from `starts[w]` up to `starts[w + 1]`.
    starts: Int[Array | np.ndarray, " ids"]

    def empty(self, shape: tuple[int, ...], *, continued: bool = False) -> Match:
        """Match the empty phrase everywhere, or if it must be `continued`, before every token."""
        bounds = self.starts[0] if continued else 0, len(self.ranks), 0
        return Match._make(jnp.full(shape, value, jnp.int32) for value in bounds)

    def match_tokens(self, ids: Int[Array, "*n"]) -> Match:
        """Match single ids. `PAD` matches before each document."""
        low = jnp.where(ids == PAD, 1, take(self.starts, ids))
        return Match(low, take(self.starts, ids + 1), jnp.ones_like(ids))

    def match_known(self, ids: Int[Array, "*n"], alphabet: Alphabet) -> Match:
        """Match single ids, of which `PAD`, the unknown id and invalid ids match nothing."""
        unknown = PAD if alphabet.unknown is None else alphabet.unknown
        return self.match_tokens(ids).where((ids > PAD) & (ids < alphabet.size) & (ids != unknown))

    def tokens_at(self, slots: Int[Array, "*n"]) -> Int[Array, "*n"]:
        """Return the first token of the suffix in each slot, or `PAD` if that is not a token."""
        zeros, size = jnp.zeros_like(slots), len(self.starts)
        return bisect(zeros, zeros + size, size, lambda n: take(self.starts, n) <= slots) - 1

    def skip(self, slots: Int[Array, "*n"], length: Int[Array, "..."]) -> Int[Array, "*n"]:
        """Return the slot of what is left of each suffix without its first `length` tokens."""
        return take_alone(self.ranks, take_alone(self.positions, slots) + length)

    def cut(self, match: Match, bounds: Int[Array, "..."]) -> Int[Array, "..."]:
        """Return the first slot of a match whose continuation has a slot of `bounds` or later."""
        low, high, bounds = jnp.broadcast_arrays(match.low, match.high, bounds)
        return bisect(low, high, len(self.ranks), lambda n: self.skip(n, match.length) < bounds)

    def join(self, left: Match, right: Match) -> Match:
        """Match one phrase followed by another."""
        left = left.where(right.size > 0)
        low, high = self.cut(left, jnp.stack([right.low, right.high]))
        return Match(low, high, left.length + right.length)

    def find(self, tokens: Match) -> Match:
        """Match each column of a table of tokens. Empty phrases may pad a column at its end."""
        width = len(tokens.low)
        offsets = jnp.arange(width, dtype=jnp.int32)[:, None, None]
        low, high = tokens.low[:, None], tokens.high[:, None]

        def is_before(slots: Array) -> Array:
            ranks = take(self.ranks, take_alone(self.positions, slots) + offsets)
            # The first token that differs decides, and the lowest bit says in which direction.
            differences = 2 * offsets + (ranks >= high)
            first = jnp.where((ranks >= low) & (ranks < high), 2 * width, differences).min(axis=0)
            # One search stops before the suffixes that match, and the other after them.
            return jnp.where(first == 2 * width, jnp.array([[False], [True]]), first % 2 == 0)

        start = tokens.map(lambda x: jnp.stack([x[0], x[0]])).where((tokens.size > 0).all(axis=0))
        bounds = bisect(start.low, start.high, len(self.ranks), is_before)
        return Match(bounds[0], bounds[1], tokens.length.sum(axis=0))

    def longest(
        self, text: Match, ends: Int[Array, " n"], tail: Match, reach: Int[Array, " n"], most: int
    ) -> Match:
        """Match as many of the tokens of a text up to each of its `ends` as possible, then `tail`.

        The tail must be an empty phrase. A match is no longer than its `reach`, of which `most` is
        a static upper bound.
        """
        places = jnp.arange(len(text.low), dtype=jnp.int32)

        def double(spans: Match, length: Array) -> tuple[Match, Match]:
            return self.join(spans.at(places - length), spans), spans

        def prepend(found: Match, spans: Match) -> tuple[Match, None]:
            span = spans.at(ends - found.length)
            longer = self.join(span.where(found.length + span.length <= reach), found)
            return longer.where(longer.size > 0, found), None

        # Row `k` holds the matches of the `2**k` tokens up to each position.
        _, table = lax.scan(double, text, 1 << jnp.arange(most.bit_length(), dtype=jnp.int32))
        return lax.scan(prepend, tail, table, reverse=True)[0]

    def continuations(self, match: Match) -> Int[Array, " vocabulary"]:
        """Count how often each id follows one match."""
        return jnp.diff(self.cut(match, jnp.asarray(self.starts)))

    def is_sparse(self, match: Match) -> Bool[Array, "*n"]:
        """Return whether the same token follows every occurrence of a match that is continued."""
        first, last = (self.skip(slots, match.length) for slots in (match.low, match.high - 1))
        return last < take(self.starts, self.tokens_at(first) + 1)


def bisect(low: Array, high: Array, most: int, is_before: Callable[[Array], Array]) -> Array:
    """Return the first number from `low` for which `is_before` is false, or else `high`.

    `most` is a static upper bound on `high - low`.
    """

    def halve(bounds: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high = bounds
        middle = low + ((high - low) >> 1)
        before = is_before(middle) & (low < high)
        return jnp.where(before, middle + 1, low), jnp.where(before, high, middle)

    def unrolled(*bounds: Array) -> Array:
        return lax.fori_loop(0, most.bit_length(), lambda _, x: halve(x), bounds, unroll=True)[0]

    def until_found(*bounds: Array) -> Array:
        return lax.while_loop(lambda x: jnp.any(x[0] < x[1]), halve, bounds)[0]

    return tuning.select(attrgetter("unrolled_search"), unrolled, until_found, low, high)
