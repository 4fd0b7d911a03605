"""One file for any model, with its tokenizer. `docs/model-file.md` describes the format."""

import os
from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh

from jaxlm import devices, meshes
from jaxlm.model import Model
from jaxlm.ngram import sharding
from jaxlm.storage import backoff, container, kinds, tokenizers
from jaxlm.storage.atomic import PathLike
from jaxlm.storage.container import Arrays, Header, check_known
from jaxlm.storage.kinds import take, under
from jaxlm.text.streams import Alphabet
from jaxlm.text.tokenizer import Tokenizer


def save(path: PathLike, model: Model, tokenizer: Tokenizer, notes: Mapping[str, Any]) -> None:
    settings, arrays = kinds.encode(model)
    tokenizer_settings, tokenizer_arrays = tokenizers.encode(tokenizer)
    header = {"model": settings, "tokenizer": tokenizer_settings, "notes": dict(notes)}
    container.write(path, header, under("model", arrays) | under("tokenizer", tokenizer_arrays))


def load(path: PathLike, *, mesh: Mesh | None = None) -> tuple[Model, Tokenizer, dict[str, Any]]:
    """Onto the host; or if it is too large for one device of the mesh, sharded over that."""
    mesh, work = meshes.flat(mesh), f"loading {path}"
    split = mesh is not None and sharding.outgrows(os.path.getsize(path), mesh, work)
    header, arrays, tokenizer = _open(path)
    if split:
        rest = sum(arrays[name].nbytes for name in arrays if not name.endswith(backoff.TABLES))
        remedy = "Only n-grams are split over --devices; free some memory, or use a smaller model."
        devices.require_memory(rest * 5 // 4, work, remedy)
    with container.decoding(path):
        model, notes = kinds.decode(header["model"], take("model", arrays)), dict(header["notes"])
    if split and mesh is not None:
        return sharding.shard(model, mesh), tokenizer, notes
    return model, tokenizer, notes


def load_tokenizer(path: PathLike) -> Tokenizer:
    return _open(path)[2]


def _open(path: PathLike) -> tuple[Header, Arrays, Tokenizer]:
    header, arrays = container.read(path)
    with container.decoding(path):
        check_known("part", header, ("version", "model", "tokenizer", "notes"))
        alphabet = Alphabet(*header["model"]["alphabet"])
        tokenizer = tokenizers.decode(header["tokenizer"], take("tokenizer", arrays), alphabet)
    return header, arrays, tokenizer
