"""The comment before `\\data\\` that says what the tokens of an ARPA file are.

It is one line, `# jaxlm: ` and a JSON object. Other readers skip it. A file of plain words needs
none, because that is what ARPA means by default.
"""

import copy
import json
import warnings
from dataclasses import astuple, fields
from typing import Any, NamedTuple

import xxhash

from jaxlm.errors import InputError, check_choice
from jaxlm.storage.arpa.sections import COMMENT, Comment, bad_line
from jaxlm.storage.arpa.vocabulary import Tokens
from jaxlm.text.ids import IdTokenizer
from jaxlm.text.normalization import Normalizer
from jaxlm.text.streams import Alphabet
from jaxlm.text.subwords import SubwordTokenizer
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.units import UNITS

_ALPHABET = "vocab_size", "boundary", "unknown"
_HASHES = "vocabulary_hash", "tokenizer_hash"
_OWN_TOKENIZER = (
    "Give the --tokenizer that it was made with: a tokenizer's name or file, or the model file "
    "that it was converted from"
)


class Description(NamedTuple):
    """What a comment says. Only ids and subwords have an alphabet, and only subwords hashes."""

    unit: str
    normalizer: Normalizer
    alphabet: Alphabet | None
    hashes: tuple[str, ...]


def comment_for(tokenizer: Tokenizer) -> str:
    """Return the line that describes a tokenizer, or nothing for plain words."""
    record = {"unit": tokenizer.unit, **tokenizer._normalizer.settings}
    if tokenizer.unit not in UNITS:
        record |= zip(_ALPHABET, astuple(tokenizer.alphabet), strict=True)
    if isinstance(tokenizer, SubwordTokenizer):
        record |= zip(_HASHES, _hashes(tokenizer), strict=True)
    return "" if record == {"unit": "word"} else f"{COMMENT} {json.dumps(record)}\n"


def parse(name: str, comment: Comment) -> Description:
    try:
        record: dict[str, Any] = dict(json.loads(comment.text))
        check_choice("the unit", unit := record.pop("unit"), (*UNITS, "id", "subword"))
        alphabet = None if unit in UNITS else Alphabet(*map(record.pop, _ALPHABET))
        hashes = tuple(map(record.pop, _HASHES)) if unit == "subword" else ()
        normalizer = Normalizer(**_checked(record, unit))
        normalizer.check_unit(unit)
        return Description(unit, normalizer, alphabet, hashes)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        cause = f"the comment that says what the tokens are cannot be read ({cause:.200})"
        raise bad_line(name, comment.line, cause, "Upgrade jaxlm, correct the line") from None


def reconcile(name: str, described: Description, given: Tokens) -> Tokens:
    """Complete what the user gave with what the file says, and refuse a contradiction."""
    unit, normalizer, alphabet, _ = described
    tokenizer = given.tokenizer
    if unit == "subword" and (tokenizer is None or tokenizer.unit != unit):
        raise InputError(f"{name} is a model of subwords, and needs a tokenizer. {_OWN_TOKENIZER}.")
    remedy = "The file says what its tokens are, so leave out the options that say otherwise."
    if (asked := (tokenizer or given).unit or unit) != unit:
        raise InputError(f"{name} is a model of {unit}s, not of {asked}s. {remedy}")
    settings = (tokenizer._normalizer if tokenizer else given.normalizer).settings
    for setting, value in settings.items() - normalizer.settings.items():
        made = getattr(normalizer, setting)
        raise InputError(f"{name} was made with {setting}={made}, not {value}. {remedy}")

    if tokenizer is None:
        return (
            Tokens(tokenizer=IdTokenizer(alphabet)) if alphabet else Tokens(unit, None, normalizer)
        )
    if unit == "id" and tokenizer.alphabet != alphabet:
        raise InputError(f"{name} was made with {alphabet}, not {tokenizer.alphabet}. {remedy}")
    if alphabet and tokenizer.alphabet.boundary != alphabet.boundary:
        raise InputError(
            f"{name} ends a sentence with the id {alphabet.boundary}, and this tokenizer with "
            f"{tokenizer.alphabet.boundary}. {_OWN_TOKENIZER}. If this is that tokenizer, add "
            f"--boundary {alphabet.boundary}."
        )
    if tokenizer._normalizer != normalizer:
        tokenizer = copy.copy(tokenizer)
        tokenizer._normalizer = normalizer
    return Tokens(tokenizer=tokenizer)


def check_subwords(name: str, described: Description, tokenizer: Tokenizer) -> None:
    """Refuse another vocabulary. Another file with the same vocabulary gets only a warning,
    because that is usually the same tokenizer, saved by another version of its library.
    """
    if not isinstance(tokenizer, SubwordTokenizer):
        return
    vocabulary, file = _hashes(tokenizer)
    if vocabulary != described.hashes[0]:
        raise InputError(f"{name} was made with another tokenizer. {_OWN_TOKENIZER}.")
    if file != described.hashes[1]:
        warnings.warn(
            f"{name} was made with another tokenizer file that has the same vocabulary. The "
            "scores are right only if the two split text in the same way.",
            stacklevel=2,
        )


def _checked(settings: dict[str, Any], unit: str) -> dict[str, Any]:
    known = {} if unit in ("byte", "id") else {f.name: f.default for f in fields(Normalizer)}
    for setting, value in settings.items():
        if setting not in known or isinstance(value, bool) != isinstance(known[setting], bool):
            raise ValueError(f"{setting}={value!r} is not a setting of {unit}s")
    return settings


def _hashes(tokenizer: SubwordTokenizer) -> tuple[str, str]:
    names = json.dumps(tokenizer._tokens.to_pylist()).encode()
    return xxhash.xxh3_64_hexdigest(names), xxhash.xxh3_64_hexdigest(tokenizer._file)
