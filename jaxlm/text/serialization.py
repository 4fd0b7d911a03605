"""Convert a tokenizer to and from the settings and arrays that model and count files store."""

import numpy as np

from jaxlm.io.container import Arrays, Header, check_known
from jaxlm.streams import Alphabet
from jaxlm.text.normalization import FORMS, Normalizer
from jaxlm.text.subwords import ENGINES, SubwordTokenizer
from jaxlm.text.tokenizer import IdTokenizer, Tokenizer
from jaxlm.text.words import UNITS, strings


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
