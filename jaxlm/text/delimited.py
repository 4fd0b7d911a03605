"""CSV and TSV as rows of cells, in the dialects that spreadsheets, pandas and R write."""

import importlib.util
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from jaxlm import limits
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
# Receives the first rows of a table, and says whether the first of them names the columns.
HeaderTest = Callable[[list[list[str]]], bool]
# Receives a bad row's line, and the cause.
Reject = Callable[[int, str], None]


class Layout(NamedTuple):
    """What the first lines of a file look like when they are split at one delimiter."""

    delimiter: str
    # The line of the header, or 0 if there is none.
    header: int
    # The cells of the header, or else of the first row that has the most common width.
    first: list[str]
    # How many rows have that width, if it is above one, and whether all rows do.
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
    """A header may follow a title, which is narrower than it or ends with a blank line."""
    reader = _csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
    rows, candidates, place, blank, widest, fullest = list[list[str]](), [], 1, True, 0, 0
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if filled := sum(map(bool, cells)):
            after_title = blank or len(cells) > widest or filled > fullest
            if after_title and len(rows) < _TITLE_ROWS and "\t" not in "".join(cells):
                candidates.append((len(rows), place))
            rows.append(cells)
            widest, fullest = max(widest, len(cells)), max(fullest, filled)
        place, blank = reader.line_num + 1, not filled
    if not rows:
        return Layout(delimiter, 0, [], 0, False)
    widths = Counter(map(len, rows))
    ((width, _),) = widths.most_common(1)
    headers = [(n, place) for n, place in candidates if is_header(rows[n:])]
    top, header = max(headers, key=lambda each: len(rows[each[0]]) == width, default=(0, 0))
    first = rows[top] if header else next(row for row in rows if len(row) == width)
    agreeing = widths[len(first)] if len(first) > 1 else 0
    regular = agreeing > 1 and all(len(row) == len(first) for row in rows[top:-1])
    used = max(n for row in rows for n, cell in enumerate(row, 1) if cell)  # the rest is padding
    return Layout(delimiter, header, first[:used], agreeing, regular)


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
    blanks, size = " \t".replace(delimiter, ""), 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            limits.check_line(size := size + len(line), name, place)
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
        if from_tsv and _swallows_rows(cells):
            raise _open_quote(name, place, "seems to hold other rows", ", or pass --format csv")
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


def _swallows_rows(cells: list[str]) -> bool:
    """Whether a record of several lines could just as well be one row on each line."""
    lines = [line for line in "\t".join(cells).split("\n") if line]
    return len(lines) > 1 and len(cells) > 1 and all(s.count("\t") == len(cells) - 1 for s in lines)


def _open_quote(name: str, place: int, fault: str, alternative: str = "") -> InputError:
    return InputError(
        f"{name}, line {place}: a quotation mark opens a field that {fault}. Close it and double "
        f"the marks inside it{alternative}."
    )
