"""Read an ARPA file into a back-off model.

`read` finds the sections, numbers the unigrams, and then parses each higher order in blocks of
lines on all cores. One order is indexed while the next is parsed.
"""

import math
import re
import warnings
from collections.abc import Iterator
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, Int

from jaxlm.errors import MAX_ORDER, MAX_TOKENS, InputError
from jaxlm.io.documents import Block, blocks
from jaxlm.io.sources import Source
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.tables import DuplicateError, NgramTable, UnsortedTable, from_unsorted
from jaxlm.runtime import memory, threads
from jaxlm.storage import arpa_tokens
from jaxlm.storage.arpa_tokens import MISSING_UNKNOWN, START_ID, bad_line
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.words import Fields, Lexicon, Passage, fields

# With smaller blocks, the threads lose more in passing the GIL than they gain from the cache.
_BLOCK_BYTES = 1 << 22
# A section's declared size is believed up to this many rows. Beyond that, its arrays grow.
_TRUSTED_ROWS, _GROWTH = 1 << 23, 4
# Besides its ids, an n-gram takes this much memory on its way into a model.
_PEAK_BYTES = 60
# IRSTLM rounds the log10 probability of a word that is certain to just above 0.
_ROUNDING = 1e-4
# Sums of weights must stay finite in float32.
_LARGEST_WEIGHT = 1e30
# A warning says when missing tokens add more than this to the total unigram probability.
_NOTABLE_EXCESS = 0.01

_HEADING = re.compile(rb"[ \t]*(\\.*)\n")
_COUNT = re.compile(rb"\s*ngram\s+(\d{1,9})\s*=\s*(\d{1,30})\s*")


class _Heading(NamedTuple):
    """A line that starts with a backslash. One with no text stands for the end of the file."""

    text: bytes
    line: int


class _Section(NamedTuple):
    """The lines of one order. Its blocks must be read before the next section is requested."""

    order: int
    line: int
    declared: int
    is_top: bool
    blocks: Iterator[Block]


class _Entries(NamedTuple):
    """The line numbers and weights of a block's n-grams. The weights are natural logs."""

    lines: Int[np.ndarray, " rows"]
    log_probs: Float[np.ndarray, " rows"]
    log_backoffs: Float[np.ndarray, " rows"]


class _Words(NamedTuple):
    """The unigrams with their ids: a lexicon, and the rare words that the lexicon may miss."""

    lexicon: Lexicon
    ids: np.ndarray
    rare: pa.Array
    rare_ids: np.ndarray


class _Missed(NamedTuple):
    """Words that must be looked up as strings, with each one's position in its n-gram and row."""

    texts: pa.Array
    places: np.ndarray
    rows: np.ndarray


_Groups = Iterator[tuple[_Heading, Iterator[tuple[_Heading, Block]]]]


class _Columns:
    """The n-grams of a section. Touching fresh memory is slow, so each row is written only once."""

    def __init__(self, name: str, section: _Section) -> None:
        self._name, self._section, self.rows = name, section, 0
        self._ids, self._weights = np.empty((section.order, 0), np.int32), np.empty((2, 0), "f4")
        # These hold each row at which the difference between line and row changes, and its value.
        self._steps: list[np.ndarray] = []

    @property
    def ids(self) -> np.ndarray:
        return self._ids[:, : self.rows]

    @property
    def weights(self) -> np.ndarray:
        """The log-probabilities and the log back-off weights, with shape (2, rows)."""
        return self._weights[:, : self.rows]

    def lines(self, rows: np.ndarray) -> np.ndarray:
        """Return the line of the file that each row came from."""
        firsts, offsets = np.concatenate(self._steps, axis=1)
        return rows + offsets[np.searchsorted(firsts, rows, "right") - 1]

    def add(self, entries: _Entries, ids: np.ndarray) -> None:
        start, stop = self.rows, self.rows + len(entries.lines)
        if stop > self._ids.shape[1]:
            self._grow(stop)
        self._ids[:, start:stop] = ids
        self._weights[0, start:stop], self._weights[1, start:stop] = entries[1:]
        offsets = entries.lines - np.arange(start, stop)
        changes = np.flatnonzero(np.diff(offsets, prepend=0))
        self._steps.append(np.stack([changes + start, offsets[changes]]))
        self.rows = stop

    def _grow(self, least: int) -> None:
        size = max(_GROWTH * least, _TRUSTED_ROWS)
        size = min(size, self._section.declared) if least <= self._section.declared else 2 * least
        needed = min(size, _GROWTH * least) * (_PEAK_BYTES + 4 * self._section.order)
        memory.require(needed, f"reading {self._name}", "Free some memory, or prune the model.")
        old = self.ids, self.weights
        self._ids, self._weights = (np.empty((len(x), size), x.dtype) for x in old)
        self.ids[:], self.weights[:] = old


