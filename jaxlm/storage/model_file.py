"""Save and load a model with its tokenizer, as a model file or as an ARPA file.

`docs/formats.md` describes the model file, and `docs/arpa.md` the ARPA file.
"""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxlm.errors import InputError
from jaxlm.io import container, formats
from jaxlm.io.container import ArrayReader, check_known, under, within
from jaxlm.io.documents import check_encoding
from jaxlm.io.outputs import KENLM_SUFFIXES, PathLike, is_arpa_name
from jaxlm.io.sources import Source, open_source, preview
from jaxlm.model import Model, check_host_call
from jaxlm.ngram import sharding, stored_tables
from jaxlm.ngram.packed import PackedModel
from jaxlm.runtime import devices, meshes
from jaxlm.storage import arpa_reader, arpa_writer, codecs
from jaxlm.storage.arpa_tokens import COMMENT_LINE, TokenOptions
from jaxlm.storage.custom import Supplied, UnsuitedError
from jaxlm.streams import Alphabet
from jaxlm.text.serialization import (
    decode_tokenizer,
    encode_tokenizer,
    is_same,
    summarize_tokenizer,
)
from jaxlm.text.tokenizer import Tokenizer

_REMEDY = "Give a model file made by `jaxlm train`, or an ARPA file."
_FOREIGN_FORMATS = {
    formats.KENLM_SIGNATURE: "a KenLM binary file, which only KenLM reads. Give the ARPA file that "
    "build_binary made it from, or train on the same text with `jaxlm train ngram`",
    b"blmt": "an IRSTLM binary file. Make an ARPA file of it with `compile-lm --text=yes`",
    b"iARPA": "in IRSTLM's iARPA format. Make an ARPA file of it with `compile-lm --text=yes`",
    b"qARPA": "in IRSTLM's quantised format. Give the ARPA file that it was made from",
    b"SRILM_BINARY": "an SRILM binary file. Make an ARPA file of it with `ngram -write-lm`",
}


def save(path: PathLike, model: Model, tokenizer: Tokenizer, notes: Mapping[str, Any]) -> None:
    """Write an ARPA file if the name of `path` asks for one, and otherwise a model file."""
    check_host_call("save", "return the model and save it afterwards", model)
    if is_arpa_name(path):
        if isinstance(model, PackedModel) and model.log_totals:  # Its tables lack the division.
            model = model.unpack()
        arpa_writer.write(path, model, tokenizer)
        return
    settings, arrays = codecs.encode(model)
    tokenizer_settings, tokenizer_arrays = encode_tokenizer(tokenizer)
    header = {"model": settings, "tokenizer": tokenizer_settings, "notes": dict(notes)}
    contents = under("model", arrays) | under("tokenizer", tokenizer_arrays)
    container.write(path, header, contents)
    if Path(path).suffix.lower() in KENLM_SUFFIXES:
        warnings.warn(
            f"{path} is a jaxlm model file, which KenLM cannot read; for KenLM, name it .arpa.",
            stacklevel=3,
        )


def load(
    path: PathLike,
    options: TokenOptions,
    encoding: str | None,
    *,
    mesh: Mesh | None = None,
    custom: Any = (),
) -> tuple[Model, Tokenizer, dict[str, Any] | None]:
    """Return a model, its tokenizer, and its notes, which are `None` for an ARPA file.

    The file's content decides its format. The model stays on the host, unless a `mesh` is given
    and the n-gram tables are too large for one of its devices; they are then sharded over it.
    """
    check_encoding(encoding)
    mesh, supplied = meshes.flat(mesh), Supplied(custom)
    if os.path.isdir(path) or path == "-":
        raise InputError(f"{path} is a folder or standard input. {_REMEDY}")
    with open_source(os.fspath(path)) as source:
        if not formats.MODEL.matches(source.head, source.name):
            return *_load_arpa(source, options, encoding, mesh), None
    if source.path is None:
        raise InputError(f"{path} is compressed or a pipe; give the model file as it was saved.")
    model, tokenizer, notes = _load_model_file(path, mesh, supplied)
    stored = summarize_tokenizer(tokenizer)
    asked = {"unit": options.unit or tokenizer.unit, **options.normalizer.settings}
    if asked.items() - stored.items() or not is_same(options.tokenizer or tokenizer, tokenizer):
        raise InputError(
            f"{path} holds its own tokenizer, of {tokenizer.unit}s; say what the tokens are only "
            "for an ARPA file."
        )
    return model, tokenizer, notes


def describes_tokens(path: str) -> bool:
    """Return whether a file says what its tokens are. A pipe is not opened, and counts as no."""
    if not os.path.isfile(path):
        return False
    with open_source(path) as source:
        text = preview(source.head, None).encode()
    return formats.MODEL.matches(source.head, path) or bool(COMMENT_LINE.search(text))


def _load_model_file(
    path: PathLike, mesh: Mesh | None, supplied: Supplied
) -> tuple[Model, Tokenizer, dict[str, Any]]:
    work = f"loading {path}"
    if mesh is not None and not sharding.outgrows(os.path.getsize(path), mesh, work):
        mesh = None
    header, arrays = container.read(path)
    if mesh is not None:
        names = [name for name in within("model", arrays) if not stored_tables.is_table(name)]
        remedy = "Only n-grams are sharded over `mesh`; free some memory, or use a smaller model."
        replicated = sum(arrays[f"model/{name}"].nbytes for name in names)
        devices.require_memory(replicated * 5 // 4, work, remedy)
    stored = ArrayReader(arrays)
    del arrays  # Each n-gram table can now be freed as soon as it has been padded.
    try:
        with container.decoding(path):
            check_known("part", header, ("version", "model", "tokenizer", "notes"))
            alphabet, notes = Alphabet(*header["model"]["alphabet"]), dict(header["notes"])
            vocabulary = stored.part("tokenizer").read_all()
            tokenizer = decode_tokenizer(header["tokenizer"], vocabulary, alphabet)
            model = codecs.decode(header["model"], stored.part("model"), supplied)
    except UnsuitedError as error:
        raise InputError(f"{path} {error}") from error.__cause__
    return model if mesh is None else sharding.shard(model, mesh), tokenizer, notes


def _load_arpa(
    source: Source, options: TokenOptions, encoding: str | None, mesh: Mesh | None
) -> tuple[Model, Tokenizer]:
    name, head = source.name, source.head
    if formats.COUNTS.matches(head, name):
        raise InputError(f"{name} holds counts; make a model of them with `jaxlm train ngram`.")
    for signature, description in _FOREIGN_FORMATS.items():
        if head.startswith(signature):
            raise InputError(f"{name} is {description}.")
    if not head:
        raise InputError(f"{name} is empty. {_REMEDY}")
    has_data_line = re.search(r"^[ \t]*\\data\\[ \t]*$", preview(head, encoding), re.MULTILINE)
    if not has_data_line and ".arpa" not in name.lower():
        raise InputError(f"{name} is not a jaxlm model or an ARPA file, or is damaged. {_REMEDY}")

    model, tokenizer = arpa_reader.read(source, options, encoding)
    size = sum(table.nbytes for table in jax.tree.leaves(model))
    if mesh is not None and not sharding.fits_one_device(size, mesh):
        model = sharding.shard(model, mesh)
    return model, tokenizer
