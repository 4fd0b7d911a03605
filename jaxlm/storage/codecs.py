"""Convert any model to a JSON header and named arrays, and back.

A model says what it stores through `Storable`. This module adds its kind and its alphabet, and
stores its parts by calling `encode` and `decode` again.
"""

import pkgutil
from dataclasses import astuple
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.errors import InputError
from jaxlm.io.container import ArrayReader, Contents, Header, Padded, check_known, under
from jaxlm.model import Model, Storable, Stored, count_parameters, parts_of
from jaxlm.storage import custom
from jaxlm.streams import Alphabet

_NOT_ONE_MODEL = "This is a batch of models; pick one with jax.tree.map(lambda x: x[i], models)."
# A class is imported only when a file holds its kind, so that only networks import Flax.
_CLASSES = {
    "ngram": "jaxlm.ngram.model:BackoffModel",
    "packed": "jaxlm.ngram.packed:PackedModel",
    "mixture": "jaxlm.mixtures.mixture:Mixture",
    "gated": "jaxlm.mixtures.gated:GatedMixture",
    "cache": "jaxlm.mixtures.cache_model:Cache",
    "skipgram": "jaxlm.mixtures.skipgram:SkipGram",
    "classes": "jaxlm.mixtures.classes:ClassModel",
    "tempered": "jaxlm.mixtures.tempered:Tempered",
    "topics": "jaxlm.mixtures.topics:TopicModel",
    "suffixes": "jaxlm.suffixes.array:SuffixArray",
    "mlp": "jaxlm.neural.feedforward:FeedForward",
    "loglinear": "jaxlm.neural.loglinear:LogLinear",
}
_KINDS = {path: kind for kind, path in _CLASSES.items()}
_CUSTOM = "custom"
# These kinds have one part, named "model". The others have a list of them, named "models".
_WRAPPERS = "skipgram", "classes", "tempered"


def encode(model: Any) -> tuple[Header, Contents]:
    """Return a model's header and its arrays, which are on the host."""
    kind = kind_of(model)
    stored = custom.store(model) if kind == _CUSTOM else _store_built_in(model)
    settings = {name: _as_number(value) for name, value in stored.settings.items()}
    header = {"kind": kind, "alphabet": astuple(model.alphabet), **settings}
    arrays = {
        name: array if isinstance(array, Padded) else np.asarray(array)
        for name, array in stored.arrays.items()
    }
    for n, (part, contents) in enumerate(map(encode, stored.parts)):
        if kind in _WRAPPERS:
            header["model"] = part
        else:
            header.setdefault("models", []).append(part)
        arrays |= under(_prefix(kind, n), contents)
    return header, arrays


def decode(header: Header, arrays: ArrayReader, supplied: custom.Supplied) -> Model:
    """Return a model whose leaves are NumPy arrays, without starting a JAX backend."""
    settings = dict(header)
    kind, alphabet = settings.pop("kind"), Alphabet(*settings.pop("alphabet"))
    check_known("model kind", [kind], [*_CLASSES, _CUSTOM])
    headers = [settings.pop("model")] if kind in _WRAPPERS else settings.pop("models", [])
    parts = tuple(
        decode(part, arrays.part(_prefix(kind, n)), supplied) for n, part in enumerate(headers)
    )
    stored = Stored(settings, arrays.read_all(), parts)
    if kind == _CUSTOM:
        return supplied.restore(stored, alphabet)
    model = pkgutil.resolve_name(_CLASSES[kind]).from_stored(stored, alphabet)
    if model.alphabet != alphabet:
        raise ValueError("the parts have another alphabet")
    return model


def summarize(model: Model) -> Header:
    """Describe a model's kind and size as JSON."""
    if isinstance(model, Storable):
        return {"kind": kind_of(model), **model.summary(summarize)}
    return {"kind": kind_of(model), "parameters": count_parameters(model)}


def kind_of(model: Model) -> str:
    """Return the name that a model file gives to a model's class."""
    return _KINDS.get(f"{type(model).__module__}:{type(model).__name__}", _CUSTOM)


def is_built_in(model: Model) -> bool:
    """Return whether a model and all of its parts are of jaxlm's own kinds."""
    return kind_of(model) != _CUSTOM and all(map(is_built_in, parts_of(model)))


def _store_built_in(model: Any) -> Stored:
    floats = [x for x in jax.tree.leaves(model) if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
    if min(map(np.ndim, floats)) > 1:
        raise InputError(_NOT_ONE_MODEL)
    return model.to_stored()


def _prefix(kind: str, part: int) -> str:
    return "model" if kind in _WRAPPERS else str(part)


def _as_number(setting: Any) -> Any:
    if not isinstance(setting, jax.Array | np.ndarray | np.generic):
        return setting
    if setting.ndim:
        raise InputError(_NOT_ONE_MODEL)
    return setting.item()
