"""A tokenizer as settings and named arrays."""

import numpy as np

from jaxlm.storage.container import Arrays, Header, check_known
from jaxlm.text.engines import ENGINES
from jaxlm.text.ids import IdTokenizer
from jaxlm.text.normalization import FORMS, Normalizer
from jaxlm.text.streams import Alphabet
from jaxlm.text.subwords import SubwordTokenizer
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.units import UNITS, strings


def summarize(tokenizer: Tokenizer) -> Header:
    engine = {"engine": tokenizer._kind} if isinstance(tokenizer, SubwordTokenizer) else {}
    return {"unit": tokenizer.unit, **engine, **tokenizer._normalizer.settings}


def encode(tokenizer: Tokenizer) -> tuple[Header, Arrays]:
    arrays: Arrays = {}
    if not isinstance(tokenizer, IdTokenizer):
        _, offsets, data = tokenizer._tokens.buffers()
        arrays["offsets"] = np.frombuffer(offsets, np.int64, len(tokenizer._tokens) + 1)
        arrays["text"] = np.frombuffer(data, np.uint8, arrays["offsets"][-1])
    if isinstance(tokenizer, SubwordTokenizer):
        arrays["file"] = np.frombuffer(tokenizer._file, np.uint8)
    return summarize(tokenizer), arrays


def check_settings(settings: Header) -> None:
    check_known("tokenizer setting", settings, ("unit", "engine", *vars(Normalizer())))
    check_known("unit", [settings["unit"]], (*UNITS, "subword", "id"))
    check_known("normal form", [settings.get("normalize", FORMS[0])], FORMS)


def decode(settings: Header, arrays: Arrays, alphabet: Alphabet) -> Tokenizer:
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
        return Tokenizer._of(unit, tokens, normalizer)
    check_known("subword engine", [kind := settings["engine"]], ENGINES)
    return SubwordTokenizer(kind, arrays["file"].tobytes(), tokens, alphabet, normalizer)
