"""Induce word classes by exchange (Kneser and Ney 1993), many words at a time.

With `f(n) = n log n`, a class bigram model's log-likelihood is, up to a constant, the sum of `f`
over the counts of class pairs less twice its sum over the counts of classes. Each step finds
what every word would add to that in every class, and moves a random part of the words to their
best. Moves can undo each other, so the part shrinks, and the best classes seen are kept.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm import devices, forks, tuning
from jaxlm.errors import check_integer
from jaxlm.limits import check_tokens
from jaxlm.ngram.counting import count
from jaxlm.text.streams import Alphabet

_FIRST_SHARE, _LAST_SHARE = 0.6, 0.1


class _Bigrams(NamedTuple):
    """Each distinct bigram of the corpus. Padding has a count of 0."""

    left: Int[Array, " rows"]
    right: Int[Array, " rows"]
    counts: Int[Array, " rows"]


@forks.checked
def induce_classes(
    key: PRNGKeyArray, stream: Any, alphabet: Alphabet, size: int, *, steps: int = 30
) -> Int[Array, " vocabulary"]:
    """For each id, one of `size` classes, numbered from 1. The boundary alone has the class 0."""
    check_integer("The number of classes", size, 1, max(alphabet.size - 1, 1))
    check_integer("The number of steps", steps, 1)
    work = f"finding {size:,} classes of {alphabet.size:,} tokens"
    devices.require_memory(24 * alphabet.size * size, work, "Use fewer classes or tokens.")
    check_tokens(np.size(stream))
    counts = count(stream, alphabet, 2)
    words, pairs = counts._levels
    bigrams = _Bigrams(pairs.contexts, counts._indexes[0].tokens, pairs.counts)

    ranks = jnp.argsort(jnp.argsort(-words.counts.at[alphabet.boundary].set(-1)))
    classes = (1 + ranks % size).astype(jnp.int32).at[alphabet.boundary].set(0)
    chunk = max(tuning.current().working_set // (16 * (size + 1)), 1)
    best, highest = classes, -jnp.inf
    for n in range(steps + 1):
        share = _FIRST_SHARE + (_LAST_SHARE - _FIRST_SHARE) * n / steps
        own = jax.random.fold_in(key, n)
        value, moved = _exchange(own, classes, bigrams, share, int(size) + 1, chunk)
        if value > highest:
            best, highest = classes, float(value)
        classes = moved
    return best


@jax.jit(static_argnums=(4, 5))
def _exchange(
    key: Array, classes: Array, bigrams: _Bigrams, share: float | Array, size: int, chunk: int
) -> tuple[Float[Array, ""], Int[Array, " vocabulary"]]:
    """The likelihood of some classes, and the classes after one step."""
    left, right, counts = bigrams
    pairs = jnp.zeros((size, size), jnp.int32).at[classes[left], classes[right]].add(counts)
    totals, words = pairs.sum(axis=0), jax.ops.segment_sum(counts, right, len(classes))
    gains = -2 * _growth(totals, words, classes)
    gains = _add_gains(gains, classes, bigrams, pairs.T, chunk)
    gains = _add_gains(gains, classes, _Bigrams(right, left, counts), pairs, chunk)
    moves = jax.random.bernoulli(key, share, classes.shape) & (classes > 0) & (words > 0)
    moved = jnp.where(moves, 1 + gains[:, 1:].argmax(axis=1).astype(jnp.int32), classes)
    return xlogy(pairs, pairs).sum() - 2 * xlogy(totals, totals).sum(), moved


def _add_gains(
    gains: Array, classes: Array, bigrams: _Bigrams, pairs: Array, chunk: int
) -> Float[Array, "vocabulary classes"]:
    """What the bigrams that each word starts would add. `pairs` has their second class first."""
    words, others, counts = bigrams.left, classes[bigrams.right], bigrams.counts
    # A word's bigrams into one class move together, and each takes its part of their gain.
    together = jnp.zeros(gains.shape, jnp.int32).at[words, others].add(counts)[words, others]

    def add(gains: Array, rows: list[Array]) -> tuple[Array, None]:
        word, other, count, group = rows
        part = count / jnp.maximum(group, 1)
        return gains.at[word].add(part[:, None] * _growth(pairs[other], group, classes[word])), None

    chunk = min(chunk, len(words))
    columns = words, others, counts, together
    chunks = [jnp.pad(x, (0, -len(x) % chunk)).reshape(-1, chunk) for x in columns]
    return jax.lax.scan(add, gains, chunks)[0]


def _growth(totals: Array, counts: Array, own: Array) -> Float[Array, "rows classes"]:
    """`f(total + count) - f(total)` for each class, with the count first taken from its own. This
    form does not subtract two large numbers.
    """
    counts = counts[:, None]
    rest = totals - jnp.where(own[:, None] == jnp.arange(totals.shape[-1]), counts, 0)
    n, r = jnp.maximum(rest, 0).astype(jnp.float32), counts.astype(jnp.float32)
    return r * jnp.log(jnp.maximum(n + r, 1)) + n * jnp.log1p(r / jnp.maximum(n, 1))
