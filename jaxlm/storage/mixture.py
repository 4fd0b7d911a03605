"""A mixture as its weights, and each of its models under its number."""

from typing import Any, cast

import numpy as np

from jaxlm.mixtures.interpolation import Mixture
from jaxlm.storage import kinds
from jaxlm.storage.container import Arrays, Header
from jaxlm.text.streams import Alphabet

SETTINGS = ("models",)


def encode(model: Mixture) -> tuple[Header, Arrays]:
    headers, arrays = [], {"weights": np.asarray(model.weights, np.float32)}
    for n, (header, own) in enumerate(map(kinds.encode, model.models)):
        headers.append(header)
        arrays |= kinds.under(str(n), own)
    return {"models": headers}, arrays


def decode(settings: Header, arrays: Arrays, alphabet: Alphabet) -> Mixture:
    headers, weights = settings["models"], arrays["weights"]
    models = [kinds.decode(header, kinds.take(str(n), arrays)) for n, header in enumerate(headers)]
    if weights.shape != (len(models),) or {model.alphabet for model in models} != {alphabet}:
        raise ValueError("the models and weights do not match")
    return Mixture(tuple(models), cast(Any, weights))


def summarize(model: Mixture) -> Header:
    parts = [kinds.summarize(part) for part in model.models]
    return {
        "parameters": len(parts) + sum(part["parameters"] for part in parts),
        "weights": np.asarray(model.weights).tolist(),
        "models": parts,
    }
