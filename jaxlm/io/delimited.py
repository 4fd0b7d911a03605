"""CSV and TSV as rows of cells, in the dialects that spreadsheets, pandas and R write."""

import importlib.util
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from statistics import median_high
from typing import Any, NamedTuple

from jaxlm import errors
from jaxlm.errors import InputError

# The csv module limits the length of a cell for the whole process. A private instance of its
# parser has a limit of its own, which can be lifted without affecting anyone else.
_SPEC: Any = importlib.util.find_spec("_csv")
_csv = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(_csv)
_csv.field_size_limit(2**31 - 1)

_SAMPLE_LINES, _SAMPLE_BYTES = 200, 1 << 20
_TITLE_ROWS = 20
_QUOTED = r'"(?:[^"]|"")*+"'
_WHOLE_CELLS = re.compile(rf'((?:(?:{_QUOTED} *|[^"\t\n]*+)[\t\n])*+)(?:"(?:[^"\t]|"")*+)?')

# Each row with the line on which it starts. A blank line has no cells.
Cells = Iterator[tuple[int, list[str]]]
# Receives the first rows of a table, and returns how many of the expected names of columns the
# first row has. One name makes it a header at the top of a file, but it may be data further down.
HeaderTest = Callable[[list[list[str]]], int]
CERTAIN = 2
# Receives a bad row's line, and the cause.
Reject = Callable[[int, str], None]


class Layout(NamedTuple):
    """What the first lines of a file look like when they are split at one delimiter."""

    delimiter: str
    # The line of the header, or 0 if there is none.
    header: int
    # The cells of the header, or else of the first row that has several.
    first: list[str]
    # How many rows have the table's width, if it is above one, and whether all rows do.
    agreeing: int
    regular: bool


