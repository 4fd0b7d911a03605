"""An ARPA file to a model. Blocks of lines are parsed on all cores."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlm import memory, threads
from jaxlm.limits import MAX_TOKENS
from jaxlm.ngram.listing import Listing, RepeatError, from_listings
from jaxlm.ngram.model import BackoffModel
from jaxlm.ngram.tables import Table
from jaxlm.storage.arpa.entries import Entries, parse
from jaxlm.storage.arpa.sections import Section, bad_line, sections, shown
from jaxlm.storage.arpa.spelling import positions
from jaxlm.storage.arpa.vocabulary import OPENING, UNUSED, Numbering, Tokens, number
from jaxlm.text.decoding import Block
from jaxlm.text.lexicon import Lexicon
from jaxlm.text.sources import Source
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.units import Fields, find_words

# The log10 probability of an `<unk>` that the file lacks, as in KenLM.
MISSING_UNKNOWN = -100
# What an n-gram will yet take on its way into the model, and how often that is checked.
_PEAK_BYTES = 50
_BLOCKS_A_CHECK = 256


class _Words(NamedTuple):
    """The unigrams by falling probability, after the line's end that a lexicon starts with."""

    names: pa.Array
    ids: np.ndarray
    lexicon: Lexicon


def read(source: Source, tokens: Tokens, encoding: str | None) -> tuple[BackoffModel, Tokenizer]:
    name, orders = source.name, sections(source, encoding)
    entries, parts = _read_section(name, next(orders), orders, Fields.strings)
    names = pa.concat_arrays(parts)
    numbering = number(name, names, entries.lines, tokens)
    alphabet, ranked = numbering.tokenizer.alphabet, np.argsort(-entries.log_probs)
    names = pa.concat_arrays([pa.array(["\n"], names.type), names.take(ranked)])
    words = _Words(names, np.append(np.int32(UNUSED), numbering.ids[ranked]), Lexicon(names))

    listed = [_ngrams(name, section, orders, words, alphabet.boundary) for section in orders]
    unigrams = _unigrams(entries, numbering)
    try:
        model = from_listings(unigrams, [listing for listing, _ in listed], alphabet)
    except RepeatError as repeat:
        order, first, second = repeat.args
        lines = listed[order - 2][1]
        cause = f"this {order}-gram is on line {lines[first]} too"
        raise bad_line(name, lines[second], cause, "Remove one") from None
    return model, numbering.tokenizer


def _read_section(
    name: str, section: Section, rest: Iterator[Section], convert: Callable[[Fields], Any]
) -> tuple[Entries, list[Any]]:
    """A section's entries, and what `convert` makes of each block's words."""

    def work(block: Block) -> tuple[Entries, Any]:
        entries, words = parse(name, section.order, block)
        return entries, convert(words)

    parts, rows = [], 0
    for part in threads.streamed(work, section.blocks):
        parts.append(part)
        rows += len(part[0].lines)
        if len(parts) % _BLOCKS_A_CHECK == 0:
            size = rows * (_PEAK_BYTES + 4 * section.order)
            memory.require(size, f"reading {name}", "Free some memory, or prune the model.")
    if rows < section.declared:
        next(rest, None)  # says so, if the file is cut short here
    if rows != section.declared or rows > MAX_TOKENS:
        cause = f"{rows:,} {section.order}-grams follow, and the header has {section.declared:,}"
        raise bad_line(name, section.line, cause, "Mend the count")
    columns = zip(*(entries for entries, _ in parts), strict=True)
    return Entries(*map(np.concatenate, columns)), [converted for _, converted in parts]


def _unigrams(entries: Entries, numbering: Numbering) -> Table:
    """An id that the file lacks is scored as its unknown word. The boundary takes the probability
    of `</s>` and the back-off weight of `<s>`.
    """
    alphabet, ids = numbering.tokenizer.alphabet, numbering.ids
    size, listed = alphabet.size, ids >= 0
    memory.require(48 * size, f"a vocabulary of {size:,}", "Check --unit and --tokenizer.")
    log_probs = np.full(size, MISSING_UNKNOWN * math.log(10), np.float32)
    log_backoffs = np.zeros(size, np.float32)
    for column, values in (log_probs, entries.log_probs), (log_backoffs, entries.log_backoffs):
        if numbering.unknown >= 0:
            column[:] = values[numbering.unknown]
        column[ids[listed]] = values[listed]
    log_backoffs[alphabet.boundary] = entries.log_backoffs[ids == OPENING].sum()
    return Table(np.zeros(size, np.int32), np.arange(size, dtype=np.int32), log_probs, log_backoffs)


def _ngrams(
    name: str, section: Section, rest: Iterator[Section], words: _Words, boundary: int
) -> tuple[Listing, np.ndarray]:
    """The n-grams that a sentence can hold, and their lines."""
    order = section.order
    entries, parts = _read_section(
        name, section, rest, lambda found: find_words(found, found.keys(), words.lexicon)
    )
    fresh = pa.concat_arrays([some for _, some in parts]).dictionary_encode()
    places = positions(fresh.dictionary, words.names)
    if (places < 0).any():
        word = fresh.dictionary.view(pa.large_binary())[np.argmax(places < 0)]
        cause = f"{shown(word.as_py())} is not among the unigrams"
        raise bad_line(name, entries.lines[_first_use(word, parts, order)], cause, "List it there")

    ids = np.empty((order, len(entries.lines)), np.int32)
    reachable = np.empty(len(entries.lines), bool)
    stops = np.cumsum([len(codes) // order for codes, _ in parts])
    tables = np.split(
        places.take(fresh.indices), np.cumsum([len(some) for _, some in parts[:-1]], dtype=int)
    )

    def settle(codes: np.ndarray, table: np.ndarray, stop: np.integer) -> None:
        missed = np.flatnonzero(codes < 0)
        codes[missed] = table.take(~codes[missed])
        grams = words.ids.take(codes).reshape(order, -1)
        rows = slice(stop - grams.shape[1], stop)
        inner = (grams[:-1] != boundary).all(axis=0)
        grams[0, grams[0] == OPENING] = boundary
        ids[:, rows], reachable[rows] = grams, inner & (grams >= 0).all(axis=0)

    threads.each(settle, [codes for codes, _ in parts], tables, stops)
    # No context goes on past `</s>`, whatever weight the file gives it.
    entries.log_backoffs[ids[-1] == boundary] = 0
    if not reachable.all():
        ids, entries = ids[:, reachable], Entries(*(column[reachable] for column in entries))
    return Listing(ids, entries.log_probs, entries.log_backoffs), entries.lines


def _first_use(word: pa.Scalar, parts: list[tuple[np.ndarray, pa.Array]], order: int) -> int:
    used = []
    for codes, fresh in parts:
        place = pc.index(fresh.view(pa.large_binary()), word).as_py()
        used.append((codes.reshape(order, -1) == ~place).any(axis=0) & (place >= 0))
    return int(np.concatenate(used).argmax())
