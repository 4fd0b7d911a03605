"""The files of both training commands."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jaxlm
from jaxlm.errors import InputError
from jaxlm.storage.atomic import check_writable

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


def check_model_output(out: str, inputs: list[str]) -> None:
    """Before training: `--out *.txt`, with the model's name forgotten, must not cost a corpus."""
    check_writable(out, inputs)
    if ".arpa" in Path(out.lower()).suffixes:
        raise InputError(f"{out} would not be an ARPA file; use a name such as model.jaxlm.")
    occupied = os.path.exists(out) and os.path.getsize(out) > 0
    if occupied and not out.endswith(".jaxlm"):
        from jaxlm.storage.container import is_model_file

        if not is_model_file(out):
            raise InputError(
                f"{out} exists and is not a model; remove it, or choose another --out."
            )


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

    held_out = None if valid is None else jaxlm.read_text(valid, encoding=encoding)
    tokenizer, stream = jaxlm.tokenize(
        jaxlm.read_text(*corpus, encoding=encoding),
        unit=unit,
        min_count=min_count,
        max_size=max_vocab,
        vocabulary=None if vocab is None else jaxlm.read_text(vocab, encoding=encoding).lines(),
    )
    valid_stream = None if held_out is None else encode_corpus(tokenizer, held_out)[0]
    return TrainingData(tokenizer, stream, valid_stream, int((stream != jaxlm.PAD).sum()))
