"""One file for any model, with its tokenizer. `docs/model-file.md` describes the format."""

import contextlib
import importlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from types import ModuleType
from typing import Any

import jax

from jaxlm import devices
from jaxlm.errors import InputError
from jaxlm.model import Model
from jaxlm.storage import container, tokenizers
from jaxlm.storage.atomic import PathLike
from jaxlm.storage.container import Arrays, Header, check_known
from jaxlm.text.streams import Alphabet
from jaxlm.text.tokenizer import Tokenizer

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
    tokenizer_settings, tokenizer_arrays = tokenizers.encode(tokenizer)
    header = {
        "model": {"kind": kind, "alphabet": astuple(model.alphabet), **settings},
        "tokenizer": tokenizer_settings,
        "notes": dict(notes),
    }
    container.write(path, header, _under("model", arrays) | _under("tokenizer", tokenizer_arrays))


def load(path: PathLike) -> tuple[Model, Tokenizer, dict[str, Any]]:
    size = os.path.getsize(path) * 5 // 4
    devices.require_memory(size, f"loading {path}", "Free some memory, or prune the model.")
    with _opened(path) as (header, arrays, tokenizer):
        settings = header["model"]
        kind, alphabet = settings.pop("kind"), Alphabet(*settings.pop("alphabet"))
        check_known("model kind", [kind], _KINDS)
        check_known("model setting", settings, _codec(kind).SETTINGS)
        model = _codec(kind).decode(settings, _take("model", arrays), alphabet)
        return model, tokenizer, dict(header["notes"])


def load_tokenizer(path: PathLike) -> Tokenizer:
    with _opened(path) as (_, _, tokenizer):
        return tokenizer


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[tuple[Header, Arrays, Tokenizer]]:
    header, arrays = container.read(path)
    try:
        check_known("part", header, ("version", "model", "tokenizer", "notes"))
        alphabet = Alphabet(*header["model"]["alphabet"])
        yield (
            header,
            arrays,
            tokenizers.decode(header["tokenizer"], _take("tokenizer", arrays), alphabet),
        )
    except NotImplementedError as feature:
        raise container.newer(path, str(feature)) from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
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


def _under(part: str, arrays: Arrays) -> Arrays:
    return {f"{part}/{name}": array for name, array in arrays.items()}


def _take(part: str, arrays: Arrays) -> Arrays:
    """Moving the arrays lets a decoder free each one as soon as it is on the device."""
    names = [name for name in arrays if name.startswith(f"{part}/")]
    return {name.removeprefix(f"{part}/"): arrays.pop(name) for name in names}
