"""Write a back-off model as an ARPA file, formatting and compressing blocks of rows on all cores.

Each section is sorted in the order of the unigrams, because IRSTLM would otherwise miss n-grams.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlm.errors import InputError
from jaxlm.io import formats, sources
from jaxlm.io.outputs import NO_ZEROS_IN_ARPA, PathLike, writing
from jaxlm.model import Model
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.tables import NgramTable, RowIndices, tables_of
from jaxlm.runtime import memory, threads
from jaxlm.storage import arpa_tokens
from jaxlm.text.tokenizer import Tokenizer

_BLOCK_ROWS = 1 << 17
# The text of two orders is held at once. This is the memory for each token of the larger one.
_PEAK_BYTES = 24


class _Written(NamedTuple):
    """The n-grams of one order in the file's order, with their text and their rows in the table."""

    texts: pa.ChunkedArray
    rows: RowIndices


def write(path: PathLike, model: Model, tokenizer: Tokenizer) -> None:
    if not isinstance(model, BackoffModel):
        raise InputError(
            f"ARPA holds only n-gram models, not a {type(model).__name__}; use .jaxlm. In Python, "
            "`jaxlm.merge` makes one n-gram model from a mixture of them."
        )
    size = _PEAK_BYTES * max(n * rows for n, rows in enumerate(np.ravel(model.sizes).tolist(), 1))
    memory.require(size // 2, f"writing {path}", "Free some memory, or prune the model.")
    tables = tables_of(model)
    if not all(np.isfinite(table.log_backoffs).all() for table in tables):
        raise InputError(NO_ZEROS_IN_ARPA)
    names = arpa_tokens.token_names(tokenizer)
    if pc.index(names, arpa_tokens.UPPER_UNKNOWN).as_py() >= 0:
        warnings.warn(
            "The model has the word <UNK>, which KenLM will take for <unk>.", stacklevel=3
        )
    comment, compression = arpa_tokens.comment_for(tokenizer), sources.compression_for(path)
    compress = compression.compress if compression else lambda data: data
    with writing(path, formats.ARPA) as write_bytes:
        for part in _parts(model, tables, comment, names, compress):
            write_bytes(memoryview(part))


def _parts(
    model: BackoffModel,
    tables: list[NgramTable],
    comment: str,
    names: pa.Array,
    compress: Callable[[Any], Any],
) -> Iterator[Any]:
    """Yield the file's content in parts, each of which is compressed on its own."""
    boundary, closed = model.alphabet.boundary, model.alphabet.unknown is None
    sizes = [len(table.tokens) for table in tables]
    sizes[0] += 1 + closed
    counts = "".join(f"ngram {n}={size}\n" for n, size in enumerate(sizes, 1))
    yield compress(f"{comment}\\data\\\n{counts}\n\\1-grams:\n".encode())

    # The boundary is two unigrams: `<s>` takes its back-off weight, and `</s>` its probability.
    # They are listed together, so that the order of the unigrams is that of the ids.
    weights = np.stack([tables[0].log_probs, tables[0].log_backoffs])
    markers = [(arpa_tokens.START, 0.0, weights[1, boundary])]
    markers += [(arpa_tokens.UNKNOWN, arpa_tokens.MISSING_UNKNOWN * math.log(10), 0.0)] * closed
    weights[1, boundary] = 0
    words, probs, backoffs = zip(*markers, strict=True)
    unigrams = pa.concat_arrays([names[:boundary], pa.array(words, names.type), names[boundary:]])
    parts = weights[:, :boundary], [probs, backoffs], weights[:, boundary:]
    log_probs, log_backoffs = np.hstack(parts)
    yield compress(_lines(unigrams, log_probs, log_backoffs, model.order == 1))

    ids = tables[0].tokens
    first_words = pc.if_else(ids == boundary, arpa_tokens.START, names)
    contexts = _Written(pa.chunked_array([first_words]), ids)
    for order, table in enumerate(tables[1:], 2):
        yield compress(f"\n\\{order}-grams:\n".encode())
        top, texts, rows = order == model.order, [], np.empty_like(table.tokens)
        starts, done = _starts(table.contexts, len(contexts.rows)), 0
        block = partial(_block, table, starts, contexts, names, top, compress)
        for grams, some, part in threads.streamed(block, _spans(starts, contexts.rows)):
            if not top:
                texts.append(grams)
                rows[done : done + len(some)] = some
                done += len(some)
            yield part
        contexts = _Written(pa.chunked_array(texts, names.type), rows)
    yield compress(b"\n\\end\\\n")


def _starts(contexts: RowIndices, size: int) -> RowIndices:
    """Return the offsets at which the rows of each of `size` contexts start in a sorted column."""
    starts = np.zeros(size + 1, np.int32)
    np.cumsum(np.bincount(contexts, minlength=size), out=starts[1:])
    return starts


def _spans(starts: RowIndices, contexts: RowIndices) -> list[slice]:
    """Cut the contexts into spans that have about `_BLOCK_ROWS` continuations each."""
    ends = np.cumsum(np.diff(starts).take(contexts), dtype=np.int32)
    cuts = np.searchsorted(ends, np.arange(0, starts[-1], _BLOCK_ROWS, dtype=np.int32), "right")
    return [slice(*pair) for pair in pairwise([*np.unique(cuts).tolist(), len(contexts)])]


def _block(
    table: NgramTable,
    starts: RowIndices,
    contexts: _Written,
    names: pa.Array,
    top: bool,
    compress: Callable[[Any], Any],
    span: slice,
) -> tuple[pa.Array, RowIndices, Any]:
    """Return the text, the rows and the file's lines of the n-grams that continue some contexts.

    The next order reuses the text and the rows as its own contexts.
    """
    firsts = starts.take(contexts.rows[span])
    sizes = starts[1:].take(contexts.rows[span]) - firsts
    owners = np.repeat(np.arange(len(sizes)), sizes)
    rows = np.arange(len(owners)) + (firsts - np.cumsum(sizes) + sizes).take(owners)
    rows = rows.take(np.argsort(owners * len(names) + table.tokens.take(rows), kind="stable"))
    ids, log_probs, log_backoffs = (column.take(rows) for column in table[1:])
    grams = _joined(" ", contexts.texts[span].combine_chunks().take(owners), names.take(ids))
    return grams, rows, compress(_lines(grams, log_probs, log_backoffs, top))


def _lines(
    grams: pa.Array, log_probs: np.ndarray, log_backoffs: np.ndarray, top: bool
) -> pa.Buffer:
    """Format n-grams as lines, using the fewest digits that read back as the same float32."""
    probs = _log10(np.minimum(log_probs, 0)).cast(grams.type)
    if top:
        lines = _joined("", probs, "\t", grams, "\n")
    else:
        backoffs = _log10(log_backoffs).dictionary_encode()  # A few values are very common.
        endings = _joined("", backoffs.dictionary.cast(grams.type), "\n").take(backoffs.indices)
        lines = _joined("\t", probs, grams, endings)
    _, offsets, data = lines.buffers()
    return data[: int(np.frombuffer(offsets, np.int64)[len(lines)])]


def _log10(logs: np.ndarray) -> pa.Array:
    return pa.array((logs / np.float64(math.log(10))).astype(np.float32) + 0)


def _joined(separator: str, *columns: pa.Array | str) -> pa.Array:
    parts = (*columns, separator)
    typed = (pa.scalar(x, pa.large_string()) if isinstance(x, str) else x for x in parts)
    return pc.binary_join_element_wise(*typed)
