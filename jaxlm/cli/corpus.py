"""The corpora that commands read, and `jaxlm split`."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

import jaxlm
from jaxlm.cli import options
from jaxlm.cli.models import fixed_tokenizer, refuse
from jaxlm.cli.options import Reading, Tokens, Vocabulary, flags, input_paths  # noqa: F401
from jaxlm.cli.output import note
from jaxlm.errors import MAX_VOCABULARY, InputError

if TYPE_CHECKING:
    import numpy as np

    from jaxlm.text.corpus import Share

# The corpora that commands read, and the tokenizer that training gives them.

_SPECIAL_IDS = {"--boundary", "--unknown"}


class TrainingData(NamedTuple):
    tokenizer: "jaxlm.Tokenizer"
    stream: "np.ndarray"
    valid: "np.ndarray | None"
    # Of the whole corpus.
    tokens: int
    # Whether the ids were chosen here, by falling count.
    ranked: bool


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
    expect: Callable[[int], object] | None = None,
) -> TrainingData:
    """With `beside`, the path of the output, a long stream is a map of a file on that disk, and
    `memory` bounds the text that is held. A vocabulary that is not `ranked` is by first use.
    While the text is read, `expect` hears estimates of the stream's length.

    Each of many processes reads a share of the files, and with `own_share` gets only its stream.
    """
    from jaxlm.runtime import cluster
    from jaxlm.text.corpus import (
        Share,
        encode_corpus,
        encode_share,
        set_aside,
        tokenize_share,
        whole_stream,
    )
    from jaxlm.text.normalization import Normalizer

    alone = cluster.process_count() == 1
    if not alone:
        _refuse_pipes(*corpus, valid, vocabulary.vocab)
    tokenizer = preset(reading, tokens, vocabulary)
    held_out = [jaxlm.read_text(valid, **vars(reading))] if valid is not None else []
    read_whole = partial(jaxlm.read_text, *corpus, **vars(reading))
    if alone and (vocabulary.bpe is not None or (beside is None and ranked)):
        data = encode(read_whole(), held_out, reading, tokens, vocabulary, tokenizer)
        if beside is None:
            return data
        return data._replace(stream=set_aside(data.stream, beside, memory))

    share = Share(corpus, beside=beside, memory=memory, expect=expect, **vars(reading))
    if vocabulary.bpe is not None:
        with warnings.catch_warnings(action="ignore"):  # the share gives them
            tokenizer = _bpe(read_whole(), tokens, vocabulary)
    elif tokenizer is None:
        tokenizer = given(reading, _sized(tokens, vocabulary, held_out, share), vocabulary)
    if tokenizer is None:
        normalizer = Normalizer(tokens.lowercase, tokens.normalize)
        limits = vocabulary.min_count, vocabulary.max_vocab
        own = tokenize_share(share, tokens.unit or "word", normalizer, *limits, ranked)
    else:
        own, ranked = encode_share(share, tokenizer), False
    valid_stream = encode_corpus(own.tokenizer, *held_out)[0] if held_out else None
    stream = own.stream if own_share else whole_stream(share, own)
    return TrainingData(own.tokenizer, stream, valid_stream, own.tokens, ranked)


def preset(
    reading: Reading, tokens: Tokens, vocabulary: Vocabulary, split_punctuation: bool = False
) -> "jaxlm.Tokenizer | None":
    """Refuse flags that conflict, and return the tokenizer that a file defines, if one does.

    Call this before reading the corpus, so that a mistake costs no time.
    """
    if vocabulary.bpe is not None:
        others = flags(replace(tokens, lowercase=False, normalize=None)) | flags(vocabulary)
        refuse(others, "--bpe", *sorted(others.keys() - {"--bpe"}))
        return None
    if tokens.tokenizer or vocabulary.vocab:
        return given(reading, tokens, vocabulary, split_punctuation)
    if tokens.vocab_size is None and (tokens.unit == "id" or flags(tokens).keys() & _SPECIAL_IDS):
        tokens = replace(tokens, vocab_size=MAX_VOCABULARY)  # an array may give the real size
    given(reading, tokens, vocabulary)
    return None


def encode(
    text: "jaxlm.Text",
    held_out: list["jaxlm.Text"],
    reading: Reading,
    tokens: Tokens,
    vocabulary: Vocabulary,
    tokenizer: "jaxlm.Tokenizer | None" = None,
    split_punctuation: bool = False,
) -> TrainingData:
    """`read_training_data` for a text in memory. `tokenizer` is the result of `preset`."""
    from jaxlm.io.reader import as_corpus
    from jaxlm.streams import count_tokens
    from jaxlm.text.corpus import encode_corpus

    if vocabulary.bpe is not None:
        tokenizer = _bpe(text, tokens, vocabulary)
    elif tokenizer is None:
        tokenizer = given(reading, _sized(tokens, vocabulary, [text, *held_out]), vocabulary)
    ranked = tokenizer is None
    if tokenizer is None:
        tokenizer, stream = jaxlm.tokenize(
            text,
            unit=tokens.unit or "word",
            min_count=vocabulary.min_count,
            max_size=vocabulary.max_vocab,
            split_punctuation=split_punctuation,
            **_normal(tokens),
        )
    else:
        stream = encode_corpus(tokenizer, as_corpus(text, for_training=True))[0]
    valid_stream = encode_corpus(tokenizer, *held_out)[0] if held_out else None
    return TrainingData(tokenizer, stream, valid_stream, count_tokens(stream), ranked)


def _refuse_pipes(*paths: str | None) -> None:
    from jaxlm.io.sources import name_of

    for path in filter(None, paths):
        stored = os.path.isfile(path) or os.path.isdir(path)
        if path == "-" or (os.path.exists(path) and not stored):
            raise InputError(
                f"Many processes cannot share {name_of(path)}; give files that all can read."
            )


def _bpe(text: "jaxlm.Text", tokens: Tokens, vocabulary: Vocabulary) -> "jaxlm.Tokenizer | None":
    return jaxlm.train_bpe(text, vocabulary.bpe or 0, **_normal(tokens))


def given(
    reading: Reading, tokens: Tokens, vocabulary: Vocabulary, split_punctuation: bool = False
) -> "jaxlm.Tokenizer | None":
    """The tokenizer, unless it is to be learnt from the corpus."""
    from jaxlm.text.corpus import given_tokenizer

    if fixed := fixed_tokenizer(tokens):
        refuse(flags(vocabulary), "a tokenizer or ids", *flags(vocabulary))
        return fixed
    listed = None
    if vocabulary.vocab is not None:
        listed = jaxlm.read_text(vocabulary.vocab, encoding=reading.encoding, format="text").lines()
    limits = vocabulary.min_count, vocabulary.max_vocab
    normal = _normal(tokens) | {"split_punctuation": split_punctuation}
    return given_tokenizer(tokens.unit or "word", *limits, listed, **normal)


def _normal(tokens: Tokens) -> dict[str, Any]:
    return {"lowercase": tokens.lowercase, "normalize": tokens.normalize}


def _sized(
    tokens: Tokens, vocabulary: Vocabulary, texts: list["jaxlm.Text"], share: "Share | None" = None
) -> Tokens:
    """Arrays need no flag: they have as many ids as their largest needs."""
    from jaxlm.io.arrays import largest_id
    from jaxlm.io.reader import documents

    if tokens.tokenizer or vocabulary.vocab or tokens.unit not in (None, "id"):
        return tokens
    largest = [largest_id(d.ids) for text in texts for d in documents(text) if d.ids is not None]
    largest += share.largest_ids() if share else []
    if not (largest or tokens.unit):
        return tokens
    if tokens.boundary is None:
        note("Taking the id 0 as the end of a sentence; --boundary names another.")
    if tokens.vocab_size is not None:
        return tokens
    if not largest:
        raise InputError("--unit id needs --vocab-size, unless the ids are in a .npy file.")
    return replace(tokens, vocab_size=1 + max(*largest, tokens.boundary or 0, tokens.unknown or 0))


def split(
    corpus: options.Corpus,
    out: Annotated[
        str, Option(metavar="FOLDER", help="The folder for train.txt, valid.txt and test.txt.")
    ] = ".",
    valid: Annotated[
        float, Option(metavar="FRACTION", help="The fraction of the lines for validation.")
    ] = 0.1,
    test: Annotated[
        float, Option(metavar="FRACTION", help="The fraction of the lines for testing.")
    ] = 0.1,
    seed: options.Seed = 0,
    force: Annotated[bool, Option("--force", help="Replace the files if they exist.")] = False,
    *,
    reading: options.Reading,
) -> None:
    """Split text into training, validation and test files."""
    paths = options.input_paths(corpus)
    written = jaxlm.split_files(
        paths, out, valid=valid, test=test, seed=seed, force=force, **vars(reading)
    )
    for path, lines in written.items():
        print(path, lines, sep="\t")
