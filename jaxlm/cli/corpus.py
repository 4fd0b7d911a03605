"""The corpora that commands read, and the tokenizer that training gives them."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jaxlm
from jaxlm.cli.models import fixed_tokenizer, refuse
from jaxlm.cli.options import Reading, Tokens, Vocabulary, flags
from jaxlm.cli.output import note
from jaxlm.errors import InputError, check_choice

if TYPE_CHECKING:
    import numpy as np


class TrainingData(NamedTuple):
    tokenizer: "jaxlm.Tokenizer"
    stream: "np.ndarray"
    valid: "np.ndarray | None"
    tokens: int
    # Whether the ids were chosen here, by falling count.
    ranked: bool


def input_paths(corpus: list[str], *others: str | None) -> list[str]:
    paths = [*corpus, *filter(None, others)]
    if paths.count("-") > 1:
        raise InputError("Standard input can be read only once; give files for the rest.")
    return paths


def read_training_data(
    corpus: list[str],
    valid: str | None,
    reading: Reading,
    tokens: Tokens,
    vocabulary: Vocabulary,
    *,
    beside: str | None = None,
    memory: int | None = None,
    ranked: bool = True,
    own_share: bool = False,
) -> TrainingData:
    check_unit(tokens)
    held_out = [jaxlm.read_text(valid, **vars(reading))] if valid is not None else []
    return encode(jaxlm.read_text(*corpus, **vars(reading)), held_out, reading, tokens, vocabulary)


def check_unit(tokens: Tokens) -> None:
    check_choice("--unit", tokens.unit or "word", ("word", "char", "byte", "id"))


def encode(
    text: "jaxlm.Text",
    held_out: list["jaxlm.Text"],
    reading: Reading,
    tokens: Tokens,
    vocabulary: Vocabulary,
) -> TrainingData:
    from jaxlm.text.corpora import encode_corpus

    normal: dict[str, Any] = {"lowercase": tokens.lowercase, "normalize": tokens.normalize}
    if vocabulary.bpe is not None:
        others = flags(replace(tokens, lowercase=False, normalize=None)) | flags(vocabulary)
        refuse(others, "--bpe", *sorted(others.keys() - {"--bpe"}))
        tokenizer = jaxlm.train_bpe(text, vocabulary.bpe, **normal)
    elif fixed := fixed_tokenizer(_sized(tokens, vocabulary, [text, *held_out])):
        refuse(flags(vocabulary), "a tokenizer or ids", *flags(vocabulary))
        tokenizer = fixed
    else:
        tokenizer = None
    ranked = tokenizer is None and vocabulary.vocab is None and tokens.unit != "byte"
    if tokenizer is None:
        listed = vocabulary.vocab
        tokenizer, stream = jaxlm.tokenize(
            text,
            unit=tokens.unit or "word",
            min_count=vocabulary.min_count,
            max_size=vocabulary.max_vocab,
            vocabulary=None if listed is None else _lines(listed, reading),
            **normal,
        )
    else:
        stream = encode_corpus(tokenizer, text)[0]
    valid_stream = encode_corpus(tokenizer, *held_out)[0] if held_out else None
    return TrainingData(tokenizer, stream, valid_stream, int((stream != jaxlm.PAD).sum()), ranked)


def _lines(path: str, reading: Reading) -> list[str]:
    return jaxlm.read_text(path, encoding=reading.encoding, format="text").lines()


def _sized(tokens: Tokens, vocabulary: Vocabulary, texts: list["jaxlm.Text"]) -> Tokens:
    """Arrays need no flag: they have as many ids as their largest needs."""
    from jaxlm.text.reading import documents

    arrays = [d.ids for text in texts for d in documents(text) if d.ids is not None]
    named = tokens.tokenizer or vocabulary.vocab or tokens.unit not in (None, "id")
    if named or not (arrays or tokens.unit):
        return tokens
    if tokens.boundary is None:
        note("Taking the id 0 as the end of a sentence; --boundary names another.")
    if tokens.vocab_size is not None:
        return tokens
    if not arrays:
        raise InputError("--unit id needs --vocab-size, unless the ids are in a .npy file.")
    largest = [ids.max(initial=0) for ids in arrays if ids.dtype.kind in "iu"]
    size = 1 + max(int(n or 0) for n in (*largest, tokens.boundary, tokens.unknown, 0))
    return replace(tokens, vocab_size=size)
