"""Any model as settings and named arrays. The neural kinds are in `neural_codecs`."""

import math
from collections.abc import Callable
from dataclasses import astuple
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.errors import InputError, check_interval
from jaxlm.io.container import Arrays, Header, check_known, take, under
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

# Any model as settings and named arrays. A model made of models stores its parts through here.

# The class of each kind goes by name, so that a count model opens without importing Flax.
_KINDS = {
    "ngram": "jaxlm.ngram.model.BackoffModel",
    "mlp": "jaxlm.neural.feedforward.FeedForward",
    "loglinear": "jaxlm.neural.loglinear.LogLinear",
    "mixture": "jaxlm.mixtures.mixture.Mixture",
    "cache": "jaxlm.mixtures.cache_model.Cache",
    "skipgram": "jaxlm.mixtures.skipgram.SkipGram",
    "classes": "jaxlm.mixtures.classes.ClassModel",
    "tempered": "jaxlm.mixtures.tempered.Tempered",
}
NOT_ONE_MODEL = "This is a batch of models; pick one with jax.tree.map(lambda x: x[i], models)."


class Codec(NamedTuple):
    """How one kind of model is stored, and the names of the settings that it may have."""

    settings: tuple[str, ...]
    encode: Callable[[Any], tuple[Header, Arrays]]
    decode: Callable[[Header, Arrays, Alphabet], Model]
    summarize: Callable[[Any], Header]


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
    check_known("model setting", settings, _codec(kind).settings)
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
    for kind, stored in _KINDS.items():
        if name == stored:
            return kind
    raise InputError(f"A model file cannot hold a {name}; save its leaves with orbax instead.")


def _codec(kind: str) -> Codec:
    if kind in _CODECS:
        return _CODECS[kind]
    from jaxlm.storage import neural_codecs

    return neural_codecs.CODECS[kind]


# A back-off model as named arrays. The index is stored; the padding is not.

# Earlier files may have `lopsided`, which the sampler now finds out from the weights.
_BACKOFF_SETTINGS = ("layout", "bounds", "lopsided")
TABLES = ("/log_probs", "/log_backoffs", "/tokens", "/starts", "/buckets")


def _encode_backoff(model: BackoffModel) -> tuple[Header, Arrays]:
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


def _decode_backoff(settings: Header, arrays: Arrays, alphabet: Alphabet) -> BackoffModel:
    if settings["layout"] != LAYOUT_VERSION:
        raise NotImplementedError(f"index layout {settings['layout']}")
    _check_shapes(settings, arrays, alphabet)
    contexts = alphabet.size
    indexes, log_probs, log_backoffs = [], [_padded(arrays.pop("1/log_probs"), contexts)], []
    for n, (window, width) in enumerate(settings["bounds"], 2):
        rows = capacity(len(arrays[f"{n}/tokens"]))
        log_backoffs.append(_padded(arrays.pop(f"{n - 1}/log_backoffs"), contexts))
        log_probs.append(_padded(arrays.pop(f"{n}/log_probs"), rows))
        tokens = _padded(arrays.pop(f"{n}/tokens"), rows)
        starts = _padded(arrays.pop(f"{n}/starts"), contexts + 1)
        buckets = _padded(arrays.pop(f"{n}/buckets"), rows + 1)
        indexes.append(Index(tokens, starts, buckets, window, width))
        contexts = rows
    return BackoffModel(tuple(indexes), tuple(log_probs), tuple(log_backoffs), alphabet)


def _summarize_backoff(model: BackoffModel) -> Header:
    """Each n-gram has a probability, and below the top order a back-off weight."""
    sizes = [model.alphabet.size, *(int(index.size) for index in model.indexes)]
    return {"order": model.order, "ngrams": sizes, "parameters": 2 * sum(sizes) - sizes[-1]}


def _padded(table: np.ndarray, size: int) -> Any:
    """Padded with its last value, so that offsets stay sorted."""
    return padded(table, size, table[-1] if len(table) else 0)


def _check_shapes(settings: Header, arrays: Arrays, alphabet: Alphabet) -> None:
    """Before any size in the header is trusted with memory."""
    rows = [
        alphabet.size,
        *(len(arrays[f"{n + 2}/tokens"]) for n in range(len(settings["bounds"]))),
    ]
    expected = {"1/log_probs": (rows[0], "float32")}
    for n, (window, width) in enumerate(settings["bounds"], 1):
        if not (window is None or 0 < window <= max(rows[n], 8)) or not 0 < width <= rows[0]:
            raise ValueError("a bound exceeds its table")
        expected[f"{n}/log_backoffs"] = rows[n - 1], "float32"
        expected[f"{n + 1}/log_probs"] = rows[n], "float32"
        for name, size in (
            ("tokens", rows[n]),
            ("starts", rows[n - 1] + 1),
            ("buckets", rows[n] + 1),
        ):
            expected[f"{n + 1}/{name}"] = size, "int32"
    if expected != {name: (*array.shape, array.dtype.name) for name, array in arrays.items()}:
        raise ValueError("the tables differ in size")


# A cache as its settings. It holds no text.

_CACHE_SETTINGS = ("size", "decay", "bigram_weight")


def _encode_cache(model: Cache) -> tuple[Header, Arrays]:
    if np.ndim(model.decay) or np.ndim(model.bigram_weight):
        raise InputError(NOT_ONE_MODEL)
    return {name: np.asarray(getattr(model, name)).item() for name in _CACHE_SETTINGS}, {}


