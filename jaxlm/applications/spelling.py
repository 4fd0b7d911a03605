"""The probability of a word's spelling, under a model of characters or bytes."""

import math

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from jaxlm import ngram
from jaxlm.applications.text_model import TextModel
from jaxlm.errors import InputError
from jaxlm.inference.scoring import score_tokens
from jaxlm.text.documents import Document
from jaxlm.text.streams import PAD, is_unknown, sentence_spans
from jaxlm.text.tokenizer import Stream, Tokenizer
from jaxlm.text.vocabulary import RESERVED

_ORDER = 5
# Unicode's scalar values. Those that a speller lacks share its <unk> evenly.
_CHARACTERS = 0x110000 - 0x800


def train_speller(words: Tokenizer) -> TextModel:
    """A byte n-gram of a vocabulary. Each word counts once, as new words resemble rare ones."""
    tokenizer = Tokenizer("byte")
    stream = _encode(tokenizer, words._tokens[len(RESERVED) :])
    counts = ngram.count(stream, tokenizer.alphabet, _ORDER)
    return TextModel(ngram.estimate(counts, ngram.KneserNey()), tokenizer)


def check_speller(speller: Tokenizer, words: Tokenizer) -> None:
    if speller.unit not in ("char", "byte"):
        raise InputError(
            f"The spelling model is one of {speller.unit}s; give one trained with --unit char or "
            "--unit byte."
        )
    if extra := speller._normalizer.settings.items() - words._normalizer.settings.items():
        flags = " and ".join(sorted(f"--{name}" for name, _ in extra))
        raise InputError(
            f"The spelling model was trained with {flags}, unlike the word model, so different "
            "words would each get the whole probability of one spelling. Train the two alike."
        )


def spell(speller: TextModel, words: pa.Array) -> Float[np.ndarray, " words"]:
    """The log-probability that a line starts with each word, and then ends or has a space.

    That suits a speller trained on running text as well as one trained on a list of words.
    """
    model, alphabet = speller.model, speller.model.alphabet
    stream = _encode(speller.tokenizer, words)
    # Padding keeps a cache from seeing the words before.
    stream = np.insert(stream, np.flatnonzero(stream == alphabet.boundary) + 1, PAD)
    scores, ends = score_tokens(model, stream).astype(np.float64), stream == alphabet.boundary
    (space,) = speller.tokenizer.encode_prompt("a ")[1:]
    if space != alphabet.unknown:
        spaced = score_tokens(model, np.where(ends, space, stream))
        scores[ends] = np.logaddexp(scores[ends], spaced[ends])
    scores[is_unknown(stream, alphabet)] -= math.log(_CHARACTERS)
    return np.add.reduceat(scores, sentence_spans(stream, alphabet.boundary)[0])


def _encode(tokenizer: Tokenizer, words: pa.Array) -> Stream:
    """One word a line. These are not a file's first lines, so U+FEFF is a letter like any other."""
    data = "\n".join([*words.to_pylist(), ""]).encode()
    return tokenizer._encode([Document("the words", data, "utf-8", first_line=2)], True).stream
