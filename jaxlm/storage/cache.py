"""A cache as its settings. It holds no text."""

from typing import Any

import numpy as np

from jaxlm.errors import InputError
from jaxlm.mixtures.recency import Cache, check_size
from jaxlm.storage.container import Arrays, Header
from jaxlm.storage.kinds import NOT_ONE_MODEL
from jaxlm.text.streams import Alphabet

SETTINGS = ("size", "decay", "bigram_weight")


def encode(model: Cache) -> tuple[Header, Arrays]:
    if np.ndim(model.decay) or np.ndim(model.bigram_weight):
        raise InputError(NOT_ONE_MODEL)
    return {name: np.asarray(getattr(model, name)).item() for name in SETTINGS}, {}


def decode(settings: Header, arrays: Arrays, alphabet: Alphabet) -> Cache:
    check_size(settings["size"])
    rates: Any = [np.array(float(settings[name]), np.float32) for name in SETTINGS[1:]]
    decay, bigram_weight = rates
    if not (0 < decay <= 1 and 0 <= bigram_weight <= 1):
        raise ValueError("a rate is out of range")
    return Cache(decay, bigram_weight, settings["size"], alphabet)


def summarize(model: Cache) -> Header:
    return {"parameters": 2, **encode(model)[0]}
