"""Count models whose coding frequencies are the same, bit for bit, on any device.

Such a model only looks weights up and adds them. Once they are rounded so that every sum is
exact, neither the hardware nor the order of the additions can change a result.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxlm.inference.frequencies import rounded, rounded_log
from jaxlm.inference.range_coder import Predictor
from jaxlm.mixtures.classes import ClassModel
from jaxlm.mixtures.interpolation import Mixture
from jaxlm.mixtures.skipgram import SkipGram
from jaxlm.model import Model
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.trie import trie_of


def is_exact(model: Model) -> bool:
    """Whether `exact_predictor` takes the model."""
    return {_only_adds(part) for part, _ in _parts(model, 0.0)} == {True}


def exact_predictor(model: Model) -> Predictor:
    """A mixture is taken apart, to be mixed in integers."""
    parts, log_weights = zip(*_parts(model, 0.0), strict=True)
    parts = jax.tree.map(_laid_out, parts, is_leaf=lambda node: isinstance(node, BackoffModel))
    return Predictor(jax.tree.map(_rounded, parts), np.array(log_weights, np.float32))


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
    """A subclass might do anything."""
    if type(model) is ClassModel:
        return _only_adds(model._model)
    return type(model) in (BackoffModel, SkipGram)


def _laid_out(node: Any) -> Any:
    return trie_of(node) if isinstance(node, BackoffModel) else node


def _rounded(leaf: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    return rounded(np.asarray(leaf)) if leaf.dtype.kind == "f" else leaf
