"""Load and save tokenizers, as files of their own or as a part of a model file or a count file."""

import codecs
import contextlib
import json
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.errors import InputError
from jaxlm.io import container, formats
from jaxlm.io.container import Arrays, Header, check_known
from jaxlm.io.outputs import PathLike, replacing
from jaxlm.io.sources import is_regular, open_source, stored_head
from jaxlm.streams import Alphabet
from jaxlm.text.subwords import ENGINES, SubwordTokenizer, library, without_paths
from jaxlm.text.tokenizer import IdTokenizer, Tokenizer, for_documents
from jaxlm.text.words import FORMS, UNITS, Normalizer, strings

_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
)
_REMEDY = (
    "Give a Hugging Face name, a tokenizer.json, a SentencePiece model or a CTC vocab.json, or a "
    "model or tokenizer as jaxlm saved it."
)
# The file of a tokenizer of words, characters, bytes, ids or whole documents.
_OWN_FILE = container.Envelope("jaxlm-tokenizer", version=1, kind=formats.TOKENIZER)

# jaxlm's own settings go where each library ignores them. In JSON, that is a key of the model. In
# a SentencePiece model it is a last field, whose number is among those reserved for extensions.
_MODEL_KEY = re.compile(rb'"model"\s*:\s*\{')
_FIELD_TAG = b"\xc2\xbb\x01"  # This is protobuf's tag for a string in field 3000.
_EMBEDDED = {
    "huggingface": re.compile(rb'"jaxlm"\s*:\s*(\{[^{}]*\})\s*,'),
    "sentencepiece": re.compile(_FIELD_TAG + rb"..?jaxlm(\{[^{}]*\})\Z", re.DOTALL),
}

# A finder returns the path of one of a tokenizer's files, or None if there is no such file.
_Finder = Callable[[str], Path | None]

_CTC_CLASSES = "Wav2Vec2CTCTokenizer", "Wav2Vec2Tokenizer"
_CTC_SPECIAL = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}


def load_tokenizer(
    source: PathLike,
    *,
    boundary: int | None = None,
    lowercase: bool = False,
    normalize: str | None = None,
    documents: bool = False,
) -> Tokenizer:
    """Load a saved or pretrained tokenizer, or the tokenizer of a model file or a count file.

    The tokenizer keeps its own ids. Subwords need the `subwords` extra. This function runs on the
    host, and does not import JAX.

    Args:
        source: A `tokenizer.json`, a SentencePiece model, a CTC speech model's `vocab.json`, a
            folder with one of these, a Hugging Face name to download, a model file, a count file
            or a file from `save_tokenizer`. Only a subword file takes the next three arguments.
        boundary: The id that ends a sentence. The default is the id that `save_tokenizer`
            recorded, or else the tokenizer's end-of-text id, or else a new last id.
        lowercase: Whether to put text in lower case before it is split.
        normalize: A Unicode normal form for the text: "NFC", "NFD", "NFKC" or "NFKD".
        documents: Whether to encode each file, record or string whole, with its line breaks, as a
            large language model reads it. This needs subwords. A file that records the setting
            keeps it.

    Returns:
        The tokenizer.

    Examples:
        >>> tokenizer, stream = jaxlm.tokenize("to be or not to be")
        >>> model = ngram.estimate(ngram.count(stream, tokenizer.alphabet, 1), ngram.MLE())
        >>> jaxlm.TextModel(model, tokenizer).save("hamlet.jaxlm")
        >>> jaxlm.load_tokenizer("hamlet.jaxlm")
        <Tokenizer of 6 words>
    """
    name, asked = os.fspath(source), Normalizer(lowercase, normalize).settings
    if envelope := _envelope_of(name):
        if asked or boundary is not None:
            raise InputError(
                f"`{next(iter(asked), 'boundary')}` does not go with another model's tokenizer; "
                "leave it out."
            )
        stored = _stored_tokenizer(name, envelope)
        return for_documents(stored) if documents else stored
    path, find = _locate(name)
    with open_source(str(path)) as opened:
        file = opened.whole().removeprefix(codecs.BOM_UTF8)
    if not file:
        raise InputError(f"{name} is empty. {_REMEDY}")
    engine_name = "huggingface" if re.match(rb'\s*\{\s*"', file) else "sentencepiece"
    try:
        config = _read_config(find("tokenizer_config.json"))
        if engine_name == "huggingface" and not _MODEL_KEY.search(file):
            file = _from_ctc_vocabulary(json.loads(file), config, find)
        saved = {}
        if found := _EMBEDDED[engine_name].search(file):
            file, saved = file[: found.start()] + file[found.end() :], json.loads(found[1])
        end = saved.pop("boundary", config.get("eos_token") or config.get("sep_token"))
        for setting, value in asked.items():
            if saved.setdefault(setting, value) != value:
                raise InputError(
                    f"{name} was saved with {setting}={saved[setting]}, not {value}; leave that "
                    "option out."
                )
        end = end if boundary is None else boundary
        normalizer = Normalizer(**saved, documents=documents)
        return SubwordTokenizer.from_file(engine_name, file, normalizer, end)
    except InputError:
        raise
    except Exception as error:  # `tokenizers` raises a bare Exception.
        cause = " ".join(str(error).split())
        raise InputError(f"{name} is not a tokenizer ({cause:.120}). {_REMEDY}") from None


