"""A back-off model as named arrays. The index is stored; the padding is not."""

from typing import Any

import numpy as np

from jaxlm.ngram.index import LAYOUT_VERSION, Index, capacity
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.sharding import gathered
from jaxlm.storage.container import Arrays, Header
from jaxlm.text.streams import Alphabet
from jaxlm.transfers import padded, tree_to_host

# Earlier files may have `lopsided`, which the sampler now finds out from the weights.
SETTINGS = ("layout", "bounds", "lopsided")
TABLES = ("/log_probs", "/log_backoffs", "/tokens", "/starts", "/buckets")


def encode(model: BackoffModel) -> tuple[Header, Arrays]:
    model = tree_to_host(gathered(model))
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


def summarize(model: BackoffModel) -> Header:
    """Each n-gram has a probability, and below the top order a back-off weight."""
    sizes = [model.alphabet.size, *(int(index.size) for index in model._indexes)]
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
