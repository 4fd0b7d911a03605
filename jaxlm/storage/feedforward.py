"""A feed-forward model as named arrays."""

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxlm.neural.feedforward import CHOICES, FeedForward, Network, parameter_shapes
from jaxlm.storage.container import Arrays, Header, check_known
from jaxlm.text.streams import Alphabet

SETTINGS = (
    "context",
    "embedding",
    "hidden",
    "activation",
    "tied",
    "dropout",
    "initializer",
    "dtype",
)


def encode(model: FeedForward) -> tuple[Header, Arrays]:
    return _settings(model), flatten_dict(jax.device_get(model.params), sep="/")


def decode(settings: Header, arrays: Arrays, alphabet: Alphabet) -> FeedForward:
    for name, choices in CHOICES.items():
        check_known(name, [settings[name]], choices)
    settings["hidden"] = tuple(settings["hidden"])
    network = Network(alphabet.size, **settings)
    params = unflatten_dict(arrays, sep="/")
    if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, parameter_shapes(network)):
        raise ValueError("the parameters are not the network's")
    return FeedForward(params, network, alphabet)


def summarize(model: FeedForward) -> Header:
    return {"parameters": sum(leaf.size for leaf in jax.tree.leaves(model)), **_settings(model)}


def _settings(model: FeedForward) -> Header:
    return {name: getattr(model._network, name) for name in SETTINGS}
