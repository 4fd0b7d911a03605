"""Merge a mixture of n-gram models into one back-off model, as SRILM's `-mix-lm` does."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlm.errors import InputError
from jaxlm.mixtures.classes import ClassModel
from jaxlm.mixtures.mixture import Mixture
from jaxlm.model import Model, check_host_call, check_model
from jaxlm.ngram.columns import MISSING, gathered
from jaxlm.ngram.index import Index
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.tables import (
    RowIndices,
    find_rows,
    index_of,
    logarithms,
    model_of,
    normalized_tables,
    remainder,
    sort_keys,
    suffix_rows,
    table_above,
    tables_of,
    unigram_table,
)
from jaxlm.runtime import forks, memory
from jaxlm.runtime.transfers import tree_to_host
from jaxlm.streams import Alphabet

# The peak host memory for each n-gram of each model.
_PEAK_BYTES = 90


class Component(NamedTuple):
    """An n-gram model of a mixture, as the mixture sees it."""

    model: BackoffModel
    # For each id of the mixture: the model's own id, and the factor on the model's probability.
    # That factor is the model's weight, times the token's part of `<unk>` if the model lacks it.
    ids: RowIndices
    factors: np.ndarray


@forks.checked
def merge(model: Model) -> BackoffModel:
    """Approximate a mixture of n-gram models by one back-off model. This function runs on the host.

    The result has every n-gram of every model, with the probability that the mixture gives it. Its
    back-off weights make every context sum to one, so only backed-off probabilities differ from the
    mixture's. For a `TextModel`, use `jaxlm.merge`.

    Args:
        model: A `Mixture` with fixed weights, of back-off models or of further such mixtures. The
            models may have different orders. One that does not sum to one is renormalized.

    Returns:
        A model of the highest of those orders.

    Examples:
        >>> tokenizer, stream = jaxlm.tokenize(["a b", "a c"])
        >>> counts = ngram.count(stream, tokenizer.alphabet, 2)
        >>> models = [ngram.estimate(counts, ngram.AddK(k)) for k in (0.1, 1)]
        >>> mixtures.merge(mixtures.mix(models, weights=[0.5, 0.5])).sizes.tolist()
        [5, 5]
    """
    check_model(model)
    check_host_call("merge", "merge the mixture outside and pass the result in", model)
    components, alphabet = components_of(model), model.alphabet
    rows = sum(int(np.sum(each.model.sizes)) for each in components)
    memory.require(_PEAK_BYTES * rows, f"merging {rows:,} n-grams", "Prune the models first.")
    cursors = [_Cursor(each, alphabet) for each in components]
    orders = [unigram_table(np.sum([cursor.probs for cursor in cursors], axis=0))]
    indexes: list[Index] = []
    for _ in range(1, max(each.model.order for each in components)):
        lower, below = orders[-1], indexes[-1] if indexes else None
        contexts, tokens = _union([cursor.next_ngrams(below) for cursor in cursors])
        suffixes = suffix_rows(below, lower.suffixes, contexts, tokens)
        probs = np.sum([cursor.advance(contexts, tokens, suffixes) for cursor in cursors], axis=0)
        reserved = remainder(contexts, probs, len(lower.probs))
        orders.append(table_above(lower, contexts, suffixes, probs, reserved))
        indexes.append(index_of(contexts, tokens, indexes, alphabet))
    return model_of(logarithms(orders), alphabet, indexes)


def components_of(model: Model, name: str = "") -> list[Component]:
    """List the n-gram models in a mixture of any depth, and refuse any other model by its name."""
    return list(_components(model, name, ()))


def _components(model: Any, name: str, path: tuple[int, ...]) -> Iterator[Component]:
    if isinstance(model, BackoffModel):
        size = model.alphabet.size
        yield Component(model, np.arange(size, dtype=np.int32), np.ones(size))
    elif type(model) is Mixture:
        weights = np.asarray(model.weights, np.float64)
        valid = np.all(weights >= 0) and 0 < weights.sum() < np.inf
        if weights.shape != (len(model.models),) or not valid:
            raise InputError(
                f"The mixture's weights are {weights.tolist()}; give one for each model, with "
                "none negative and not all 0."
            )
        for n, (part, weight) in enumerate(zip(model.models, weights, strict=True), 1):
            for each in _components(part, name, (*path, n)):
                yield each._replace(factors=each.factors * weight / weights.sum())
    elif isinstance(model, ClassModel) and _is_widened(model):
        classes, shares = np.asarray(model.classes), np.exp(np.asarray(model.log_shares, "f8"))
        shares /= np.bincount(classes, shares)[classes]  # They were rounded to float32.
        for each in _components(model.base, name, path):
            yield Component(each.model, each.ids[classes], each.factors[classes] * shares)
    else:
        subject = name or "This"
        if path:
            subject = f"Model {'.'.join(map(str, path))} of {name or 'the mixture'}"
        raise InputError(
            f"{subject} is a {type(model).__name__}, which cannot be merged into an n-gram model. "
            "Mix only n-gram models with fixed weights, or keep it unmerged in a .jaxlm file."
        )


def _is_widened(model: ClassModel) -> bool:
    """Return whether the only tokens that share a class are those that the base model lacks."""
    shared = np.flatnonzero(np.bincount(np.asarray(model.classes)) > 1)
    return set(shared.tolist()) <= {model.base.alphabet.unknown}


def _union(ngrams: list[tuple[RowIndices, RowIndices]]) -> tuple[RowIndices, RowIndices]:
    """Return the contexts and the tokens of the distinct n-grams, in index order."""
    contexts, tokens = map(np.concatenate, zip(*ngrams, strict=True))
    _, firsts = np.unique(sort_keys(contexts, tokens), return_index=True)
    return contexts[firsts], tokens[firsts]


class _Cursor:
    """Follows one component up through the orders of the merged model.

    Attributes:
        probs: What the component adds to the probability of each merged n-gram of this order.
    """

    def __init__(self, component: Component, alphabet: Alphabet) -> None:
        model = tree_to_host(gathered(component.model.unpack()))
        tables = tables_of(model)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            unigrams, *orders = normalized_tables(model, tables)
        self._ahead = [*zip(tables[1:], orders, model.indexes, strict=True)]
        self._ids, self._factors = component.ids, component.factors
        # The mixture's id of each of the model's tokens. Its `<unk>` stands for many of those ids.
        self._merged_ids = np.empty(model.alphabet.size, np.int32)
        self._merged_ids[self._ids] = np.arange(alphabet.size)
        if alphabet.unknown is not None:
            self._merged_ids[self._ids[alphabet.unknown]] = alphabet.unknown
        # The model's own row of each merged n-gram of this order, or `MISSING`.
        self._rows = self._ids
        # The merged context and token of each of the model's own n-grams of this order.
        self._keys = unigrams.contexts, self._merged_ids
        self.probs = unigrams.probs[self._ids] * self._factors

    def next_ngrams(self, below: Index | None) -> tuple[RowIndices, RowIndices]:
        """Return the model's n-grams of the next order, as merged contexts and tokens.

        `below` is the merged index of this order. Unigrams have none.
        """
        if not self._ahead:
            return np.zeros(0, np.int32), np.zeros(0, np.int32)
        table, _, _ = self._ahead[0]
        places = self._merged_ids if below is None else find_rows(below, *self._keys)
        self._keys = places[table.contexts], self._merged_ids[table.tokens]
        return self._keys

    def advance(self, contexts: RowIndices, tokens: RowIndices, suffixes: RowIndices) -> np.ndarray:
        """Move to the next order, whose merged n-grams are given, and return the new `probs`."""
        self.probs = self.probs[suffixes]
        if self._ahead:
            _, order, index = self._ahead.pop(0)
            own_contexts = self._rows[contexts]
            self._rows = find_rows(index, own_contexts, self._ids[tokens])
            seen, stored = own_contexts != MISSING, self._rows != MISSING
            self.probs[seen] *= order.backoffs[own_contexts[seen]]
            self.probs[stored] = order.probs[self._rows[stored]] * self._factors[tokens[stored]]
        return self.probs
