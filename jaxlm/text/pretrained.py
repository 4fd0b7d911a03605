"""Find a subword tokenizer, on disk or on the Hugging Face Hub, and choose its special ids."""

import codecs
import contextlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from jaxlm.errors import InputError
from jaxlm.text.engines import ENGINES, library
from jaxlm.text.normalization import Normalizer
from jaxlm.text.sources import open_source
from jaxlm.text.streams import Alphabet
from jaxlm.text.subwords import SubwordTokenizer
from jaxlm.text.tokenizer import Tokenizer

_FILES = "tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"
_SETTINGS = "tokenizer_config.json"
_REMEDY = "Give a Hugging Face name, a tokenizer.json, or a SentencePiece model."


def load_tokenizer(
    source: str | os.PathLike[str],
    *,
    boundary: int | None = None,
    lowercase: bool = False,
    normalize: str | None = None,
) -> Tokenizer:
    """From a `tokenizer.json`, a SentencePiece model, a folder with one, or a Hugging Face name.

    Its numbering is kept. The boundary is by default its end-of-text id, or else a new last id.
    """
    name, normalizer = os.fspath(source), Normalizer(lowercase, normalize)
    path, settings = _locate(name)
    with open_source(str(path)) as opened:
        file = opened.whole().removeprefix(codecs.BOM_UTF8)
    if not file:
        raise InputError(f"{name} is empty. {_REMEDY}")
    kind = "huggingface" if re.match(rb'\s*\{\s*"', file) else "sentencepiece"
    try:
        return from_file(
            kind, file, normalizer, _end_name(settings) if boundary is None else boundary
        )
    except InputError:
        raise
    except Exception as error:  # `tokenizers` raises the bare class
        cause = " ".join(str(error).split())
        raise InputError(f"{name} is not a tokenizer ({cause:.120}). {_REMEDY}") from None


def from_file(kind: str, file: bytes, normalizer: Normalizer, end: int | str | None) -> Tokenizer:
    """`end` is the boundary's id, or a name that it may have."""
    engine = ENGINES[kind](file)
    names, boundary, unknown = engine.vocabulary()
    if isinstance(end, str):
        boundary = names.index(end) if end in names else boundary
    elif end is not None:
        boundary = end
    if boundary is None:
        names, boundary = [*names, "</s>"], len(names)
    distinct: dict[str, None] = {}
    for n, name in enumerate(names):
        distinct[name if name and name not in distinct else f"<id:{n}>"] = None
    alphabet = Alphabet(len(names), boundary, None if unknown == boundary else unknown)
    tokens = pa.array(list(distinct), pa.large_string())
    return SubwordTokenizer(kind, file, tokens, alphabet, normalizer, engine)


def _locate(name: str) -> tuple[Path, Path | None]:
    """The tokenizer's file, and that of its settings."""
    path = Path(name)
    if os.path.exists(name) and not path.is_dir():
        return path, path.with_name(_SETTINGS) if path.name in _FILES else None
    find: Callable[[str], Path | None]
    if os.path.isdir(name):
        find = lambda file: path / file if (path / file).exists() else None  # noqa: E731
    elif re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and path.suffix not in (".json", ".model"):
        find = lambda file: _download(name, file)  # noqa: E731
    else:
        raise InputError(f"There is no file {name}. {_REMEDY}")
    if found := next(filter(None, map(find, _FILES)), None):
        return found, find(_SETTINGS)
    raise InputError(
        f"Found no tokenizer in {name}. Check the name, the network, and for a gated model "
        f"HF_TOKEN. {_REMEDY}"
    )


def _download(repository: str, file: str) -> Path | None:
    hub = library("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(repository, file))
    except Exception:  # its classes differ from version to version, and none is worth telling apart
        return None


def _end_name(settings: Path | None) -> str | None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        found = json.loads(settings.read_bytes()) if settings else {}
        end = found.get("eos_token") or found.get("sep_token")
        return end if isinstance(end, str | None) else end.get("content")
    return None
