"""The tokens of an ARPA file: their spelling, their ids, and the preamble that describes them."""

import copy
import json
import re
import warnings
from dataclasses import astuple, dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from jaxtyping import Int

from jaxlm.errors import InputError, check_choice
from jaxlm.storage.arpa.sections import _COMMENT as COMMENT_LINE  # noqa: F401
from jaxlm.storage.arpa.sections import COMMENT, Comment, bad_line
from jaxlm.streams import Alphabet
from jaxlm.text.normalization import Normalizer
from jaxlm.text.subwords import SubwordTokenizer
from jaxlm.text.tokenizer import IdTokenizer, Tokenizer, parse_ids
from jaxlm.text.vocabulary import RESERVED
from jaxlm.text.words import UNITS

# How a tokenizer's ids are spelt in an ARPA file.
#
# A word is itself, but `<byte HH>` in its name is a raw byte in the file. In any other unit, a
# blank, a control character or a byte above 127 is written `\xHH`, and so are a backslash before an
# `x` and the `<` of a token that only looks like a marker.

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
# KenLM reads this as the unknown word too.
UPPER_UNKNOWN = "<UNK>"

_UNSAFE = re.compile(r"[\x00-\x20\x7f]|\\(?=x)|\A<(?=(s|/s|unk|UNK)>\Z)")
_ESCAPE = re.compile(r"\\x([0-7][0-9A-Fa-f])")
_RAW_BYTE = re.compile(rb"<byte ([0-9A-F]{2})>")


def spell(tokenizer: Tokenizer) -> pa.Array:
    """The name of each id, with `</s>` for the boundary."""
    alphabet = tokenizer.alphabet
    if tokenizer.unit == "word":
        return _with_raw_bytes(tokenizer.token_strings)
    if tokenizer.unit == "byte":
        names = [escape(chr(byte)) if byte < 128 else f"\\x{byte:02X}" for byte in range(256)]
    else:
        names = [escape(name) for name in tokenizer.token_strings.to_pylist()]
    names[alphabet.boundary] = END
    if alphabet.unknown is not None:
        names[alphabet.unknown] = UNKNOWN
    return pa.array(names, pa.large_string())


def escape(token: str) -> str:
    return _UNSAFE.sub(lambda found: f"\\x{ord(found[0]):02X}", token)


def unescape(name: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), name)


def name_of(word: bytes) -> str:
    """With a blank in the name of each byte that is not UTF-8, so that no text can match it."""
    text = word.decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda found: f"<byte {ord(found[0]) & 0xFF:02X}>", text)


def as_byte(name: str) -> str:
    """A byte in the spelling of `spell`, if it is raw or in lower-case hexadecimal."""
    found = re.fullmatch(r"\\x([0-9A-Fa-f]{2})|<byte (..)>", name)
    return f"\\x{(found[1] or found[2]).upper()}" if found else name


def positions(names: pa.Array, among: pa.Array) -> np.ndarray:
    """Where each name is, or -1."""
    return pc.index_in(names, among).fill_null(-1).to_numpy().copy()


def _with_raw_bytes(names: pa.Array) -> pa.Array:
    if not pc.any(pc.match_substring(names, " ")).as_py():
        return names
    words = names.view(pa.large_binary()).to_pylist()
    words = [_RAW_BYTE.sub(lambda found: bytes([int(found[1], 16)]), word) for word in words]
    return pa.array(words, pa.large_binary()).view(pa.large_string())


# Give the unigrams of an ARPA file their ids, in a tokenizer that is given or made for them.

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


TokenOptions = Tokens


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
        return Tokenizer.from_strings(unit, names, tokens.normalizer), np.arange(
            len(RESERVED), len(names)
        )
    if tokenizer is None and unit == "char":
        characters = dict.fromkeys(map(unescape, words.to_pylist()))
        names = [*RESERVED, *(c for c in characters if len(c) == 1 and c not in "\r\n")]
        tokenizer = Tokenizer.from_strings(
            unit, pa.array(names, pa.large_string()), tokens.normalizer
        )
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
        words = pa.array(map(as_byte, words.to_pylist()), words.type)
    ids = _ids(words, tokenizer)
    if isinstance(tokenizer, SubwordTokenizer) and (ids < 0).any() and (ids >= 0).any():
        # SentencePiece writes unknown characters as themselves, so `lmplz` has learnt them.
        others = map(unescape, words.filter(ids < 0).to_pylist())
        tokenizer = tokenizer.with_unknown_pieces([*dict.fromkeys(others)])
        ids = _ids(words, tokenizer)
    return tokenizer, ids


def _ids(words: pa.Array, tokenizer: Tokenizer) -> np.ndarray:
    # Other tools write a token as the tokenizer names it.
    ids, bare = positions(words, spell(tokenizer)), positions(words, tokenizer.token_strings)
    return np.where(ids < 0, bare, ids)


def _as_text(name: str, words: pa.Array, lines: np.ndarray, tokens: Tokens) -> pa.Array:
    """Models of the web often hold a few words that are not UTF-8. No text can match those."""
    try:
        words.validate(full=True)
    except pa.ArrowInvalid:
        raw = words.view(pa.large_binary()).to_pylist()
        names = [name_of(word) for word in raw]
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


# The comment before `\data\` that says what the tokens of an ARPA file are.
#
# It is one line, `# jaxlm: ` and a JSON object. Other readers skip it. A file of plain words needs
# none, because that is what ARPA means by default.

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
    record = {"unit": tokenizer.unit, **tokenizer.normalizer.settings}
    if tokenizer.unit not in UNITS:
        record |= zip(_ALPHABET, astuple(tokenizer.alphabet), strict=True)
    if isinstance(tokenizer, SubwordTokenizer):
        record |= zip(_HASHES, _hashes(tokenizer), strict=True)
    return "" if record == {"unit": "word"} else f"{COMMENT} {json.dumps(record)}\n"


def parse_preamble(name: str, comment: Comment) -> Description:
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
    settings = (tokenizer.normalizer if tokenizer else given.normalizer).settings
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
    if tokenizer.normalizer != normalizer:
        tokenizer = copy.copy(tokenizer)
        tokenizer.normalizer = normalizer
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
    names = json.dumps(tokenizer.token_strings.to_pylist()).encode()
    return xxhash.xxh3_64_hexdigest(names), xxhash.xxh3_64_hexdigest(tokenizer.engine_file)
