"""Tokenize a whole corpus, in memory or in batches that many processes may share."""

import os
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlm.errors import MAX_VOCABULARY, InputError, check_choice, check_integer
from jaxlm.io import formats
from jaxlm.io import old_reader as reader
from jaxlm.io.arrays import Spool, check_array, flat_parts, largest_id, load_array
from jaxlm.io.documents import Document, Rejects, report_skipped
from jaxlm.io.encodings import is_utf8, not_text
from jaxlm.io.formats import files_of
from jaxlm.io.reader import TextLike, as_corpus, documents
from jaxlm.io.rows import File
from jaxlm.io.shards import ByteRange as Span
from jaxlm.io.shards import gather_json as from_all
from jaxlm.io.shards import own_ranges as own_spans
from jaxlm.io.sources import name_of, size_of
from jaxlm.runtime import cluster
from jaxlm.streams import (
    PAD,
    PART,
    Alphabet,
    count_tokens,
    drop_pages,
    has_tokens,
    is_unknown,
    slabs,
)
from jaxlm.text import encode
from jaxlm.text.encode import Coded, Rules, assemble
from jaxlm.text.normalization import Normalizer
from jaxlm.text.tokenizer import Stream, Tokenizer
from jaxlm.text.vocabulary import BOUNDARY, RESERVED, UNKNOWN, most_frequent, union
from jaxlm.text.words import UNITS, Lexicon, split_characters, split_words, strings

# Whole texts to train on, evaluate or score, with the checks that each deserves.


def tokenize(
    text: TextLike,
    *,
    unit: str = "word",
    min_count: int = 1,
    max_size: int | None = None,
    vocabulary: Iterable[str] | None = None,
    lowercase: bool = False,
    normalize: str | None = None,
    split_punctuation: bool = False,
) -> tuple[Tokenizer, Stream]:
    """Choose a vocabulary and encode a training text, in one pass over it.

    The vocabulary holds the tokens seen `min_count` times or more, at most `max_size` of them
    with `</s>` and `<unk>`; or else it is the given list. Other tokens become `<unk>`. With
    `split_punctuation`, each punctuation mark or symbol is a word of its own.
    """
    normalizer = Normalizer(lowercase, normalize, split_punctuation)
    tokenizer = given_tokenizer(unit, min_count, max_size, vocabulary, **normalizer.settings)
    normalizer.check_unit(unit)
    text = as_corpus(text, for_training=True)
    if tokenizer:
        return tokenizer, encode_corpus(tokenizer, text)[0]
    found = documents(text)
    types, pieces = encode.discover(found, unit, normalizer)
    stream, sizes, _ = assemble(found, pieces, Rules(keep_blank=False))
    del pieces
    _check_filled(found, sizes)
    counts = encode.histogram(stream, len(types))
    tokens, ids = most_frequent(types, counts, min_count, max_size)
    encode.renumber(stream, ids)
    tokenizer = Tokenizer.from_strings(unit, tokens, normalizer)
    warn_if_unknown(*tally_unknown(stream, tokenizer.alphabet), str(text))
    return tokenizer, stream


def given_tokenizer(
    unit: str, min_count: int, max_size: int | None, vocabulary: Iterable[str] | None, **normal: Any
) -> Tokenizer | None:
    """Check the options of `tokenize`. The tokenizer, if they leave nothing to learn."""
    check_choice("The unit", unit, UNITS)
    check_integer("The minimum count", min_count, 1)
    if max_size is not None:
        check_integer("The maximum vocabulary size", max_size, len(RESERVED) + 1, MAX_VOCABULARY)
    if isinstance(vocabulary, str) and os.path.isfile(vocabulary):
        raise InputError(
            f"The vocabulary {vocabulary!r} is the name of a file; give a list of tokens, such as "
            "read_text(path).lines()."
        )
    if unit != "byte" and vocabulary is None:
        return None
    if min_count != 1 or max_size is not None:
        raise InputError(
            "Bytes and a given list are fixed vocabularies; leave out the minimum count and the "
            "maximum size."
        )
    return Tokenizer(unit, vocabulary, **normal)


