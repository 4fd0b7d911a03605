"""Convert any model to JSON settings and named arrays, and back.

`_CODECS`, at the end of this file, has one entry for each kind of model. A model that is made of
models stores its parts by calling `encode` and `decode` again.
"""

import math
from collections.abc import Callable
from dataclasses import astuple
from types import ModuleType
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.errors import InputError, check_interval
from jaxlm.io.container import ArrayReader, Arrays, Header, check_known, under
from jaxlm.mixtures.cache_model import Cache, check_size
from jaxlm.mixtures.classes import ClassModel
from jaxlm.mixtures.mixture import Mixture
from jaxlm.mixtures.skipgram import SkipGram, checked_distances, doubled
from jaxlm.mixtures.tempered import Tempered
from jaxlm.model import Model
from jaxlm.ngram.index import LAYOUT_VERSION, Index, capacity
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.sharding import gathered
from jaxlm.runtime.transfers import padded, tree_to_host
from jaxlm.streams import Alphabet

_NOT_ONE_MODEL = "This is a batch of models; pick one with jax.tree.map(lambda x: x[i], models)."


class _Codec(NamedTuple):
    """How one kind of model is stored."""

    # This is a function so that Flax is imported only when a neural class is needed.
    model_class: Callable[[], type]
    # A file that has any other setting was written by a newer release.
    settings: tuple[str, ...]
    encode: Callable[[Any], tuple[Header, Arrays]]
    decode: Callable[[Header, ArrayReader, Alphabet], Model]
    summarize: Callable[[Any], Header]


def encode(model: Model) -> tuple[Header, Arrays]:
    """Return a model's header and its arrays, which are on the host."""
    kind = kind_of(model)
    floats = [x for x in jax.tree.leaves(model) if jnp.result_type(x).kind != "i"]
    if min(map(np.ndim, floats)) > 1:
        raise InputError(_NOT_ONE_MODEL)
    settings, arrays = _CODECS[kind].encode(model)
    return {"kind": kind, "alphabet": astuple(model.alphabet), **settings}, arrays


def decode(header: Header, arrays: ArrayReader) -> Model:
    """Return a model whose leaves are NumPy arrays, without starting a JAX backend."""
    settings = dict(header)
    kind, alphabet = settings.pop("kind"), Alphabet(*settings.pop("alphabet"))
    check_known("model kind", [kind], _CODECS)
    check_known("model setting", settings, _CODECS[kind].settings)
    model = _CODECS[kind].decode(settings, arrays, alphabet)
    if model.alphabet != alphabet:
        raise ValueError("the parts have another alphabet")
    return model


def summarize(model: Model) -> Header:
    """Describe a model's kind and size as JSON."""
    kind = kind_of(model)
    return {"kind": kind, **_CODECS[kind].summarize(model)}


def kind_of(model: Model) -> str:
    """Return the name that a model file gives to a model's class."""
    for kind, codec in _CODECS.items():
        if type(model) is codec.model_class():
            return kind
    name = type(model).__name__
    raise InputError(f"A model file cannot hold a {name}; save its leaves with orbax instead.")


def is_ngram_table(name: str) -> bool:
    """Return whether a stored array is one of the tables of an n-gram model."""
    return name.endswith(("/log_probs", "/log_backoffs", "/tokens", "/starts", "/buckets"))


def _encode_ngram(model: BackoffModel) -> tuple[Header, Arrays]:
    """Store the tables and the index of each order, without their padding."""
    model = tree_to_host(gathered(model))
    rows = [model.alphabet.size, *(int(index.starts[-1]) for index in model.indexes)]
    arrays: dict[str, Any] = {"1/log_probs": model.stored_log_probs[0]}
    for n, index in enumerate(model.indexes, 1):
        arrays[f"{n}/log_backoffs"] = model.log_backoffs[n - 1][: rows[n - 1]]
        arrays[f"{n + 1}/log_probs"] = model.stored_log_probs[n][: rows[n]]
        arrays[f"{n + 1}/tokens"] = index.tokens[: rows[n]]
        arrays[f"{n + 1}/starts"] = index.starts[: rows[n - 1] + 1]
        arrays[f"{n + 1}/buckets"] = index.buckets[: rows[n] + 1]
    bounds = [[index.window, index.width] for index in model.indexes]
    return {"layout": LAYOUT_VERSION, "bounds": bounds}, arrays


def _decode_ngram(settings: Header, arrays: ArrayReader, alphabet: Alphabet) -> BackoffModel:
    if settings["layout"] != LAYOUT_VERSION:
        raise NotImplementedError(f"index layout {settings['layout']}")
    tables, contexts = arrays.read_all(), alphabet.size
    _check_tables(tables, settings["bounds"], contexts)

    def pad(name: str, size: int) -> Any:
        table = tables.pop(name)  # Repeating the last value keeps a table of offsets sorted.
        return padded(table, size, table[-1] if len(table) else 0)

    indexes, log_probs, log_backoffs = [], [pad("1/log_probs", contexts)], []
    for n, (window, width) in enumerate(settings["bounds"], 2):
        rows = capacity(len(tables[f"{n}/tokens"]))
        log_backoffs.append(pad(f"{n - 1}/log_backoffs", contexts))
        log_probs.append(pad(f"{n}/log_probs", rows))
        tokens, starts = pad(f"{n}/tokens", rows), pad(f"{n}/starts", contexts + 1)
        indexes.append(Index(tokens, starts, pad(f"{n}/buckets", rows + 1), window, width))
        contexts = rows
    return BackoffModel(tuple(indexes), tuple(log_probs), tuple(log_backoffs), alphabet)


