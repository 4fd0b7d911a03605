"""An ARPA file to a model."""

import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, Int

from jaxlm.errors import MAX_TOKENS
from jaxlm.io.encodings import Block
from jaxlm.io.sources import Source
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.tables import Listing, RepeatError, Table, from_listings
from jaxlm.runtime import memory, threads
from jaxlm.storage.arpa.sections import Section, bad_line, outline, shown
from jaxlm.storage.arpa.tokens import (
    END,
    OPENING,
    Numbering,
    Tokens,
    check_subwords,
    number,
    parse_preamble,
    positions,
    reconcile,
)
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.words import Chunk, Fields, Lexicon, fields

# The lines of a section as arrays: a probability, words, and perhaps a back-off weight.

# IRSTLM rounds a certain word's log10 probability to just above 0.
_ROUNDING = 1e-4
# Sums of weights must stay finite in float32.
_LARGEST = 1e30


class Entries(NamedTuple):
    """Weights are natural logs."""

    lines: Int[np.ndarray, " rows"]
    log_probs: Float[np.ndarray, " rows"]
    log_backoffs: Float[np.ndarray, " rows"]


def parse(name: str, order: int, block: Block) -> tuple[Entries, Fields]:
    """Also the words: the first of every entry, then the second, and so on."""
    found, widths = fields(Chunk(block.data, 0, len(block.data)))
    filled = np.flatnonzero(widths)
    widths = widths.take(filled)
    first, lines = np.cumsum(widths) - widths, filled + block.first_line
    if (wrong := (widths <= order) | (widths > order + 2)).any():
        row = wrong.argmax()
        text = shown(block.data.split(b"\n")[filled[row]])
        cause = f"{text} is not a probability, a {order}-gram and perhaps a back-off weight"
        raise bad_line(name, lines[row], cause)

    probs = _numbers(found.only(first))
    if (wrong := ~(probs <= _ROUNDING)).any():
        text = _text(found, first[wrong.argmax()])
        raise bad_line(name, lines[wrong.argmax()], f"{text} is not a log10 probability")
    backoffs, backed = np.zeros_like(probs), np.flatnonzero(widths == order + 2)
    backoffs[backed] = _numbers(found.only(first.take(backed) + order + 1))
    if (wrong := ~(np.abs(backoffs) < _LARGEST)).any():
        text = _text(found, first[wrong.argmax()] + order + 1)
        cause = f"{text} follows a {order}-gram, and is not a finite back-off weight"
        raise bad_line(name, lines[wrong.argmax()], cause)
    probs = np.where(probs < -_LARGEST, -np.inf, np.minimum(probs, 0))
    words = found.only((np.arange(1, order + 1)[:, None] + first).ravel())
    return Entries(lines, probs * math.log(10), backoffs * math.log(10)), words


def _numbers(found: Fields) -> Float[np.ndarray, " fields"]:
    """NaN from the first field that is not a number."""
    texts = found.spaced()

    def convert(start: int, stop: int) -> np.ndarray:
        try:
            numbers = texts[2 * start : 2 * stop].cast(pa.float32())
            return np.frombuffer(numbers.buffers()[1], np.float32, len(numbers))[::2]
        except (pa.ArrowInvalid, UnicodeError):  # its message quotes the field
            middle = (start + stop) // 2
            head = convert(start, middle) if middle > start else np.full(1, np.nan, np.float32)
            if np.isnan(head).any():
                return np.pad(head, (0, stop - start - len(head)), constant_values=np.nan)
            return np.concatenate([head, convert(middle, stop)])

    return convert(0, len(found.starts))


def _text(found: Fields, n: int | np.integer) -> str:
    return shown(found.data[found.starts[n] : found.stops[n]].tobytes())


# Collect a section's rows, block after block. Touching fresh memory is slow, so each row is
# written once, where it will stay.

# The room that a declared size gets on trust, and by how much it grows.
_TRUSTED_ROWS = 1 << 23
_GROWTH = 4
# What an n-gram takes on its way into a model, besides its ids.
_PEAK_BYTES = 60


class Columns:
    def __init__(self, name: str, section: Section) -> None:
        self._name, self._section, self.rows = name, section, 0
        self._ids, self._weights = np.empty((section.order, 0), np.int32), np.empty((2, 0), "f4")
        # From each of these rows on, lines are so much higher than rows.
        self._steps: list[np.ndarray] = []

    @property
    def ids(self) -> np.ndarray:
        return self._ids[:, : self.rows]

    @property
    def weights(self) -> np.ndarray:
        """The log-probabilities, and the log back-off weights."""
        return self._weights[:, : self.rows]

    def lines(self, rows: np.ndarray) -> np.ndarray:
        firsts, offsets = np.concatenate(self._steps, axis=1)
        return rows + offsets[np.searchsorted(firsts, rows, "right") - 1]

    def add(self, entries: Entries, ids: np.ndarray) -> None:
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


# An ARPA file to a model. Blocks of lines are parsed on all cores.

# The log10 probability of an `<unk>` that the file lacks, as in KenLM.
MISSING_UNKNOWN = -100
_NOTABLE_EXCESS = 0.01


class _Words(NamedTuple):
    """The unigrams by falling probability, so that the common ones share the cache."""

    lexicon: Lexicon
    ids: np.ndarray
    # Those that the lexicon may miss, and their ids.
    rare: pa.Array
    rare_ids: np.ndarray


class _Missed(NamedTuple):
    """Words left to look up as strings, with the place of each in its n-gram, and its row."""

    texts: pa.Array
    places: np.ndarray
    rows: np.ndarray


