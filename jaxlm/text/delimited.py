"""CSV and TSV as rows of cells, in the dialects that spreadsheets, pandas and R write."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice

from jaxlm.errors import InputError

DELIMITERS = ",;\t"

# How many lines decide a dialect.
_SAMPLE_LINES = 200
# Bounds the memory that a stray quotation mark can take.
_LONGEST_CELL = 1 << 28
_QUOTED = r'"(?:[^"]|"")*+"'
_QUOTED_CELLS = re.compile(rf'(?:(?:{_QUOTED} *|[^"\t\n]*+)[\t\n])*+')
_OPEN_CELL = re.compile(r'("(?:[^"\t]|"")*+)?')

# Each row that is not blank, with the line on which it starts.
Rows = Iterator[tuple[int, list[str]]]
# Takes a bad row's line, and the cause.
Reject = Callable[[int, str], None]


def csv_rows(name: str, lines: Iterator[str], head: str, reject: Reject) -> Rows:
    """The delimiter is the one that makes a grid of `head`, unless Excel's `sep=` line names it."""
    if named := re.match(r'sep=([^"\n]) *\n', head):
        return _quoted(name, islice(lines, 1, None), 2, named[1], False, reject)

    def merit(delimiter: str) -> tuple[bool, int]:
        rows = first_rows(head, delimiter)
        return is_grid(rows), len(rows[0]) if rows else 0

    delimiter = max(DELIMITERS, key=merit)
    header = re.sub(_QUOTED, "", head.lstrip().partition("\n")[0])
    spaced = 0 < header.count(delimiter) == header.count(f"{delimiter} ")
    return _quoted(name, lines, 1, delimiter, spaced, reject)


def tsv_rows(name: str, lines: Iterator[str], reject: Reject) -> Rows:
    """Some writers quote cells and others do not. The lines from the first mark on tell which."""
    place, plain = 0, False
    while (line := next(lines, None)) is not None:
        place += 1
        if not plain and '"' in line:
            sample = list(islice(lines, _SAMPLE_LINES))
            lines = chain(sample, lines)
            if _is_quoted("\n".join([line, *sample, ""]), place == 1):
                yield from _quoted(name, chain([line], lines), place, "\t", False, reject)
                return
            plain = True
        if line.strip(" \t"):
            yield place, line.split("\t")


def first_rows(head: str, delimiter: str) -> list[list[str]]:
    """The rows at the start of a file. The last may be cut short."""
    lines = [line for line in head.split("\n")[:_SAMPLE_LINES] if line.strip()]
    if delimiter == "\t" and not _is_quoted(head, at_top=True):
        return [line.split("\t") for line in lines]
    try:
        return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def is_grid(rows: list[list[str]]) -> bool:
    return len({len(row) for row in rows[:-1] or rows}) == 1 and len(rows[0]) > 1


def _is_quoted(sample: str, at_top: bool) -> bool:
    """Whether marks stand only around whole cells, and either some cell needs them or the first
    row has them. A cell with both a tab and a line end is more likely two rows with stray marks.
    """
    sound = _QUOTED_CELLS.match(sample)
    if not sound or not _OPEN_CELL.fullmatch(sample, sound.end()):
        return False
    cells = [cell[1:-1] for cell in re.findall(_QUOTED, sound[0])]
    telling = (cell for cell in cells if '"' in cell or ("\t" in cell) != ("\n" in cell))
    return any(telling) or (at_top and bool(re.search(_QUOTED, sample.partition("\n")[0])))


def _quoted(
    name: str, lines: Iterator[str], first: int, delimiter: str, spaced: bool, reject: Reject
) -> Rows:
    blanks = " \t".replace(delimiter, "")
    ended = (
        (bare if (bare := line.rstrip(blanks)).endswith('"') else line) + "\n" for line in lines
    )
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))  # Python has only this one
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        place = first + reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if first + reader.line_num > place + 1:  # skipping would lose the rows it swallowed
                raise InputError(
                    f"{name}, line {place}: a quotation mark opens a field that does not end. "
                    "Close it, and double those inside."
                ) from None
            reject(place, f"not CSV ({error})")
            continue
        if cells is None:
            return
        if "".join(cells).strip() or cells == [""] or (len(cells) > 1 and delimiter != "\t"):
            yield place, cells
