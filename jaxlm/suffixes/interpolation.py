"""The formula of the unbounded n-gram: which contexts it consults, and how it weighs them.

Each *level* holds one context. Level `k` of the first seven holds the last `k` tokens, and the
eighth holds the longest match, if that has at least eight tokens. From the longest context down,
each takes a share of the probability that is left, and spreads it like its counts. The unigrams
take the rest. A share is a logistic function of what is known about its context.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxlm.ngram.columns import take
from jaxlm.ngram.formula import safe_log
from jaxlm.streams import PAD, Alphabet
from jaxlm.suffixes.search import Match, Suffixes

LEVELS = 8
_STEPS, _LEARNING_RATE = 200, 0.1


class Weights(NamedTuple):
    """The parameters of the unbounded n-gram, each with one value for each of the eight levels.

    The logit of a level's share is the sum of these weights, each multiplied by its feature.

    Attributes:
        bias: The weight of a constant 1.
        frequency: The weight of the log of the number of times that the context is continued.
        sparse: The weight of a 1 if the same token always continues the context, and otherwise 0.
        excess: The weight of the log of the longest match's length divided by the level.
    """

    bias: Float[Array | np.ndarray, "..."]
    frequency: Float[Array | np.ndarray, "..."]
    sparse: Float[Array | np.ndarray, "..."]
    excess: Float[Array | np.ndarray, "..."]


# These were fitted to four corpora at once, of words, of characters and of bytes.
DEFAULT_WEIGHTS = Weights._make(np.full(LEVELS, x, np.float32) for x in (-2.6, 0.42, 0.7, 0.3))


class Evidence(NamedTuple):
    """What is known of the contexts of some positions before their tokens are seen."""

    # How often each context is continued in the corpus. This is 0 for a level that is not used.
    counts: Array
    # Whether it is always continued by the same token.
    sparse: Array
    # The length of the longest context.
    longest: Array

    @classmethod
    def of(cls, suffixes: Suffixes, contexts: Match) -> "Evidence":
        return cls(contexts.size, suffixes.is_sparse(contexts), contexts.length.max(axis=0))

    def shares(self, weights: Weights) -> tuple[Float[Array, "levels n"], Float[Array, " n"]]:
        """Return the probability of one occurrence at each level, and the log of what is left."""
        used, counts = self.counts > 0, jnp.maximum(self.counts, 1).astype(jnp.float32)
        levels = jnp.arange(1, LEVELS + 1, dtype=jnp.float32)[:, None]
        excess = jnp.log(jnp.maximum(self.longest / levels, 1))
        features: Any = 1, jnp.log(counts), self.sparse, excess
        logits: Any = sum(w[:, None] * x for w, x in zip(weights, features, strict=True))
        passed = jnp.where(used, jax.nn.log_sigmoid(-logits), 0)
        left = lax.cumsum(jnp.pad(passed, ((0, 1), (0, 0))), reverse=True)
        return jnp.where(used, jax.nn.sigmoid(logits) * jnp.exp(left[1:]) / counts, 0), left[0]


class Observed(NamedTuple):
    """Everything that the probabilities of some tokens depend on, except the weights."""

    evidence: Evidence
    # How often each token follows its context at each level.
    hits: Array
    unigram_log_probs: Array

    def log_probs(self, weights: Weights) -> Float[Array, " n"]:
        shares, log_rest = self.evidence.shares(weights)
        return _add((shares * self.hits).sum(axis=0), log_rest + self.unigram_log_probs)

    def as_rows(self) -> Float[Array, "n columns"]:
        """Return one table with a row for each token, as the block driver needs."""
        return jnp.vstack([*self.evidence, *self[1:]], dtype=jnp.float32).T

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> "Observed":
        columns: Any = np.split(rows.T, np.cumsum([LEVELS, LEVELS, 1, LEVELS]))
        counts, sparse, (longest,), hits, (unigrams,) = columns
        return cls(Evidence(counts, sparse, longest), hits, unigrams)


def observe(
    suffixes: Suffixes, alphabet: Alphabet, stream: Int[Array, " tokens"], context_size: int
) -> Observed:
    """Look up every token of a stream after each of its contexts."""
    ids, ends = jnp.append(jnp.int32(PAD), stream), jnp.arange(len(stream), dtype=jnp.int32)
    contexts, tokens = (
        _contexts(suffixes, alphabet, ids, ends, context_size),
        suffixes.match_tokens(stream),
    )
    hits = lax.map(lambda level: suffixes.join(level, tokens).size, contexts)
    return Observed(Evidence.of(suffixes, contexts), hits, _unigram_log_probs(suffixes, stream))


def predict(
    suffixes: Suffixes, alphabet: Alphabet, weights: Weights, context: Int[Array, " tokens"]
) -> Float[Array, " vocabulary"]:
    """Return the log-probability of every id after a context, all of which may be consulted."""
    end = jnp.full(1, len(context) - 1, jnp.int32)
    contexts = _contexts(suffixes, alphabet, context, end, len(context))
    shares, log_rest = Evidence.of(suffixes, contexts).shares(weights)

    def add(total: Array, level: tuple[Array, Match]) -> tuple[Array, None]:
        share, match = level
        return total + share * suffixes.continuations(match), None

    ids = jnp.arange(alphabet.size, dtype=jnp.int32)
    total, _ = lax.scan(add, jnp.zeros(alphabet.size, jnp.float32), (shares, contexts))
    return _add(total, log_rest + _unigram_log_probs(suffixes, ids))


@jax.jit
def fit(start: Weights, observed: Observed) -> Weights:
    """Return the likeliest weights, under a standard normal prior around those at the start."""
    import optax  # Only fitting needs it, and importing it is slow.

    optimizer = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, _STEPS))

    def loss(weights: Weights) -> Array:
        distance = jnp.sum((jnp.stack(weights) - jnp.stack(start)) ** 2)
        return distance / 2 - observed.log_probs(weights).sum()

    def step(carry: tuple[Weights, Any], _: None) -> tuple[tuple[Weights, Any], None]:
        weights, state = carry
        updates, state = optimizer.update(jax.grad(loss)(weights), state)
        return (optax.apply_updates(weights, updates), state), None

    return lax.scan(step, (start, optimizer.init(start)), length=_STEPS)[0][0]


def _contexts(
    suffixes: Suffixes,
    alphabet: Alphabet,
    ids: Int[Array, " ids"],
    ends: Int[Array, " n"],
    most: int,
) -> Match:
    """Match the contexts of up to `most` ids that stop at `ends`, with a row for each level."""
    opener = _sentence_opener(suffixes, alphabet.boundary)
    opens = (ids == alphabet.boundary) | (ids == PAD)
    text = suffixes.match_tokens(opener).where(opens, suffixes.match_known(ids, alphabet))
    # A context may include the start of its document, but nothing before that.
    places, starts = jnp.arange(len(ids), dtype=jnp.int32), (ids == PAD) | (opens & (opener == PAD))
    reach = jnp.minimum(ends + 1 - lax.cummax(jnp.where(starts, places, 0))[ends], most)

    def prepend(shorter: Match, distance: Array) -> tuple[Match, Match]:
        longer = suffixes.join(text.at(ends - distance).where(distance < reach), shorter)
        return (longer.where(longer.size > 0),) * 2

    empty = suffixes.empty(ends.shape, continued=True)
    _, short = lax.scan(prepend, empty, jnp.arange(LEVELS - 1, dtype=jnp.int32))
    longest = suffixes.longest(text, ends, empty, reach, min(most, len(ids)))
    last = longest.where(longest.length >= LEVELS)
    return jax.tree.map(lambda rows, row: jnp.vstack([rows, row]), short, last)


def _sentence_opener(suffixes: Suffixes, boundary: int) -> Int[Array, ""]:
    """Return the symbol that precedes most of the corpus's sentences, and so stands for a start.

    That is the boundary in running text, and `PAD` in a corpus of one-line records.
    """
    symbols = jnp.array([boundary, PAD], jnp.int32)
    opened = suffixes.join(suffixes.match_tokens(symbols), suffixes.empty((2,), continued=True))
    return symbols[jnp.argmax(opened.size)]


def _unigram_log_probs(suffixes: Suffixes, ids: Int[Array, " n"]) -> Float[Array, " n"]:
    """Return the add-one estimates, which leave no token with a probability of zero."""
    starts = suffixes.starts
    total = jnp.float32(starts[-1] - starts[0]) + (len(starts) - 1)
    return jnp.log((take(starts, ids + 1) - take(starts, ids) + 1).astype(jnp.float32) / total)


def _add(probabilities: Array, log_probs: Array) -> Array:
    return jnp.logaddexp(safe_log(probabilities), log_probs)
