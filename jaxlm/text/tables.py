"""JSON Lines, CSV, TSV and Parquet as records, each with the text of one field."""

import csv
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from jaxlm.errors import InputError
from jaxlm.text.decoding import blocks, check_looks_like_text
from jaxlm.text.documents import Rejects
from jaxlm.text.formats import TABLES
from jaxlm.text.sources import Source

_BLOCK_BYTES = 1 << 20
_NOT_UTF8 = "not valid UTF-8 (--encoding names another encoding)"


class Row(NamedTuple):
    """A record's line or row number, and its fields. From JSON Lines, the line as it was too."""

    place: int
    fields: dict[str, Any]
    line: str | None = None


class Table(NamedTuple):
    source: Source
    format: str
    field: str | None
    encoding: str | None
    rejects: Rejects

    @property
    def noun(self) -> str:
        return "row" if self.format == "parquet" else "line"

    def reject(self, place: int, cause: str) -> None:
        self.rejects.add(f"{self.source.name}, {self.noun} {place}", cause)


def records(table: Table, all_fields: bool) -> Iterator[tuple[Row, bytes]]:
    """The sound records in order, each with its text."""
    if table.format == "parquet":
        rows = _parquet(table, all_fields)
    else:
        rows = _json(table) if table.format == "jsonl" else _delimited(table)
    for row in rows:
        if table.field is None:
            raise _no_field(table, row.fields)
        text = _pick(row.fields, table.field)
        if isinstance(text, str):
            try:
                text = text.encode()
            except UnicodeEncodeError:
                table.reject(row.place, f"{table.field!r} holds a lone surrogate")
                continue
            yield row, text
        elif text is ...:
            table.reject(row.place, f"no --field {table.field!r} among {_listed(row.fields)}")
        else:
            table.reject(row.place, f"{table.field!r} is {text!r:.40}, not a string")


def _pick(fields: Any, name: str) -> Any:
    """A field, or by a name with dots one within another. `...` if there is none."""
    if not isinstance(fields, dict):
        return ...
    outer, dot, inner = name.partition(".")
    return fields.get(name, ...) if name in fields or not dot else _pick(fields.get(outer), inner)


def _lines(table: Table) -> Iterator[str]:
    """Bytes that are not UTF-8 become surrogates, so that only their record is bad."""
    if table.encoding is None:
        check_looks_like_text(table.source.name, table.source.head)
    for block in blocks(table.source, table.encoding, _BLOCK_BYTES):
        yield from block.data.decode(errors="surrogateescape").split("\n")[:-1]


def _is_utf8(text: str) -> bool:
    return text.isascii() or text.encode(errors="ignore") == text.encode(errors="surrogateescape")


def _json(table: Table) -> Iterator[Row]:
    for place, line in enumerate(_lines(table), 1):
        if not (line := line.strip(" \t")):
            continue
        if place == 1 and (line == "{" or line == "[" or line.startswith("[{")):
            raise InputError(
                f"{table.source.name} is one JSON value, not JSON Lines. Put one object on each "
                "line, as `jq -c '.[]'` does with an array."
            )
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            table.reject(place, f"not JSON ({error.args[0].partition(':')[0]:.60})")
            continue
        if not isinstance(fields, dict):
            table.reject(place, "not a JSON object")
        elif not _is_utf8(line):
            table.reject(place, _NOT_UTF8)
        else:
            yield Row(place, fields, line)


def _delimited(table: Table) -> Iterator[Row]:
    """The first row names the columns, unless the field is a column's number."""
    names: list[str] = []
    for place, cells in _cells(table):
        if not names:
            numbers = [str(n + 1) for n in range(len(cells))]
            names = numbers if table.field in numbers else _distinct(cells)
            if table.field not in names:
                raise _no_field(table, names)
            if names is not numbers:
                continue
        if len(cells) != len(names):
            table.reject(place, f"{len(cells)} columns, where the first row has {len(names)}")
        elif not all(map(_is_utf8, cells)):
            table.reject(place, _NOT_UTF8)
        else:
            yield Row(place, dict(zip(names, cells, strict=True)))


def _cells(table: Table) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line on which it starts. TSV has no quoting."""
    if table.format == "tsv":
        lines = enumerate(_lines(table), 1)
        yield from ((place, line.split("\t")) for place, line in lines if line.strip(" "))
        return
    header = table.source.head.lstrip().partition(b"\n")[0].partition(b"\r")[0]
    delimiter = ";" if header.count(b";") > header.count(b",") else ","
    csv.field_size_limit(2**31 - 1)  # Python has only this one limit, of 128 kB
    reader = csv.reader((line + "\n" for line in _lines(table)), delimiter=delimiter, strict=True)
    while True:
        place = reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if reader.line_num > place:  # skipping would lose the rows that it swallowed
                raise InputError(
                    f"{table.source.name}, line {place}: a quotation mark opens a field that "
                    "does not end. Close it, and double those inside."
                ) from None
            table.reject(place, f"not CSV ({error})")
            continue
        if cells is None:
            return
        if len(cells) > 1 or "".join(cells).strip():
            yield place, cells


def _distinct(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for n, name in enumerate((cell.strip() for cell in header), 1):
        names[f"{name}.{n}" if name in names else name] = None
    return list(names)


def _parquet(table: Table, all_fields: bool) -> Iterator[Row]:
    import pyarrow.parquet as pq

    source, field = table.source, table.field or ""
    data = source.path or pa.BufferReader(source.whole())
    try:
        with pq.ParquetFile(data, buffer_size=_BLOCK_BYTES, pre_buffer=False) as file:
            names = file.schema_arrow.names
            column = field if field in names else field.partition(".")[0]
            if column not in names:
                raise _no_field(table, names)
            batches = file.iter_batches(1024, columns=None if all_fields else [column])
            rows = (fields for batch in batches for fields in batch.to_pylist())
            yield from (Row(place, fields) for place, fields in enumerate(rows, 1))
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"{source.name} is not a sound Parquet file ({cause:.200}). Copy or write it again."
        ) from None


def _no_field(table: Table, names: Iterable[str]) -> InputError:
    name, kind = table.source.name, TABLES[table.format]
    cause = f"has no field {table.field!r}" if table.field else f"is {kind}, not plain text"
    number = ", or a column's number if there is no header" if "SV" in kind else ""
    return InputError(
        f"{name} {cause}. Name the field that holds the text with --field: one of "
        f"{_listed(names)}{number}. To read it as plain text, pass --format text."
    )


def _listed(names: Iterable[str]) -> str:
    return f"{', '.join(f'{name!r:.40}' for name in names):.300}" or "no fields"
