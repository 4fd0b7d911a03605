"""Read documents from files, folders, tables, standard input and Python strings.

In a job of several processes, each reads one shard of the files: a list of byte ranges. The shards
are of about equal size, and concatenated in the order of the processes they are the corpus.
"""

import contextlib
import dataclasses
import os
import sys
import warnings
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple

import numpy as np

from jaxlm.errors import InputError, check_choice
from jaxlm.io import formats, rows
from jaxlm.io.arrays import load_array
from jaxlm.io.documents import (
    Document,
    Records,
    Rejects,
    Row,
    blocks,
    check_encoding,
    check_looks_like_text,
    count_lines,
    decode,
    not_text,
    read_whole,
    report_skipped,
    skip_undecodable,
)
from jaxlm.io.rows import DELIMITED, FORMATS, IDS, File
from jaxlm.io.sources import (
    inner_suffix,
    is_regular,
    name_of,
    open_source,
    size_of,
    split_bom,
    unreadable,
)
from jaxlm.runtime import cluster

# The size of each document when a file is read in parts.
_PART_BYTES = 1 << 22
# The memory that the Python objects of a document, a record and a row take, besides their text.
_DOCUMENT_BYTES, _RECORD_BYTES, _ROW_BYTES = 1024, 64, 128
_SCAN_BYTES = 1 << 20
_LONGEST_PATH, _LONGEST_NAME = 4096, 255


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
        for document in self.documents:
            skip_undecodable(document)
        report_skipped(self.documents)
        decoded = (decode(document).decode() for document in self.documents)
        return [line for text in decoded for line in text.split("\n")[:-1]]

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(document.origin for document in self.documents))


# A `str` is the text itself, and is refused if it names a file. An iterable has one line per item.
TextLike = Text | os.PathLike[str] | str | bytes | Iterable[str] | np.ndarray
# One or more files or folders. Here a `str` is a path.
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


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


