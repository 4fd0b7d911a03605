"""Eight bytes that tell models apart. Compressed files record them, so they can never change."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import xxhash

from jaxlm.errors import InputError
from jaxlm.model import Model
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.trie import sorted_tables
from jaxlm.storage import kinds

_NGRAM_ARRAY = re.compile(r"(.*/)?\d+/(log_probs|log_backoffs|tokens|starts|buckets)")


def fingerprint(model: Model) -> bytes:
    """A hash of what a model file holds of the model, with n-grams in an order of their own."""
    try:
        settings, named = kinds.encode(model)
        arrays = [named[name] for name in sorted(named) if not _NGRAM_ARRAY.fullmatch(name)]
    except InputError:  # a user's own kind of model
        settings, arrays = {}, [x for x in _parts(model) if not isinstance(x, BackoffModel)]
    digest = xxhash.xxh3_64(json.dumps(_without_indexes(settings), sort_keys=True).encode())
    for array in _columns(model, arrays):
        array = np.asarray(array)
        digest.update(array.size.to_bytes(8, "little"))
        digest.update(array.astype(array.dtype.newbyteorder("<")).tobytes())
    return digest.digest()


def _parts(model: Model) -> list[Any]:
    return jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, BackoffModel))


def _without_indexes(settings: Any) -> Any:
    if isinstance(settings, list | tuple):
        return [*map(_without_indexes, settings)]
    if not isinstance(settings, dict):
        return settings
    kept = ("kind", "alphabet") if settings.get("kind") == "ngram" else settings
    return {name: _without_indexes(settings[name]) for name in kept}


def _columns(model: Model, arrays: list[Any]) -> Iterator[Any]:
    """The arrays, then the columns of each n-gram model's tables."""
    yield from arrays
    for part in _parts(model):
        if isinstance(part, BackoffModel):
            yield from itertools.chain(*sorted_tables(part))