def encode_corpus(tokenizer: Tokenizer, text: TextLike) -> tuple[Stream, int | None]:
    """The stream of a text to train or evaluate on, and unless it was ids, its size in bytes."""
    text = as_corpus(text)
    stream, sizes, _ = tokenizer.encode_documents(found := documents(text), keep_blank=False)
    _check_filled(found, sizes)
    warn_if_unknown(*tally_unknown(stream, tokenizer.alphabet), str(text))
    return stream, sum(sizes) if found[0].ids is None else None


def without_rare_tokens(tokenizer: Tokenizer, counts: np.ndarray, threshold: int) -> Tokenizer:
    """Of a vocabulary by falling `counts`: the tokens that were seen more often than that."""
    size = len(RESERVED) + np.count_nonzero(counts[len(RESERVED) :] > threshold)
    return Tokenizer.from_strings(
        tokenizer.unit, tokenizer.token_strings[:size], tokenizer.normalizer
    )


def tally_unknown(stream: Stream, alphabet: Alphabet) -> tuple[int, int]:
    """How many tokens are unknown, and how many there are besides boundaries."""
    unknown = tokens = 0
    for slab in slabs(stream):
        unknown += int(np.count_nonzero(is_unknown(slab, alphabet)))
        tokens += int(np.count_nonzero((slab != PAD) & (slab != alphabet.boundary)))
    return unknown, tokens


def warn_if_unknown(unknown: int, tokens: int, name: str) -> None:
    if 2 * unknown > tokens:
        warnings.warn(
            f"{unknown / tokens:.0%} of the tokens in {name} are unknown to the model; check the "
            "text's language, case and spacing, and the model's unit and vocabulary.",
            stacklevel=3,
        )


def check_filled(names: list[str], filled: Container[str]) -> None:
    for name in names or ["the list"]:
        if name not in filled:
            raise InputError(
                f"There are no tokens in {name}: it is empty or blank, or all its lines were "
                "skipped. Give one sentence a line."
            )


def _check_filled(found: Sequence[Document], sizes: list[int]) -> None:
    report_skipped(found)
    filled = {document.origin for document, size in zip(found, sizes, strict=True) if size}
    check_filled([document.origin for document in found], filled)


# The types of a text that comes in batches, and how often each is used.


class Discovery:
    """`coding.discover` for batches whose codes go to a spool, `size` of which may be in memory.

    Merging types means hashing them all. So the tokens that the lexicon misses get new codes in
    every batch, and are merged only once they are as many as the types. That costs each of them
    two hashes at most, and each code in the spool one change.
    """

    def __init__(self, unit: str, normalizer: Normalizer, spool: Spool, size: int) -> None:
        self._unit, self.normalizer, self._spool, self._size = unit, normalizer, spool, size
        self._types = pa.array(RESERVED[:1], pa.large_string())
        self._counts = np.zeros(1, np.int64)
        self._lexicon: Lexicon | None = None
        # The names of the codes that follow those of the types, and where their use starts.
        self._fresh: list[pa.Array] = []
        self._codes, self._settled = 1, 0

    def encode(self, batch: Sequence[Document]) -> Coded:
        """The caller appends the stream to the spool."""
        if self._codes == 1:
            self._types, pieces = encode.discover(batch, self._unit, self.normalizer)
            self._codes = len(self._types)
            return assemble(batch, pieces, Rules(keep_blank=False))
        if self._codes >= 2 * len(self._types):
            self._settle()
        self._lexicon = self._lexicon or Lexicon(self._types)
        words = partial(split_words, lexicon=self._lexicon)
        split = split_characters if self._unit == "char" else words
        pieces = encode.cut(batch, self._unit, self.normalizer, split)
        encode.resolve([piece for some in pieces for piece in some], self._new_codes)
        return assemble(batch, pieces, Rules(keep_blank=False))

    def agree(self) -> tuple[pa.Array, np.ndarray, np.ndarray]:
        """The types of all processes by first use, their counts, and the type of each code here."""
        self._settle()
        if cluster.process_count() == 1:
            return self._types, self._counts, np.arange(len(self._types))
        lengths = pc.binary_length(self._types).to_numpy()
        data = np.frombuffer(self._types.buffers()[2], np.uint8, lengths.sum())
        gathered = zip(cluster.gather(data), cluster.gather(lengths), strict=True)
        types, places = union([strings(x, np.append(0, n.cumsum())) for x, n in gathered])
        total = np.zeros(len(types), np.int64)
        for own, counts in zip(places, cluster.gather(self._counts), strict=True):
            total[own] += counts
        return types, total, places[cluster.index()]

    def renumber(self, ids: np.ndarray) -> None:
        for codes in self._spool.edit(0, max(self._size, len(ids))):
            encode.renumber(codes, ids)

    def _new_codes(self, fresh: pa.Array) -> np.ndarray:
        self._fresh.append(fresh)
        self._codes += len(fresh)
        return np.arange(self._codes - len(fresh), self._codes, dtype=np.int32)

    def _settle(self) -> None:
        """Merge the fresh tokens into the types, and count the codes since the last time."""
        merged = None
        if self._fresh:
            self._types, places = union([self._types, *self._fresh])
            merged = np.concatenate(places)
        self._counts = np.pad(self._counts, (0, len(self._types) - len(self._counts)))
        for codes in self._spool.edit(self._settled, max(self._size, self._codes)):
            if merged is not None:
                encode.renumber(codes, merged)
            self._counts += encode.histogram(codes, len(self._types))
        self._fresh, self._lexicon = [], None
        self._codes, self._settled = len(self._types), len(self._spool)


