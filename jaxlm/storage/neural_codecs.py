"""Neural models as named arrays. These are apart so that count models open without Flax."""

from typing import Any, cast

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxlm.io.container import Arrays, Header, check_known
from jaxlm.neural.feedforward import CHOICES, FeedForward, Network, parameter_shapes
from jaxlm.neural.loglinear import LogLinear
from jaxlm.storage.codecs import Codec
from jaxlm.streams import Alphabet

# A feed-forward model as named arrays.

_FEEDFORWARD_SETTINGS = (
    "context",
    "embedding",
    "hidden",
    "activation",
    "tied",
    "dropout",
    "initializer",
    "dtype",
)


def _encode_feedforward(model: FeedForward) -> tuple[Header, Arrays]:
    return _settings(model), flatten_dict(jax.device_get(model.params), sep="/")


def _decode_feedforward(settings: Header, arrays: Arrays, alphabet: Alphabet) -> FeedForward:
    for name, choices in CHOICES.items():
        check_known(name, [settings[name]], choices)
    settings["hidden"] = tuple(settings["hidden"])
    network = Network(alphabet.size, **settings)
    params = unflatten_dict(arrays, sep="/")
    if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, parameter_shapes(network)):
        raise ValueError("the parameters are not the network's")
    return FeedForward(params, network, alphabet)


def _summarize_feedforward(model: FeedForward) -> Header:
    return {"parameters": sum(leaf.size for leaf in jax.tree.leaves(model)), **_settings(model)}


def _settings(model: FeedForward) -> Header:
    return {name: getattr(model.network, name) for name in _FEEDFORWARD_SETTINGS}


# A log-linear model as named arrays.

_LOGLINEAR_SETTINGS = ("context",)


def _encode_loglinear(model: LogLinear) -> tuple[Header, Arrays]:
    arrays = {"weights": model.weights, "bias": model.bias}
    return {"context": model.context_size}, jax.device_get(arrays)


def _decode_loglinear(settings: Header, arrays: Arrays, alphabet: Alphabet) -> LogLinear:
    size = alphabet.size
    shapes = {"weights": (settings["context"], size, size), "bias": (size,)}
    if {name: np.shape(array) for name, array in arrays.items()} != shapes:
        raise ValueError("the parameters are not the model's")
    return LogLinear(**cast(Any, arrays), alphabet=alphabet)


def _summarize_loglinear(model: LogLinear) -> Header:
    return {"parameters": model.weights.size + model.bias.size, "context": model.context_size}


CODECS = {
    "mlp": Codec(
        _FEEDFORWARD_SETTINGS, _encode_feedforward, _decode_feedforward, _summarize_feedforward
    ),
    "loglinear": Codec(
        _LOGLINEAR_SETTINGS, _encode_loglinear, _decode_loglinear, _summarize_loglinear
    ),
}
