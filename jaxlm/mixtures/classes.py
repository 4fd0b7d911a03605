"""Class-based models (Brown et al. 1992), the induction of classes, and files that list them."""

import warnings
from collections.abc import Callable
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
from jaxlm.inference import text_scoring
from jaxlm.inference.scoring import Scorer
from jaxlm.io.reader import Text
from jaxlm.model import (
    Ids,
    Model,
    Storable,
    Stored,
    check_host_call,
    last_tokens,
    scoring_width,
)
from jaxlm.ngram.columns import take
from jaxlm.ngram.counting.count import count
from jaxlm.ngram.estimation import estimate
from jaxlm.ngram.model import has_counted
from jaxlm.ngram.packed import renormalized
from jaxlm.ngram.smoothers import Smoother
from jaxlm.runtime import devices, forks, tuning
from jaxlm.streams import PAD, Alphabet, as_corpus, check_alphabet
from jaxlm.text.encode import histogram
from jaxlm.text.tokenizer import Tokenizer

# The fraction of the words that may change class in the first and the last step of induction.
_FIRST_FRACTION, _LAST_FRACTION = 0.6, 0.1
_FILE_REMEDY = "give a token, a tab and its class on each line"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ClassModel(text_scoring.KnowsUnknown, Storable):
    """The model `P(w|h) = P(class of w | classes of h) P(w | class of w)`, from `class_model`.

    Attributes:
        base: The model of the classes.
        classes: The class of each id, of shape `[alphabet.size]`.
        log_shares: The log-probability of each id within its class, of the same shape.
        alphabet: The ids that the model predicts.
    """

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
        """Score every token of a stream, as `Model.log_probs` describes. This method is pure."""
        classes, shares = _look_up(self.classes, self.log_shares, jnp.asarray(stream))
        return self.base.log_probs(classes) + shares

    @forks.checked
    def next_log_probs(self, context: Ids) -> Float[Array, " vocabulary"]:
        """Predict the next token, as `Model.next_log_probs` describes. This method is pure."""
        recent = last_tokens(context, self.context_size)
        classes, _ = _look_up(self.classes, self.log_shares, recent)
        return take(self.base.next_log_probs(classes), jnp.asarray(self.classes)) + self.log_shares

    def learnt_unknown(self) -> text_scoring.Learnt:
        """Return whether `<unk>` was counted. This method runs on the host, and is internal."""
        if self._is_widened:
            return text_scoring.learnt_unknown(self.base)
        # A token that the corpus lacks counts once, so all counts in its class are multiples of it.
        unknown, classes = self.alphabet.unknown, np.asarray(self.classes)
        log_shares = np.asarray(self.log_shares, np.float64)
        ratios = np.exp(log_shares[classes == classes[unknown]] - log_shares[unknown])
        if len(ratios) == 1:
            return bool(has_counted(self.base, int(classes[unknown])))
        return not np.allclose(ratios, ratios.round(), rtol=1e-5, atol=0)

    def least_log_probs(self, stream: Any, unknown: Any, learnt: Any, mesh: Any) -> np.ndarray:
        """Bound the scores of unknown words. This method runs on the host, and is internal."""
        if not self._is_widened:
            return super().least_log_probs(stream, unknown, learnt, mesh)
        ids = np.append(self.classes, np.int32(PAD))[stream]
        scorer = Scorer(self.base, mesh)
        return text_scoring.score_with_unknown_words(scorer, ids, unknown, learnt)[unknown]

    def to_stored(self) -> Stored:
        return Stored({}, {"classes": self.classes, "log_shares": self.log_shares}, (self.base,))

    @classmethod
    def from_stored(cls, stored: Stored, alphabet: Alphabet) -> "ClassModel":
        stored.check_settings()
        (base,) = stored.parts
        classes, log_shares = stored.arrays["classes"], stored.arrays["log_shares"]
        sized = classes.shape == log_shares.shape == (alphabet.size,)
        if not sized or (classes.min(), classes.max() + 1) != (0, base.alphabet.size):
            raise ValueError("the classes do not match the model")
        return cls(base, classes, log_shares, alphabet)

    def summary(self, summarize: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        base = summarize(self.base)
        size = base["parameters"] + self.alphabet.size
        return {"classes": self.base.alphabet.size, "parameters": size, "model": base}

    @property
    def _is_widened(self) -> bool:
        """Whether `widened` made this model, so that `base` is a model of words."""
        return self.base.alphabet.unknown is not None


def class_model(
    stream: Any, alphabet: Alphabet, classes: Any, order: int, smoother: Smoother | None = None
) -> ClassModel:
    """Count and smooth a class-based n-gram model. This function runs on the host.

    The boundary gets a class of its own. A token's probability within its class is proportional to
    its count, and a token that does not occur in the stream counts once.

    Args:
        stream: The training ids, of shape `[tokens]`.
        alphabet: The ids to predict.
        classes: Any integer label for each id, of shape `[alphabet.size]`.
        order: The order of the n-gram model of the classes.
        smoother: The smoothing method. The default is modified Kneser-Ney.

    Returns:
        The model.
    """
    check_alphabet(alphabet)
    check_host_call("class_model", "build the model outside and pass it in", stream, classes)
    stream, labels = as_corpus(stream, alphabet), np.asarray(classes)
    if labels.shape != (alphabet.size,) or labels.dtype.kind not in "iu":
        raise InputError(
            f"`classes` is {labels.dtype} of shape {labels.shape}; give one integer for each of "
            f"the {alphabet.size:,} ids."
        )
    others = np.arange(alphabet.size) != alphabet.boundary
    numbers = np.zeros(alphabet.size, np.int32)
    numbers[others] = 1 + np.unique(labels[others], return_inverse=True)[1]
    of_classes = np.append(numbers, np.int32(PAD))[stream]
    model = estimate(count(of_classes, Alphabet(int(numbers.max()) + 1), order), smoother)
    return _from_counts(model, numbers, np.maximum(histogram(stream, alphabet.size), 1), alphabet)


def widened(model: Model, ids: Int[np.ndarray, " vocabulary"], alphabet: Alphabet) -> ClassModel:
    """Extend a model to a larger alphabet. `ids` maps each new id to the model's own id.

    Tokens that map to the same id, as all unknown tokens do, split its probability equally.
    """
    return _from_counts(renormalized(model), ids, np.ones(len(ids)), alphabet)


def _from_counts(
    model: Model, classes: np.ndarray, counts: np.ndarray, alphabet: Alphabet
) -> ClassModel:
    shares = np.log(counts / np.bincount(classes, counts)[classes])
    tables = jnp.asarray(classes, jnp.int32), jnp.asarray(shares, jnp.float32)
    return ClassModel(model, *tables, alphabet)


@jax.jit
def _look_up(classes: Array, log_shares: Array, stream: Array) -> tuple[Array, Array]:
    real = stream != PAD
    return jnp.where(real, take(classes, stream), PAD), jnp.where(real, take(log_shares, stream), 0)


class _Bigrams(NamedTuple):
    """The distinct bigrams of a corpus. Rows of padding have a count of 0."""

    left: Int[Array, " rows"]
    right: Int[Array, " rows"]
    counts: Int[Array, " rows"]


@forks.checked
def induce_classes(
    key: PRNGKeyArray, stream: Any, alphabet: Alphabet, size: int, *, steps: int = 30
) -> Int[Array, " vocabulary"]:
    """Cluster tokens with the exchange algorithm (Kneser and Ney 1993).

    This function runs on the host. Each step finds the best class for every token, and moves a
    random fraction of the tokens at once. Such moves can undo each other, so the fraction shrinks
    over the steps, and the best clustering of any step is returned.

    Args:
        key: A JAX random key.
        stream: The training ids, of shape `[tokens]`.
        alphabet: The ids to cluster.
        size: The number of classes.
        steps: The number of steps.

    Returns:
        The class of each id, from 1 to `size`, of shape `[alphabet.size]`. Only the boundary has
            class 0.
    """
    check_alphabet(alphabet)
    check_host_call("induce_classes", "find the classes outside and pass them in", key, stream)
    check_integer("The number of classes", size, 1, max(alphabet.size - 1, 1))
    check_integer("`steps`", steps, 1)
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
        fraction = _FIRST_FRACTION + (_LAST_FRACTION - _FIRST_FRACTION) * n / steps
        step_key = jax.random.fold_in(key, n)
        value, moved = _exchange(step_key, classes, bigrams, fraction, int(size) + 1, chunk)
        if value > highest:
            best, highest = classes, float(value)
        classes = moved
    return best


@jax.jit(static_argnums=(4, 5))
def _exchange(
    key: Array, classes: Array, bigrams: _Bigrams, fraction: float | Array, size: int, chunk: int
) -> tuple[Float[Array, ""], Int[Array, " vocabulary"]]:
    """Return the log-likelihood of the classes, and the classes after one step.

    With `f(n) = n log n`, the log-likelihood of a class bigram model is, up to a constant, the sum
    of `f` over the counts of class pairs, minus twice its sum over the counts of classes.
    """
    left, right, counts = bigrams
    pairs = jnp.zeros((size, size), jnp.int32).at[classes[left], classes[right]].add(counts)
    totals, words = pairs.sum(axis=0), jax.ops.segment_sum(counts, right, len(classes))
    gains = -2 * _growth(totals, words, classes)
    gains = _add_gains(gains, classes, bigrams, pairs.T, chunk)
    gains = _add_gains(gains, classes, _Bigrams(right, left, counts), pairs, chunk)
    moves = jax.random.bernoulli(key, fraction, classes.shape) & (classes > 0) & (words > 0)
    moved = jnp.where(moves, 1 + gains[:, 1:].argmax(axis=1).astype(jnp.int32), classes)
    return xlogy(pairs, pairs).sum() - 2 * xlogy(totals, totals).sum(), moved


def _add_gains(
    gains: Array, classes: Array, bigrams: _Bigrams, pairs: Array, chunk: int
) -> Float[Array, "vocabulary classes"]:
    """Add the gains of the bigrams that each word starts. `pairs` has their second class first."""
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
    """Return `f(total + count) - f(total)` for each class, after removing `count` from class `own`.

    The formula avoids subtracting two large numbers.
    """
    counts = counts[:, None]
    rest = totals - jnp.where(own[:, None] == jnp.arange(totals.shape[-1]), counts, 0)
    n, r = jnp.maximum(rest, 0).astype(jnp.float32), counts.astype(jnp.float32)
    return r * jnp.log(jnp.maximum(n + r, 1)) + n * jnp.log1p(r / jnp.maximum(n, 1))


def parse_classes(text: Text, tokenizer: Tokenizer) -> Int[np.ndarray, " vocabulary"]:
    """Return a class for each id, from lines that hold a token, a tab or a space, and a class name.

    All tokens that are not listed get the same class.
    """
    listed: dict[str, str] = {}
    for number, line in enumerate(text.lines(), 1):
        if not (line := line.rstrip(" \t")):
            continue
        token, _, name = line.rpartition("\t" if "\t" in line else " ")
        token = tokenizer.normalizer.apply_to_str(token.strip(" ") or token[:1])
        if not token or "\t" in token[1:] or (tokenizer.unit == "word" and " " in token):
            raise InputError(f"{text}, line {number}: not one token and one class; {_FILE_REMEDY}.")
        if listed.setdefault(token, name.strip(" ")) != name.strip(" "):
            raise InputError(f"{text}, line {number}: {token!r} has a class already; keep one.")
    places = pc.index_in(tokenizer.token_strings, pa.array(listed.keys(), pa.large_string()))
    numbers = pa.array(listed.values(), pa.string()).dictionary_encode().indices
    classes = np.array(numbers.take(places).fill_null(-1))
    if (classes < 0).all():
        raise InputError(f"{text} lists none of the corpus's tokens; {_FILE_REMEDY}.")
    special = [
        n for n in (tokenizer.alphabet.boundary, tokenizer.alphabet.unknown) if n is not None
    ]
    if missing := np.count_nonzero(np.delete(classes, special) < 0):
        warnings.warn(f"{missing:,} tokens are not in {text}, and share one class.", stacklevel=2)
    return classes


def format_classes(classes: Int[np.ndarray, " vocabulary"], tokenizer: Tokenizer) -> str:
    """Return the text that `parse_classes` reads, sorted by class and without the boundary."""
    ids = np.argsort(classes, kind="stable")
    ids = ids[ids != tokenizer.alphabet.boundary]
    pairs = zip(tokenizer.tokens(ids), classes[ids].tolist(), strict=True)
    return "".join(f"{token}\t{number}\n" for token, number in pairs)