# The files of a corpus that fall to this process, read once and a batch at a time.

# The most text that is held at once, and the memory that is allowed for each byte of it.
_BATCH_BYTES = 1 << 26
_PEAK_BYTES = 16
# What the Python objects of a document and of a record take.
_DOCUMENT_BYTES, _RECORD_BYTES = 1024, 64

# Files or folders by what was found of them, in order.
_Names = dict[str, dict[str, None]]


class Share:
    """A run of the files under `paths`. The runs of all processes, in order, are the corpus.

    `memory` is a budget in bytes. What does not fit goes to the disk of the path `beside`.
    After each batch of plain text, `expect` hears how long the whole stream will probably be. The
    other arguments are those of `read_text`.
    """

    def __init__(
        self,
        paths: Sequence[str],
        *,
        beside: str | None = None,
        memory: int | None = None,
        expect: Callable[[int], object] | None = None,
        encoding: str | None = None,
        field: str | None = None,
        format: str | None = None,
        skip_bad: bool = False,
    ) -> None:
        reader.check_options(encoding, format)
        self.beside, self.size = (
            beside and os.path.dirname(os.path.realpath(beside)),
            batch_bytes(memory),
        )
        self._expect, self._bytes_read = expect, 0
        self._options = encoding, field, format
        self._listed = {named: files_of(named) for named in paths}
        self._paths = [path for named in paths for path in self._listed[named]]
        self._folders = [
            None if p == named else named for named in paths for p in self._listed[named]
        ]
        # Files that were looked into, and are to be read on from there.
        self._begun: dict[Span, Iterator[Document]] = {}
        # As in `read_text` and `tokenize`, each of the two steps counts the records that it skips.
        self._unread, self._uncut = Rejects(skip_bad), Rejects(skip_bad)
        self._names: _Names = {
            kind: {} for kind in ("passed", "plain", "arrays", "texts", "filled")
        }
        self._own = own_spans(self._paths, self._can_cut)

    def __str__(self) -> str:
        return ", ".join(map(name_of, self._listed))

    @property
    def files(self) -> int:
        return len(self._own)

    def largest_ids(self) -> list[int]:
        """Of each array of all processes, if the corpus is arrays. Ask before the `batches`."""
        found = []
        for span in self._own:
            documents = self._read(span, raw=False)
            if (first := next(documents, None)) is None:
                continue
            self._note_kind(first)
            # Arrays are opened again if they can be, because each map holds a file open.
            if first.ids is None or not self._is_regular(span.file):
                self._begun[span] = chain([first], documents)
            if first.ids is None:
                break
            found.append(largest_id(first.ids))
        largest, names = zip(*from_all((found, self._names)), strict=True)
        _check_unmixed(_united(names))
        return list(chain(*largest))

    def sole_array(self) -> np.ndarray | None:
        """The map of the corpus, if that is one array which lies on the disk as it is."""
        if len(self._paths) > 1 or not self._is_regular(0):
            return None
        with self._open(0) as file:
            mapped = file and file.format == formats.IDS and file.source.path
            return load_array(file.source) if file and mapped else None

    def batches(self, raw: bool) -> Iterator[list[Document]]:
        """Text, which is left undecoded if it is wanted `raw`; or else one array at a time."""
        batch: list[Document] = []
        room = self.size
        for span in self._own:
            for document in self._begun.pop(span, None) or self._read(span, raw):
                self._note_kind(document)
                _check_unmixed(self._names)
                size = len(document.data) + _DOCUMENT_BYTES
                size += _RECORD_BYTES * len(document.records.places) if document.records else 0
                if batch and (size > room or document.ids is not None):
                    yield batch
                    batch, room = [], self.size // 4  # it was that large only in case it was all
                batch.append(document)
                room -= size
        if batch:
            yield batch

    def note_sizes(self, batch: list[Document], sizes: list[int]) -> None:
        """How much of each document came into the stream."""
        filled = (document.origin for document, size in zip(batch, sizes, strict=True) if size)
        self._names["filled"].update(dict.fromkeys(filled))

    def note_length(self, batch: list[Document], length: int) -> None:
        """How long the stream is after this batch. The rest of the files should be like these."""
        self._bytes_read += sum(len(document.data) for document in batch)
        if self._expect and self._bytes_in_all:
            self._expect(length * self._bytes_in_all // max(self._bytes_read, 1))

    def finish(self) -> list[int]:
        """Give the warnings and errors of the whole corpus.

        Returns the processes whose stream follows padding in that of the whole corpus.
        """
        skipped = [(each.count, each.first, each.noun) for each in (self._unread, self._uncut)]
        continues = bool(self._own and self._own[0].start)
        found, skips, continuing = zip(*from_all((self._names, skipped, continues)), strict=True)
        names = _united(found)
        for name in names["plain"]:
            reader.warn_of_plain_text(name)
        for named, inside in self._listed.items():
            passed = [path for path in inside if path != named and path in names["passed"]]
            reader.report_passed(named, inside, passed)
        _check_unmixed(names)
        for step in zip(*skips, strict=True):
            _, first, noun = max(step, key=lambda each: each[0] > 0)
            Rejects(True, sum(count for count, *_ in step), first, noun).report()
        check_filled(list(map(name_of, self._listed)), names["filled"])
        readers = [n for n, each in enumerate(found) if each["texts"] or each["arrays"]]
        return [process for process in readers[1:] if not continuing[process]]

    @cached_property
    def _bytes_in_all(self) -> int:
        """Of the text, or 0 if that is unknown, as for a pipe or, judging by the first file, for
        compressed files and tables.
        """
        plain = all(map(self._is_regular, range(len(self._paths)))) and self._can_cut(0)
        return sum(map(size_of, self._paths)) if plain else 0

    def _note_kind(self, document: Document) -> None:
        self._names["texts" if document.ids is None else "arrays"][document.name] = None

    def _open(self, file: int) -> AbstractContextManager[File | None]:
        path, folder = self._paths[file], self._folders[file]
        return reader.open_file(path, folder, *self._options, self._unread)

    def _is_regular(self, file: int) -> bool:
        return self._paths[file] != "-" and os.path.isfile(self._paths[file])

    def _can_cut(self, place: int) -> bool:
        with self._open(place) as file:
            if not (file and file.format == "text" and file.source.path):
                return False
            return is_utf8(file.source.head, file.encoding)

    def _read(self, span: Span, raw: bool) -> Iterator[Document]:
        path, folder = self._paths[span.file], self._folders[span.file]
        with self._open(span.file) as file:
            if file is None:
                self._names["passed"][path] = None
                return
            if file.lacks_field:
                self._names["plain"][file.source.name] = None
            for document in reader.documents_of(file, span, self.size, raw, self.beside):
                yield document._replace(folder=folder, rejects=self._uncut, for_training=True)


def batch_bytes(memory: int | None) -> int:
    """How much text is held at once, under a budget."""
    return _BATCH_BYTES if memory is None else min(max(memory // _PEAK_BYTES, 1024), _BATCH_BYTES)


def _united(found: Sequence[_Names]) -> _Names:
    return {kind: {name: None for each in found for name in each[kind]} for kind in found[0]}


def _check_unmixed(names: _Names) -> None:
    if names["arrays"] and names["texts"]:
        raise not_text(next(iter(names["arrays"])))


# `tokenize` and `encode_corpus` for a corpus of any length, which many processes may share.


class Spooled(NamedTuple):
    tokenizer: Tokenizer
    # Of this process's share. If it is long, a read-only map.
    stream: Stream
    # Of the whole corpus: its length without padding, and the processes whose stream follows
    # padding in it.
    tokens: int
    breaks: list[int]


def tokenize_share(
    share: Share,
    unit: str,
    normalizer: Normalizer,
    min_count: int,
    max_size: int | None,
    ranked: bool,
) -> Spooled:
    """Codes are spooled as the types grow, and become ids once all have been counted."""
    with Spool(share.beside, share.size) as spool:
        discovery = Discovery(unit, normalizer, spool, min(share.size, PART))
        for n, batch in enumerate(share.batches(raw=False)):
            _append(spool, share, batch, discovery.encode(batch), first=n == 0)
        breaks = share.finish()
        types, type_counts, places = discovery.agree()
        tokens, ids = most_frequent(types, type_counts, min_count, max_size, sort_by_count=ranked)
        discovery.renumber(ids[places])
        stream = spool.array()
    total = int(type_counts.sum())
    unknown, ends = (int(type_counts[ids == special].sum()) for special in (UNKNOWN, BOUNDARY))
    warn_if_unknown(unknown, total - ends, str(share))
    return Spooled(Tokenizer.from_strings(unit, tokens, normalizer), stream, total, breaks)


def encode_share(share: Share, tokenizer: Tokenizer) -> Spooled:
    """One array of int32 is its own stream."""
    alphabet, own = tokenizer.alphabet, None
    with Spool(share.beside, share.size) as spool:
        for n, batch in enumerate(share.batches(raw=tokenizer.unit == "byte")):
            name, ids = batch[0].name, batch[0].ids
            if ids is None:
                _append(spool, share, batch, tokenizer.encode_documents(batch, False), first=n == 0)
                continue
            check_array(name, ids, alphabet)
            share.note_sizes(batch, [int(has_tokens(ids))])
            if share.files == 1 and _is_stream(ids):
                own = ids
                continue
            for part in chain([np.array([PAD])] if n else [], flat_parts(ids)):
                spool.append(part)
        breaks = share.finish()
        stream = spool.array() if own is None else own
    tallies = np.zeros(3, np.int64)
    for slab in slabs(stream):
        tallies += *tally_unknown(slab, alphabet), count_tokens(slab)
    unknown, words, tokens = sum(cluster.gather(tallies), 0 * tallies).tolist()
    warn_if_unknown(unknown, words, str(share))
    return Spooled(tokenizer, stream, tokens, breaks)


def set_aside(stream: Stream, beside: str | None, memory: int | None) -> Stream:
    """A long stream that is in memory as a map."""
    with Spool(beside and os.path.dirname(os.path.realpath(beside)), batch_bytes(memory)) as spool:
        spool.append(stream)
        return spool.array()


def whole_stream(share: Share, own: Spooled) -> Stream:
    """The streams of all processes as one."""
    if cluster.process_count() == 1:
        return own.stream
    if (ids := share.sole_array()) is not None and _is_stream(ids):
        return ids
    breaks, sent = list(own.breaks), 0
    with Spool(share.beside, share.size) as spool:
        for process, block in cluster.exchange(own.stream):
            while breaks and breaks[0] <= process:
                spool.append(np.array([PAD]))
                del breaks[0]
            spool.append(block.copy())
            if process == cluster.index():
                drop_pages(own.stream[sent : (sent := sent + len(block))])
        spool.append(np.full(len(breaks), PAD))
        return spool.array()


def _is_stream(ids: np.ndarray) -> bool:
    return ids.ndim == 1 and ids.dtype == np.int32


def _append(spool: Spool, share: Share, batch: list[Document], coded: Coded, first: bool) -> None:
    share.note_sizes(batch, coded.sizes)
    if not (first or batch[0].continues):
        spool.append(np.array([PAD]))
    spool.append(coded.stream)
    share.note_length(batch, len(spool))
