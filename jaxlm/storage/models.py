"""Open a model by what its file holds, and save it by the file's name."""

import os
import re
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from jaxlm import meshes
from jaxlm.errors import InputError
from jaxlm.model import Model
from jaxlm.ngram import sharding
from jaxlm.storage import model_file, tokenizers
from jaxlm.storage.arpa import reading, writing
from jaxlm.storage.arpa.vocabulary import Tokens
from jaxlm.storage.atomic import PathLike
from jaxlm.storage.names import is_arpa_name, warn_if_kenlm_name
from jaxlm.text.decoding import check_encoding, preview
from jaxlm.text.formats import KENLM_SIGNATURE
from jaxlm.text.signatures import holds_counts, is_model_file
from jaxlm.text.sources import Source, open_source
from jaxlm.text.tokenizer import Tokenizer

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
    model, tokenizer, notes = model_file.load(path, mesh=mesh)
    stored = tokenizers.summarize(tokenizer)
    asked = {"unit": tokens.unit or tokenizer.unit, **tokens.normalizer.settings}
    if asked.items() - stored.items() or not is_same(tokens.tokenizer or tokenizer, tokenizer):
        raise InputError(
            f"{path} holds its own tokenizer, of {tokenizer.unit}s; say what the tokens are only "
            "for an ARPA file."
        )
    return model, tokenizer, notes


def save(path: PathLike, model: Model, tokenizer: Tokenizer, notes: Mapping[str, Any]) -> None:
    if is_arpa_name(path):
        writing.write(path, model, tokenizer)
    else:
        model_file.save(path, model, tokenizer, notes)
        warn_if_kenlm_name(path)


def _read_arpa(
    source: Source, tokens: Tokens, encoding: str | None, mesh: Mesh | None
) -> tuple[Model, Tokenizer]:
    model, tokenizer = reading.read(source, tokens, encoding)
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


def is_same(one: Tokenizer, other: Tokenizer) -> bool:
    alike = (one.alphabet, tokenizers.summarize(one)) == (
        other.alphabet,
        tokenizers.summarize(other),
    )
    return one is other or (alike and one._tokens == other._tokens)
