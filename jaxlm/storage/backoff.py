"""A back-off model as named arrays. The index is stored; the padding is not."""

from typing import Any

import jax
import numpy as np

from jaxlm.ngram.index import LAYOUT_VERSION, Index, capacity
from jaxlm.ngram.model import BackoffModel
from jaxlm.storage.container import Arrays, Header
from jaxlm.text.streams import Alphabet
from jaxlm.transfers import to_host

SETTINGS = ("layout", "bounds")


def encode(model: BackoffModel) -> tuple[Header, Arrays]:
    model = jax.tree.map(to_host, model)
    rows = [model.alphabet.size, *(int(index.starts[-1]) for index in model._indexes)]
    arrays: dict[str, Any] = {"1/log_probs": model._log_probs[0]}
    for n, index in enumerate(model._indexes, 1):
        arrays[f"{n}/log_backoffs"] = model._log_backoffs[n - 1][: rows[n - 1]]
        arrays[f"{n + 1}/log_probs"] = model._log_probs[n][: rows[n]]
        arrays[f"{n + 1}/tokens"] = index.tokens[: rows[n]]
        arrays[f"{n + 1}/starts"] = index.starts[: rows[n - 1] + 1]
        arrays[f"{n + 1}/buckets"] = index.buckets[: rows[n] + 1]
    bounds = [[index.window, index.width] for index in model._indexes]
    return {"layout": LAYOUT_VERSION, "bounds": bounds}, arrays


def decode(settings: Header, arrays: Arrays, alphabet: Alphabet) -> BackoffModel:
    if settings["layout"] != LAYOUT_VERSION:
        raise NotImplementedError(f"index layout {settings['layout']}")
    contexts = alphabet.size
    indexes, log_probs, log_backoffs = [], [_place(arrays.pop("1/log_probs"), contexts)], []
    for n, (window, width) in enumerate(settings["bounds"], 2):
        rows = capacity(len(arrays[f"{n}/tokens"]))
        log_backoffs.append(_place(arrays.pop(f"{n - 1}/log_backoffs"), contexts))
        log_probs.append(_place(arrays.pop(f"{n}/log_probs"), rows))
        tokens = _place(arrays.pop(f"{n}/tokens"), rows)
        starts = _place(arrays.pop(f"{n}/starts"), contexts + 1)
        buckets = _place(arrays.pop(f"{n}/buckets"), rows + 1)
        indexes.append(Index(tokens, starts, buckets, window, width))
        contexts = rows
    return BackoffModel(tuple(indexes), tuple(log_probs), tuple(log_backoffs), alphabet)


def summarize(model: BackoffModel) -> Header:
    """Each n-gram has a probability, and below the top order a back-off weight."""
    sizes = model.sizes.tolist()
    return {"order": model.order, "ngrams": sizes, "parameters": 2 * sum(sizes) - sizes[-1]}


def _place(table: np.ndarray, size: int) -> jax.Array:
    """Put a table on the device, padded with its last value so that offsets stay sorted.

    JAX adopts a CPU buffer that is aligned to 64 bytes. NumPy, unlike XLA, asks for huge pages,
    which make random look-ups faster.
    """
    spare = np.empty(size * table.itemsize + 64, np.uint8)
    padded = spare[-spare.ctypes.data % 64 :][: size * table.itemsize].view(table.dtype)
    padded[: len(table)] = table
    padded[len(table) :] = table[-1] if len(table) else 0
    return jax.device_put(padded, may_alias=True)
