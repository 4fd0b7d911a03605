"""What reading gives and tokenizing takes."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxlm.errors import InputError


@dataclass
class Rejects:
    """Refuses a bad line or record, or counts it if `skip` is set."""

    skip: bool = False
    count: int = 0
    first: str = ""
    # What the first bad one is: a "record" of a table, or a "line" of plain text.
    noun: str = "record"
    # How many lines were scored with a misplaced <s> or </s>, and where the first one is.
    marked: int = 0
    first_marked: str = ""

    def add(self, where: str, cause: str, remedy: str = "Fix it", noun: str = "record") -> None:
        if not self.skip:
            raise InputError(f"{where}: {cause}. {remedy}, or pass --skip-bad.")
        if not self.count:
            self.first, self.noun = f"{where}: {cause}", noun
        self.count += 1

    def add_marked(self, where: str, count: int) -> None:
        self.marked, self.first_marked = self.marked + count, self.first_marked or where

    def report(self) -> None:
        """Warn of what was counted since the last report."""
        if self.count:
            noun = self.noun if self.count == 1 else f"{self.noun}s"
            warnings.warn(f"Skipped {self.count:,} bad {noun}, from {self.first}.", stacklevel=3)
        if self.marked:
            more = f", as in {self.marked - 1:,} more" if self.marked > 1 else ""
            message = f"{self.first_marked}: a misplaced <s> or </s> is read as an unknown word"
            warnings.warn(f"{message}{more}.", stacklevel=3)
        self.count, self.first, self.marked, self.first_marked = 0, "", 0, ""


class Records(NamedTuple):
    """Where each record of a document ends, and its place in its file: a line or a row."""

    ends: Int[np.ndarray, " records"]
    places: list[int]
    noun: str


class Document(NamedTuple):
    """Bytes as they were read. The unit decides later whether they are decoded."""

    name: str
    data: bytes
    encoding: str | None
    # The folder that was named for it.
    folder: str | None = None
    # Above 1 if it is a later part of its file.
    first_line: int = 1
    # If it is the text of a table's records, each ending with LF.
    records: Records | None = None
    # If the file holds ids in the place of text.
    ids: np.ndarray | None = None
    # Receives its bad lines or records. Without one, they are refused.
    rejects: Rejects | None = None
    # Training refuses a misplaced <s> or </s>, which scoring reads as an unknown word.
    for_training: bool = False

    @property
    def skips_bad(self) -> bool:
        return self.rejects is not None and self.rejects.skip

    @property
    def origin(self) -> str:
        return self.folder or self.name

    @property
    def continues(self) -> bool:
        """Whether it goes on from the document before, with no padding between them."""
        return self.first_line > 1

    def first_lines(self, raw: bool = False) -> Int[np.ndarray, " records"]:
        """The line on which each record starts. If lines are `raw`, only LF ends one."""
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
