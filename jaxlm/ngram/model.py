"""The back-off model that every smoother gives, and its two queries."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxlm import forks
from jaxlm.model import Ids
from jaxlm.ngram.drawing import BackoffSampler, sampler_of
from jaxlm.ngram.index import MISSING, Index, context_rows, matches, take, take_alone
from jaxlm.ngram.sharded_table import ShardedTable, filled
from jaxlm.text.streams import PAD, Alphabet


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BackoffModel:
    """`P(w|h)` as stored if the n-gram `h w` is, and otherwise `backoff(h) P(w|h')`.

    `estimate` makes one. Its tables are private; the float leaves are the weights.
    """

    _indexes: tuple[Index, ...] = field(repr=False)  # orders 2 to n
    _log_probs: tuple[Float[Array, " _rows"], ...] = field(repr=False)  # orders 1 to n
    _log_backoffs: tuple[Float[Array, " _rows"], ...] = field(repr=False)  # orders 1 to n - 1
    alphabet: Alphabet = field(metadata={"static": True})

    @property
    def order(self) -> int:
        return len(self._log_probs)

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
        return jnp.array([self.alphabet.size, *(index.size for index in self._indexes)])

    @forks.checked
    @jax.jit
    def log_probs(self, stream: Ids) -> Float[Array, " tokens"]:
        """The log-probability of each token of a stream, and 0 for padding."""
        stream = jnp.asarray(stream, jnp.int32)
        found = [*matches(self._indexes, stream, self.alphabet.boundary)]
        # From the top down, so that only the longest match costs a cache miss.
        result, done = jnp.zeros(len(stream), jnp.float32), stream == PAD
        for n, (context, row) in reversed([*enumerate(found)]):
            longest = jnp.where(done, MISSING, row)
            done |= row != MISSING
            result += _weight(self._log_probs[n + 1], longest)
            result += _weight(self._log_backoffs[n], jnp.where(done, MISSING, context))
        return result + _weight(self._log_probs[0], jnp.where(done, MISSING, stream))

    @forks.checked
    @jax.jit
    def next_log_probs(self, context: Ids) -> Float[Array, " vocabulary"]:
        """The distribution of the token after `context`."""
        contexts = [*context_rows(self._indexes, context, self.alphabet.boundary)]
        # A token found at one order pays the back-off weights of all the orders above it.
        penalties = [jnp.zeros((), jnp.float32)]
        for n, row in reversed(list(enumerate(contexts))):
            penalties.insert(0, penalties[0] + _weight(self._log_backoffs[n], row))
        result = self._log_probs[0]
        if isinstance(result, ShardedTable):
            result = result.take(jnp.arange(len(result), dtype=jnp.int32))
        result = result + penalties[0]
        for n, (index, row) in enumerate(zip(self._indexes, contexts, strict=True), 1):
            start, size = index.span(row)
            offsets = jnp.arange(index.width, dtype=jnp.int32)
            tokens = jnp.where(offsets < size, take(index.tokens, start + offsets), len(result))
            stored = take(self._log_probs[n], start + offsets) + penalties[n]
            result = result.at[tokens].set(stored, mode="drop")
        return result

    def _without_start(self) -> "BackoffModel":
        """For scoring fragments: a sentence's first token has no context, not even `<s>`."""
        if self.order == 1:
            return self
        (bigrams, *indexes), (backoffs, *others) = self._indexes, self._log_backoffs
        boundary = jnp.int32(self.alphabet.boundary)
        tokens = filled(bigrams.tokens, *bigrams.span(boundary), self.alphabet.size)
        return replace(
            self,
            _indexes=(replace(bigrams, tokens=tokens), *indexes),
            _log_backoffs=(filled(backoffs, boundary, 1, 0), *others),
        )

    def _sampler(self) -> BackoffSampler | None:
        return sampler_of(self)


def _weight(table: Array | ShardedTable, row: Int[Array, "*n"]) -> Float[Array, "*n"]:
    return jnp.where(row == MISSING, 0, take_alone(table, row))