def _check_tables(tables: Arrays, bounds: list[Any], vocabulary: int) -> None:
    """Check the sizes in the header against the tables, before any of them sizes an allocation."""
    expected, contexts = {"1/log_probs": (vocabulary, "float32")}, vocabulary
    for n, (window, width) in enumerate(bounds, 2):
        rows = len(tables[f"{n}/tokens"])
        if not (window is None or 0 < window <= max(rows, 8)) or not 0 < width <= vocabulary:
            raise ValueError("a bound exceeds its table")
        expected[f"{n - 1}/log_backoffs"] = contexts, "float32"
        expected[f"{n}/log_probs"] = rows, "float32"
        expected[f"{n}/tokens"] = rows, "int32"
        expected[f"{n}/starts"] = contexts + 1, "int32"
        expected[f"{n}/buckets"] = rows + 1, "int32"
        contexts = rows
    if expected != {name: (*table.shape, table.dtype.name) for name, table in tables.items()}:
        raise ValueError("the tables differ in size")


def _summarize_ngram(model: BackoffModel) -> Header:
    # Every n-gram has a probability, and below the top order also a back-off weight.
    sizes = [model.alphabet.size, *(int(index.size) for index in model.indexes)]
    return {"order": model.order, "ngrams": sizes, "parameters": 2 * sum(sizes) - sizes[-1]}


def _encode_mixture(model: Mixture) -> tuple[Header, Arrays]:
    headers, arrays = [], {"weights": np.asarray(model.weights, np.float32)}
    for n, (header, own) in enumerate(map(encode, model.models)):
        headers.append(header)
        arrays |= under(str(n), own)
    return {"models": headers}, arrays


def _decode_mixture(settings: Header, arrays: ArrayReader, alphabet: Alphabet) -> Mixture:
    weights = arrays.read("weights")
    models = [decode(header, arrays.part(str(n))) for n, header in enumerate(settings["models"])]
    if weights.shape != (len(models),) or {model.alphabet for model in models} != {alphabet}:
        raise ValueError("the models and weights do not match")
    return Mixture(tuple(models), cast(Any, weights))


def _summarize_mixture(model: Mixture) -> Header:
    parts = [summarize(part) for part in model.models]
    size = len(parts) + sum(part["parameters"] for part in parts)
    return {"parameters": size, "weights": np.asarray(model.weights).tolist(), "models": parts}


def _encode_cache(model: Cache) -> tuple[Header, Arrays]:
    if np.ndim(model.decay) or np.ndim(model.bigram_weight):
        raise InputError(_NOT_ONE_MODEL)
    return {name: np.asarray(getattr(model, name)).item() for name in _CACHE_SETTINGS}, {}


def _decode_cache(settings: Header, arrays: ArrayReader, alphabet: Alphabet) -> Cache:
    check_size(settings["size"])
    decay, bigram_weight = _scalar(settings["decay"]), _scalar(settings["bigram_weight"])
    if not (0 < decay <= 1 and 0 <= bigram_weight <= 1):
        raise ValueError("a rate is out of range")
    return Cache(decay, bigram_weight, settings["size"], alphabet)


def _summarize_cache(model: Cache) -> Header:
    return {"parameters": 2, **_encode_cache(model)[0]}


def _encode_skipgram(model: SkipGram) -> tuple[Header, Arrays]:
    header, arrays = encode(model.ngrams)
    return {"distances": model.distances, "model": header}, under("model", arrays)


def _decode_skipgram(settings: Header, arrays: ArrayReader, alphabet: Alphabet) -> SkipGram:
    distances = checked_distances(settings["distances"])
    ngrams = decode(settings["model"], arrays.part("model"))
    expected = len(distances) + 1, doubled(alphabet)
    if not isinstance(ngrams, BackoffModel) or (ngrams.order, ngrams.alphabet) != expected:
        raise ValueError("the n-grams do not match the distances")
    return SkipGram(ngrams, distances, alphabet)


def _summarize_skipgram(model: SkipGram) -> Header:
    return {"distances": list(model.distances), "parameters": summarize(model.ngrams)["parameters"]}


def _encode_classes(model: ClassModel) -> tuple[Header, Arrays]:
    header, arrays = encode(model.base)
    own = {"classes": np.asarray(model.classes), "log_shares": np.asarray(model.log_shares)}
    return {"model": header}, own | under("model", arrays)


def _decode_classes(settings: Header, arrays: ArrayReader, alphabet: Alphabet) -> ClassModel:
    base = decode(settings["model"], arrays.part("model"))
    classes, log_shares = arrays.read("classes"), arrays.read("log_shares")
    sized = classes.shape == log_shares.shape == (alphabet.size,)
    if not sized or (classes.min(), classes.max() + 1) != (0, base.alphabet.size):
        raise ValueError("the classes do not match the model")
    return ClassModel(base, cast(Any, classes), cast(Any, log_shares), alphabet)


