"""A list of word classes: on each line a token, a tab or a space, and the name of its class."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from jaxlm.errors import InputError
from jaxlm.text.reading import Text
from jaxlm.text.tokenizer import Tokenizer

_FORM = "give a token, a tab and its class on each line"


def parse_classes(text: Text, tokenizer: Tokenizer) -> Int[np.ndarray, " vocabulary"]:
    """A number for each id. The tokens that are not listed share a class."""
    listed: dict[str, str] = {}
    for number, line in enumerate(text.lines(), 1):
        if not (line := line.rstrip(" \t")):
            continue
        token, _, name = line.rpartition("\t" if "\t" in line else " ")
        token = tokenizer._normalizer.apply_to_str(token.strip(" ") or token[:1])
        if not token or "\t" in token[1:] or (tokenizer.unit == "word" and " " in token):
            raise InputError(f"{text}, line {number}: not one token and one class; {_FORM}.")
        if listed.setdefault(token, name.strip(" ")) != name.strip(" "):
            raise InputError(f"{text}, line {number}: {token!r} has a class already; keep one.")
    places = pc.index_in(tokenizer._tokens, pa.array(listed.keys(), pa.large_string()))
    numbers = pa.array(listed.values(), pa.string()).dictionary_encode().indices
    classes = np.array(numbers.take(places).fill_null(-1))
    if (classes < 0).all():
        raise InputError(f"{text} lists none of the corpus's tokens; {_FORM}.")
    special = [
        n for n in (tokenizer.alphabet.boundary, tokenizer.alphabet.unknown) if n is not None
    ]
    if missing := np.count_nonzero(np.delete(classes, special) < 0):
        warnings.warn(f"{missing:,} tokens are not in {text}, and share one class.", stacklevel=2)
    return classes


def format_classes(classes: Int[np.ndarray, " vocabulary"], tokenizer: Tokenizer) -> str:
    """Class by class, without the boundary."""
    ids = np.argsort(classes, kind="stable")
    ids = ids[ids != tokenizer.alphabet.boundary]
    pairs = zip(tokenizer.tokens(ids), classes[ids].tolist(), strict=True)
    return "".join(f"{token}\t{number}\n" for token, number in pairs)