def save_tokenizer(tokenizer: Tokenizer, path: PathLike) -> None:
    """Save a tokenizer alone, for `load_tokenizer`. This function runs on the host.

    Subwords are saved as a SentencePiece model or a `tokenizer.json`, which also records the
    boundary, lower-casing and normal form where other programs ignore them. Words, characters,
    bytes and ids are saved in a format of jaxlm's own. So is a tokenizer of whole `documents`,
    because a program that ignored that setting would read the text by lines.

    Args:
        tokenizer: Any tokenizer.
        path: The file to write. If it exists, it must be empty or hold a tokenizer.

    Examples:
        >>> jaxlm.save_tokenizer(jaxlm.tokenize("to be or not to be")[0], "hamlet.tokenizer")
        >>> jaxlm.load_tokenizer("hamlet.tokenizer")
        <Tokenizer of 6 words>
    """
    if not isinstance(tokenizer, Tokenizer):
        raise InputError(
            f"`tokenizer` is a {type(tokenizer).__name__}; give a Tokenizer, such as the "
            "`.tokenizer` of a TextModel."
        )
    if isinstance(tokenizer, SubwordTokenizer) and not tokenizer.documents:
        with replacing(path, formats.TOKENIZER) as scratch:
            scratch.write_bytes(_to_file(tokenizer))
    else:
        settings, arrays = encode_tokenizer(tokenizer)
        header = {"alphabet": astuple(tokenizer.alphabet), "tokenizer": settings}
        container.write(path, header, container.under("tokenizer", arrays), _OWN_FILE)


def summarize_tokenizer(tokenizer: Tokenizer) -> Header:
    engine = {"engine": tokenizer.engine_name} if isinstance(tokenizer, SubwordTokenizer) else {}
    return {"unit": tokenizer.unit, **engine, **tokenizer.normalizer.settings}


def encode_tokenizer(tokenizer: Tokenizer) -> tuple[Header, Arrays]:
    arrays: Arrays = {}
    if not isinstance(tokenizer, IdTokenizer):
        _, offsets, data = tokenizer.token_strings.buffers()
        arrays["offsets"] = np.frombuffer(offsets, np.int64, len(tokenizer.token_strings) + 1)
        arrays["text"] = np.frombuffer(data, np.uint8, arrays["offsets"][-1])
    if isinstance(tokenizer, SubwordTokenizer):
        arrays["file"] = np.frombuffer(tokenizer.engine_file, np.uint8)
    return summarize_tokenizer(tokenizer), arrays


def check_settings(settings: Header) -> None:
    check_known("tokenizer setting", settings, ("unit", "engine", *vars(Normalizer())))
    check_known("unit", [settings["unit"]], (*UNITS, "subword", "id"))
    check_known("normal form", [settings.get("normalize", FORMS[0])], FORMS)


def decode_tokenizer(settings: Header, arrays: Arrays, alphabet: Alphabet) -> Tokenizer:
    check_settings(settings)
    if (unit := settings["unit"]) == "id":
        return IdTokenizer(alphabet)
    normalizer = Normalizer(
        **{name: settings[name] for name in vars(Normalizer()) if name in settings}
    )
    tokens = strings(arrays["text"], arrays["offsets"])
    tokens.validate(full=True)
    if len(tokens) != alphabet.size:
        raise ValueError("the vocabulary is not the model's")
    if unit != "subword":
        return Tokenizer.from_strings(unit, tokens, normalizer)
    check_known("subword engine", [kind := settings["engine"]], ENGINES)
    return SubwordTokenizer(kind, arrays["file"].tobytes(), tokens, alphabet, normalizer)


def is_same(one: Tokenizer, other: Tokenizer) -> bool:
    """Return whether two tokenizers have the same settings, alphabet and vocabulary."""
    if one.alphabet != other.alphabet or summarize_tokenizer(one) != summarize_tokenizer(other):
        return False
    return one is other or one.token_strings == other.token_strings


def _to_file(tokenizer: SubwordTokenizer) -> bytes:
    """Return the engine's own file, with jaxlm's settings added where the engine ignores them."""
    engine_name, settings = tokenizer.engine_name, tokenizer.normalizer.settings
    file = without_paths(engine_name, tokenizer.engine_file)
    if settings:
        warnings.warn(
            f"The saved tokenizer records {json.dumps(settings)}, which jaxlm applies. Other "
            "programs ignore that, so prepare their text in the same way.",
            stacklevel=3,
        )
    names, end, _ = tokenizer.engine.vocabulary()
    if tokenizer.alphabet.boundary != (len(names) if end is None else end):
        settings["boundary"] = tokenizer.alphabet.boundary
    if not settings:
        return file
    record = json.dumps(settings).encode()
    if engine_name == "huggingface":
        return _MODEL_KEY.sub(lambda key: b'%b"jaxlm": %b,' % (key[0], record), file, count=1)
    high, low = divmod(len(field := b"jaxlm" + record), 128)
    return file + _FIELD_TAG + bytes([128 + low, high]) + field


