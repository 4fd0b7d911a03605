"""Read documents from files, folders, tables and standard input."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from jaxlm.errors import InputError, check_choice
from jaxlm.io import formats, rows
from jaxlm.io.arrays import load_array
from jaxlm.io.documents import (
    Document,
    Rejects,
    Row,
    as_record,
    blocks,
    check_encoding,
    check_looks_like_text,
    decode_lines,
    end_last_line,
    join_records,
    not_text,
    read_record,
    read_whole,
    report_skipped,
)
from jaxlm.io.paths import Paths, as_paths
from jaxlm.io.rows import DELIMITED, FORMATS, IDS, File
from jaxlm.io.shards import ByteRange, own_ranges
from jaxlm.io.sources import (
    Source,
    inner_suffix,
    is_regular,
    name_of,
    open_source,
    size_of,
    split_bom,
    stored_head,
)
from jaxlm.runtime import cluster

# The size of each document when a file is read in parts.
_PART_BYTES = 1 << 22
# Up to this size, opening a file and detecting its format take longer than reading it.
_SMALL_BYTES = 1 << 14
# The memory that the Python objects of a document, a record and a row take, besides their text.
_DOCUMENT_BYTES, _RECORD_BYTES, _ROW_BYTES = 1024, 64, 128


@dataclass(frozen=True)
class Text:
    """One or more documents in memory, with one sentence on each line.

    `read_text` and `split_text` return a `Text`, and every function that takes text accepts one.
    """

    # For use inside the package only.
    documents: tuple[Document, ...] = dataclasses.field(repr=False)

    def lines(self) -> list[str]:
        """Decode the text. This method runs on the host.

        Returns:
            Every line, without its line break. A line that is skipped as bad is returned blank.
        """
        lines = [line for document in self.documents for line in decode_lines(document)]
        report_skipped(self.documents)
        return lines

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(document.origin for document in self.documents))


def read_text(
    *paths: Paths,
    encoding: str | None = None,
    field: str | None = None,
    format: str | None = None,
    skip_bad: bool = False,
) -> Text:
    """Read files and folders into memory. This function runs on the host.

    A file may be plain text, a table or a `.npy` array of ids, and may be compressed with gzip,
    bzip2, xz or zstd. An uncompressed array is memory-mapped.

    Args:
        *paths: The files and folders to read, or lists of them. `"-"` is standard input.
        encoding: The encoding of files that have no byte order mark. The default is UTF-8.
        field: The field of a table that holds each record's text.
        format: `"text"`, `"jsonl"`, `"csv"`, `"tsv"` or `"parquet"`. By default, the format is
            detected from each file's name and content.
        skip_bad: Whether to leave out bad lines and records, and count them in a warning, instead
            of raising an error.

    Returns:
        The text of all the files.

    Examples:
        >>> len(jaxlm.read_text("names.txt").lines())
        5163
    """
    return Reader(paths, ReadOptions(encoding, field, format, skip_bad)).read()


@dataclass(frozen=True)
class ReadOptions:
    """How to read files. Creating the options checks them, without opening a file.

    Attributes:
        encoding: The encoding of files that have no byte order mark. The default is UTF-8.
        field: The field of a table that holds each record's text.
        format: The format of every file, as in `read_text`. By default, it is detected.
        skip_bad: Whether to leave out bad lines and records instead of raising an error.
    """

    encoding: str | None = None
    field: str | None = None
    format: str | None = None
    skip_bad: bool = False

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        if self.format is not None:
            check_choice("`format`", self.format, FORMATS)
        if self.field == "":
            raise InputError("`field` is empty; give the name of a field, or a column's number.")


def read_options(given: Mapping[str, Any]) -> ReadOptions:
    """Make the options from a function's keyword arguments, and refuse an unknown name."""
    for name in given:
        check_choice("The name of an option", name, vars(ReadOptions()))
    return ReadOptions(**given)


