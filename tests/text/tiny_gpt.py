"""A tokenizer that works like GPT-2's, and the ids that its own library gives."""

import functools
import json
from pathlib import Path

import pytest

tokenizers = pytest.importorskip("tokenizers", reason="needs the subwords extra")

# GPT-2 names a printable byte by itself, and gives the others the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_MERGES = ["Ċ Ċ", "Ġ Ġ", "t h", "th e", "Ġ the", "a t", "Ġ c", "Ġc at", "č Ċ", "ĊĊ Ċ"]
_NAMES = [*map(chr, [*_PRINTABLE, *range(256, 324)]), *(m.replace(" ", "") for m in _MERGES)]
_SPECIAL = "<|endoftext|>", "<|user|>"
_FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}

END, USER = len(_NAMES), len(_NAMES) + 1
SETTINGS = {
    "version": "1.0",
    "added_tokens": [
        {"id": n, "content": name, "special": True, **_FLAGS}
        for n, name in enumerate(_SPECIAL, END)
    ],
    "pre_tokenizer": _BYTES,
    "decoder": _BYTES,
    "model": {
        "type": "BPE",
        "vocab": {name: n for n, name in enumerate([*_NAMES, *_SPECIAL])},
        "merges": _MERGES,
    },
}


def write(path):
    Path(path).write_text(json.dumps(SETTINGS))
    return path


@functools.cache
def _load(file):
    theirs = tokenizers.Tokenizer.from_str(file)
    return theirs.compile() if hasattr(theirs, "compile") else theirs


def own_ids(text, settings=SETTINGS):
    return _load(json.dumps(settings)).encode(text, add_special_tokens=False).ids


def stream_of(texts):
    return [n for text in texts for n in (*own_ids(text), END, -1)][:-1]