def read(
    source: Source, options: arpa_tokens.TokenOptions, encoding: str | None
) -> tuple[BackoffModel, Tokenizer]:
    """Return the model, whose leaves are NumPy arrays, and its tokenizer."""
    name, (description, sections) = source.name, _outline(source, encoding)
    names, weights, lines = _read_unigrams(name, sections)
    numbering = arpa_tokens.number_unigrams(name, names, lines, options, description)
    # The most probable words come first, so that they stay in the processor's cache together.
    alphabet, ranked = numbering.tokenizer.alphabet, np.argsort(-weights[0])
    lexicon = Lexicon(names.take(ranked))
    rare = ranked[lexicon.missed()]
    words = _Words(lexicon, numbering.ids[ranked], names.take(rare), numbering.ids[rare])
    found: list[tuple[_Columns, np.ndarray]] = []

    def higher_orders() -> Iterator[UnsortedTable]:
        for section in sections:
            columns, missed = _read_section(name, section, sections, words)
            _look_up(name, columns, missed, words)
            table, reachable = _reachable(columns, alphabet.boundary)
            found.append((columns, reachable))
            yield table

    try:
        model = from_unsorted(_unigram_table(name, weights, numbering), higher_orders(), alphabet)
    except DuplicateError as repeat:
        order, *rows = repeat.args
        columns, reachable = found[order - 2]
        first, second = columns.lines(np.flatnonzero(reachable)[rows])
        cause = f"this {order}-gram is on line {first} too"
        raise bad_line(name, second, cause, "Remove one") from None
    return model, numbering.tokenizer


