"""Predictors whose coding frequencies are the same, bit for bit, on every device.

A count model only looks up weights and adds them. Once the weights are rounded so that every sum is
exact, neither the hardware nor the order of the additions can change a result.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxlm.applications.compression.coder import Predictor, rounded, rounded_log
from jaxlm.mixtures.classes import ClassModel
from jaxlm.mixtures.mixture import Mixture
from jaxlm.mixtures.skipgram import SkipGram
from jaxlm.model import Ids, Model, last_tokens
from jaxlm.ngram.columns import take
from jaxlm.ngram.index import capacity
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.packed import PackedModel
from jaxlm.ngram.tables import NgramTable, tables_of
from jaxlm.runtime import devices
from jaxlm.streams import PAD, Alphabet

# The trie node of any context that is not stored. It has no children, and a back-off weight of 1.
_ABSENT = 0
_BITS = 32


def is_exact(model: Model) -> bool:
    """Return whether `exact_predictor` accepts the model."""
    return {_only_adds(part) for part, _ in _parts(model, 0.0)} == {True}


def exact_predictor(model: Model) -> Predictor:
    """Round a model's weights, and flatten any mixture so that the coder mixes it in integers."""
    parts, log_weights = zip(*_parts(model, 0.0), strict=True)
    parts = jax.tree.map(lambda x: trie_of(x) if is_ngram(x) else x, parts, is_leaf=is_ngram)
    parts = jax.tree.map(lambda x: rounded(np.asarray(x)) if x.dtype.kind == "f" else x, parts)
    return Predictor(parts, np.array(log_weights, np.float32))


def is_ngram(node: object) -> bool:
    return isinstance(node, BackoffModel)


def _parts(model: Model, log_weight: float) -> Iterator[tuple[Model, float]]:
    if type(model) is not Mixture:
        yield model, log_weight
        return
    weights = np.asarray(model.weights, np.float32).tolist()
    total = math.fsum(weights)
    for part, weight in zip(model.models, weights, strict=True):
        if weight > 0:
            yield from _parts(part, log_weight + rounded_log(weight / total))


def _only_adds(model: Model) -> bool:
    """Compare exact types, because a subclass might compute anything."""
    if type(model) is ClassModel:
        return _only_adds(model.base)
    return type(model) in (BackoffModel, PackedModel, SkipGram)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Trie:
    """A back-off model of a small alphabet, laid out for computing whole distributions.

    Each context has a mask with one bit for each token that follows it: token `32w + b` is bit `b`
    of word `w`. A context's children are adjacent and sorted by token, so counting bits finds all
    of them at once, whereas the model's index would scatter them one by one. The nodes are
    `_ABSENT` and then the n-grams by order.
    """

    masks: UInt32[Array, "contexts words"]
    # The node of the first child in each word of a mask.
    firsts: Int[Array, "contexts words"]
    log_backoffs: Float[Array, " contexts"]
    log_probs: Float[Array, " nodes"]
    context_size: int = field(metadata={"static": True})
    alphabet: Alphabet = field(metadata={"static": True})

    def next_log_probs(self, context: Ids) -> Float[Array, " vocabulary"]:
        ends = self._suffix_nodes(context)
        # The barriers keep XLA from repeating these few look-ups for every token.
        masks, firsts = lax.optimization_barrier((take(self.masks, ends), take(self.firsts, ends)))
        # A token found at one order pays the back-off weights of all the orders above it.
        penalties = lax.cumsum(jnp.append(take(self.log_backoffs, ends), 0), reverse=True)
        penalties = lax.optimization_barrier(penalties)
        nodes = 1 + jnp.arange(masks.shape[1] * _BITS, dtype=jnp.int32).reshape(-1, _BITS)
        penalty = jnp.full(nodes.shape, penalties[0])
        for n in range(self.context_size):
            children = _child(masks[n, :, None], firsts[n, :, None], jnp.arange(_BITS))
            nodes = jnp.maximum(nodes, children)
            penalty = jnp.where(children == _ABSENT, penalty, penalties[n + 1])
        nodes, penalty = lax.optimization_barrier((nodes, penalty))
        return (take(self.log_probs, nodes) + penalty).ravel()[: self.alphabet.size]

    def _suffix_nodes(self, context: Ids) -> Int[Array, " orders"]:
        """Return the node of each suffix of the context, shortest first."""
        tokens = last_tokens(context, self.context_size)
        nodes = 1 + jnp.where(tokens == PAD, self.alphabet.boundary, tokens)
        ends = [nodes[-1:]]
        for n in range(1, self.context_size):
            word, bit = jnp.divmod(tokens[n:], _BITS)
            at = jnp.where(tokens[n:] == PAD, _ABSENT, nodes[:-1]), jnp.maximum(word, 0)
            nodes = lax.optimization_barrier(_child(self.masks[at], self.firsts[at], bit))
            ends.append(nodes[-1:])
        return jnp.concatenate(ends)


def trie_of(model: BackoffModel) -> Trie:
    """Lay out a model as a trie whose arrays are on the host."""
    tables, words = [*sorted_tables(model)], -(-model.alphabet.size // _BITS)
    starts = np.cumsum([1, *(len(table.tokens) for table in tables)])
    contexts, nodes = capacity(int(starts[-2])), capacity(int(starts[-1]))
    size = 4 * ((2 * words + 1) * contexts + nodes)
    devices.require_memory(size, "laying out the model", "Use a smaller or a pruned model.")
    masks: Any = np.zeros((contexts, words), np.uint32)
    for start, table in zip(starts, tables[1:], strict=False):
        word, bit = np.divmod(table.tokens, _BITS)
        np.add.at(masks.ravel(), (start + table.contexts) * words + word, 1 << bit.astype("u4"))
    counts = np.bitwise_count(masks)
    firsts = np.cumsum(counts, dtype=np.int32).reshape(counts.shape) - counts + int(starts[1])
    log_backoffs = _column([table.log_backoffs for table in tables[:-1]], contexts)
    log_probs = _column([table.log_probs for table in tables], nodes)
    return Trie(masks, firsts, log_backoffs, log_probs, model.context_size, model.alphabet)


def sorted_tables(model: BackoffModel) -> Iterator[NgramTable]:
    """Yield each order's n-grams in lexicographic order, whatever the layout of the index."""
    ranks = np.zeros(1, np.int32)
    for table in tables_of(model):
        table = table._replace(contexts=ranks[table.contexts])
        order = np.argsort(table.contexts * np.int64(model.alphabet.size) + table.tokens)
        yield NgramTable(*(column[order] for column in table))
        ranks = np.empty_like(table.tokens)
        ranks[order] = np.arange(len(order))


def _child(mask: Array, first: Array, bit: Array) -> Array:
    bit = bit.astype(jnp.uint32)
    before = lax.population_count(mask & ((jnp.uint32(1) << bit) - 1)).astype(jnp.int32)
    return jnp.where((mask >> bit) & 1, first + before, _ABSENT)


def _column(orders: list[np.ndarray], size: int) -> Any:
    joined = np.concatenate([[0], *orders], dtype=np.float32)
    return np.pad(joined, (0, size - len(joined)))
