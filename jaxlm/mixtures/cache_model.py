"""A cache of recent unigrams and bigrams."""

from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxlm.errors import check_integer, check_interval
from jaxlm.model import Ids, is_traced, last_tokens
from jaxlm.ngram.counting.kernel import sort_groups
from jaxlm.ngram.estimation import safe_log
from jaxlm.runtime import forks, tuning
from jaxlm.streams import PAD, Alphabet

# Look back along a stream.


def ages(stops: Bool[Array, " tokens"]) -> Int[Array, " tokens"]:
    """How many tokens lie between each position and the last stop before it."""
    places = jnp.arange(len(stops), dtype=jnp.int32)
    starts = jax.lax.cummax(jnp.where(stops, places + 1, 0))
    return places - lagged(starts, 1, 0)


def lagged(values: Int[Array, " tokens"], distance: int, first: int) -> Int[Array, " tokens"]:
    """The value that many places back, or `first` if there is none."""
    return jnp.pad(values, (distance, 0), constant_values=first)[: len(values)]


# Floating-point sums by token that repeat bit for bit on every device.
#
# A range coder needs the very same distribution when it decodes as when it encoded.


def sums_by_token(
    tokens: Int[Array, " n"], columns: tuple[Float[Array, " n"], ...], size: int
) -> tuple[Float[Array, " size"], ...]:
    """For each column, the sum of its values for each of `size` ids. `PAD` is left out."""
    scattered, by_sorting = partial(_scattered, size), partial(_by_sorting, size)
    return tuning.select(attrgetter("ordered_scatters"), scattered, by_sorting, tokens, *columns)


def _scattered(size: int, tokens: Array, *columns: Array) -> tuple[Array, ...]:
    """Files that a CPU compressed with a cache decode only with this order of additions."""
    return tuple(jax.ops.segment_sum(column, tokens, size) for column in columns)


def _by_sorting(size: int, tokens: Array, *columns: Array) -> tuple[Array, ...]:
    """Sort by token, add up each run of equal tokens in a fixed tree, and store the run's total.

    The differences of one running sum would be simpler, but would lose the tiny values.
    """

    def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return right[0], right[1] + jnp.where((left[0] == right[0])[:, None], left[1], 0)

    zeros = jnp.zeros_like(tokens)
    order = sort_groups(zeros, zeros + len(tokens), tokens.astype(jnp.uint32))
    tokens = tokens[order]
    _, sums = lax.associative_scan(add, (tokens, jnp.stack(columns, axis=1)[order]))
    last = jnp.append(tokens[:-1] != tokens[1:], True) & (tokens >= 0)
    rows = jnp.where(last, tokens, size + jnp.arange(len(tokens), dtype=tokens.dtype))
    blank = jnp.zeros(size, sums.dtype)
    return tuple(blank.at[rows].set(each, mode="drop", unique_indices=True) for each in sums.T)


# A cache of recent unigrams and bigrams (Kuhn and De Mori 1990), which decays with distance
# (Clarkson and Robinson 1997).

# A token costs one comparison for each place in the cache.
_MAX_SIZE = 100_000
# No token weighs less, so that float32 can divide by the square of a weight.
_FAINTEST = 1e-18


class _Sums(NamedTuple):
    """The weight in the cache of: all tokens, a word, its context, and the two together."""

    tokens: Array
    word: Array
    context: Array
    bigram: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Cache:
    """`(1 - bigram_weight) c(w) / c() + bigram_weight c(v,w) / c(v)` over a document's last `size`
    tokens, where `v` is the token before `w`. `cache` makes one.

    A token `d` places back counts `decay ** (d - 1)`. Without `v` the unigrams take all the
    weight, and an empty cache is uniform.
    """

    decay: Float[Array, ""]
    bigram_weight: Float[Array, ""]
    size: int = field(metadata={"static": True})
    alphabet: Alphabet = field(metadata={"static": True})

    @property
    def context_size(self) -> int:
        return self.size + 1

    @property
    def scoring_width(self) -> int:
        return 64

    @forks.checked
    @jax.jit
    def log_probs(self, stream: Ids) -> Float[Array, " tokens"]:
        """The log-probability of each token of a stream, and 0 for padding."""
        stream = jnp.asarray(stream, jnp.int32)
        before, age = self._before(stream), ages(stream == PAD)
        reach = min(self.size, len(stream))
        history = [jnp.pad(ids, (reach, 0)) for ids in (stream, before)]

        @jax.checkpoint
        def add(sums: _Sums, step: tuple[Array, Array]) -> tuple[_Sums, None]:
            distance, weight = step
            tokens, contexts = (
                jax.lax.dynamic_slice_in_dim(ids, reach - distance, len(stream)) for ids in history
            )
            held, word, context = distance <= age, tokens == stream, contexts == before
            hits = _Sums(held, held & word, held & context, held & word & context)
            return jax.tree.map(lambda x, hit: x + jnp.where(hit, weight, 0), sums, hits), None

        empty = _Sums(*jnp.zeros((4, len(stream)), jnp.float32))
        steps = jnp.arange(1, reach + 1), self._weights()[:reach]
        sums, _ = jax.lax.scan(add, empty, steps, unroll=8)
        return jnp.where(stream == PAD, 0, self._interpolate(sums))

    @forks.checked
    @jax.jit
    def next_log_probs(self, context: Ids) -> Float[Array, " vocabulary"]:
        """The distribution of the token after `context`."""
        stream = jnp.pad(last_tokens(context, self.context_size), (0, 1))
        before, age = self._before(stream), ages(stream == PAD)[-1]
        tokens, contexts = stream[-2:0:-1], before[-2:0:-1]  # the newest first
        weights = jnp.where(jnp.arange(self.size) < age, self._weights(), 0)
        following = jnp.where(contexts == before[-1], weights, 0)
        word, bigram = sums_by_token(tokens, (weights, following), self.alphabet.size)
        return self._interpolate(_Sums(weights.sum(), word, following.sum(), bigram))

    def _before(self, stream: Array) -> Array:
        boundary = self.alphabet.boundary
        return lagged(jnp.where(stream == PAD, boundary, stream), 1, boundary)

    def _weights(self) -> Float[Array, " size"]:
        powers = jnp.exp(jnp.log(self.decay) * jnp.arange(self.size, dtype=jnp.float32))
        return jnp.maximum(powers, _FAINTEST)

    def _interpolate(self, sums: _Sums) -> Array:
        unigram = _share(sums.word, sums.tokens, 1 / self.alphabet.size)
        bigram = _share(sums.bigram, sums.context, unigram)
        return safe_log((1 - self.bigram_weight) * unigram + self.bigram_weight * bigram)


@forks.checked
def cache(
    alphabet: Alphabet,
    size: int,
    *,
    decay: float | Array = 0.99,
    bigram_weight: float | Array = 0.5,
) -> Cache:
    """A cache to mix with other models. Alone it rules out every token that it does not hold."""
    check_size(size)
    for name, value, ends in ("decay", decay, "(]"), ("bigram weight", bigram_weight, "[]"):
        if not is_traced(value):
            check_interval(f"The cache's {name}", float(jnp.float32(value)), 0, 1, ends)
    return Cache(jnp.float32(decay), jnp.float32(bigram_weight), int(size), alphabet)


def check_size(size: int) -> None:
    check_integer("The size of the cache", size, 1, _MAX_SIZE)


def _share(part: Array, whole: Array, otherwise: Array | float) -> Array:
    return jnp.where(whole > 0, part / jnp.where(whole > 0, whole, 1), otherwise)
