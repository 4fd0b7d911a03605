"""The back-off model that every smoother produces, and its queries."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxlm.inference.blocks import query_positions
from jaxlm.model import Ids, Sampler, SentenceModel, Storable, Stored
from jaxlm.ngram import stored_tables
from jaxlm.ngram.columns import MISSING, as_column, take, take_alone
from jaxlm.ngram.continuations import Continuations, overwrite
from jaxlm.ngram.index import Index, context_rows, matches
from jaxlm.ngram.sampler import sampler_of
from jaxlm.runtime import forks
from jaxlm.streams import PAD, Alphabet


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BackoffModel(SentenceModel, Storable):
    """An n-gram model in back-off form, as `estimate` makes it and an ARPA file stores it.

    `P(w|h)` is the stored probability if the model has the n-gram `h w`. Otherwise it is
    `backoff(h) P(w|h')`, where `h'` is `h` without its oldest token. The model is a pytree whose
    float leaves are its weights. The layout of its tables is internal to jaxlm.

    Attributes:
        alphabet: The ids that the model predicts.
    """

    indexes: tuple[Index, ...] = field(repr=False)  # orders 2 to n
    stored_log_probs: tuple[Float[Array, " _rows"], ...] = field(repr=False)  # orders 1 to n
    log_backoffs: tuple[Float[Array, " _rows"], ...] = field(repr=False)  # orders 1 to n - 1
    alphabet: Alphabet = field(metadata={"static": True})
    is_packed: ClassVar[bool] = False

    @property
    def order(self) -> int:
        """The length of the longest n-grams."""
        return len(self.stored_log_probs)

    @property
    def context_size(self) -> int:
        """The number of preceding tokens that can change a probability."""
        return self.order - 1

    @property
    def scoring_width(self) -> int:
        """Roughly how many numbers `log_probs` holds for each token."""
        return 64

    @property
    @forks.checked
    def sizes(self) -> Int[Array, " order"]:
        """The number of n-grams of each order."""
        return jnp.array([self.alphabet.size, *(index.size for index in self.indexes)])

    @forks.checked
    @jax.jit
    def log_probs(self, stream: Ids) -> Float[Array, " tokens"]:
        """Score each token of a stream. This method is pure.

        Args:
            stream: Ids of shape `[tokens]`, which start a sentence.

        Returns:
            The natural log-probability of each token, and 0 for padding.
        """
        stream = jnp.asarray(stream, jnp.int32)
        found = [*matches(self.indexes, stream, self.alphabet.boundary)]
        # Go from the top order down, so that only the longest match costs a cache miss.
        result, done = jnp.zeros(len(stream), jnp.float32), stream == PAD
        for n, (context, row) in reversed([*enumerate(found)]):
            longest = jnp.where(done, MISSING, row)
            done |= row != MISSING
            result += _weight(self.stored_log_probs[n + 1], longest)
            result += _weight(self.log_backoffs[n], jnp.where(done, MISSING, context))
        result += _weight(self.stored_log_probs[0], jnp.where(done, MISSING, stream))
        return self.divide_by_totals(result, [context for context, _ in found], stream)

    @forks.checked
    @jax.jit
    def next_log_probs(self, context: Ids) -> Float[Array, " vocabulary"]:
        """Predict the next token. This method is pure.

        Args:
            context: The preceding ids, a stream of any length.

        Returns:
            The natural log-probability of each id, of shape `[vocabulary]`.
        """
        contexts = [*context_rows(self.indexes, context, self.alphabet.boundary)]
        # A token found at one order pays the back-off weights of all the orders above it.
        penalties = [jnp.zeros((), jnp.float32)]
        for n, row in reversed(list(enumerate(contexts))):
            penalties.insert(0, penalties[0] + _weight(self.log_backoffs[n], row))
        result = as_column(self.stored_log_probs[0]).to_array() + penalties[0]
        for n, (index, row) in enumerate(zip(self.indexes, contexts, strict=True), 1):
            rows = Continuations(*index.span(row), penalties[n])
            result = overwrite(index.width, index.tokens, self.stored_log_probs[n], result, rows)
        return self.divide_by_totals(result, contexts)

    def divide_by_totals(
        self, scores: Array, contexts: list[Array], stream: Array | None = None
    ) -> Array:
        """Let a `PackedModel` renormalize scores, given their contexts at each order."""
        return scores

    @forks.checked
    @jax.jit
    def match_lengths(self, stream: Ids) -> Int[Array, " tokens"]:
        """Find the longest n-gram of the model that ends at each token. This method is pure.

        Args:
            stream: Ids of shape `[tokens]`, which start a sentence.

        Returns:
            The length of each n-gram, which KenLM calls `ngram_length`, and 0 for padding. The
                start of the sentence counts as one token.
        """
        stream = jnp.asarray(stream, jnp.int32)
        lengths = (stream != PAD).astype(jnp.int32)
        for n, (_, row) in enumerate(matches(self.indexes, stream, self.alphabet.boundary), 2):
            lengths = jnp.where(row == MISSING, lengths, n)
        return lengths

    def without_start(self) -> "BackoffModel":
        """Make a model for scoring fragments of sentences. This method is pure.

        Returns:
            A model in which a sentence's first token has no context, not even `<s>`.
        """
        if self.order == 1:
            return self
        (bigrams, *indexes), (backoffs, *others) = self.indexes, self.log_backoffs
        boundary = jnp.int32(self.alphabet.boundary)
        tokens = _filled(bigrams.tokens, *bigrams.span(boundary), self.alphabet.size)
        return replace(
            self,
            indexes=(replace(bigrams, tokens=tokens), *indexes),
            log_backoffs=(_filled(backoffs, boundary, 1, 0), *others),
        )

    def unpack(self) -> "BackoffModel":
        """Give the model plain tables, unless it has them already. This method runs on the host.

        Returns:
            The model itself, or the expansion of a `PackedModel`.
        """
        return self

    def fast_sampler(self) -> Sampler | None:
        return sampler_of(self)

    def learnt_unknown(self) -> bool:
        return bool(has_counted(self, self.alphabet.unknown))

    def least_log_probs(
        self, stream: np.ndarray, unknown: np.ndarray, learnt: Any, mesh: Mesh | None
    ) -> np.ndarray:
        """Score each `unknown` position of a stream by backing off to the rarest unigram."""
        rarest, places = _rarest_unigram(self, self.alphabet.unknown), np.flatnonzero(unknown)
        blocks = query_positions(
            _backed_off, self.scoring_width, self, stream, rarest, places=places, mesh=mesh
        )
        return np.concatenate([rows for _, rows in blocks])

    def to_stored(self) -> Stored:
        return stored_tables.store(
            self.indexes, self.stored_log_probs, self.log_backoffs, alphabet=self.alphabet
        )

    @classmethod
    def from_stored(cls, stored: Stored, alphabet: Alphabet) -> "BackoffModel":
        return cls(*stored_tables.restore(stored, alphabet), alphabet)

    def summary(self, summarize: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        # Every n-gram has a probability, and below the top order also a back-off weight.
        sizes = [self.alphabet.size, *(int(index.size) for index in self.indexes)]
        return {"order": self.order, "ngrams": sizes, "parameters": 2 * sum(sizes) - sizes[-1]}


@jax.jit
def has_counted(model: BackoffModel, token: int | Array) -> Bool[Array, ""]:
    """Return whether a token starts a bigram, or is likelier than the rarest other unigram."""
    token = jnp.int32(token)
    counted = take(model.stored_log_probs[0], token) > _rarest_unigram(model, token)
    return counted | (model.indexes[0].span(token)[1] > 0) if model.order > 1 else counted


@jax.jit
def _rarest_unigram(model: BackoffModel, besides: int | Array) -> Float[Array, ""]:
    """Return the lowest finite log-probability of a unigram other than `besides`."""
    ids = jnp.arange(model.alphabet.size, dtype=jnp.int32)
    log_probs = take(model.stored_log_probs[0], ids)
    known = (ids != besides) & (log_probs > -jnp.inf)
    return jnp.min(log_probs, where=known, initial=0)


def _backed_off(model: BackoffModel, contexts: Array, _tokens: Array, rarest: Array) -> Array:
    """Score the rarest unigram after each context, paying the back-off weight of every order."""

    def log_backoff(context: Array) -> Array:
        rows = context_rows(model.indexes, context, model.alphabet.boundary)
        return sum(map(_weight, model.log_backoffs, rows), jnp.zeros((), jnp.float32))

    return rarest + jax.vmap(log_backoff)(contexts)


def _weight(column: Any, row: Int[Array, "*n"]) -> Float[Array, "*n"]:
    return jnp.where(row == MISSING, 0, take_alone(column, row))


@jax.jit
def _filled(column: Any, start: int | Array, size: int | Array, value: int | Array) -> Any:
    """Return the column with `value` in the `size` rows from `start`."""

    def fill(values: Array, first: int | Array, start: Array, size: Array, value: Array) -> Array:
        offsets = first - start + jnp.arange(len(values), dtype=jnp.int32)
        return jnp.where((offsets >= 0) & (offsets < size), value, values)

    return as_column(column).map(fill, start, size, value)
