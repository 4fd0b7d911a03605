"""The back-off model that every smoother gives, and its two queries."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxlm.model import Ids
from jaxlm.ngram.index import MISSING, Index, context_rows, matches, take, take_alone
from jaxlm.ngram.sampler import BackoffSampler, sampler_of
from jaxlm.ngram.sharded_table import ShardedTable, filled
from jaxlm.runtime import forks
from jaxlm.streams import PAD, Alphabet

# The back-off model that every smoother gives, and its two queries.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BackoffModel:
    """`P(w|h)` as stored if the n-gram `h w` is, and otherwise `backoff(h) P(w|h')`.

    `estimate` makes one. Its tables are private; the float leaves are the weights.
    """

    indexes: tuple[Index, ...] = field(repr=False)  # orders 2 to n
    stored_log_probs: tuple[Float[Array, " _rows"], ...] = field(repr=False)  # orders 1 to n
    log_backoffs: tuple[Float[Array, " _rows"], ...] = field(repr=False)  # orders 1 to n - 1
    alphabet: Alphabet = field(metadata={"static": True})

    @property
    def order(self) -> int:
        return len(self.stored_log_probs)

    @property
    def context_size(self) -> int:
        return self.order - 1

    @property
    def scoring_width(self) -> int:
        return 64

    @property
    @forks.checked
    def sizes(self) -> Int[Array, " order"]:
        """The number of n-grams of each order."""
        return jnp.array([self.alphabet.size, *(index.size for index in self.indexes)])

    @forks.checked
    @jax.jit
    def log_probs(self, stream: Ids) -> Float[Array, " tokens"]:
        """The log-probability of each token of a stream, and 0 for padding."""
        stream = jnp.asarray(stream, jnp.int32)
        found = [*matches(self.indexes, stream, self.alphabet.boundary)]
        # From the top down, so that only the longest match costs a cache miss.
        result, done = jnp.zeros(len(stream), jnp.float32), stream == PAD
        for n, (context, row) in reversed([*enumerate(found)]):
            longest = jnp.where(done, MISSING, row)
            done |= row != MISSING
            result += _weight(self.stored_log_probs[n + 1], longest)
            result += _weight(self.log_backoffs[n], jnp.where(done, MISSING, context))
        return result + _weight(self.stored_log_probs[0], jnp.where(done, MISSING, stream))

    @forks.checked
    @jax.jit
    def next_log_probs(self, context: Ids) -> Float[Array, " vocabulary"]:
        """The distribution of the token after `context`."""
        contexts = [*context_rows(self.indexes, context, self.alphabet.boundary)]
        # A token found at one order pays the back-off weights of all the orders above it.
        penalties = [jnp.zeros((), jnp.float32)]
        for n, row in reversed(list(enumerate(contexts))):
            penalties.insert(0, penalties[0] + _weight(self.log_backoffs[n], row))
        result = self.stored_log_probs[0]
        if isinstance(result, ShardedTable):
            result = result.take(jnp.arange(len(result), dtype=jnp.int32))
        result = result + penalties[0]
        for n, (index, row) in enumerate(zip(self.indexes, contexts, strict=True), 1):
            start, size = index.span(row)
            offsets = jnp.arange(index.width, dtype=jnp.int32)
            tokens = jnp.where(offsets < size, take(index.tokens, start + offsets), len(result))
            stored = take(self.stored_log_probs[n], start + offsets) + penalties[n]
            result = result.at[tokens].set(stored, mode="drop")
        return result

    def without_start(self) -> "BackoffModel":
        """For scoring fragments: a sentence's first token has no context, not even `<s>`."""
        if self.order == 1:
            return self
        (bigrams, *indexes), (backoffs, *others) = self.indexes, self.log_backoffs
        boundary = jnp.int32(self.alphabet.boundary)
        tokens = filled(bigrams.tokens, *bigrams.span(boundary), self.alphabet.size)
        return replace(
            self,
            indexes=(replace(bigrams, tokens=tokens), *indexes),
            log_backoffs=(filled(backoffs, boundary, 1, 0), *others),
        )

    def fast_sampler(self) -> BackoffSampler | None:
        return sampler_of(self)


def _weight(table: Array | ShardedTable, row: Int[Array, "*n"]) -> Float[Array, "*n"]:
    return jnp.where(row == MISSING, 0, take_alone(table, row))


# What a back-off model says about a token that follows none of its contexts.


def log_backoff(model: BackoffModel, context: Ids) -> Float[Array, ""]:
    """The log back-off weight of the whole path from `context` down to the unigrams."""
    rows = context_rows(model.indexes, context, model.alphabet.boundary)
    weights = map(_weight, model.log_backoffs, rows)
    return sum(weights, jnp.zeros((), jnp.float32))


@jax.jit
def rarest_unigram(model: BackoffModel, besides: int | Array) -> Float[Array, ""]:
    """The lowest finite log-probability of a unigram other than `besides`."""
    ids = jnp.arange(model.alphabet.size, dtype=jnp.int32)
    log_probs = take(model.stored_log_probs[0], ids)
    known = (ids != besides) & (log_probs > -jnp.inf)
    return jnp.min(log_probs, where=known, initial=0)


@jax.jit
def has_counted(model: BackoffModel, token: int | Array) -> Bool[Array, ""]:
    """Whether a token starts a bigram, or is likelier than the rarest of the other unigrams."""
    token = jnp.int32(token)
    counted = take(model.stored_log_probs[0], token) > rarest_unigram(model, token)
    return counted | (model.indexes[0].span(token)[1] > 0) if model.order > 1 else counted
