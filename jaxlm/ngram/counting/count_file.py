"""The counts of a corpus, with their tokenizer. `docs/scaling.md` describes the format."""

from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from jaxlm.errors import MAX_ORDER
from jaxlm.io import container
from jaxlm.io.container import COUNTS, Arrays, Header, check_known, take, under
from jaxlm.io.outputs import PathLike
from jaxlm.ngram.counting.merge import Tally
from jaxlm.ngram.counting.runs import Run, keys_of
from jaxlm.streams import Alphabet
from jaxlm.text import serialization
from jaxlm.text.tokenizer import Tokenizer


class Counted(NamedTuple):
    """A vocabulary that was learnt is whole, and in order of first use, so that adding text later
    gives the ids that one corpus would.
    """

    tokenizer: Tokenizer
    tally: Tally


def save(path: PathLike, counted: Counted) -> None:
    """The tally is used up."""
    tokenizer, (unigrams, runs) = counted
    settings, arrays = serialization.encode_tokenizer(tokenizer)
    alphabet = astuple(tokenizer.alphabet)
    header = {"order": len(runs) + 1, "alphabet": alphabet, "tokenizer": settings}
    arrays = under("tokenizer", arrays) | {"1/counts": unigrams}
    for n in range(2, len(runs) + 2):
        columns = zip(("contexts", "tokens", "counts"), runs.pop(0).columns(), strict=True)
        arrays |= under(str(n), dict(columns))
    container.write(path, header, arrays, COUNTS)


def peek(path: PathLike) -> tuple[int, Alphabet, Header]:
    """The order, the alphabet and the tokenizer's settings, without reading the counts."""
    header = container.peek(path, COUNTS)
    with container.decoding(path):
        settings = header["tokenizer"]
        serialization.check_settings(settings)
        return int(header["order"]), Alphabet(*header["alphabet"]), settings


def load(path: PathLike, order: int = MAX_ORDER) -> Counted:
    """Without the n-grams above `order`."""
    header, arrays = container.read(path, COUNTS)
    with container.decoding(path):
        check_known("part", header, ("version", "order", "alphabet", "tokenizer"))
        alphabet = Alphabet(*header["alphabet"])
        tokenizer = serialization.decode_tokenizer(
            header["tokenizer"], take("tokenizer", arrays), alphabet
        )
        tally = Tally(_column(arrays, "1/counts", alphabet.size, 0, 2**62).astype(np.int64), [])
        for n in range(2, min(header["order"], order) + 1):
            rows = len(arrays[f"{n}/counts"])
            contexts = _column(arrays, f"{n}/contexts", rows, 0, tally.sizes[-1])
            keys = keys_of(contexts, _column(arrays, f"{n}/tokens", rows, 0, alphabet.size))
            if (keys[1:] <= keys[:-1]).any():
                raise ValueError("the rows are out of order")
            tally.runs.append(Run(keys, _column(arrays, f"{n}/counts", rows, 1, 2**62)))
        return Counted(tokenizer, tally)


def load_tokenizer(path: PathLike) -> Tokenizer:
    return load(path, order=1).tokenizer


def _column(arrays: Arrays, name: str, rows: int, low: int, high: int) -> np.ndarray:
    column = arrays.pop(name)
    if column.shape != (rows,) or column.dtype not in (np.int32, np.int64):
        raise ValueError("a column differs from its table")
    if rows and not (low <= int(column.min()) and int(column.max()) < high):
        raise ValueError("a number is out of range")
    return column
