"""The files of a corpus that fall to this process, read once and a batch at a time."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import chain

import numpy as np

from jaxlm.text import formats, reading
from jaxlm.text.arrays import largest_id, load_array
from jaxlm.text.corpora import check_filled
from jaxlm.text.decoding import is_utf8, not_text
from jaxlm.text.documents import Document, Rejects
from jaxlm.text.folders import files_of
from jaxlm.text.sources import name_of, size_of
from jaxlm.text.spans import Span, from_all, own_spans
from jaxlm.text.tables import File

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
        reading.check_options(encoding, format)
        self.beside, self.size = beside, batch_bytes(memory)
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
            reading.warn_of_plain_text(name)
        for named, inside in self._listed.items():
            passed = [path for path in inside if path != named and path in names["passed"]]
            reading.report_passed(named, inside, passed)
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
        return reading.open_file(path, folder, *self._options, self._unread)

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
            for document in reading.documents_of(file, span, self.size, raw, self.beside):
                yield document._replace(folder=folder, rejects=self._uncut, for_training=True)


def batch_bytes(memory: int | None) -> int:
    """How much text is held at once, under a budget."""
    return _BATCH_BYTES if memory is None else min(max(memory // _PEAK_BYTES, 1024), _BATCH_BYTES)


def _united(found: Sequence[_Names]) -> _Names:
    return {kind: {name: None for each in found for name in each[kind]} for kind in found[0]}


def _check_unmixed(names: _Names) -> None:
    if names["arrays"] and names["texts"]:
        raise not_text(next(iter(names["arrays"])))