def _read_unigrams(
    name: str, sections: Iterator[_Section]
) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Return the words, weights and lines of the unigrams.

    Widely used wav2vec2 recipes add a second `</s>`. As in KenLM, only the first is kept.
    """
    columns, (names, _, _) = _read_section(name, next(sections), sections, None)
    lines, kept = columns.lines(np.arange(len(names))), np.ones(len(names), bool)
    ends = pc.indices_nonzero(pc.equal(names, arpa_tokens.END)).to_numpy()
    kept[ends[1:]] = False
    if len(ends) > 1:
        warnings.warn(
            f"{name}, line {lines[ends[1]]}: the unigram </s> is on line {lines[ends[0]]} too. "
            "The first one is used, as in KenLM.",
            stacklevel=2,
        )
    return names.filter(kept), columns.weights[:, kept], lines[kept]


def _read_section(
    name: str, section: _Section, rest: Iterator[_Section], words: _Words | None
) -> tuple[_Columns, _Missed]:
    """Parse a section. Without `words`, as for the unigrams, every word is returned as missed."""

    def work(block: Block) -> tuple[_Entries, np.ndarray, np.ndarray, pa.Array]:
        entries, found = _parse(name, section.order, block)
        codes = words.lexicon.find(found.keys()) if words else np.full(len(found.starts), -1)
        ids, missed = words.ids.take(codes) if words else codes, np.flatnonzero(codes < 0)
        return entries, ids.reshape(section.order, -1), missed, found.only(missed).strings()

    columns, parts = _Columns(name, section), []
    for entries, ids, missed, some in threads.streamed(work, section.blocks):
        places, rows = np.divmod(missed, max(ids.shape[1], 1))
        parts.append(_Missed(some, places, rows + columns.rows))
        columns.add(entries, ids)
    if columns.rows < section.declared:
        next(rest, None)  # If the file is cut short here, this raises a better error.
    if columns.rows != section.declared:
        cause = f"{columns.rows:,} entries follow, and the header says {section.declared:,}"
        raise bad_line(name, section.line, cause, "Fix the count")
    if columns.rows > MAX_TOKENS:
        cause = f"an order can have {MAX_TOKENS:,} n-grams at most"
        raise bad_line(name, section.line, cause, "Prune the model")
    if section.is_top and columns.weights[1].any():
        line = columns.lines(np.flatnonzero(columns.weights[1])[:1])[0]
        warnings.warn(
            f"{name}, line {line}: the top order has back-off weights, which are ignored. If the "
            "file was cut from a model of a higher order, its scores differ from that model's.",
            stacklevel=2,
        )
    texts, *where = zip(*parts, strict=True)
    return columns, _Missed(pa.concat_arrays(texts), *map(np.concatenate, where))


def _look_up(name: str, columns: _Columns, missed: _Missed, words: _Words) -> None:
    """Fill in the ids of the words that the lexicon missed."""
    found = arpa_tokens.positions(missed.texts, words.rare)
    if (found < 0).any():
        first = np.where(found < 0, missed.rows, columns.rows).argmin()
        cause = f"{_quote(missed.texts.view(pa.large_binary())[first].as_py())} is not a unigram"
        raise bad_line(name, columns.lines(missed.rows)[first], cause, "List it among them")
    columns.ids[missed.places, missed.rows] = words.rare_ids.take(found)


def _unigram_table(name: str, given: np.ndarray, numbering: arpa_tokens.Numbering) -> NgramTable:
    """Return the unigram table, in which an id that the file lacks scores as the unknown word.

    The boundary takes the probability of `</s>` and the back-off weight of `<s>`.
    """
    alphabet, ids = numbering.tokenizer.alphabet, numbering.ids
    size = alphabet.size
    memory.require(48 * size, f"a vocabulary of {size:,}", "Check `unit` and `tokenizer`.")
    weights = np.zeros((2, size), np.float32)
    weights[0] = MISSING_UNKNOWN * math.log(10)
    if numbering.unknown >= 0:
        weights[:] = given[:, numbering.unknown, None]
    lacking = size - np.count_nonzero(ids >= 0)
    if lacking and numbering.unknown < 0:
        warnings.warn(
            f"{name} has no <unk>, so each token that it lacks gets a log10 probability of "
            f"{MISSING_UNKNOWN}, as in KenLM. A few such tokens will dominate a perplexity.",
            stacklevel=2,
        )
    if (excess := lacking * math.exp(weights[0, 0])) > _NOTABLE_EXCESS:
        warnings.warn(
            f"{name} lacks {lacking:,} of the tokens. Each scores as <unk>, as in KenLM, which "
            f"adds {excess:.2g} to the unigrams' total; sampling and pruning will overrate them.",
            stacklevel=2,
        )
    weights[:, ids[ids >= 0]] = given[:, ids >= 0]
    weights[1, alphabet.boundary] = given[1, ids == START_ID].sum()
    return NgramTable(np.zeros(size, np.int32), np.arange(size, dtype=np.int32), *weights)


def _reachable(columns: _Columns, boundary: int) -> tuple[UnsortedTable, np.ndarray]:
    """Return the n-grams that can occur in a sentence, and a mask of their rows."""
    ids, weights, reachable = columns.ids, columns.weights, np.empty(columns.rows, bool)

    def resolve_markers(rows: slice) -> None:
        grams = ids[:, rows]
        reachable[rows] = (grams[:-1] != boundary).all(axis=0)
        np.putmask(grams[0], grams[0] == START_ID, boundary)
        reachable[rows] &= (grams >= 0).all(axis=0)
        # No context continues past `</s>`, whatever weight the file gives it.
        np.putmask(weights[1, rows], grams[-1] == boundary, 0)

    threads.each(resolve_markers, threads.slices(columns.rows))
    if not reachable.all():
        ids, weights = ids[:, reachable], weights[:, reachable]
    return UnsortedTable(ids, *weights), reachable


def _parse(name: str, order: int, block: Block) -> tuple[_Entries, Fields]:
    """Return a block's entries and their words: all the first words, then the second, and so on."""
    found, widths = fields(Passage(block.data, 0, len(block.data)))
    filled = np.flatnonzero(widths)
    widths = widths.take(filled)
    first, lines = np.cumsum(widths) - widths, filled + block.first_line
    if (wrong := (widths <= order) | (widths > order + 2)).any():
        row = wrong.argmax()
        text = _quote(block.data.split(b"\n")[filled[row]])
        cause = f"{text} is not a probability, a {order}-gram and perhaps a back-off weight"
        raise bad_line(name, lines[row], cause)

    probs = _numbers(found.only(first))
    if (wrong := ~(probs <= _ROUNDING)).any():
        text = _text(found, first[wrong.argmax()])
        raise bad_line(name, lines[wrong.argmax()], f"{text} is not a log10 probability")
    backoffs, backed = np.zeros_like(probs), np.flatnonzero(widths == order + 2)
    backoffs[backed] = _numbers(found.only(first.take(backed) + order + 1))
    if (wrong := ~(np.abs(backoffs) < _LARGEST_WEIGHT)).any():
        text = _text(found, first[wrong.argmax()] + order + 1)
        cause = f"{text} follows a {order}-gram, and is not a finite back-off weight"
        raise bad_line(name, lines[wrong.argmax()], cause)
    probs = np.where(probs < -_LARGEST_WEIGHT, -np.inf, np.minimum(probs, 0))
    words = found.only((np.arange(1, order + 1)[:, None] + first).ravel())
    return _Entries(lines, probs * math.log(10), backoffs * math.log(10)), words


