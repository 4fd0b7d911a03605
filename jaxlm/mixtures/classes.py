"""Predict a token's class, then the token (Brown et al. 1992)."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm import forks
from jaxlm.errors import InputError
from jaxlm.model import Ids, Model, last_tokens, scoring_width
from jaxlm.ngram.counting import count
from jaxlm.ngram.estimation import estimate
from jaxlm.ngram.index import take
from jaxlm.ngram.normalizing import normalized
from jaxlm.ngram.smoothers import Smoother
from jaxlm.text.coding import histogram
from jaxlm.text.streams import PAD, Alphabet, as_corpus


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ClassModel:
    """`P(w|h) = P(class of w | classes of h) P(w | class of w)`. `class_model` makes one."""

    _model: Model = field(repr=False)
    classes: Int[Array, " vocabulary"] = field(repr=False)
    _log_shares: Float[Array, " vocabulary"] = field(repr=False)
    alphabet: Alphabet = field(metadata={"static": True})

    @property
    def context_size(self) -> int:
        return self._model.context_size

    @property
    def scoring_width(self) -> int:
        return scoring_width(self._model)

    @forks.checked
    def log_probs(self, stream: Ids) -> Float[Array, " tokens"]:
        """The log-probability of each token of a stream, and 0 for padding."""
        classes, shares = _look_up(self.classes, self._log_shares, jnp.asarray(stream))
        return self._model.log_probs(classes) + shares

    @forks.checked
    def next_log_probs(self, context: Ids) -> Float[Array, " vocabulary"]:
        """The distribution of the token after `context`."""
        recent = last_tokens(context, self.context_size)
        classes, _ = _look_up(self.classes, self._log_shares, recent)
        return (
            take(self._model.next_log_probs(classes), jnp.asarray(self.classes)) + self._log_shares
        )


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
