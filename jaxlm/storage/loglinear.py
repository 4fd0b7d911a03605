"""A log-linear model as named arrays."""

from typing import Any, cast

import jax
import numpy as np

from jaxlm.neural.loglinear import LogLinear
from jaxlm.storage.container import Arrays, Header
from jaxlm.text.streams import Alphabet

SETTINGS = ("context",)


def encode(model: LogLinear) -> tuple[Header, Arrays]:
    arrays = {"weights": model.weights, "bias": model.bias}
    return {"context": model.context_size}, jax.device_get(arrays)


def decode(settings: Header, arrays: Arrays, alphabet: Alphabet) -> LogLinear:
    size = alphabet.size
    shapes = {"weights": (settings["context"], size, size), "bias": (size,)}
    if {name: np.shape(array) for name, array in arrays.items()} != shapes:
        raise ValueError("the parameters are not the model's")
    return LogLinear(**cast(Any, arrays), alphabet=alphabet)


def summarize(model: LogLinear) -> Header:
    return {"parameters": model.weights.size + model.bias.size, "context": model.context_size}