class ByteRange(NamedTuple):
    """The whole lines from `start` to `stop` in a file, which is given by its index."""

    file: int
    start: int = 0
    stop: int | None = None
    first_line: int = 1

    @property
    def is_whole_file(self) -> bool:
        return self.start == 0 and self.stop is None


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
    """

    def __init__(
        self, paths: Paths | Iterable[Paths], options: ReadOptions, sharded: bool = False
    ) -> None:
        named = as_paths(paths, "text in memory needs no reading, so use it as it is")
        self._options, self._sharded = options, sharded
        self._contents = {name: formats.files_of(name) for name in named}
        self._paths = [path for name in named for path in self._contents[name]]
        self._folders = [
            None if p == name else name for name in named for p in self._contents[name]
        ]
        self.rejects = Rejects(options.skip_bad)
        self.names = [name_of(name) for name in self._contents]
        self.ranges = self._own_ranges() if sharded else [*map(ByteRange, range(len(self._paths)))]
        # The files that are plain text although a field was named: those read, and those left out.
        self._plain: list[str] = []
        self._left_out: list[str] = []
        self._files = self._open_files()
        # Opening the first file tells how this shard starts, and consumes no input.
        self._peeked = list(islice(self._files, 1)) if sharded else []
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
                yield document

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
            records = len(document.records.places) if document.records else 0
            needed = len(document.data) + _DOCUMENT_BYTES + _RECORD_BYTES * records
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
                source, folder = file.source, self._folders[byte_range.file]
                size = os.path.getsize(source.path) if source.path else sys.maxsize
                if file.format == IDS:
                    ids = load_array(source, temp_dir, 4 * part_bytes)
                    yield Document(source.name, b"", None, folder, ids=ids)
                elif file.format != "text":
                    yield from _table_parts(file, folder, keep_rows)
                elif byte_range.is_whole_file and size <= whole_bytes:
                    yield Document(
                        source.name, read_whole(source), file.encoding, folder, rejects=file.rejects
                    )
                else:
                    yield from _text_parts(file, folder, byte_range, part_bytes, raw)
        self._report_files()

    def _open_files(self) -> Generator[tuple[ByteRange, File], None, None]:
        for byte_range in self.ranges:
            with self._open(byte_range.file) as file:
                if file is None:
                    self._left_out.append(self._paths[byte_range.file])
                    continue
                if file.field is not None and file.format == "text" and file.source.head:
                    self._warn_of_plain_text(file.source.name)
                yield byte_range, file

    @contextlib.contextmanager
    def _open(self, index: int) -> Iterator[File | None]:
        """Open a file and detect its format. The result is None if it is not part of the corpus.

        If a field is named, files are taken for tables. The exceptions are plain text in a `.txt`
        file, which is read, and plain text in a folder, such as a README, which is left out.
        """
        path, in_folder = self._paths[index], self._folders[index] is not None
        encoding, field, format, _ = dataclasses.astuple(self._options)
        with open_source(path) as source:
            found = format or rows.detect_format(source, encoding, field)
            if field is not None and found == "text" and not format:
                may_be_text = in_folder or inner_suffix(path) == ".txt"
                if not may_be_text or rows.has_columns(source, encoding, field, in_folder):
                    found = DELIMITED
                elif in_folder:
                    yield None
                    return
            yield File(source, found, field, encoding, self.rejects)

    def _own_ranges(self) -> list[ByteRange]:
        """Return this process's shard, which may end at a line in a file that can be split."""
        sizes, index = [size_of(path) for path in self._paths], cluster.process_index()
        if any(others != sizes for others in self._gather(sizes)):
            raise InputError(
                "The processes see different files under the corpus's names; give each the same "
                "files."
            )
        starts = [*self._gather(self._own_start(sizes)), [len(sizes), 0]]
        (first, start), (last, stop) = starts[index : index + 2]
        ranges = [ByteRange(file, start if file == first else 0) for file in range(first, last)]
        lines = 0
        if stop and starts[index] != starts[index + 1]:
            ranges.append(ByteRange(last, start if last == first else 0, stop))
            with open_source(self._paths[last]) as source:
                source.narrow(ranges[-1].start, stop)
                lines = count_lines(source.parts(_SCAN_BYTES))
        # Errors give line numbers, so add up the first file's lines in the earlier shards.
        before = sum(count for file, count in self._gather([last, lines])[:index] if file == first)
        return [each._replace(first_line=1 + before) if each.start else each for each in ranges]

    def _own_start(self, sizes: list[int]) -> list[int]:
        """Return the file and the byte offset at which this process's shard starts."""
        if cluster.is_first():
            return [0, 0]
        starts = [0, *accumulate(size + 1 for size in sizes)]  # An empty file needs a position too.
        target = starts[-1] * cluster.process_index() // cluster.process_count()
        file = bisect_right(starts, target) - 1
        offset, size = target - starts[file], sizes[file]
        if not (offset and self._can_split(file)):
            return [file + 1, 0] if 2 * offset > size else [file, 0]
        offset = _next_line(self._paths[file], offset)
        return [file, offset] if offset < size else [file + 1, 0]

    def _can_split(self, index: int) -> bool:
        """Return whether a file is uncompressed UTF-8 text, which can be read from any line."""
        with self._open(index) as file:
            if not (file and file.format == "text" and file.source.path):
                return False
            return split_bom(file.source.head, file.encoding)[1] in (None, "utf-8")

    def _warn_of_plain_text(self, name: str) -> None:
        if name not in self._plain:
            self._plain.append(name)
            warnings.warn(f"{name} is plain text, so `field` does not apply to it.", stacklevel=1)

    def _report_files(self) -> None:
        """Warn about the files that any process found not to be tables."""
        for name in chain(*self._gather(self._plain)):
            self._warn_of_plain_text(name)
        left_out = set(chain(*self._gather(self._left_out)))
        for folder, paths in self._contents.items():
            others = [path for path in paths if path != folder and path in left_out]
            if others == paths:
                raise InputError(f"Found no table in {folder}; leave out `field`, or set `format`.")
            if others:
                message = f"Passed over what is not a table in {folder}: {', '.join(others):.200}."
                warnings.warn(message, stacklevel=1)

    def _gather(self, value: Any) -> list[Any]:
        return cluster.gather_json(value) if self._sharded else [value]


