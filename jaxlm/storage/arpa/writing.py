"""A model to an ARPA file. Blocks of rows are formatted, and compressed, on all cores."""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlm import memory, threads
from jaxlm.errors import InputError
from jaxlm.model import Model
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.tables import Table, tables_of
from jaxlm.storage.arpa import spelling
from jaxlm.storage.arpa.reading import MISSING_UNKNOWN
from jaxlm.storage.atomic import PathLike, replacing
from jaxlm.storage.names import NO_ZEROS_IN_ARPA
from jaxlm.text import compression
from jaxlm.text.tokenizer import Tokenizer

_BLOCK_ROWS = 1 << 17
# For each token of the n-grams whose text is held: those of two orders.
_PEAK_BYTES = 24


def write(path: PathLike, model: Model, tokenizer: Tokenizer) -> None:
    if not isinstance(model, BackoffModel):
        raise InputError(
            f"ARPA holds only n-gram models, not a {type(model).__name__}; use .jaxlm."
        )
    size = _PEAK_BYTES * max(n * rows for n, rows in enumerate(np.ravel(model.sizes).tolist(), 1))
    memory.require(size // 2, f"writing {path}", "Free some memory, or prune the model.")
    tables = tables_of(model)
    if not all(np.isfinite(table.log_backoffs).all() for table in tables):
        raise InputError(NO_ZEROS_IN_ARPA)
    names = spelling.spell(tokenizer)
    if pc.index(names, spelling.UPPER_UNKNOWN).as_py() >= 0:
        warnings.warn(
            "The model has the word <UNK>, which KenLM will take for <unk>.", stacklevel=3
        )
    codec = compression.by_name(path)
    with replacing(path) as scratch, scratch.open("wb") as file:
        for part in _parts(model, tables, names, codec.pack if codec else lambda data: data):
            file.write(part)


def _parts(
    model: BackoffModel, tables: list[Table], names: pa.Array, pack: Callable[[Any], Any]
) -> Iterator[Any]:
    boundary, closed = model.alphabet.boundary, model.alphabet.unknown is None
    sizes = [len(table.tokens) for table in tables]
    sizes[0] += 1 + closed
    yield pack(
        ("\\data\\\n" + "".join(f"ngram {n}={size}\n" for n, size in enumerate(sizes, 1))).encode()
    )

    # The boundary is two unigrams: `<s>` takes its back-off weight, and `</s>` its probability.
    opening, backoffs = tables[0].log_backoffs[boundary], tables[0].log_backoffs.copy()
    backoffs[boundary] = 0
    markers = [(spelling.START, 0.0, opening)]
    markers += [(spelling.UNKNOWN, MISSING_UNKNOWN * math.log(10), 0.0)] * closed
    words, probs, weights = zip(*markers, strict=True)
    top = model.order == 1
    yield pack(b"\n\\1-grams:\n")
    yield pack(_lines(pa.array(words, names.type), np.array(probs), np.array(weights), top))
    yield pack(_lines(names, tables[0].log_probs, backoffs, top))

    opens = np.arange(len(names)) == boundary
    contexts = pa.chunked_array([pc.if_else(opens, spelling.START, names)])
    for order, table in enumerate(tables[1:], 2):
        yield pack(f"\n\\{order}-grams:\n".encode())
        top, texts = order == model.order, []
        block = partial(_block, table, contexts, names, top, pack)
        for grams, part in threads.streamed(block, range(0, len(table.tokens), _BLOCK_ROWS)):
            texts += [] if top else [grams]
            yield part
        contexts = pa.chunked_array(texts, names.type)
    yield pack(b"\n\\end\\\n")


def _block(
    table: Table,
    contexts: pa.ChunkedArray,
    names: pa.Array,
    top: bool,
    pack: Callable[[Any], Any],
    start: int,
) -> tuple[pa.Array, Any]:
    """The text of some n-grams, which the next order reuses for its contexts, and their lines."""
    rows = Table(*(column[start : start + _BLOCK_ROWS] for column in table))
    first, last = rows.contexts[0], rows.contexts[-1]
    before = contexts[first : last + 1].combine_chunks().take(rows.contexts - first)
    grams = _joined(" ", before, names.take(rows.tokens))
    return grams, pack(_lines(grams, rows.log_probs, rows.log_backoffs, top))


def _lines(
    grams: pa.Array, log_probs: np.ndarray, log_backoffs: np.ndarray, top: bool
) -> pa.Buffer:
    """A number has the fewest digits that read back as the same float32."""
    probs = _log10(np.minimum(log_probs, 0)).cast(grams.type)
    if top:
        lines = _joined("", probs, "\t", grams, "\n")
    else:
        backoffs = _log10(log_backoffs).dictionary_encode()  # most are one of a few values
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
