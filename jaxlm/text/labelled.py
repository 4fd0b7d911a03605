"""Files of texts with labels: a label, a tab and a text on each line, or any other table."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from jaxlm.errors import InputError, check_choice
from jaxlm.text import delimited, formats, tables
from jaxlm.text.decoding import check_encoding, preview
from jaxlm.text.documents import Rejects
from jaxlm.text.sources import open_source
from jaxlm.text.tables import File

# What a header is known by, the likeliest first.
_LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "target", "topic", "language")
_TEXT_NAMES = ("text", "sentence", "review", "content", "message", "document", "comment", "tweet")
_ID_NAMES = ("", "id", "idx", "index")


class Example(NamedTuple):
    """`place` is a line, or in Parquet a row."""

    place: int
    text: str
    label: str | None = None


class Examples(NamedTuple):
    """A blank line of a file is an example too, so that results can line up with the file."""

    name: str
    noun: str
    rows: list[Example]
    # The line that names the columns.
    header: int | None = None


def read_labelled(
    path: str,
    *,
    field: str | None,
    label_field: str | None,
    format: str | None,
    encoding: str | None,
    rejects: Rejects,
) -> Examples:
    """The fields are names, or numbers of columns from 1. Plain text gives no labels."""
    check_encoding(encoding)
    if format is not None:
        check_choice("The format", format, formats.FORMATS)
    if field is not None and field == label_field:
        raise InputError(f"--field and --label-field are both {field!r}; name two columns.")
    with open_source(path) as source:
        found = format or formats.detect(source, encoding, field, guess=False)
        if found == formats.IDS:
            raise InputError(f"{source.name} holds ids, where text is needed; give text alone.")
        file = File(source, found, field, encoding, rejects)
        if found in ("jsonl", "parquet"):
            return Examples(source.name, file.noun, list(_of_records(file, label_field)))
        lines = list(tables._lines(file))
    if found == "csv":
        head = preview(source.head, encoding)
        rows = delimited.csv_rows(source.name, iter(lines), head, file.reject)
    elif format != "text" and any("\t" in line.strip() for line in lines):
        rows = delimited.tsv_rows(source.name, iter(lines), file.reject)
    else:
        rows = ((n, [line]) for n, line in enumerate(lines, 1) if line.strip(" \t"))
    return _of_cells(file, label_field, list(rows), lines, "," if found == "csv" else "\t")


def _of_records(file: File, label_field: str | None) -> Iterator[Example]:
    if file.format == "jsonl":
        rows = tables._json(file)
    else:
        rows = tables._parquet(file._replace(field=file.field or _TEXT_NAMES[0]), True)
    for row in rows:
        field = file.field or _named(row.fields, _TEXT_NAMES) or _TEXT_NAMES[0]
        text = tables._pick(row.fields, field)
        label = tables._pick(row.fields, label_field or _named(row.fields, _LABEL_NAMES) or "")
        if not isinstance(text, str):
            file.reject(row.place, f"no text in --field {field!r} of {tables._listed(row.fields)}")
        elif isinstance(label, list | dict):
            file.reject(row.place, f"the label is {label!r:.40}, not a string or a number")
        else:
            yield Example(row.place, text, _label(label))


def _of_cells(
    file: File,
    label_field: str | None,
    rows: list[tuple[int, list[str]]],
    lines: list[str],
    delimiter: str,
) -> Examples:
    first = [cell.strip() for cell in rows[0][1]] if rows else []
    label, text, headed = _columns(file, label_field, first)
    examples, within = [], set[int]()
    for place, cells in rows[headed:]:
        within.update(range(place + 1, place + 1 + sum(cell.count("\n") for cell in cells)))
        if not all(map(tables._is_utf8, cells)):
            file.reject(place, tables._NOT_UTF8)
        elif len(cells) == 1:
            examples.append(Example(place, cells[0]))
        else:
            # The last column takes the rest of the line, whose delimiters may not be quoted.
            last = text == len(first) - 1 if headed else file.field is None and text == 1
            body = delimiter.join(cells[text : None if last else text + 1])
            named = cells[label] if label is not None and label < len(cells) else None
            examples.append(Example(place, body, _label(named)))
    blanks = (n for n, line in enumerate(lines, 1) if not line.strip(" \t") and n not in within)
    examples = sorted(chain(examples, (Example(n, "") for n in blanks)), key=lambda e: e.place)
    return Examples(file.source.name, file.noun, examples, rows[0][0] if headed else None)


def _columns(file: File, label_field: str | None, first: list[str]) -> tuple[int | None, int, bool]:
    """Which columns hold the label and the text, and whether the first row is a header."""
    given = label_field, file.field
    known = _named(first, _LABEL_NAMES), _named(first, _TEXT_NAMES)
    named = [field for field in given if field is not None and not _is_number(field)]
    is_table = len(first) > 1 or file.format != "text"
    # A label may well be called "text" or "topic", but the text beside it then has blanks.
    terse = not any(" " in cell for cell in first)
    headed = bool(named) or (is_table and (all(known) or (any(known) and terse)))

    def column(field: str | None) -> int | None:
        if field is None or (headed and field in first):
            return None if field is None else first.index(field)
        if _is_number(field) and int(field) <= len(first):
            return int(field) - 1
        raise InputError(
            f"{file.source.name} has no column {field!r}; give a number from 1 to {len(first)}, "
            f"or a name from its first row: {tables._listed(first)}."
        )

    label, text = (
        column(mine or (guess if headed else None))
        for mine, guess in zip(given, known, strict=True)
    )
    if text is None and headed and len(first) > 2:
        raise InputError(
            f"{file.source.name} has the columns {tables._listed(first)}; name the one that holds "
            "the text with --field."
        )
    if text is None:
        text = int(label in (None, 0))
    other = int(text == 0)
    paired = len(first) == 2 and first[other].lower() not in _ID_NAMES
    if label is None and (paired or not headed):
        label = other
    return None if label == text else label, text, headed


def _named(names: Sequence[str] | dict[str, Any], wanted: Sequence[str]) -> str | None:
    lowered = {name.lower(): name for name in reversed(list(names))}
    return next((lowered[name] for name in wanted if name in lowered), None)


def _is_number(field: str) -> bool:
    return field.isdecimal() and len(field) < 10 and int(field) > 0


def _label(value: Any) -> str | None:
    return None if value is None or value is ... else " ".join(str(value).split()) or None
