"""The text that both training commands start from."""

from typing import TYPE_CHECKING, NamedTuple

import jaxlm
from jaxlm.errors import InputError

if TYPE_CHECKING:
    import numpy as np


class TrainingData(NamedTuple):
    tokenizer: "jaxlm.Tokenizer"
    stream: "np.ndarray"
    valid: "np.ndarray | None"
    tokens: int


def input_paths(corpus: list[str], *others: str | None) -> list[str]:
    paths = [*corpus, *filter(None, others)]
    if paths.count("-") > 1:
        raise InputError("Standard input can be read only once; give files for the rest.")
    return paths


def read_training_data(
    corpus: list[str],
    valid: str | None,
    vocab: str | None,
    *,
    unit: str,
    min_count: int,
    max_vocab: int | None,
    encoding: str | None,
) -> TrainingData:
    from jaxlm.text.tokenizer import encode_corpus
    from jaxlm.text.vocabulary import read_list

    held_out = None if valid is None else jaxlm.read_text(valid, encoding=encoding)
    tokenizer, stream = jaxlm.tokenize(
        jaxlm.read_text(*corpus, encoding=encoding),
        unit=unit,
        min_count=min_count,
        max_size=max_vocab,
        vocabulary=None if vocab is None else read_list(vocab, encoding),
    )
    valid_stream = None if held_out is None else encode_corpus(tokenizer, held_out)[0]
    return TrainingData(tokenizer, stream, valid_stream, int((stream != jaxlm.PAD).sum()))