def _numbers(found: Fields) -> Float[np.ndarray, " fields"]:
    """Parse fields as numbers. From the first invalid field on, the results are NaN."""
    texts = found.spaced()

    def convert(start: int, stop: int) -> np.ndarray:
        try:
            numbers = texts[2 * start : 2 * stop].cast(pa.float32())
            return np.frombuffer(numbers.buffers()[1], np.float32, len(numbers))[::2]
        except (pa.ArrowInvalid, UnicodeError):  # Bisect to find the invalid field.
            middle = (start + stop) // 2
            head = convert(start, middle) if middle > start else np.full(1, np.nan, np.float32)
            if np.isnan(head).any():
                return np.pad(head, (0, stop - start - len(head)), constant_values=np.nan)
            return np.concatenate([head, convert(middle, stop)])

    return convert(0, len(found.starts))


def _text(found: Fields, n: int | np.integer) -> str:
    return _quote(found.data[found.starts[n] : found.stops[n]].tobytes())


def _quote(text: bytes) -> str:
    return f"{text[:80].decode(errors='replace').strip()!r}"


def _outline(
    source: Source, encoding: str | None
) -> tuple[arpa_tokens.Description | None, Iterator[_Section]]:
    """Read up to the first section, and return what jaxlm's comment says and the sections."""
    name, comment = source.name, None
    groups = groupby(_blocks_by_heading(source, encoding), lambda pair: pair[0])
    for heading, group in groups:
        body = (block for _, block in group)
        if heading.text == b"\\data\\":
            sections = _sections(name, _counts(name, heading.line, body), groups)
            return comment and arpa_tokens.parse_comment(name, *comment), sections
        for data, line in body:
            if found := arpa_tokens.COMMENT_LINE.search(data):
                comment = found[1], line + data.count(b"\n", 0, found.start())
    raise InputError(f"{name} has no \\data\\ line, so it is not an ARPA file; give one.")


def _sections(name: str, counts: list[int], groups: _Groups) -> Iterator[_Section]:
    def enter(expected: str) -> tuple[int, Iterator[Block]]:
        (text, line), group = next(groups)
        if text == expected.encode():
            return line, (block for _, block in group)
        if text:
            raise bad_line(name, line, f"{_quote(text)} where {expected} should be")
        raise bad_line(name, line, f"the file is cut short before {expected}", "Copy it again")

    for order, declared in enumerate(counts, 1):
        line, entries = enter(f"\\{order}-grams:")
        yield _Section(order, line, declared, order == len(counts), entries)
    # Reading to the very end also verifies a compressed file's checksum.
    _, rest = enter("\\end\\")
    headings = ((heading.line, heading.text) for heading, _ in groups if heading.text)
    for line, _ in chain(_filled_lines(rest), headings):
        raise bad_line(name, line, "there is text after \\end\\", "Remove it")


def _counts(name: str, line: int, header: Iterator[Block]) -> list[int]:
    counts: list[int] = []
    for line, text in _filled_lines(header):
        if not (found := _COUNT.fullmatch(text)) or int(found[1]) != len(counts) + 1:
            raise bad_line(name, line, f"{_quote(text)} is not `ngram {len(counts) + 1}=COUNT`")
        if len(counts) == MAX_ORDER:
            raise bad_line(name, line, f"orders go up to {MAX_ORDER}", "Drop the higher ones")
        counts.append(int(found[2]))
    if not counts:
        raise bad_line(name, line, "no `ngram 1=COUNT` follows \\data\\", "Add the counts")
    return counts


def _filled_lines(some: Iterator[Block]) -> Iterator[tuple[int, bytes]]:
    for data, first in some:
        yield from ((n, line) for n, line in enumerate(data.split(b"\n"), first) if line.strip())


def _blocks_by_heading(source: Source, encoding: str | None) -> Iterator[tuple[_Heading, Block]]:
    """Yield the file in blocks that hold no heading, each with the last heading before it."""
    heading, rest = _Heading(b"preamble", 0), Block(b"", 1)
    for data, line in blocks(source, encoding, _BLOCK_BYTES):
        start = 0
        for found in _find_headings(data):
            before = data[start : found.start()]
            yield heading, Block(before, line)
            heading = _Heading(found[1].strip(), line + before.count(b"\n"))
            start, line = found.end(), heading.line + 1
        yield heading, (rest := Block(data[start:], line))
    last = max(rest.first_line + rest.data.count(b"\n") - 1, 1)
    yield _Heading(b"", last), Block(b"", last)


def _find_headings(data: bytes) -> Iterator[re.Match[bytes]]:
    """Find the headings. The two bytes before a backslash quickly rule out most that are not."""
    codes = np.frombuffer(data, np.uint8)
    places = np.flatnonzero(codes == ord("\\"))
    # An index before the block's start wraps around to its final line end.
    last, earlier = (codes.take(places - n, mode="wrap") for n in (1, 2))
    suspects, stop = (last == ord("\n")) | (np.maximum(last, earlier) <= ord(" ")), 0
    for place in places[suspects].tolist():
        if place >= stop:
            start, stop = data.rfind(b"\n", 0, place) + 1, data.find(b"\n", place)
            if found := _HEADING.match(data, start):
                yield found
