"""A class-based model as each token's class, its share of that, and the model of the classes."""

from typing import Any

import numpy as np

from jaxlm.mixtures.classes import ClassModel
from jaxlm.storage import kinds
from jaxlm.storage.container import Arrays, Header
from jaxlm.text.streams import Alphabet

SETTINGS = ("model",)


def encode(model: ClassModel) -> tuple[Header, Arrays]:
    header, arrays = kinds.encode(model._model)
    own = {"classes": np.asarray(model.classes), "log_shares": np.asarray(model._log_shares)}
    return {"model": header}, own | kinds.under("model", arrays)


def decode(settings: Header, arrays: Arrays, alphabet: Alphabet) -> ClassModel:
    model = kinds.decode(settings["model"], kinds.take("model", arrays))
    classes: Any = arrays["classes"]
    log_shares: Any = arrays["log_shares"]
    sized = classes.shape == log_shares.shape == (alphabet.size,)
    if not sized or (classes.min(), classes.max() + 1) != (0, model.alphabet.size):
        raise ValueError("the classes are not the model's")
    return ClassModel(model, classes, log_shares, alphabet)


def summarize(model: ClassModel) -> Header:
    inner = kinds.summarize(model._model)
    parameters = inner["parameters"] + model.alphabet.size
    return {"classes": model._model.alphabet.size, "parameters": parameters, "model": inner}