def read(source: Source, tokens: Tokens, encoding: str | None) -> tuple[BackoffModel, Tokenizer]:
    name, (comment, orders) = source.name, outline(source, encoding)
    if described := comment and parse_preamble(name, comment):
        tokens = reconcile(name, described, tokens)
    names, weights, lines = _read_unigrams(name, orders)
    numbering = number(name, names, lines, tokens)
    if described:
        check_subwords(name, described, numbering.tokenizer)
    alphabet, ranked = numbering.tokenizer.alphabet, np.argsort(-weights[0])
    lexicon = Lexicon(names.take(ranked))
    rare = ranked[lexicon.missed()]
    words = _Words(lexicon, numbering.ids[ranked], names.take(rare), numbering.ids[rare])
    found: list[tuple[Columns, np.ndarray]] = []

    def listings() -> Iterator[Listing]:
        for section in orders:
            columns, missed = _read_section(name, section, orders, words)
            _look_up(name, columns, missed, words)
            listing, reachable = _listing(columns, alphabet.boundary)
            found.append((columns, reachable))
            yield listing

    try:
        model = from_listings(_unigrams(name, weights, numbering), listings(), alphabet)
    except RepeatError as repeat:
        order, *rows = repeat.args
        columns, reachable = found[order - 2]
        first, second = columns.lines(np.flatnonzero(reachable)[rows])
        cause = f"this {order}-gram is on line {first} too"
        raise bad_line(name, second, cause, "Remove one") from None
    return model, numbering.tokenizer


def _read_unigrams(name: str, orders: Iterator[Section]) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Return their words, weights and lines. Of a repeated `</s>` only the first is kept, as in
    KenLM: widely used wav2vec2 recipes add one to a file that already has it.
    """
    columns, (names, _, _) = _read_section(name, next(orders), orders, None)
    lines, kept = columns.lines(np.arange(len(names))), np.ones(len(names), bool)
    ends = pc.indices_nonzero(pc.equal(names, END)).to_numpy()
    kept[ends[1:]] = False
    if len(ends) > 1:
        warnings.warn(
            f"{name}, line {lines[ends[1]]}: the unigram </s> is on line {lines[ends[0]]} too. "
            "The first one is used, as in KenLM.",
            stacklevel=2,
        )
    return names.filter(kept), columns.weights[:, kept], lines[kept]


def _read_section(
    name: str, section: Section, rest: Iterator[Section], words: _Words | None
) -> tuple[Columns, _Missed]:
    """Without `words`, every word is missed."""

    def work(block: Block) -> tuple[Entries, np.ndarray, np.ndarray, pa.Array]:
        entries, found = parse(name, section.order, block)
        codes = words.lexicon.find(found.keys()) if words else np.full(len(found.starts), -1)
        ids, missed = words.ids.take(codes) if words else codes, np.flatnonzero(codes < 0)
        return entries, ids.reshape(section.order, -1), missed, found.only(missed).strings()

    columns, parts = Columns(name, section), []
    for entries, ids, missed, some in threads.streamed(work, section.blocks):
        places, rows = np.divmod(missed, max(ids.shape[1], 1))
        parts.append(_Missed(some, places, rows + columns.rows))
        columns.add(entries, ids)
    if columns.rows < section.declared:
        next(rest, None)  # says so, if the file is cut short here
    if columns.rows != section.declared:
        cause = f"{columns.rows:,} entries follow, and the header says {section.declared:,}"
        raise bad_line(name, section.line, cause, "Mend the count")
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


def _look_up(name: str, columns: Columns, missed: _Missed, words: _Words) -> None:
    found = positions(missed.texts, words.rare)
    if (found < 0).any():
        first = np.where(found < 0, missed.rows, columns.rows).argmin()
        cause = f"{shown(missed.texts.view(pa.large_binary())[first].as_py())} is not a unigram"
        raise bad_line(name, columns.lines(missed.rows)[first], cause, "List it among them")
    columns.ids[missed.places, missed.rows] = words.rare_ids.take(found)


def _unigrams(name: str, given: np.ndarray, numbering: Numbering) -> Table:
    """An id that the file lacks is scored as its unknown word. The boundary takes the probability
    of `</s>` and the back-off weight of `<s>`.
    """
    alphabet, ids = numbering.tokenizer.alphabet, numbering.ids
    size = alphabet.size
    memory.require(48 * size, f"a vocabulary of {size:,}", "Check --unit and --tokenizer.")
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
    weights[1, alphabet.boundary] = given[1, ids == OPENING].sum()
    return Table(np.zeros(size, np.int32), np.arange(size, dtype=np.int32), *weights)


def _listing(columns: Columns, boundary: int) -> tuple[Listing, np.ndarray]:
    """The n-grams that a sentence can hold, and which of the rows those are."""
    ids, weights, reachable = columns.ids, columns.weights, np.empty(columns.rows, bool)

    def settle(rows: slice) -> None:
        grams = ids[:, rows]
        reachable[rows] = (grams[:-1] != boundary).all(axis=0)
        np.putmask(grams[0], grams[0] == OPENING, boundary)
        reachable[rows] &= (grams >= 0).all(axis=0)
        # No context goes on past `</s>`, whatever weight the file gives it.
        np.putmask(weights[1, rows], grams[-1] == boundary, 0)

    threads.each(settle, threads.slices(columns.rows))
    if not reachable.all():
        ids, weights = ids[:, reachable], weights[:, reachable]
    return Listing(ids, *weights), reachable
