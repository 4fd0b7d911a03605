"""A cache as its settings. It holds no text."""

import numpy as np

from jaxlm.errors import InputError
from jaxlm.mixtures.recency import Cache, cache
from jaxlm.storage.container import Arrays, Header
from jaxlm.storage.kinds import NOT_ONE_MODEL
from jaxlm.text.streams import Alphabet

SETTINGS = ("size", "decay", "bigram_weight")


def encode(model: Cache) -> tuple[Header, Arrays]:
    if np.ndim(model.decay) or np.ndim(model.bigram_weight):
        raise InputError(NOT_ONE_MODEL)
    return {name: np.asarray(getattr(model, name)).item() for name in SETTINGS}, {}


def decode(settings: Header, arrays: Arrays, alphabet: Alphabet) -> Cache:
    return cache(alphabet, **{name: settings[name] for name in SETTINGS})


def summarize(model: Cache) -> Header:
    return {"parameters": 2, **encode(model)[0]}