def _envelope_of(path: str) -> container.Envelope | None:
    """Return the format of a file that holds a tokenizer as `encode_tokenizer` describes it."""
    if formats.is_model_file(path):
        return container.MODEL
    if formats.is_count_file(path):
        return container.COUNTS
    is_own = is_regular(path) and formats.VOCABULARY.matches(stored_head(path), path)
    return _OWN_FILE if is_own else None


def _stored_tokenizer(path: str, envelope: container.Envelope) -> Tokenizer:
    header, arrays = container.read(path, envelope)
    with container.decoding(path):
        alphabet = Alphabet(
            *(header["model"] if envelope is container.MODEL else header)["alphabet"]
        )
        vocabulary = container.within("tokenizer", arrays)
        return decode_tokenizer(header["tokenizer"], vocabulary, alphabet)


def _locate(name: str) -> tuple[Path, _Finder]:
    """Return the path of a tokenizer's main file, and a finder for its other files."""
    path = Path(name)
    if os.path.exists(name) and not path.is_dir():
        return path, partial(_in_folder, path.parent) if path.name in _FILES else lambda file: None
    if os.path.isdir(name):
        find: _Finder = partial(_in_folder, path)
        advice = f"The folder has none of {', '.join(_FILES)}."
    elif re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and path.suffix not in (".json", ".model"):
        find = partial(_download, name)
        advice = "Check the name, the network, and for a gated model HF_TOKEN."
    else:
        raise InputError(f"There is no file {name}. {_REMEDY}")
    if found := next(filter(None, map(find, _FILES)), None):
        return found, find
    raise InputError(f"Found no tokenizer in {name}. {advice} {_REMEDY}")


def _in_folder(folder: Path, file: str) -> Path | None:
    return folder / file if (folder / file).exists() else None


def _download(repository: str, file: str) -> Path | None:
    hub = library("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(repository, file))
    except Exception:  # The exception classes differ from version to version.
        return None


def _read_config(path: Path | None) -> dict[str, Any]:
    """Read a JSON object beside a tokenizer, with each token's name in place of its record."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        entries = (json.loads(path.read_bytes()) if path else {}).items()
        return {key: x.get("content") if isinstance(x, dict) else x for key, x in entries}
    return {}


def _from_ctc_vocabulary(
    vocabulary: dict[str, Any], config: dict[str, Any], find: _Finder
) -> bytes:
    """Convert the `vocab.json` of a CTC speech model, such as wav2vec2, to a `tokenizer.json`.

    The result splits text as `Wav2Vec2CTCTokenizer` does. Each character is a token, unless it is
    part of a longer entry of the vocabulary, and each space becomes the word delimiter.
    """
    if find("merges.txt"):
        raise ValueError("it has a vocab.json and a merges.txt, but no tokenizer.json")
    if language := config.get("target_lang"):  # A multilingual model has several vocabularies.
        vocabulary = vocabulary.get(language, vocabulary)
    vocabulary = vocabulary | _read_config(find("added_tokens.json"))
    if config.get("tokenizer_class", _CTC_CLASSES[0]) not in _CTC_CLASSES:
        raise ValueError(f"the vocabulary of a {config['tokenizer_class']} cannot be used alone")
    if not all(isinstance(n, int) for n in vocabulary.values()):
        raise ValueError("it neither holds a tokenizer's model nor maps tokens to ids")
    special = {role: config.get(role) or name for role, name in _CTC_SPECIAL.items()}
    if "unk_token" not in config and "[UNK]" in vocabulary:
        special["unk_token"] = "[UNK]"
    reserved = {*special.values(), "[PAD]"}
    longer = [name for name in vocabulary if len(name) > 1]
    if 2 * len(set(longer) - reserved) >= len(vocabulary.keys() - reserved):
        raise ValueError("a vocabulary can be used alone only if it is one of characters")
    # Without an unknown token, the library would drop unknown characters.
    ids = {special["unk_token"]: max(vocabulary.values()) + 1} | vocabulary

    delimiter = config.get("word_delimiter_token") or "|"
    replaced = {" ": delimiter} if delimiter in ids else {}
    if config.get("do_lower_case"):  # Despite its name, this puts the input in upper case.
        replaced |= {c.lower(): c for c in ids if len(c) == 1 and c.lower() not in ids}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    settings = {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[name], "content": name, "special": name in reserved, **flags}
            for name in longer
        ],
        "normalizer": {"type": "Sequence", "normalizers": [*map(_replacement, replaced.items())]},
        "decoder": {
            "type": "Sequence",
            "decoders": [
                *(_replacement(pair[::-1]) for pair in replaced.items()),
                {"type": "Fuse"},
            ],
        },
        "model": {"type": "BPE", "unk_token": special["unk_token"], "vocab": ids, "merges": []},
    }
    return json.dumps(settings, ensure_ascii=False).encode()


def _replacement(pair: tuple[str, str]) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": pair[0]}, "content": pair[1]}
