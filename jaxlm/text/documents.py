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
    """Refuses a bad record, or if asked to skip them, counts it."""

    skip: bool = False
    count: int = 0
    first: str = ""

    def add(self, where: str, cause: str) -> None:
        if not self.skip:
            raise InputError(f"{where}: {cause}. Mend the record, or pass --skip-bad.")
        self.count, self.first = self.count + 1, self.first or f"{where}: {cause}"

    def report(self) -> None:
        if self.count:
            noun = "record" if self.count == 1 else "records"
            warnings.warn(f"Skipped {self.count:,} bad {noun}, from {self.first}.", stacklevel=3)
        self.count, self.first = 0, ""


class Records(NamedTuple):
    """Where each record of a document ends, and its place in its file: a line or a row."""

    ends: Int[np.ndarray, " records"]
    places: list[int]
    noun: str
    rejects: Rejects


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
        if document.records:
            document.records.rejects.report()
