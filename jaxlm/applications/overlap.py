"""Measure how much of each line or record of a text occurs in an indexed corpus."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxlm.applications.phrases import suffix_array_of
from jaxlm.errors import InputError, check_integer
from jaxlm.inference.blocks import BlockFunction
from jaxlm.io.documents import Document
from jaxlm.io.paths import Paths, as_paths
from jaxlm.io.reader import Reader, read_options
from jaxlm.ngram import segments
from jaxlm.runtime import devices
from jaxlm.streams import PAD, sentence_spans
from jaxlm.suffixes import SuffixArray
from jaxlm.text.assembly import EncodedText
from jaxlm.text_model import TextModel

_COLUMNS = "longest_match", "coverage", "tokens", "line"
# Matching a block holds this many bytes for each token and each doubling of the block's length.
_BYTES_FOR_LEVEL = 16


@dataclass(frozen=True, eq=False)
class Overlap:
    """The overlap with a corpus of consecutive lines or records of one file.

    The arrays have the shape `[rows]`. The ends of a record's lines must match the corpus's too,
    but they are not counted as tokens.

    Attributes:
        file: The name of the file.
        line: The number of each line or record in its file, from 1.
        tokens: The number of tokens in each.
        longest_match: The most consecutive tokens that occur in the corpus.
        coverage: The share of the tokens that lie within a match of at least `length` tokens. It is
            0 if there are no tokens.
    """

    file: str
    line: Int[np.ndarray, " rows"]
    tokens: Int[np.ndarray, " rows"]
    longest_match: Int[np.ndarray, " rows"]
    coverage: Float[np.ndarray, " rows"]

    def to_dicts(self) -> Iterator[dict[str, Any]]:
        """Convert the results to dictionaries. This method runs on the host.

        Returns:
            An iterator over one dictionary of the attributes for each line or record.
        """
        for values in zip(*(getattr(self, name).tolist() for name in _COLUMNS), strict=True):
            yield dict(zip(_COLUMNS, values, strict=True), file=self.file)


def overlap(index: TextModel, *paths: Paths, length: int = 8, **reading: Any) -> Iterator[Overlap]:
    """Match each line or record of some files against a corpus, as `jaxlm overlap` does.

    This function runs on the host, and reads a few megabytes at a time.

    Args:
        index: The result of `build_index`, or its file as `TextModel.load` opens it.
        *paths: Files or folders, compressed or not, or lists of them. "-" is standard input.
        length: The fewest tokens that a match needs to count towards the coverage.
        **reading: `encoding`, `field`, `format` and `skip_bad`, as in `read_text`.

    Returns:
        An iterator over batches of results, in the order of the input. A line or record that was
            skipped as bad has no result.

    Examples:
        >>> index = jaxlm.build_index("names.txt", unit="char")
        >>> (batch,) = jaxlm.overlap(index, "names.txt", length=2)
        >>> bool((batch.longest_match == batch.tokens).all()), float(batch.coverage.min())
        (True, 1.0)
    """
    array, tokenizer = suffix_array_of("overlap", index), index.tokenizer
    check_integer("`length`", length, 1)
    named = as_paths(paths, "use `index.model.match_lengths` for ids in memory")
    reader = Reader(named, read_options(reading), live=True, whole=tokenizer.documents)

    def batches() -> Iterator[Overlap]:
        rows = 0
        for document in reader.stream(raw=tokenizer.unit == "byte"):
            coded = tokenizer.encode_documents([document], keep_blank=True)
            ids, firsts, lines = _rows(document, coded, array.alphabet.boundary)
            if len(firsts):
                rows += len(firsts)
                yield Overlap(document.name, lines, *_measures(array, ids, firsts, length))
        cause = "all its records are bad" if reader.rejects.count else "it is empty"
        reader.rejects.report()
        if not rows:
            raise InputError(f"There is nothing to match in {reader}: {cause}. Give some text.")

    return batches()


def _rows(document: Document, coded: EncodedText, boundary: int) -> tuple[np.ndarray, ...]:
    """Put `PAD` before each line or record. Return the ids, those places, and the rows' numbers."""
    starts, _ = sentence_spans(coded.stream, boundary)
    counts = np.ones(len(starts), int) if coded.sentences is None else coded.sentences
    firsts = starts[(np.cumsum(counts) - counts)[counts > 0]]
    lines = document.first_line + np.arange(len(counts))
    numbers = np.array(document.records.places if document.records else lines)[counts > 0]
    return np.insert(coded.stream, firsts, PAD), firsts + np.arange(len(firsts)), numbers


def _measures(
    array: SuffixArray, ids: np.ndarray, firsts: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the tokens, the longest match and the coverage of the rows that start at `firsts`."""
    places, counted = np.arange(len(ids)), (ids != PAD) & (ids != array.alphabet.boundary)
    starts = places + 1 - _match_lengths(array, ids, firsts)
    totals = np.append(np.int64(0), counted.cumsum())
    lengths = totals[1:] - totals[starts]
    # A token is covered if a long match that ends there or later starts there or earlier.
    earliest = np.minimum.accumulate(np.where(lengths >= length, starts, len(ids))[::-1])[::-1]
    tokens, covered = np.add.reduceat([counted, counted & (earliest <= places)], firsts, 1, int)
    return tokens, np.maximum.reduceat(lengths, firsts), covered / np.maximum(tokens, 1)


def _match_lengths(array: SuffixArray, ids: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """Find the match lengths in blocks of whole rows, so that no match is cut short."""
    bounds = [0, *firsts[1:].tolist(), len(ids)]
    blocks = segments.cut(len(firsts), bounds.__getitem__, segments.common_size([len(ids)]))
    size = max(block.size for block in blocks)
    work, remedy = f"matching {size:,} tokens at once", "Divide the longest line or record."
    devices.require_memory(size * size.bit_length() * _BYTES_FOR_LEVEL, work, remedy)
    program = BlockFunction(SuffixArray.match_lengths, (array,))

    def match(block: segments.Block) -> np.ndarray:
        return np.asarray(program(block.read(ids, PAD)))[: block.rows.stop - block.rows.start]

    return np.concatenate(segments.each(match, blocks))
