"""Class-based models, with the induction of word classes and files that list them."""

import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jax.scipy.special import xlogy
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm.errors import InputError, check_integer, check_tokens
from jaxlm.io.reader import Text
from jaxlm.model import Ids, Model, last_tokens, scoring_width
from jaxlm.ngram.counting.count import count
from jaxlm.ngram.estimation import estimate
from jaxlm.ngram.index import take
from jaxlm.ngram.smoothers import Smoother
from jaxlm.ngram.tables import normalized
from jaxlm.runtime import devices, forks, tuning
from jaxlm.streams import PAD, Alphabet, as_corpus
from jaxlm.text.encode import histogram
from jaxlm.text.tokenizer import Tokenizer

# Predict a token's class, then the token (Brown et al. 1992).


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ClassModel:
    """`P(w|h) = P(class of w | classes of h) P(w | class of w)`. `class_model` makes one."""

    base: Model = field(repr=False)
    classes: Int[Array, " vocabulary"] = field(repr=False)
    log_shares: Float[Array, " vocabulary"] = field(repr=False)
    alphabet: Alphabet = field(metadata={"static": True})

    @property
    def context_size(self) -> int:
        return self.base.context_size

    @property
    def scoring_width(self) -> int:
        return scoring_width(self.base)

    @forks.checked
    def log_probs(self, stream: Ids) -> Float[Array, " tokens"]:
        """The log-probability of each token of a stream, and 0 for padding."""
        classes, shares = _look_up(self.classes, self.log_shares, jnp.asarray(stream))
        return self.base.log_probs(classes) + shares

    @forks.checked
    def next_log_probs(self, context: Ids) -> Float[Array, " vocabulary"]:
        """The distribution of the token after `context`."""
        recent = last_tokens(context, self.context_size)
        classes, _ = _look_up(self.classes, self.log_shares, recent)
        return take(self.base.next_log_probs(classes), jnp.asarray(self.classes)) + self.log_shares


def class_model(
    stream: Any, alphabet: Alphabet, classes: Any, order: int, smoother: Smoother | None = None
) -> ClassModel:
    """An n-gram model of `classes`, which holds any integer for each id.

    The boundary gets a class to itself. Within a class tokens share by their counts, and one that
    the stream lacks counts once.
    """
    stream, labels = as_corpus(stream, alphabet), np.asarray(classes)
    if labels.shape != (alphabet.size,) or labels.dtype.kind not in "iu":
        raise InputError(
            f"The classes are {labels.dtype} of shape {labels.shape}; give one integer for each of "
            f"the {alphabet.size:,} ids."
        )
    others = np.arange(alphabet.size) != alphabet.boundary
    numbers = np.zeros(alphabet.size, np.int32)
    numbers[others] = 1 + np.unique(labels[others], return_inverse=True)[1]
    of_classes = np.append(numbers, np.int32(PAD))[stream]
    model = estimate(count(of_classes, Alphabet(int(numbers.max()) + 1), order), smoother)
    return _sharing(model, numbers, np.maximum(histogram(stream, alphabet.size), 1), alphabet)


def widened(model: Model, ids: Int[np.ndarray, " vocabulary"], alphabet: Alphabet) -> ClassModel:
    """A model over a larger alphabet, where `ids` has its own id for each token. Tokens with one
    id, as those that it does not know have, share that id's probability equally.
    """
    return _sharing(normalized(model), ids, np.ones(len(ids)), alphabet)


def _sharing(
    model: Model, classes: np.ndarray, counts: np.ndarray, alphabet: Alphabet
) -> ClassModel:
    shares = np.log(counts / np.bincount(classes, counts)[classes])
    tables = jnp.asarray(classes, jnp.int32), jnp.asarray(shares, jnp.float32)
    return ClassModel(model, *tables, alphabet)


@jax.jit
def _look_up(classes: Array, log_shares: Array, stream: Array) -> tuple[Array, Array]:
    real = stream != PAD
    return jnp.where(real, take(classes, stream), PAD), jnp.where(real, take(log_shares, stream), 0)


# Induce word classes by exchange (Kneser and Ney 1993), many words at a time.
#
# With `f(n) = n log n`, a class bigram model's log-likelihood is, up to a constant, the sum of `f`
# over the counts of class pairs less twice its sum over the counts of classes. Each step finds
# what every word would add to that in every class, and moves a random part of the words to their
# best. Moves can undo each other, so the part shrinks, and the best classes seen are kept.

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
    words, pairs = counts.levels
    bigrams = _Bigrams(pairs.contexts, counts.indexes[0].tokens, pairs.counts)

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


# A list of word classes: on each line a token, a tab or a space, and the name of its class.

_FORM = "give a token, a tab and its class on each line"


def parse_classes(text: Text, tokenizer: Tokenizer) -> Int[np.ndarray, " vocabulary"]:
    """A number for each id. The tokens that are not listed share a class."""
    listed: dict[str, str] = {}
    for number, line in enumerate(text.lines(), 1):
        if not (line := line.rstrip(" \t")):
            continue
        token, _, name = line.rpartition("\t" if "\t" in line else " ")
        token = tokenizer.normalizer.apply_to_str(token.strip(" ") or token[:1])
        if not token or "\t" in token[1:] or (tokenizer.unit == "word" and " " in token):
            raise InputError(f"{text}, line {number}: not one token and one class; {_FORM}.")
        if listed.setdefault(token, name.strip(" ")) != name.strip(" "):
            raise InputError(f"{text}, line {number}: {token!r} has a class already; keep one.")
    places = pc.index_in(tokenizer.token_strings, pa.array(listed.keys(), pa.large_string()))
    numbers = pa.array(listed.values(), pa.string()).dictionary_encode().indices
    classes = np.array(numbers.take(places).fill_null(-1))
    if (classes < 0).all():
        raise InputError(f"{text} lists none of the corpus's tokens; {_FORM}.")
    special = [
        n for n in (tokenizer.alphabet.boundary, tokenizer.alphabet.unknown) if n is not None
    ]
    if missing := np.count_nonzero(np.delete(classes, special) < 0):
        warnings.warn(f"{missing:,} tokens are not in {text}, and share one class.", stacklevel=2)
    return classes


def format_classes(classes: Int[np.ndarray, " vocabulary"], tokenizer: Tokenizer) -> str:
    """Class by class, without the boundary."""
    ids = np.argsort(classes, kind="stable")
    ids = ids[ids != tokenizer.alphabet.boundary]
    pairs = zip(tokenizer.tokens(ids), classes[ids].tolist(), strict=True)
    return "".join(f"{token}\t{number}\n" for token, number in pairs)