class _ShardStart(NamedTuple):
    """The first file that a process reads, and whether an earlier process reads its beginning."""

    process: int
    name: str
    holds_ids: bool
    continues: bool


class Reader:
    """Reads the files under `paths` once: all together, one part at a time, or in batches.

    With `sharded`, each process of a job reads only its own byte ranges, and a single process reads
    everything. All processes must then make the same calls, and each gets the warnings of the whole
    corpus. `batches`, `holds_ids`, `padded_shards` and `sole_array` need a sharded reader.

    With `live`, a pipe or terminal is read as far as its input has arrived, so that the caller can
    answer that input before the writer sends more.

    With `whole`, a file of plain text is never divided, and comes as a document of one record.
    """

    def __init__(
        self,
        paths: Paths | Iterable[Paths],
        options: ReadOptions,
        sharded: bool = False,
        live: bool = False,
        whole: bool = False,
    ) -> None:
        named = as_paths(paths, "text in memory needs no reading, so use it as it is")
        self._options, self._sharded, self.whole = options, sharded, whole
        self._contents = {name: formats.sizes_of(name) for name in named}
        self._paths = [path for name in named for path in self._contents[name]]
        self._sizes = [size for name in named for size in self._contents[name].values()]
        self._folders = [
            None if p == name else name for name in named for p in self._contents[name]
        ]
        self._live = live and None in self._sizes
        self.rejects = Rejects(options.skip_bad)
        self.names = [name_of(name) for name in self._contents]
        if sharded:
            self.ranges = own_ranges(self._paths, lambda n: not whole and self._can_split(n))
        else:
            self.ranges = [*map(ByteRange, range(len(self._paths)))]
        # The files that are plain text although a field was named: those read, and those left out.
        self._plain: dict[str, None] = {}
        self._left_out: list[str] = []
        self._files = self._open_files()
        # Opening the first file tells how this shard starts, and consumes no input.
        self._peeked: list[Any] = list(islice(self._files, 1)) if sharded else []
        own = [(f.source.name, f.format == IDS, r.start > 0) for r, f in self._peeked]
        self._starts = [_ShardStart(n, *x[0]) for n, x in enumerate(self._gather(own)) if x]

    def __str__(self) -> str:
        return ", ".join(self.names)

    def read(self, report: bool = True) -> Text:
        """Read everything into memory, and optionally `report` the records that were skipped."""
        text = Text(tuple(self._documents(whole_bytes=sys.maxsize, part_bytes=_PART_BYTES)))
        if report:
            self.rejects.report()
        return text

    def stream(self, raw: bool = False) -> Iterator[Document]:
        """Yield documents of a few megabytes, with the rows of tables, in constant memory.

        Plain text is converted to UTF-8 unless `raw` is set. The caller reports `rejects`.
        """
        for document in self._documents(0, _PART_BYTES, raw, keep_rows=True):
            if document.data or document.records or document.ids is not None:
                yield document._replace(data=end_last_line(document.data))

    def groups(self, raw: bool = False) -> Iterator[list[Document]]:
        """Like `stream`, but gather small documents, unless some input is a `live` pipe."""
        group, size, enough = list[Document](), 0, 0 if self._live else _PART_BYTES // 2
        try:
            for document in self.stream(raw):
                if group and document.ids is not None:
                    yield group
                    group, size = [], 0
                group.append(document)
                size += _footprint(document)
                if size >= enough or document.ids is not None:
                    yield group
                    group, size = [], 0
        except InputError:
            if group:  # The files before a bad one still get their results.
                yield group
            raise
        if group:
            yield group

    def batches(self, size: int, raw: bool, temp_dir: str | None) -> Iterator[list[Document]]:
        """Yield lists of documents of at most about `size` bytes, or else one array at a time.

        The corpus must be all text or all ids. A long array that is piped or compressed is
        unpacked into `temp_dir`. The caller reports `rejects`.
        """
        holds_ids = self.holds_ids()
        batch: list[Document] = []
        capacity = size
        for document in self._documents(size, min(size // 4, _PART_BYTES), raw, temp_dir=temp_dir):
            if holds_ids != (document.ids is not None):
                raise not_text(self._starts[0].name if holds_ids else document.name)
            needed = _footprint(document)
            if batch and (holds_ids or needed > capacity):
                yield batch
                # Only the first batch is large, because a corpus in one batch is faster to encode.
                batch, capacity = [], size // 4
            batch.append(document)
            capacity -= needed
        if batch:
            yield batch

    def holds_ids(self) -> bool:
        """Return whether the corpus starts with an array of ids."""
        return bool(self._starts) and self._starts[0].holds_ids

    def padded_shards(self) -> list[int]:
        """Return the processes whose shard is separated from the previous shard by padding."""
        return [start.process for start in self._starts[1:] if not start.continues]

    def sole_array(self) -> np.ndarray | None:
        """Return the memory-mapped ids, if the whole corpus is one uncompressed array."""
        if len(self._paths) > 1 or not self.holds_ids() or not is_regular(self._paths[0]):
            return None
        with open_source(self._paths[0]) as source:
            return load_array(source) if source.path else None

    @cached_property
    def text_bytes(self) -> int | None:
        """The size of the corpus, unless it has a pipe or does not start with plain UTF-8 text."""
        is_known = all(map(is_regular, self._paths)) and self._can_split(0)
        return sum(map(size_of, self._paths)) if is_known else None

    def _documents(
        self,
        whole_bytes: int,
        part_bytes: int,
        raw: bool = False,
        keep_rows: bool = False,
        temp_dir: str | None = None,
    ) -> Iterator[Document]:
        """Yield at least one document for each byte range.

        A text file of up to `whole_bytes` is one document, and a longer one comes in parts.
        """
        with contextlib.closing(self._files):
            for byte_range, file in chain(self._peeked, self._files):
                if isinstance(file, Document):
                    yield as_record(file) if self.whole else file
                    continue
                source, folder = file.source, self._folders[byte_range.file]
                size = source.size if source.path else sys.maxsize
                if file.format == IDS:
                    ids = load_array(source, temp_dir, 4 * part_bytes)
                    yield Document(source.name, b"", None, folder, ids=ids)
                elif file.format != "text":
                    yield from _table_parts(file, folder, keep_rows)
                elif self.whole:
                    data = read_record(source)
                    yield as_record(
                        Document(source.name, data, file.encoding, folder, rejects=file.rejects)
                    )
                elif size <= whole_bytes and byte_range.is_whole_file:
                    yield Document(
                        source.name, read_whole(source), file.encoding, folder, rejects=file.rejects
                    )
                else:
                    yield from _text_parts(file, folder, byte_range, part_bytes, raw)
        self._report_files()

    def _open_files(self) -> Generator[tuple[ByteRange, File | Document], None, None]:
        """Yield each range with its open file. Small plain files but the first are just read."""
        is_default = replace(self._options, skip_bad=False) == ReadOptions()
        for n, byte_range in enumerate(self.ranges):
            path, size = self._paths[byte_range.file], self._sizes[byte_range.file]
            if n and is_default and size and size <= _SMALL_BYTES and byte_range.is_whole_file:
                data, folder = stored_head(path), self._folders[byte_range.file]
                if len(data) == size and rows.is_plain(path, data):
                    yield byte_range, Document(path, data, "utf-8", folder, rejects=self.rejects)
                    continue
            with open_source(path, self._live) as source:
                if (file := self._detect(byte_range.file, source)) is None:
                    self._left_out.append(path)
                    continue
                if file.field is not None and file.format == "text" and file.source.head:
                    self._warn_of_plain_text(file.source.name)
                yield byte_range, file

    def _detect(self, index: int, source: Source) -> File | None:
        """Detect a file's format. The result is None if the file is not part of the corpus.

        If a field is named, files are taken for tables. The exceptions are plain text in a `.txt`
        file, which is read, and plain text in a folder, such as a README, which is left out.
        """
        path, in_folder = self._paths[index], self._folders[index] is not None
        encoding, field, format = self._options.encoding, self._options.field, self._options.format
        found = format or rows.detect_format(source, encoding, field)
        if field is not None and found == "text" and not format:
            may_be_text = in_folder or inner_suffix(path) == ".txt"
            if not may_be_text or rows.has_columns(source, encoding, field, in_folder):
                found = DELIMITED
            elif in_folder:
                return None
        return File(source, found, field, encoding, self.rejects)

    def _can_split(self, index: int) -> bool:
        """Return whether a file is uncompressed UTF-8 text, which can be read from any line."""
        with open_source(self._paths[index]) as source:
            file = self._detect(index, source)
            if not (file and file.format == "text" and file.source.path):
                return False
            return split_bom(file.source.head, file.encoding)[1] in (None, "utf-8")

    def _warn_of_plain_text(self, name: str) -> None:
        if name not in self._plain:
            self._plain[name] = None
            warnings.warn(f"{name} is plain text, so `field` does not apply to it.", stacklevel=1)

    def _report_files(self) -> None:
        """Warn about the files that any process found not to be tables."""
        for name in chain(*self._gather([*self._plain])):
            self._warn_of_plain_text(name)
        left_out = set(chain(*self._gather(self._left_out)))
        for folder, paths in self._contents.items():
            others = [path for path in paths if path != folder and path in left_out]
            if others == [*paths]:
                raise InputError(f"Found no table in {folder}; leave out `field`, or set `format`.")
            if others:
                message = f"Passed over what is not a table in {folder}: {', '.join(others):.200}."
                warnings.warn(message, stacklevel=1)

    def _gather(self, value: Any) -> list[Any]:
        return cluster.gather_json(value) if self._sharded else [value]


def _footprint(document: Document) -> int:
    """Estimate the memory that a document takes."""
    size = len(document.data) + _DOCUMENT_BYTES
    if document.records:
        size += _RECORD_BYTES * len(document.records.places)
        size += sum(row.size + _ROW_BYTES for row in document.rows or ())
    return size


def _text_parts(
    file: File, folder: str | None, byte_range: ByteRange, size: int, raw: bool
) -> Iterator[Document]:
    """Yield a range of plain text about `size` bytes at a time, or else one empty document."""
    source, rejects, first_line = file.source, file.rejects, byte_range.first_line
    if file.encoding is None and not raw:
        check_looks_like_text(source.name, source.head)
    if not byte_range.is_whole_file:
        source.narrow(byte_range.start, byte_range.stop)
    line = None
    for data, line in blocks(source, file.encoding, size, raw, first_line, rejects.skip):
        yield Document(source.name, data, "utf-8", folder, line, rejects=rejects)
    if line is None:
        yield Document(source.name, b"", "utf-8", folder, first_line, rejects=rejects)


def _table_parts(file: File, folder: str | None, keep_rows: bool) -> Iterator[Document]:
    """Yield the records of a table a few megabytes at a time, or else one empty document."""

    def document(records: list[tuple[Row, bytes]]) -> Document:
        texts, places = [text for _, text in records], [row.place for row, _ in records]
        joined = join_records(file.source.name, texts, places, file.noun, file.rejects)
        return joined._replace(
            folder=folder, rows=[row for row, _ in records] if keep_rows else None
        )

    for table in rows.Table(file).bursts():
        size = 0
        waiting: list[tuple[Row, bytes]] = []
        for row, text in rows.records(table, keep_rows):
            if size >= _PART_BYTES:
                yield document(waiting)
                file.source.require(2 * _PART_BYTES)
                waiting, size = [], 0
            waiting.append((row, text))
            size += row.size + _ROW_BYTES
        yield document(waiting)
