"""The character vocabulary of a CTC speech model, such as wav2vec2, as a `tokenizer.json`.

Such a model comes with only a `vocab.json` and a `tokenizer_config.json`. Once converted, it is
stored and run like any other Hugging Face tokenizer.
"""

import json
from typing import Any

_CLASSES = "Wav2Vec2CTCTokenizer", "Wav2Vec2Tokenizer"
_SPECIAL = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
_FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)


def tokenizer_json(vocabulary: dict[str, Any], config: dict[str, Any]) -> bytes:
    """Split text as `Wav2Vec2CTCTokenizer` does. Each character is a token, unless it is part of a
    longer entry of the vocabulary, and each space becomes the word delimiter.
    """
    if config.get("tokenizer_class", _CLASSES[0]) not in _CLASSES:
        raise ValueError(f"the vocabulary of a {config['tokenizer_class']} cannot be used alone")
    if not all(isinstance(n, int) for n in vocabulary.values()):
        raise ValueError("it neither holds a tokenizer's model nor maps tokens to ids")
    special = {role: config.get(role) or name for role, name in _SPECIAL.items()}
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
    if config.get("do_lower_case"):  # despite its name, it puts the input in upper case
        replaced |= {c.lower(): c for c in ids if len(c) == 1 and c.lower() not in ids}
    settings = {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[name], "content": name, "special": name in reserved, **_FLAGS}
            for name in longer
        ],
        "normalizer": {"type": "Sequence", "normalizers": [*map(_replace, replaced.items())]},
        "decoder": {
            "type": "Sequence",
            "decoders": [*(_replace(pair[::-1]) for pair in replaced.items()), {"type": "Fuse"}],
        },
        "model": {"type": "BPE", "unk_token": special["unk_token"], "vocab": ids, "merges": []},
    }
    return json.dumps(settings, ensure_ascii=False).encode()


def _replace(pair: tuple[str, str]) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": pair[0]}, "content": pair[1]}
