"""The back-off model that every smoother gives, and its two queries."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxlm.model import Ids, last_tokens
from jaxlm.ngram.index import MISSING, Index, take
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
    def sizes(self) -> Int[Array, " order"]:
        """The number of n-grams of each order."""
        return jnp.array([self.alphabet.size, *(index.size for index in self._indexes)])

    @jax.jit
    def log_probs(self, stream: Ids) -> Float[Array, " tokens"]:
        """The log-probability of each token of a stream, and 0 for padding."""
        stream = jnp.asarray(stream, jnp.int32)
        result = take(self._log_probs[0], stream)
        for n, (context, row) in enumerate(matches(self._indexes, stream, self.alphabet.boundary)):
            backed_off = result + self._log_backoff(n, jnp.where(row == MISSING, context, MISSING))
            result = jnp.where(row == MISSING, backed_off, take(self._log_probs[n + 1], row))
        return jnp.where(stream == PAD, 0, result)

    @jax.jit
    def next_log_probs(self, context: Ids) -> Float[Array, " vocabulary"]:
        """The distribution of the token after `context`."""
        window = jnp.append(last_tokens(context, self.context_size), jnp.int32(PAD))
        contexts = [rows[-1] for rows, _ in matches(self._indexes, window, self.alphabet.boundary)]
        # A token found at one order pays the back-off weights of all the orders above it.
        penalties = [jnp.zeros((), jnp.float32)]
        for n, row in reversed(list(enumerate(contexts))):
            penalties.insert(0, penalties[0] + self._log_backoff(n, row))
        result = self._log_probs[0] + penalties[0]
        for n, (index, row) in enumerate(zip(self._indexes, contexts, strict=True), 1):
            start, size = index.span(row)
            offsets = jnp.arange(index.width, dtype=jnp.int32)
            tokens = jnp.where(offsets < size, take(index.tokens, start + offsets), len(result))
            stored = take(self._log_probs[n], start + offsets) + penalties[n]
            result = result.at[tokens].set(stored, mode="drop")
        return result

    def _log_backoff(self, n: int, context: Array) -> Array:
        return jnp.where(context == MISSING, 0, take(self._log_backoffs[n], context))


def matches(
    indexes: tuple[Index, ...], stream: Int[Array, " tokens"], boundary: int
) -> Iterator[tuple[Int[Array, " tokens"], Int[Array, " tokens"]]]:
    """For orders 2 and up, the rows of each position's context and of its n-gram.

    A context is the n-gram that the position before found one order down. No n-gram continues
    past a boundary, so contexts stop there by themselves.
    """
    row, before = jnp.where(stream == PAD, boundary, stream), boundary
    for index in indexes:
        context = jnp.pad(row, (1, 0), constant_values=before)[:-1]
        row, before = index.find(context, stream), MISSING
        yield context, row
