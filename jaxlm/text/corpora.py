"""Whole texts to train on, evaluate or score, with the checks that each deserves."""

import os
import warnings
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from jaxlm.errors import InputError, check_choice, check_integer
from jaxlm.limits import MAX_VOCABULARY
from jaxlm.text import coding
from jaxlm.text import vocabulary as vocabularies
from jaxlm.text.assembly import Rules, assemble
from jaxlm.text.documents import Document, report_skipped
from jaxlm.text.normalization import Normalizer
from jaxlm.text.reading import TextLike, as_corpus, documents
from jaxlm.text.streams import PAD, Alphabet, is_unknown, slabs
from jaxlm.text.tokenizer import Stream, Tokenizer
from jaxlm.text.units import UNITS
from jaxlm.text.vocabulary import RESERVED


def tokenize(
    text: TextLike,
    *,
    unit: str = "word",
    min_count: int = 1,
    max_size: int | None = None,
    vocabulary: Iterable[str] | None = None,
    lowercase: bool = False,
    normalize: str | None = None,
    split_punctuation: bool = False,
) -> tuple[Tokenizer, Stream]:
    """Choose a vocabulary and encode a training text, in one pass over it.

    The vocabulary holds the tokens seen `min_count` times or more, at most `max_size` of them
    with `</s>` and `<unk>`; or else it is the given list. Other tokens become `<unk>`. With
    `split_punctuation`, each punctuation mark or symbol is a word of its own.
    """
    normalizer = Normalizer(lowercase, normalize, split_punctuation)
    tokenizer = given_tokenizer(unit, min_count, max_size, vocabulary, **normalizer.settings)
    normalizer.check_unit(unit)
    text = as_corpus(text, for_training=True)
    if tokenizer:
        return tokenizer, encode_corpus(tokenizer, text)[0]
    found = documents(text)
    types, pieces = coding.discover(found, unit, normalizer)
    stream, sizes, _ = assemble(found, pieces, Rules(keep_blank=False))
    del pieces
    _check_filled(found, sizes)
    counts = coding.histogram(stream, len(types))
    tokens, ids = vocabularies.most_frequent(types, counts, min_count, max_size)
    coding.renumber(stream, ids)
    tokenizer = Tokenizer._of(unit, tokens, normalizer)
    warn_if_unknown(*tally_unknown(stream, tokenizer.alphabet), str(text))
    return tokenizer, stream


def given_tokenizer(
    unit: str, min_count: int, max_size: int | None, vocabulary: Iterable[str] | None, **normal: Any
) -> Tokenizer | None:
    """Check the options of `tokenize`. The tokenizer, if they leave nothing to learn."""
    check_choice("The unit", unit, UNITS)
    check_integer("The minimum count", min_count, 1)
    if max_size is not None:
        check_integer("The maximum vocabulary size", max_size, len(RESERVED) + 1, MAX_VOCABULARY)
    if isinstance(vocabulary, str) and os.path.isfile(vocabulary):
        raise InputError(
            f"The vocabulary {vocabulary!r} is the name of a file; give a list of tokens, such as "
            "read_text(path).lines()."
        )
    if unit != "byte" and vocabulary is None:
        return None
    if min_count != 1 or max_size is not None:
        raise InputError(
            "Bytes and a given list are fixed vocabularies; leave out the minimum count and the "
            "maximum size."
        )
    return Tokenizer(unit, vocabulary, **normal)


def encode_corpus(tokenizer: Tokenizer, text: TextLike) -> tuple[Stream, int | None]:
    """The stream of a text to train or evaluate on, and unless it was ids, its size in bytes."""
    text = as_corpus(text)
    stream, sizes, _ = tokenizer._encode(found := documents(text), keep_blank=False)
    _check_filled(found, sizes)
    warn_if_unknown(*tally_unknown(stream, tokenizer.alphabet), str(text))
    return stream, sum(sizes) if found[0].ids is None else None


def without_rare_tokens(tokenizer: Tokenizer, counts: np.ndarray, threshold: int) -> Tokenizer:
    """Of a vocabulary by falling `counts`: the tokens that were seen more often than that."""
    size = len(RESERVED) + np.count_nonzero(counts[len(RESERVED) :] > threshold)
    return Tokenizer._of(tokenizer.unit, tokenizer._tokens[:size], tokenizer._normalizer)


def tally_unknown(stream: Stream, alphabet: Alphabet) -> tuple[int, int]:
    """How many tokens are unknown, and how many there are besides boundaries."""
    unknown = tokens = 0
    for slab in slabs(stream):
        unknown += int(np.count_nonzero(is_unknown(slab, alphabet)))
        tokens += int(np.count_nonzero((slab != PAD) & (slab != alphabet.boundary)))
    return unknown, tokens


def warn_if_unknown(unknown: int, tokens: int, name: str) -> None:
    if 2 * unknown > tokens:
        warnings.warn(
            f"{unknown / tokens:.0%} of the tokens in {name} are unknown to the model; check the "
            "text's language, case and spacing, and the model's unit and vocabulary.",
            stacklevel=3,
        )


def check_filled(names: list[str], filled: Container[str]) -> None:
    for name in names or ["the list"]:
        if name not in filled:
            raise InputError(
                f"There are no tokens in {name}: it is empty or blank, or all its lines were "
                "skipped. Give one sentence a line."
            )


def _check_filled(found: Sequence[Document], sizes: list[int]) -> None:
    report_skipped(found)
    filled = {document.origin for document, size in zip(found, sizes, strict=True) if size}
    check_filled([document.origin for document in found], filled)
