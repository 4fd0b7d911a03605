"""Encode whole documents, line breaks included, as a large language model reads them."""

from collections.abc import Callable, Iterator, Sequence
from heapq import nlargest
from itertools import chain

import numpy as np
from jaxtyping import Int

from jaxlm.errors import check_tokens
from jaxlm.io.documents import Document, record_texts
from jaxlm.runtime import memory, threads
from jaxlm.streams import PAD
from jaxlm.text.assembly import EncodedText
from jaxlm.text.words import Normalizer

# A thread gets about this many characters at a time. No document is cut, since that may change ids.
_BATCH_CHARACTERS = 1 << 18

_Split = Callable[[list[str]], list[list[int]]]


def encode(
    documents: Sequence[Document],
    normalizer: Normalizer,
    split: _Split,
    boundary: int,
    peak_bytes: int,
    keep_blank: bool,
) -> EncodedText:
    """Encode each file or record with `split`, end it with the boundary, and put `PAD` between.

    `split` needs `peak_bytes` of memory for each byte of text. A text without any token is left
    out, unless `keep_blank` is set. A text that names the boundary is several sentences.
    """
    grouped = [[*map(normalizer.apply_to_str, record_texts(each))] for each in documents]
    texts = [*chain.from_iterable(grouped)]
    sizes = np.array([len(text.encode()) for text in texts], np.int64)
    _require_memory(documents, sizes, peak_bytes)

    def encode_batch(batch: list[str]) -> tuple[np.ndarray, np.ndarray]:
        rows = split(batch)
        ids = np.fromiter(chain.from_iterable((*row, boundary, PAD) for row in rows), np.int32)
        return ids, np.fromiter(map(len, rows), np.int64)

    stream, lengths = map(
        np.concatenate, zip(*threads.each(encode_batch, [*_batches(texts)]), strict=True)
    )
    check_tokens(len(stream))
    kept = (lengths > 0) | keep_blank
    ends = np.flatnonzero(stream == boundary).searchsorted(np.cumsum(lengths + 2))
    bounds = np.cumsum([0, *map(len, grouped)])
    return EncodedText(
        stream=stream[kept.repeat(lengths + 2)][:-1],
        sizes=np.diff(np.append(0, np.cumsum(sizes * kept))[bounds]).tolist(),
        sentences=np.diff(ends, prepend=0) * kept,
    )


def _batches(texts: list[str]) -> Iterator[list[str]]:
    """Yield consecutive texts in one or more lists."""
    start = size = 0
    for n, text in enumerate(texts):
        if size >= _BATCH_CHARACTERS:
            yield texts[start:n]
            start, size = n, 0
        size += len(text)
    yield texts[start:]


def _require_memory(
    documents: Sequence[Document], sizes: Int[np.ndarray, " texts"], peak_bytes: int
) -> None:
    """Check that the stream fits, and that the longest texts can be split at the same time."""
    if (total := int(sizes.sum())) >= _BATCH_CHARACTERS:
        needed = 5 * total + peak_bytes * sum(nlargest(threads.cores(), sizes.tolist()))
        names = ", ".join(dict.fromkeys(document.origin for document in documents))
        memory.require(needed, f"tokenizing {names:.200}", "Divide it into shorter documents.")
