"""A tempered model as its temperature and the model inside."""

import math

import numpy as np

from jaxlm.errors import InputError, check_interval
from jaxlm.mixtures.tempered import Tempered
from jaxlm.storage import kinds
from jaxlm.storage.container import Arrays, Header
from jaxlm.text.streams import Alphabet

SETTINGS = ("temperature", "model")


def encode(model: Tempered) -> tuple[Header, Arrays]:
    if np.ndim(model.temperature):
        raise InputError(kinds.NOT_ONE_MODEL)
    temperature = float(model.temperature)
    check_interval("The temperature", temperature, 0, math.inf, "()")
    header, arrays = kinds.encode(model.model)
    return {"temperature": temperature, "model": header}, kinds.under("model", arrays)


def decode(settings: Header, arrays: Arrays, alphabet: Alphabet) -> Tempered:
    model = kinds.decode(settings["model"], kinds.take("model", arrays))
    temperature = np.array(float(settings["temperature"]), np.float32)
    check_interval("The temperature", float(temperature), 0, math.inf, "()")
    return Tempered.tree_unflatten(None, (model, temperature))


def summarize(model: Tempered) -> Header:
    return {"temperature": float(model.temperature), "base": kinds.summarize(model.model)}
