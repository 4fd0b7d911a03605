"""One file for any model, with its tokenizer. `docs/model-file.md` describes the format."""

import importlib
from collections.abc import Mapping
from dataclasses import astuple
from types import ModuleType
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from jaxlm.errors import InputError
from jaxlm.model import Model
from jaxlm.storage import container
from jaxlm.storage.atomic import PathLike
from jaxlm.storage.container import Arrays, check_known
from jaxlm.text.streams import Alphabet
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.units import UNITS, strings

# For each kind: its class, and the module here that stores it. Both go by name so that a count
# model opens without importing Flax.
_KINDS = {
    "ngram": ("jaxlm.ngram.model.BackoffModel", "backoff"),
    "mlp": ("jaxlm.neural.feedforward.FeedForward", "feedforward"),
}


def save(path: PathLike, model: Model, tokenizer: Tokenizer, notes: Mapping[str, Any]) -> None:
    kind = _kind(model)
    if min(leaf.ndim for leaf in jax.tree.leaves(model) if leaf.dtype.kind != "i") > 1:
        raise InputError(
            "This is a batch of models; pick one with jax.tree.map(lambda x: x[i], models)."
        )
    settings, arrays = _codec(kind).encode(model)
    header = {
        "model": {"kind": kind, "alphabet": astuple(model.alphabet), **settings},
        "tokenizer": {"unit": tokenizer.unit},
        "notes": dict(notes),
    }
    named = {f"model/{name}": array for name, array in arrays.items()}
    container.write(path, header, named | _encode_tokens(tokenizer._tokens))


def load(path: PathLike) -> tuple[Model, Tokenizer, dict[str, Any]]:
    header, arrays = container.read(path)
    try:
        check_known("part", header, ("version", "model", "tokenizer", "notes"))
        check_known("tokenizer setting", header["tokenizer"], ("unit",))
        unit, settings = header["tokenizer"].get("unit"), header["model"]
        kind, alphabet = settings.pop("kind"), Alphabet(*settings.pop("alphabet"))
        check_known("unit", [unit], UNITS)
        check_known("model kind", [kind], _KINDS)
        check_known("model setting", settings, _codec(kind).SETTINGS)
        tokenizer = Tokenizer._of(unit, _decode_tokens(arrays))
        # Moving the arrays lets the decoder free each one as soon as it is on the device.
        owned = {name.removeprefix("model/"): arrays.pop(name) for name in list(arrays)}
        return _codec(kind).decode(settings, owned, alphabet), tokenizer, header["notes"]
    except NotImplementedError as feature:
        raise container.newer(path, str(feature)) from None
    except (LookupError, TypeError, pa.ArrowInvalid):
        raise container.damaged(path, "its parts do not fit together") from None


def summarize(model: Model) -> dict[str, Any]:
    """A model's kind and shape, as JSON."""
    kind = _kind(model)
    return {"kind": kind, **_codec(kind).summarize(model)}


def _kind(model: Model) -> str:
    name = f"{type(model).__module__}.{type(model).__name__}"
    for kind, (stored, _) in _KINDS.items():
        if name == stored:
            return kind
    raise InputError(f"A model file cannot hold a {name}; save its leaves with orbax instead.")


def _codec(kind: str) -> ModuleType:
    return importlib.import_module(f"jaxlm.storage.{_KINDS[kind][1]}")


def _encode_tokens(tokens: pa.Array) -> Arrays:
    _, offsets, data = tokens.buffers()
    ends = np.frombuffer(offsets, np.int64, len(tokens) + 1)
    return {"tokenizer/offsets": ends, "tokenizer/text": np.frombuffer(data, np.uint8, ends[-1])}


def _decode_tokens(arrays: Arrays) -> pa.Array:
    tokens = strings(arrays.pop("tokenizer/text"), arrays.pop("tokenizer/offsets"))
    tokens.validate(full=True)
    return tokens
