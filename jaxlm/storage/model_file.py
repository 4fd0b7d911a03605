"""Save and load a model with its tokenizer, as a model file or an ARPA file."""

import os
import re
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from jaxlm.errors import InputError
from jaxlm.io import container
from jaxlm.io.container import Arrays, Header, check_known, take, under
from jaxlm.io.encodings import check_encoding, preview
from jaxlm.io.formats import KENLM_SIGNATURE, holds_counts, is_model_file
from jaxlm.io.outputs import PathLike, is_arpa_name, warn_if_kenlm_name
from jaxlm.io.sources import Source, open_source
from jaxlm.model import Model
from jaxlm.ngram import sharding
from jaxlm.runtime import devices, meshes
from jaxlm.storage import codecs
from jaxlm.storage.arpa import reader, writer
from jaxlm.storage.arpa.tokens import Tokens
from jaxlm.streams import Alphabet
from jaxlm.text.serialization import (
    decode_tokenizer,
    encode_tokenizer,
    is_same,
    summarize_tokenizer,
)
from jaxlm.text.tokenizer import Tokenizer

# One file for any model, with its tokenizer. `docs/model-file.md` describes the format.


def save_model_file(
    path: PathLike, model: Model, tokenizer: Tokenizer, notes: Mapping[str, Any]
) -> None:
    settings, arrays = codecs.encode(model)
    tokenizer_settings, tokenizer_arrays = encode_tokenizer(tokenizer)
    header = {"model": settings, "tokenizer": tokenizer_settings, "notes": dict(notes)}
    container.write(path, header, under("model", arrays) | under("tokenizer", tokenizer_arrays))


def load_model_file(
    path: PathLike, *, mesh: Mesh | None = None
) -> tuple[Model, Tokenizer, dict[str, Any]]:
    """Onto the host; or if it is too large for one device of the mesh, sharded over that."""
    mesh, work = meshes.flat(mesh), f"loading {path}"
    split = mesh is not None and sharding.outgrows(os.path.getsize(path), mesh, work)
    header, arrays, tokenizer = _open(path)
    if split:
        rest = sum(arrays[name].nbytes for name in arrays if not name.endswith(codecs.TABLES))
        remedy = "Only n-grams are split over --devices; free some memory, or use a smaller model."
        devices.require_memory(rest * 5 // 4, work, remedy)
    with container.decoding(path):
        model, notes = codecs.decode(header["model"], take("model", arrays)), dict(header["notes"])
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
        tokenizer = decode_tokenizer(header["tokenizer"], take("tokenizer", arrays), alphabet)
    return header, arrays, tokenizer


# Open a model by what its file holds, and save it by the file's name.

_REMEDY = "Give a model file made by `jaxlm train`, or an ARPA file."
_BINARIES = {
    KENLM_SIGNATURE: "a KenLM binary file, which only KenLM reads. Give the ARPA file that "
    "build_binary made it from, or train on the same text with `jaxlm train ngram`",
    b"blmt": "an IRSTLM binary file. Make an ARPA file of it with `compile-lm --text=yes`",
    b"iARPA": "in IRSTLM's iARPA format. Make an ARPA file of it with `compile-lm --text=yes`",
    b"qARPA": "in IRSTLM's quantised format. Give the ARPA file that it was made from",
    b"SRILM_BINARY": "an SRILM binary file. Make an ARPA file of it with `ngram -write-lm`",
}


def load(
    path: PathLike, tokens: Tokens, encoding: str | None, *, mesh: Mesh | None = None
) -> tuple[Model, Tokenizer, dict[str, Any] | None]:
    """Return a model, its tokenizer, and its notes, which are `None` for an ARPA file.

    The model is on the host, unless its n-grams outgrow one device of a given mesh.
    """
    check_encoding(encoding)
    mesh = meshes.flat(mesh)
    if os.path.isdir(path) or path == "-":
        raise InputError(f"{path} is a folder or standard input. {_REMEDY}")
    with open_source(os.fspath(path)) as source:
        if not is_model_file(source.head):
            _check_arpa(source.name, source.head, encoding)
            return (*_read_arpa(source, tokens, encoding, mesh), None)
        if source.path is None:
            raise InputError(
                f"{path} is compressed or a pipe; give the model file as it was saved."
            )
    model, tokenizer, notes = load_model_file(path, mesh=mesh)
    stored = summarize_tokenizer(tokenizer)
    asked = {"unit": tokens.unit or tokenizer.unit, **tokens.normalizer.settings}
    if asked.items() - stored.items() or not is_same(tokens.tokenizer or tokenizer, tokenizer):
        raise InputError(
            f"{path} holds its own tokenizer, of {tokenizer.unit}s; say what the tokens are only "
            "for an ARPA file."
        )
    return model, tokenizer, notes


def save(path: PathLike, model: Model, tokenizer: Tokenizer, notes: Mapping[str, Any]) -> None:
    if is_arpa_name(path):
        writer.write(path, model, tokenizer)
    else:
        save_model_file(path, model, tokenizer, notes)
        warn_if_kenlm_name(path)


def _read_arpa(
    source: Source, tokens: Tokens, encoding: str | None, mesh: Mesh | None
) -> tuple[Model, Tokenizer]:
    model, tokenizer = reader.read(source, tokens, encoding)
    size = sum(table.nbytes for table in jax.tree.leaves(model))
    if mesh is not None and not sharding.fits_one_device(size, mesh):
        model = sharding.shard(model, mesh)
    return model, tokenizer


def _check_arpa(name: str, head: bytes, encoding: str | None) -> None:
    if holds_counts(head):
        raise InputError(f"{name} holds counts; make a model of them with `jaxlm train ngram`.")
    for signature, what in _BINARIES.items():
        if head.startswith(signature):
            raise InputError(f"{name} is {what}.")
    if not head:
        raise InputError(f"{name} is empty. {_REMEDY}")
    marked = re.search(r"^[ \t]*\\data\\[ \t]*$", preview(head, encoding), re.MULTILINE)
    if not marked and ".arpa" not in name.lower():
        raise InputError(f"{name} is not a jaxlm model or an ARPA file, or is damaged. {_REMEDY}")
