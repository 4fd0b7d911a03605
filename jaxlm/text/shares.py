"""The files of a corpus that fall to this process, read once and a batch at a time."""

import json
import os
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np

from jaxlm import hosts
from jaxlm.errors import InputError
from jaxlm.text import reading
from jaxlm.text.arrays import largest_id
from jaxlm.text.corpora import check_filled
from jaxlm.text.decoding import not_text
from jaxlm.text.documents import Document, Rejects
from jaxlm.text.sources import files_of, name_of, size_of

# The most text that is held at once, and the memory that is allowed for each byte of it.
_BATCH_BYTES = 1 << 26
_PEAK_BYTES = 16
# What the Python objects of a document and of a record take.
_DOCUMENT_BYTES, _RECORD_BYTES = 1024, 64


class Share:
    """A run of the files under `paths`. The runs of all processes, in order, are the corpus.

    `memory` is a budget in bytes. What does not fit goes to the disk of the path `beside`. The
    other arguments are those of `read_text`.
    """

    def __init__(
        self,
        paths: Sequence[str],
        *,
        beside: str | None = None,
        memory: int | None = None,
        encoding: str | None = None,
        field: str | None = None,
        format: str | None = None,
        skip_bad: bool = False,
    ) -> None:
        reading.check_options(encoding, format)
        self.beside, self.size = beside, _BATCH_BYTES
        if memory is not None:
            self.size = min(max(memory // _PEAK_BYTES, 1024), _BATCH_BYTES)
        self._options = encoding, field, format
        self._listed = {named: files_of(named) for named in paths}
        files = [(path, named) for named in paths for path in self._listed[named]]
        owners = _owners([size_of(path) for path, _ in files])
        self._own = [file for file, n in zip(files, owners, strict=True) if n == hosts.index()]
        # Files that were looked into, and are to be read on from there.
        self._begun: dict[int, Iterator[Document]] = {}
        # As in `read_text` and `tokenize`, each of the two steps counts the records that it skips.
        self._unread, self._uncut = Rejects(skip_bad), Rejects(skip_bad)
        self._names: dict[str, dict[str, None]] = {
            kind: {} for kind in ("passed", "plain", "arrays", "texts", "filled")
        }

    def __str__(self) -> str:
        return ", ".join(map(name_of, self._listed))

    @property
    def files(self) -> int:
        return len(self._own)

    def largest_ids(self) -> list[int]:
        """Of each array of all processes, if the corpus is arrays. Ask before the `batches`."""
        found = []
        for n, (path, named) in enumerate(self._own):
            documents = self._read(path, named, raw=False)
            if (first := next(documents, None)) is None:
                continue
            if first.ids is None or not os.path.isfile(path):  # each map holds a file open
                self._begun[n] = chain([first], documents)
            if first.ids is None:
                break
            found.append(largest_id(first.ids))
        return list(chain(*from_all(found)))

    def batches(self, raw: bool) -> Iterator[list[Document]]:
        """Text, which is left undecoded if it is wanted `raw`; or else one array at a time."""
        batch: list[Document] = []
        room = self.size
        for n, (path, named) in enumerate(self._own):
            for document in self._begun.pop(n, None) or self._read(path, named, raw):
                self._names["texts" if document.ids is None else "arrays"][document.name] = None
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

    def finish(self) -> list[int]:
        """Give the warnings and errors of the whole corpus. Which processes had a document?"""
        skipped = [(each.count, each.first) for each in (self._unread, self._uncut)]
        found, skips = zip(*from_all((self._names, skipped)), strict=True)
        names = {kind: {n: None for each in found for n in each[kind]} for kind in self._names}
        for name in names["plain"]:
            reading.warn_of_plain_text(name)
        for named, inside in self._listed.items():
            passed = [path for path in inside if path != named and path in names["passed"]]
            reading.report_passed(named, inside, passed)
        _check_unmixed(names)
        for step in zip(*skips, strict=True):
            counts, firsts = zip(*step, strict=True)
            Rejects(True, sum(counts), next(filter(None, firsts), "")).report()
        check_filled(list(map(name_of, self._listed)), names["filled"])
        return [process for process, each in enumerate(found) if each["texts"] or each["arrays"]]

    def _read(self, path: str, named: str, raw: bool) -> Iterator[Document]:
        folder = None if path == named else named
        with reading.open_file(path, folder, *self._options, self._unread) as file:
            if file is None:
                self._names["passed"][path] = None
                return
            if file.lacks_field:
                self._names["plain"][file.source.name] = None
            for document in reading.documents_of(file, self.size, raw, self.beside):
                records = document.records and document.records._replace(rejects=self._uncut)
                yield document._replace(folder=folder, records=records)


def from_all(value: Any) -> list[Any]:
    """Every process's value, in order, as JSON carries it."""
    own = np.frombuffer(json.dumps(value).encode(), np.uint8)
    return [json.loads(data.tobytes()) for data in hosts.gather(own)]


def _owners(sizes: list[int]) -> list[int]:
    """With the bytes of all files cut into equal runs, the run that holds each file's middle."""
    if any(others != sizes for others in from_all(sizes)):
        raise InputError(
            "The processes see different files under the corpus's names; give each the same files."
        )
    weights = [size + 1 for size in sizes]
    total, runs = sum(weights), hosts.count()
    middles = (2 * end - size for end, size in zip(accumulate(weights), weights, strict=True))
    return [(middle * runs - 1) // (2 * total) for middle in middles]


def _check_unmixed(names: dict[str, dict[str, None]]) -> None:
    if names["arrays"] and names["texts"]:
        raise not_text(next(iter(names["arrays"])))