def _summarize_classes(model: ClassModel) -> Header:
    base = summarize(model.base)
    parameters = base["parameters"] + model.alphabet.size
    return {"classes": model.base.alphabet.size, "parameters": parameters, "model": base}


def _encode_tempered(model: Tempered) -> tuple[Header, Arrays]:
    if np.ndim(model.temperature):
        raise InputError(_NOT_ONE_MODEL)
    check_interval("`temperature`", float(model.temperature), 0, math.inf, "()")
    header, arrays = encode(model.model)
    return {"temperature": float(model.temperature), "model": header}, under("model", arrays)


def _decode_tempered(settings: Header, arrays: ArrayReader, alphabet: Alphabet) -> Tempered:
    base = decode(settings["model"], arrays.part("model"))
    temperature = _scalar(settings["temperature"])
    check_interval("`temperature`", float(temperature), 0, math.inf, "()")
    return Tempered.tree_unflatten(None, (base, temperature))


def _summarize_tempered(model: Tempered) -> Header:
    return {"temperature": float(model.temperature), "base": summarize(model.model)}


def _encode_mlp(model: Any) -> tuple[Header, Arrays]:
    from flax.traverse_util import flatten_dict

    return _network_settings(model), flatten_dict(jax.device_get(model.params), sep="/")


def _decode_mlp(settings: Header, arrays: ArrayReader, alphabet: Alphabet) -> Model:
    from flax.traverse_util import unflatten_dict

    from jaxlm.neural.feedforward import CHOICES, FeedForward, Network, parameter_shapes

    for name, choices in CHOICES.items():
        check_known(name, [settings[name]], choices)
    settings = {**settings, "hidden": tuple(settings["hidden"])}
    network = Network(alphabet.size, **settings)
    params = unflatten_dict(arrays.read_all(), sep="/")
    if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, parameter_shapes(network)):
        raise ValueError("the parameters do not match the network")
    return FeedForward(params, network, alphabet)


def _summarize_mlp(model: Any) -> Header:
    return {"parameters": sum(x.size for x in jax.tree.leaves(model)), **_network_settings(model)}


def _network_settings(model: Any) -> Header:
    return {name: getattr(model.network, name) for name in _MLP_SETTINGS}


def _encode_loglinear(model: Any) -> tuple[Header, Arrays]:
    arrays = {"weights": model.weights, "bias": model.bias}
    return {"context": model.context_size}, jax.device_get(arrays)


def _decode_loglinear(settings: Header, arrays: ArrayReader, alphabet: Alphabet) -> Model:
    params, size = arrays.read_all(), alphabet.size
    shapes = {"weights": (settings["context"], size, size), "bias": (size,)}
    if {name: array.shape for name, array in params.items()} != shapes:
        raise ValueError("the parameters do not match the model")
    return _neural().LogLinear(**params, alphabet=alphabet)


def _summarize_loglinear(model: Any) -> Header:
    return {"parameters": model.weights.size + model.bias.size, "context": model.context_size}


def _scalar(value: Any) -> Any:
    return np.array(float(value), np.float32)


def _neural() -> ModuleType:
    from jaxlm import neural

    return neural


_CACHE_SETTINGS = "size", "decay", "bigram_weight"
_MLP_SETTINGS = (
    "context", "embedding", "hidden", "activation", "tied", "dropout", "initializer", "dtype"
)  # fmt: skip

# The neural kinds come last, so that `kind_of` finds any other kind without importing Flax.
# Earlier n-gram files may have the setting "lopsided", which is ignored.
_CODECS = {
    "ngram": _Codec(
        lambda: BackoffModel, ("layout", "bounds", "lopsided"),
        _encode_ngram, _decode_ngram, _summarize_ngram,
    ),
    "mixture": _Codec(
        lambda: Mixture, ("models",),
        _encode_mixture, _decode_mixture, _summarize_mixture,
    ),
    "cache": _Codec(
        lambda: Cache, _CACHE_SETTINGS,
        _encode_cache, _decode_cache, _summarize_cache,
    ),
    "skipgram": _Codec(
        lambda: SkipGram, ("distances", "model"),
        _encode_skipgram, _decode_skipgram, _summarize_skipgram,
    ),
    "classes": _Codec(
        lambda: ClassModel, ("model",),
        _encode_classes, _decode_classes, _summarize_classes,
    ),
    "tempered": _Codec(
        lambda: Tempered, ("temperature", "model"),
        _encode_tempered, _decode_tempered, _summarize_tempered,
    ),
    "mlp": _Codec(
        lambda: _neural().FeedForward, _MLP_SETTINGS,
        _encode_mlp, _decode_mlp, _summarize_mlp,
    ),
    "loglinear": _Codec(
        lambda: _neural().LogLinear, ("context",),
        _encode_loglinear, _decode_loglinear, _summarize_loglinear,
    ),
}  # fmt: skip
