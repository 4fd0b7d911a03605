"""The documents that the reader yields and tokenizers encode, and the count of their bad lines."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxlm.errors import InputError

if TYPE_CHECKING:
    from jaxlm.io.rows import Row


@dataclass
class Rejects:
    """Refuses bad lines and records, or with `skip` counts them for a later warning."""

    skip: bool = False
    # The number of skipped items, a description of the first, and whether it is a line or a record.
    count: int = 0
    first: str = ""
    noun: str = "record"
    # The number of lines that were kept despite a misplaced <s> or </s>, and where the first is.
    marked: int = 0
    first_marked: str = ""

    def add(self, where: str, cause: str, remedy: str = "Fix it", noun: str = "record") -> None:
        if not self.skip:
            raise InputError(f"{where}: {cause}. {remedy}, or pass `skip_bad=True`.")
        if not self.count:
            self.first, self.noun = f"{where}: {cause}", noun
        self.count += 1

    def add_marked(self, where: str, count: int) -> None:
        self.marked, self.first_marked = self.marked + count, self.first_marked or where

    def report(self) -> None:
        """Warn about everything that was counted since the last report."""
        if self.count:
            noun = self.noun if self.count == 1 else f"{self.noun}s"
            warnings.warn(f"Skipped {self.count:,} bad {noun}, from {self.first}.", stacklevel=3)
        if self.marked:
            more = f", as in {self.marked - 1:,} more" if self.marked > 1 else ""
            message = f"{self.first_marked}: a misplaced <s> or </s> is read as an unknown word"
            warnings.warn(f"{message}{more}.", stacklevel=3)
        self.count, self.first, self.marked, self.first_marked = 0, "", 0, ""


class Records(NamedTuple):
    """The records of a table in a document's data. Each record's text ends with LF."""

    # The byte offset at which each record ends.
    ends: Int[np.ndarray, " records"]
    # The number of each record in its file, and what that number counts, such as "line" or "row".
    places: list[int]
    noun: str


class Document(NamedTuple):
    """A file, or some whole lines or records of one. The tokenizer decodes it if its unit needs."""

    name: str
    data: bytes
    encoding: str | None
    # The folder through which the file was found, if the user did not name the file itself.
    folder: str | None = None
    first_line: int = 1
    # The layout of a table's records in `data`, and all their fields if the reader kept them.
    records: Records | None = None
    rows: "list[Row] | None" = None
    # The array, if the file holds ids instead of text.
    ids: np.ndarray | None = None
    # Where bad lines and records are counted. If this is None, they are errors.
    rejects: Rejects | None = None
    # Training refuses a misplaced <s> or </s>, whereas scoring reads it as an unknown word.
    for_training: bool = False

    @property
    def skips_bad(self) -> bool:
        return self.rejects is not None and self.rejects.skip

    @property
    def origin(self) -> str:
        """The file or folder as the user named it."""
        return self.folder or self.name

    @property
    def continues(self) -> bool:
        """Whether this continues the previous document, so that no padding separates them."""
        return self.first_line > 1

    def first_lines(self, raw: bool = False) -> Int[np.ndarray, " records"]:
        """Return the index of each record's first line. With `raw`, only LF ends a line."""
        assert self.records
        codes = np.frombuffer(self.data, np.uint8)
        ends = codes == ord("\n")
        if not raw and b"\r" in self.data:
            ends[:-1] |= (codes[:-1] == ord("\r")) & ~ends[1:]
        return np.searchsorted(np.flatnonzero(ends), np.append(0, self.records.ends)[:-1])


def report_skipped(documents: Iterable[Document]) -> None:
    for document in documents:
        if document.rejects:
            document.rejects.report()
