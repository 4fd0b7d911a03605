"""Give the unigrams of an ARPA file their ids, in a tokenizer that is given or made for them."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from jaxlm.errors import InputError, check_choice
from jaxlm.storage.arpa import spelling
from jaxlm.storage.arpa.sections import bad_line
from jaxlm.storage.arpa.spelling import END, START, UNKNOWN, UPPER_UNKNOWN, positions
from jaxlm.text.ids import IdTokenizer, parse_ids
from jaxlm.text.normalization import Normalizer
from jaxlm.text.streams import Alphabet
from jaxlm.text.subwords import SubwordTokenizer
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.units import UNITS
from jaxlm.text.vocabulary import RESERVED

# In the place of an id: `<s>`, and an `<unk>` that is left without an id.
OPENING, UNUSED = -2, -3


@dataclass(frozen=True)
class Tokens:
    """What the user says that the tokens are."""

    unit: str | None = None
    tokenizer: Tokenizer | None = None
    normalizer: Normalizer = Normalizer()  # noqa: RUF009

    def __post_init__(self) -> None:
        if self.unit is not None:
            check_choice("The unit", self.unit, (*UNITS, "id"))
        if self.tokenizer and (self.unit or self.normalizer.settings):
            raise InputError("A tokenizer has its own unit and normalisation; give it alone.")


class Numbering(NamedTuple):
    tokenizer: Tokenizer
    ids: Int[np.ndarray, " unigrams"]
    # Which unigram is the unknown word, or -1.
    unknown: int


def number(name: str, words: pa.Array, lines: np.ndarray, tokens: Tokens) -> Numbering:
    words = _as_text(name, words, lines, tokens)
    _check_distinct(name, words, lines)
    markers = START, END, UNKNOWN, UPPER_UNKNOWN
    start, end, unknown, upper = (pc.index(words, marker).as_py() for marker in markers)
    if end < 0:
        raise bad_line(name, lines[0] if len(lines) else 1, "no </s> among the unigrams", "Add it")
    if min(unknown, upper) >= 0:
        warnings.warn(
            f"{name}, line {lines[upper]}: <UNK> is read as a word; KenLM takes it for <unk>.",
            stacklevel=2,
        )
    unknown = upper if unknown < 0 else unknown
    plain = np.ones(len(words), bool)
    plain[[n for n in (start, end, unknown) if n >= 0]] = False

    tokenizer, found = _match(words.filter(plain), tokens)
    if (found < 0).any():
        row = np.flatnonzero(plain)[np.argmax(found < 0)]
        kind = "a token of the tokenizer" if tokens.tokenizer else f"one {tokenizer.unit}"
        cause = f"{words[row].as_py()!r:.60} is not {kind}"
        raise bad_line(
            name, lines[row], cause, "Give the --unit or --tokenizer that it was made with"
        )
    alphabet, ids = tokenizer.alphabet, np.full(len(words), OPENING, np.int32)
    ids[plain], ids[end] = found, alphabet.boundary
    if (found == alphabet.boundary).any():
        row = np.flatnonzero(plain)[np.argmax(found == alphabet.boundary)]
        cause = f"{words[row].as_py()!r:.60} is the tokenizer's boundary, for which </s> stands"
        raise bad_line(name, lines[row], cause, "Name another id with --boundary")
    if unknown >= 0:  # `lmplz` adds it even to text that has the tokenizer's own
        taken = (found == alphabet.unknown).any()
        ids[unknown] = UNUSED if alphabet.unknown is None or taken else alphabet.unknown
    if tokenizer.unit != "word":  # where two spellings may be one token
        _check_distinct(name, pa.array(ids), lines)
    return Numbering(tokenizer, ids, int(unknown))


def _match(words: pa.Array, tokens: Tokens) -> tuple[Tokenizer, np.ndarray]:
    """The tokenizer, and each word's id in it or -1."""
    tokenizer, unit = tokens.tokenizer, tokens.unit or "word"
    if tokenizer is None and unit == "word":
        names = pa.concat_arrays([pa.array(RESERVED, pa.large_string()), words])
        return Tokenizer._of(unit, names, tokens.normalizer), np.arange(len(RESERVED), len(names))
    if tokenizer is None and unit == "char":
        characters = dict.fromkeys(map(spelling.unescape, words.to_pylist()))
        names = [*RESERVED, *(c for c in characters if len(c) == 1 and c not in "\r\n")]
        tokenizer = Tokenizer._of(unit, pa.array(names, pa.large_string()), tokens.normalizer)
    elif tokenizer is None and unit == "id":
        listed = np.unique(np.append(parse_ids(words), -1))[1:]
        boundary = int(np.count_nonzero(listed == np.arange(len(listed))))  # the first gap
        tokenizer = IdTokenizer(Alphabet(max(listed.max(initial=0), boundary) + 1, boundary))
    elif tokenizer is None:
        tokenizer = Tokenizer(unit, **tokens.normalizer.settings)
    if tokenizer.unit == "id":
        ids = parse_ids(words)
        return tokenizer, np.where(ids < tokenizer.alphabet.size, ids, -1)
    if tokenizer.unit == "byte":
        words = pa.array(map(spelling.as_byte, words.to_pylist()), words.type)
    ids = _ids(words, tokenizer)
    if isinstance(tokenizer, SubwordTokenizer) and (ids < 0).any() and (ids >= 0).any():
        # SentencePiece writes unknown characters as themselves, so `lmplz` has learnt them.
        others = map(spelling.unescape, words.filter(ids < 0).to_pylist())
        tokenizer = tokenizer._with_unknown_pieces([*dict.fromkeys(others)])
        ids = _ids(words, tokenizer)
    return tokenizer, ids


def _ids(words: pa.Array, tokenizer: Tokenizer) -> np.ndarray:
    # Other tools write a token as the tokenizer names it.
    ids, bare = positions(words, spelling.spell(tokenizer)), positions(words, tokenizer._tokens)
    return np.where(ids < 0, bare, ids)


def _as_text(name: str, words: pa.Array, lines: np.ndarray, tokens: Tokens) -> pa.Array:
    """Models of the web often hold a few words that are not UTF-8. No text can match those."""
    try:
        words.validate(full=True)
    except pa.ArrowInvalid:
        raw = words.view(pa.large_binary()).to_pylist()
        names = [spelling.name_of(word) for word in raw]
        odd = [line for line, word in zip(lines, names, strict=True) if " " in word]
        if (tokens.tokenizer or tokens).unit != "byte":
            warnings.warn(
                f"{name}, line {odd[0]}: not UTF-8. {len(odd):,} such words will match no text. If "
                "the file has another encoding, name it: jaxlm convert IN OUT --encoding NAME.",
                stacklevel=2,
            )
        return pa.array(names, pa.large_string())
    return words


def _check_distinct(name: str, words: pa.Array, lines: np.ndarray) -> None:
    codes = words.dictionary_encode().indices.to_numpy()
    if len(repeats := np.flatnonzero(codes != np.arange(len(codes)))):
        cause = f"this unigram is on line {lines[codes[repeats[0]]]} too"
        raise bad_line(name, lines[repeats[0]], cause, "Remove one")
