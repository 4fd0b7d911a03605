"""Any model as settings and named arrays. A model made of models stores its parts through here."""

import importlib
from dataclasses import astuple
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.errors import InputError
from jaxlm.model import Model
from jaxlm.storage.container import Arrays, Header, check_known
from jaxlm.text.streams import Alphabet

# For each kind: its class, and the module here that stores it. Both go by name so that a count
# model opens without importing Flax.
_KINDS = {
    "ngram": ("jaxlm.ngram.model.BackoffModel", "backoff"),
    "mlp": ("jaxlm.neural.feedforward.FeedForward", "feedforward"),
    "loglinear": ("jaxlm.neural.loglinear.LogLinear", "loglinear"),
    "mixture": ("jaxlm.mixtures.interpolation.Mixture", "mixture"),
    "cache": ("jaxlm.mixtures.recency.Cache", "cache"),
    "skipgram": ("jaxlm.mixtures.skipgram.SkipGram", "skipgram"),
    "classes": ("jaxlm.mixtures.classes.ClassModel", "classes"),
    "tempered": ("jaxlm.mixtures.tempered.Tempered", "tempered"),
}
NOT_ONE_MODEL = "This is a batch of models; pick one with jax.tree.map(lambda x: x[i], models)."


def encode(model: Model) -> tuple[Header, Arrays]:
    kind = kind_of(model)
    floats = [x for x in jax.tree.leaves(model) if jnp.result_type(x).kind != "i"]
    if min(map(np.ndim, floats)) > 1:
        raise InputError(NOT_ONE_MODEL)
    settings, arrays = _codec(kind).encode(model)
    return {"kind": kind, "alphabet": astuple(model.alphabet), **settings}, arrays


def decode(header: Header, arrays: Arrays) -> Model:
    """A model whose leaves are NumPy arrays. No decoder may start a JAX backend."""
    settings = dict(header)
    kind, alphabet = settings.pop("kind"), Alphabet(*settings.pop("alphabet"))
    check_known("model kind", [kind], _KINDS)
    check_known("model setting", settings, _codec(kind).SETTINGS)
    model = _codec(kind).decode(settings, arrays, alphabet)
    if model.alphabet != alphabet:
        raise ValueError("the parts have another alphabet")
    return model


def summarize(model: Model) -> Header:
    """A model's kind and shape, as JSON."""
    kind = kind_of(model)
    return {"kind": kind, **_codec(kind).summarize(model)}


def kind_of(model: Model) -> str:
    name = f"{type(model).__module__}.{type(model).__name__}"
    for kind, (stored, _) in _KINDS.items():
        if name == stored:
            return kind
    raise InputError(f"A model file cannot hold a {name}; save its leaves with orbax instead.")


def under(part: str, arrays: Arrays) -> Arrays:
    return {f"{part}/{name}": array for name, array in arrays.items()}


def take(part: str, arrays: Arrays) -> Arrays:
    """Moving the arrays lets a decoder free each one as soon as it has been padded."""
    names = [name for name in arrays if name.startswith(f"{part}/")]
    return {name.removeprefix(f"{part}/"): arrays.pop(name) for name in names}


def _codec(kind: str) -> ModuleType:
    return importlib.import_module(f"jaxlm.storage.{_KINDS[kind][1]}")
