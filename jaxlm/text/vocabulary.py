"""Choose the tokens that a model knows, and look tokens up among them."""

import os
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from jaxlm.errors import InputError
from jaxlm.text.normalization import Normalizer
from jaxlm.text.words import BLANKS, LINE_END

# Word and character vocabularies start with these two, in this order.
RESERVED = ("</s>", "<unk>")
BOUNDARY, UNKNOWN = range(2)


def most_frequent(
    types: pa.Array,
    counts: Int[np.ndarray, " types"],
    min_count: int,
    max_size: int | None,
    *,
    ranked: bool = True,
) -> tuple[pa.Array, Int[np.ndarray, " types"]]:
    """A vocabulary by falling count, ties by first use, and the id of each type in it.

    If it is not `ranked`, the same tokens keep the order of the types.
    """
    eligible = (counts >= min_count) & ~_is_reserved(types)
    kept = np.argsort(-counts, kind="stable")
    kept = kept[eligible[kept]][: None if max_size is None else max_size - len(RESERVED)]
    if len(kept) == 0:
        raise InputError(
            f"No token but <unk> has a count of {min_count} or more, so the vocabulary is empty; "
            "lower the minimum count, or give more text."
        )
    kept = kept if ranked else np.sort(kept)
    ids = np.full(len(types), UNKNOWN, np.int32)
    ids[LINE_END] = BOUNDARY
    ids[kept] = len(RESERVED) + np.arange(len(kept))
    return _with_reserved(types.take(kept)), ids


def from_list(entries: Iterable[str], unit: str, normalizer: Normalizer) -> pa.Array:
    """A vocabulary in the given order, less empty entries, repeats and the three markers."""
    if isinstance(entries, Mapping | os.PathLike) or (isinstance(entries, str) and unit == "word"):
        raise InputError(
            f"The vocabulary is a {type(entries).__name__}; give a list of tokens, such as "
            "read_text(path).lines()."
        )
    names: list[str] = []
    for entry in entries:
        name = normalizer.apply_to_str(entry)
        # One token may have become several.
        if unit == "char" and len(entry) == 1:
            names += name
        elif normalizer.split_punctuation and len(entry.split()) == 1:
            names += name.split()
        else:
            names.append(name)
    tokens = pa.array(names, pa.large_string())
    if unit == "word":
        tokens = pc.ascii_trim(tokens, BLANKS)
    ignored = _is_reserved(tokens) | _mask(pc.is_in(tokens, pa.array(["", "<s>"])))
    pattern = r"^[^ \t\x00\r\n]+$" if unit == "word" else r"^[^\r\n]$"
    malformed = ~ignored & ~_mask(pc.match_substring_regex(tokens, pattern))
    if malformed.any():
        line = int(np.argmax(malformed))
        raise InputError(
            f"The vocabulary, line {line + 1}: {tokens[line].as_py()!r:.60} is not one {unit}; "
            "list one token a line, and nothing else."
        )
    if ignored.all():
        raise InputError("The vocabulary is empty; list one token a line.")
    return _with_reserved(pc.unique(tokens.filter(~ignored)))


def union(vocabularies: Sequence[pa.Array]) -> tuple[pa.Array, list[np.ndarray]]:
    """All their types in order of first use, and for each vocabulary the places of its own."""
    merged = pa.concat_arrays([types.cast(pa.large_string()) for types in vocabularies])
    encoded = merged.dictionary_encode()
    ends = np.cumsum([len(types) for types in vocabularies])
    return encoded.dictionary, np.split(encoded.indices.to_numpy(), ends[:-1])


def look_up(
    types: pa.Array, vocabulary: pa.Array, missing: int = UNKNOWN
) -> Int[np.ndarray, " types"]:
    """The id of each distinct type. Hashing the shorter side keeps one line cheap to encode."""
    if len(types) >= len(vocabulary):
        return pc.index_in(types, vocabulary).fill_null(missing).to_numpy()
    places = pc.index_in(vocabulary, types)
    ids = np.full(len(types), missing, np.int32)
    ids[places.drop_null().to_numpy()] = np.flatnonzero(_mask(places.is_valid()))
    return ids


def _with_reserved(tokens: pa.Array) -> pa.Array:
    return pa.concat_arrays([pa.array(RESERVED, pa.large_string()), tokens])


def _is_reserved(tokens: pa.Array) -> np.ndarray:
    return _mask(pc.is_in(tokens, pa.array(RESERVED)))


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False)