def peek(lines: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """Return the first lines, and an iterator that still yields all of them."""
    sample, filled, size = [], 0, 0
    for line in lines:
        sample.append(line)
        filled, size = filled + bool(line), size + len(line) + 1
        if filled >= _SAMPLE_LINES or size >= _SAMPLE_BYTES:
            break
    return sample, chain(sample, lines)


def layout(sample: list[str], delimiter: str, is_header: HeaderTest) -> Layout:
    reader = _csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
    rows, places, place = list[list[str]](), [0], 1
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            rows.append(cells)
            places.append(place)
        place = reader.line_num + 1
    if not rows:
        return Layout(delimiter, 0, [], 0, False)
    widths = Counter(map(len, rows))
    ((width, _),) = widths.most_common(1)
    headers = [
        (len(row) == width, evidence, -n)
        for n, row in enumerate(rows[:_TITLE_ROWS])
        if "\t" not in "".join(row)
        and (evidence := is_header(rows[n:]))
        and _is_title(rows[:n], row, evidence, places[n + 1] > places[n] + 1)
    ]
    if headers:
        top = -max(headers)[2]
        first, header, width = rows[top], places[top + 1], len(rows[top])
    else:
        top, header, first = 0, 0, next(row for row in rows if (len(row) > 1) == (width > 1))
    agreeing = widths[width] if width > 1 else 0
    regular = agreeing > 1 and all(len(row) == width for row in rows[top:-1])
    # Further cells are padding, unless most rows fill them.
    used = [max(n for n, cell in enumerate(row, 1) if cell) for row in (first, *rows[top:])]
    columns = max(used[0], median_high(used)) if header else max(used)
    return Layout(delimiter, header, first[:columns], agreeing, regular)


def _is_title(above: list[list[str]], header: list[str], evidence: int, apart: bool) -> bool:
    """Whether the rows above a header can be a title, and not data that would be lost."""
    filled = sum(map(bool, header))
    like_data = sum(len(row) >= len(header) and sum(map(bool, row)) >= filled for row in above)
    if evidence >= CERTAIN:
        return apart or like_data <= 1
    return like_data <= apart


def layouts(sample: list[str], is_header: HeaderTest) -> list[Layout]:
    """Return the layouts that fit best. There are several only if the delimiter is ambiguous."""
    found = [layout(sample, delimiter, is_header) for delimiter in "\t;,"]
    merits = [(each.header > 0, each.agreeing) for each in found]
    best = [each for each, merit in zip(found, merits, strict=True) if merit == max(merits)]
    if not best[0].agreeing:
        return best[-1:]
    decimal_commas = not re.search(r"(?<!\d),|,(?!\d)", "\n".join(sample))
    return best[:1] if best[0].delimiter == "\t" or decimal_commas else best


def tsv_cells(name: str, lines: Iterator[str], first: int, reject: Reject) -> Cells:
    """Some writers quote cells and others do not. The lines from the first quotation mark on
    show which kind wrote this file.
    """
    place, unquoted = first, False
    while (line := next(lines, None)) is not None:
        if not unquoted and '"' in line:
            sample, rest = peek(chain([line], lines))
            if _is_quoted("\n".join([*sample, ""]), at_top=place == first):
                yield from csv_cells(name, rest, place, reject, "\t", from_tsv=True)
                return
            lines, unquoted = rest, True
            continue
        yield place, line.split("\t") if line.strip(" \t") else []
        place += 1


def csv_cells(
    name: str,
    lines: Iterator[str],
    first: int,
    reject: Reject,
    delimiter: str,
    spaced: bool = False,
    from_tsv: bool = False,
) -> Cells:
    """`lines` start at line `first` of the file. If `spaced`, a space follows each delimiter."""
    blanks, size, warned = " \t".replace(delimiter, ""), 0, False

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            errors.check_line(size := size + len(line), name, place)
            bare = line.rstrip(blanks)
            yield (bare if bare.endswith('"') else line) + "\n"

    reader = _csv.reader(measured(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        place, size = first + reader.line_num, 0
        try:
            cells = next(reader, None)
        except _csv.Error as error:
            if first + reader.line_num > place + 1:  # skipping would lose the rows it swallowed
                raise _open_quote(name, place, "does not end") from None
            reject(place, f"not CSV ({error})")
            continue
        if cells is None:
            return
        if first + reader.line_num > place + 1 and _swallows_rows(cells, delimiter):
            if from_tsv:
                raise _open_quote(name, place, "seems to hold other rows", ", or pass --format csv")
            if not warned:  # the file is valid CSV, so it is read as written
                warnings.warn(
                    f"{name}, line {place}: a quoted field has lines that look like rows, and is "
                    "read as one cell. If its quotation marks are stray ones, double them.",
                    stacklevel=2,
                )
            warned = True
        filled = "".join(cells).strip() or cells == [""] or (len(cells) > 1 and not from_tsv)
        yield place, cells if filled else []


def _is_quoted(sample: str, at_top: bool) -> bool:
    """Whether marks stand only around whole cells, and either some cell needs them or the first
    row has them. A cell with both a tab and a line end is more likely two rows with stray marks.
    """
    if not (whole := _WHOLE_CELLS.fullmatch(sample)):
        return False
    cells = [cell[1:-1] for cell in re.findall(_QUOTED, whole[1])]
    needed = any('"' in cell or ("\t" in cell) != ("\n" in cell) for cell in cells)
    return needed or (at_top and bool(re.search(_QUOTED, sample.partition("\n")[0])))


def _swallows_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a record of several lines could just as well be one row on each line."""
    lines = [line for line in delimiter.join(cells).split("\n") if line]
    return len(lines) > 1 < len(cells) and all(s.count(delimiter) == len(cells) - 1 for s in lines)


def _open_quote(name: str, place: int, fault: str, alternative: str = "") -> InputError:
    return InputError(
        f"{name}, line {place}: a quotation mark opens a field that {fault}. Close it and double "
        f"the marks inside it{alternative}."
    )