def _decode_cache(settings: Header, arrays: Arrays, alphabet: Alphabet) -> Cache:
    check_size(settings["size"])
    rates: Any = [np.array(float(settings[name]), np.float32) for name in _CACHE_SETTINGS[1:]]
    decay, bigram_weight = rates
    if not (0 < decay <= 1 and 0 <= bigram_weight <= 1):
        raise ValueError("a rate is out of range")
    return Cache(decay, bigram_weight, settings["size"], alphabet)


def _summarize_cache(model: Cache) -> Header:
    return {"parameters": 2, **_encode_cache(model)[0]}


# A class-based model as each token's class, its share of that, and the model of the classes.

_CLASSES_SETTINGS = ("model",)


def _encode_classes(model: ClassModel) -> tuple[Header, Arrays]:
    header, arrays = encode(model.base)
    own = {"classes": np.asarray(model.classes), "log_shares": np.asarray(model.log_shares)}
    return {"model": header}, own | under("model", arrays)


def _decode_classes(settings: Header, arrays: Arrays, alphabet: Alphabet) -> ClassModel:
    model = decode(settings["model"], take("model", arrays))
    classes: Any = arrays["classes"]
    log_shares: Any = arrays["log_shares"]
    sized = classes.shape == log_shares.shape == (alphabet.size,)
    if not sized or (classes.min(), classes.max() + 1) != (0, model.alphabet.size):
        raise ValueError("the classes are not the model's")
    return ClassModel(model, classes, log_shares, alphabet)


def _summarize_classes(model: ClassModel) -> Header:
    inner = summarize(model.base)
    parameters = inner["parameters"] + model.alphabet.size
    return {"classes": model.base.alphabet.size, "parameters": parameters, "model": inner}


# A mixture as its weights, and each of its models under its number.

_MIXTURE_SETTINGS = ("models",)


def _encode_mixture(model: Mixture) -> tuple[Header, Arrays]:
    headers, arrays = [], {"weights": np.asarray(model.weights, np.float32)}
    for n, (header, own) in enumerate(map(encode, model.models)):
        headers.append(header)
        arrays |= under(str(n), own)
    return {"models": headers}, arrays


def _decode_mixture(settings: Header, arrays: Arrays, alphabet: Alphabet) -> Mixture:
    headers, weights = settings["models"], arrays["weights"]
    models = [decode(header, take(str(n), arrays)) for n, header in enumerate(headers)]
    if weights.shape != (len(models),) or {model.alphabet for model in models} != {alphabet}:
        raise ValueError("the models and weights do not match")
    return Mixture(tuple(models), cast(Any, weights))


def _summarize_mixture(model: Mixture) -> Header:
    parts = [summarize(part) for part in model.models]
    return {
        "parameters": len(parts) + sum(part["parameters"] for part in parts),
        "weights": np.asarray(model.weights).tolist(),
        "models": parts,
    }


# A skip-gram model as its distances and the n-gram model that it reads through.

_SKIPGRAM_SETTINGS = ("distances", "model")


def _encode_skipgram(model: SkipGram) -> tuple[Header, Arrays]:
    header, arrays = encode(model.ngrams)
    return {"distances": model.distances, "model": header}, under("model", arrays)


def _decode_skipgram(settings: Header, arrays: Arrays, alphabet: Alphabet) -> SkipGram:
    distances = checked_distances(settings["distances"])
    grams = decode(settings["model"], take("model", arrays))
    expected = len(distances) + 1, doubled(alphabet)
    if not isinstance(grams, BackoffModel) or (grams.order, grams.alphabet) != expected:
        raise ValueError("the n-grams are not those of the distances")
    return SkipGram(grams, distances, alphabet)


def _summarize_skipgram(model: SkipGram) -> Header:
    parameters = summarize(model.ngrams)["parameters"]
    return {"distances": list(model.distances), "parameters": parameters}


# A tempered model as its temperature and the model inside.

_TEMPERED_SETTINGS = ("temperature", "model")


def _encode_tempered(model: Tempered) -> tuple[Header, Arrays]:
    if np.ndim(model.temperature):
        raise InputError(NOT_ONE_MODEL)
    temperature = float(model.temperature)
    check_interval("The temperature", temperature, 0, math.inf, "()")
    header, arrays = encode(model.model)
    return {"temperature": temperature, "model": header}, under("model", arrays)


def _decode_tempered(settings: Header, arrays: Arrays, alphabet: Alphabet) -> Tempered:
    model = decode(settings["model"], take("model", arrays))
    temperature = np.array(float(settings["temperature"]), np.float32)
    check_interval("The temperature", float(temperature), 0, math.inf, "()")
    return Tempered.tree_unflatten(None, (model, temperature))


def _summarize_tempered(model: Tempered) -> Header:
    return {"temperature": float(model.temperature), "base": summarize(model.model)}


_CODECS = {
    "ngram": Codec(_BACKOFF_SETTINGS, _encode_backoff, _decode_backoff, _summarize_backoff),
    "mixture": Codec(_MIXTURE_SETTINGS, _encode_mixture, _decode_mixture, _summarize_mixture),
    "cache": Codec(_CACHE_SETTINGS, _encode_cache, _decode_cache, _summarize_cache),
    "skipgram": Codec(_SKIPGRAM_SETTINGS, _encode_skipgram, _decode_skipgram, _summarize_skipgram),
    "classes": Codec(_CLASSES_SETTINGS, _encode_classes, _decode_classes, _summarize_classes),
    "tempered": Codec(_TEMPERED_SETTINGS, _encode_tempered, _decode_tempered, _summarize_tempered),
}