def as_paths(paths: object, instead: str) -> list[str]:
    """Return one path or many as a list. `instead` says what to do with data in memory."""
    if not (found := [*_each_path(paths, instead)]):
        raise InputError("The list of paths is empty; give at least one path.")
    return found


def as_path(path: object, instead: str) -> str:
    first, *others = as_paths(path, instead)
    if others:
        raise InputError(f"There are {1 + len(others):,} paths; give one at a time.")
    return first


def _each_path(given: object, instead: str) -> Iterator[str]:
    if isinstance(given, str) and (len(given) > _LONGEST_NAME or given.split() != [given]):
        try:
            os.stat(given)
        except OSError as error:  # The string may be the text itself.
            raise InputError(f"{unreadable(error)} In Python, {instead}.") from None
    is_scalar = getattr(given, "ndim", 1) == 0  # An item of a JAX array claims to be iterable.
    if isinstance(given, str | os.PathLike):
        yield os.fspath(given)
    elif isinstance(given, Iterable) and not isinstance(given, bytes) and not is_scalar:
        for item in given:
            yield from _each_path(item, instead)
    else:
        raise InputError(f"A path is needed, not {type(given).__name__} data; {instead}.")


def check_shared(*paths: str) -> None:
    """Refuse standard input and pipes if several processes have to read them."""
    for path in paths if cluster.process_count() > 1 else ():
        is_stored = os.path.isfile(path) or os.path.isdir(path)
        if path == "-" or (os.path.exists(path) and not is_stored):
            raise InputError(
                f"Many processes cannot share {name_of(path)}; give files that all can read."
            )


def _next_line(path: str, offset: int) -> int:
    """Return the start of the first line at or after `offset`, or else the size of the file."""
    with open_source(path) as source:
        source.narrow(position := offset - 1, None)
        for part in source.parts(_SCAN_BYTES):
            if found := part.find(b"\n") + 1:
                return position + found
            position += len(part)
    return position


def _text_parts(
    file: File, folder: str | None, byte_range: ByteRange, size: int, raw: bool
) -> Iterator[Document]:
    """Yield a range of plain text about `size` bytes at a time, or else one empty document."""
    source, rejects, first_line = file.source, file.rejects, byte_range.first_line
    if file.encoding is None and not raw:
        check_looks_like_text(source.name, source.head)
    if not byte_range.is_whole_file:
        source.narrow(byte_range.start, byte_range.stop)
    found = blocks(source, file.encoding, size, raw, first_line, rejects.skip)
    empty = Document(source.name, b"", "utf-8", folder, first_line, rejects=rejects)
    parts = (empty._replace(data=data, first_line=line) for data, line in found)
    yield next(parts, empty)
    yield from parts


def _table_parts(table: File, folder: str | None, keep_rows: bool) -> Iterator[Document]:
    """Yield the records of a table a few megabytes at a time, or else one empty document."""

    def document(records: list[tuple[Row, bytes]]) -> Document:
        texts = [text if text.endswith(b"\n") else text + b"\n" for _, text in records]
        places = [row.place for row, _ in records]
        joined = _join_records(table.source.name, texts, places, table.noun, table.rejects)
        return joined._replace(
            folder=folder, rows=[row for row, _ in records] if keep_rows else None
        )

    size = 0
    waiting: list[tuple[Row, bytes]] = []
    for row, text in rows.records(table, keep_rows):
        if size >= _PART_BYTES:
            yield document(waiting)
            table.source.require(2 * _PART_BYTES)
            waiting, size = [], 0
        waiting.append((row, text))
        size += row.size + _ROW_BYTES
    yield document(waiting)


