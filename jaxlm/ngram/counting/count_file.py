"""Read and write count files. `docs/formats.md` describes the format.

A file holds a tokenizer, the unigram counts, and one run for each order from 2, in index order.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from operator import methodcaller

import numpy as np

from jaxlm.errors import InputError
from jaxlm.io import container, formats
from jaxlm.io.container import COUNTS, ArrayReader, Header, check_known, under
from jaxlm.io.outputs import STDOUT, PathLike, is_arpa_name
from jaxlm.io.sources import unreadable
from jaxlm.ngram.counting.runs import HostRun, Run, keys_of
from jaxlm.streams import Alphabet
from jaxlm.text import serialization
from jaxlm.text.tokenizer import Tokenizer

_COLUMNS = "contexts", "tokens", "counts"
_MAX_COUNT = 2**62


def check_name(path: PathLike) -> None:
    """Refuse to give a count file the name of a model, or that of standard output."""
    if path == STDOUT:
        raise InputError("Counts cannot go to standard output; name a file such as corpus.counts.")
    if is_arpa_name(path) or os.fspath(path).endswith(".jaxlm"):
        raise InputError(f"{path} is the name of a model; use one such as corpus.counts.")


def write(path: PathLike, tokenizer: Tokenizer, unigrams: np.ndarray, runs: Iterable[Run]) -> None:
    check_name(path)
    settings, arrays = serialization.encode_tokenizer(tokenizer)
    arrays, order = under("tokenizer", arrays) | {"1/counts": unigrams}, 1
    for columns in map(methodcaller("columns"), runs):  # No name holds on to a run's keys.
        order += 1
        arrays |= under(str(order), dict(zip(_COLUMNS, columns, strict=True)))
    header = {"order": order, "alphabet": astuple(tokenizer.alphabet), "tokenizer": settings}
    container.write(path, header, arrays, COUNTS)


def peek(path: PathLike, order: int | None = None) -> tuple[int, Alphabet, Header]:
    """Read only the order, the alphabet and the tokenizer's settings.

    A file that does not reach `order` is refused.
    """
    if formats.kind_of(os.fspath(path), [formats.COUNTS]) is None:
        try:  # Report a missing file as missing.
            os.stat(path)
        except OSError as error:
            raise unreadable(error) from None
        raise InputError(f"{path} is not a count file; give one from `jaxlm count` or Counts.save.")
    header = container.peek(path, COUNTS)
    with container.decoding(path):
        serialization.check_settings(header["tokenizer"])
        stored, alphabet = int(header["order"]), Alphabet(*header["alphabet"])
    if order is not None and stored < order:
        raise InputError(
            f"{path} was counted to order {stored}; pass `order={stored}`, or count its text again."
        )
    return stored, alphabet, header["tokenizer"]


def read(path: PathLike, order: int | None) -> tuple[Tokenizer, np.ndarray, Iterator[HostRun]]:
    """Return the tokenizer, the unigram counts and the runs up to `order` (default: all)."""
    stored, alphabet, _ = peek(path, order)
    header, arrays = container.read(path, COUNTS)
    reader = ArrayReader(arrays)
    with container.decoding(path):
        check_known("part", header, ("version", "order", "alphabet", "tokenizer"))
        tokens = reader.part("tokenizer").read_all()
        tokenizer = serialization.decode_tokenizer(header["tokenizer"], tokens, alphabet)
        unigrams = _checked(reader.read("1/counts"), alphabet.size, 0, _MAX_COUNT).astype(np.int64)

    def runs() -> Iterator[HostRun]:
        below = alphabet.size
        for n in range(2, (order or stored) + 1):
            with container.decoding(path):
                run = _run(reader.part(str(n)), below, alphabet.size)
            below = run.size
            yield run

    return tokenizer, unigrams, runs()


def _run(columns: ArrayReader, below: int, vocabulary: int) -> HostRun:
    rows = len(counts := columns.read("counts"))
    contexts = _checked(columns.read("contexts"), rows, 0, below)
    keys = keys_of(contexts, _checked(columns.read("tokens"), rows, 0, vocabulary))
    if (keys[1:] <= keys[:-1]).any():
        raise ValueError("the rows are out of order")
    return HostRun(keys, _checked(counts, rows, 1, _MAX_COUNT))


def _checked(column: np.ndarray, rows: int, low: int, high: int) -> np.ndarray:
    if column.shape != (rows,) or column.dtype not in (np.int32, np.int64):
        raise ValueError("a column differs from its table")
    if rows and not (low <= int(column.min()) and int(column.max()) < high):
        raise ValueError("a number is out of range")
    return column