def _join_records(
    name: str, texts: list[bytes], places: list[int], noun: str, rejects: Rejects
) -> Document:
    records = Records(np.cumsum([len(text) for text in texts], dtype=np.int64), places, noun)
    return Document(name, b"".join(texts), "utf-8", records=records, rejects=rejects)


def as_text(text: TextLike) -> Text:
    """Convert any of the accepted forms of text to a `Text`."""
    if isinstance(text, Text):
        return text
    if isinstance(text, os.PathLike):
        return read_text(text)
    if isinstance(text, bytes):
        return Text((Document("the text", text, None, rejects=Rejects()),))
    if isinstance(text, np.ndarray) and text.dtype.kind in "iu":
        return Text((Document("the array", b"", None, ids=text),))
    if isinstance(text, str) and _is_path(text, folders="/" in text or os.sep in text):
        raise _path_is_not_text(text)
    string = text if isinstance(text, str) else _join_lines(text)
    try:
        data = string.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        line = string.count("\n", 0, error.start) + 1
        raise InputError(f"The text, line {line}: a lone surrogate; remove it.") from None
    return Text((Document("the text", data, "utf-8", rejects=Rejects()),))


def documents(text: TextLike) -> tuple[Document, ...]:
    return as_text(text).documents


def as_corpus(text: TextLike) -> Text:
    """Like `as_text`, but also refuse a folder's bare name and a list of file names."""
    names = [text] if isinstance(text, str) else text if isinstance(text, list | tuple) else []
    if names and all(isinstance(name, str) and _is_path(name, folders=True) for name in names):
        raise _path_is_not_text(names[0])
    return as_text(text)


def as_records(texts: TextLike) -> Text:
    """Like `as_text`, but each item of an iterable is a record, which may have several lines."""
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        return as_text(texts)
    items = list(texts)
    return records_of("the texts", items, range(1, len(items) + 1), "item", Rejects())


def records_of(
    name: str, texts: Sequence[object], places: Iterable[int], noun: str, rejects: Rejects
) -> Text:
    """Make a record of each string. Errors locate a record by `noun` and place, as in "line 3"."""
    encoded, places = [], list(places)
    for place, text in zip(places, texts, strict=True):
        where = f"{name}, {noun} {place}"
        if not isinstance(text, str):
            raise InputError(f"{where}: {type(text).__name__} is not str; give text.")
        try:
            encoded.append(text.removesuffix("\n").encode(errors="surrogateescape") + b"\n")
        except UnicodeEncodeError:
            raise InputError(f"{where}: a lone surrogate; remove it.") from None
    document = _join_records(name, encoded, places, noun, rejects)
    return Text((document if encoded else document._replace(records=None),))


def _join_lines(items: Iterable[str]) -> str:
    """Join the items, which must be one line each so that results line up with them."""
    lines = []
    for number, item in enumerate(items, 1):
        if not isinstance(item, str):
            raise InputError(
                f"Item {number} of the text is {type(item).__name__}, not str; pass lines of "
                "text, or read files with read_text."
            )
        line = item.removesuffix("\n")
        if "\n" in line or "\r" in line[:-1]:
            raise InputError(f"Item {number} of the text holds a line break; give one line each.")
        lines.append(line + "\n")
    return "".join(lines)


def _is_path(text: str, folders: bool) -> bool:
    """Return whether a string names a file, or a folder. Mere punctuation such as "." does not."""
    if len(text) > _LONGEST_PATH or "\n" in text or not text.strip("./\\~"):
        return False
    return (os.path.exists if folders else os.path.isfile)(os.path.expanduser(text))


def _path_is_not_text(name: str) -> InputError:
    return InputError(
        f"{name!r} is the name of a file or folder, but a string is taken as the text itself. To "
        f"read it, pass jaxlm.read_text({name!r}). If it really is the text, end it with a line "
        f"break: {name + chr(10)!r}."
    )
