"""JSON Lines, CSV, TSV and Parquet as records, each with the text of one field."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple

import pyarrow as pa

from jaxlm.errors import InputError
from jaxlm.text import delimited
from jaxlm.text.decoding import blocks, check_looks_like_text, preview
from jaxlm.text.documents import Rejects
from jaxlm.text.formats import TABLES
from jaxlm.text.sources import Source

_BLOCK_BYTES = 1 << 20
_NOT_UTF8 = "not valid UTF-8 (--encoding names another encoding)"


class Row(NamedTuple):
    """A record's line or row number, its fields, and about how many bytes those take. From JSON
    Lines, the line as it was too.
    """

    place: int
    fields: dict[str, Any]
    size: int
    line: str | None = None


class File(NamedTuple):
    """An open file, and how to read it."""

    source: Source
    format: str
    field: str | None
    encoding: str | None
    rejects: Rejects

    @property
    def noun(self) -> str:
        return "row" if self.format == "parquet" else "line"

    @property
    def lacks_field(self) -> bool:
        return self.field is not None and self.format == "text" and bool(self.source.head)

    def reject(self, place: int, cause: str) -> None:
        self.rejects.add(f"{self.source.name}, {self.noun} {place}", cause)


def records(table: File, all_fields: bool) -> Iterator[tuple[Row, bytes]]:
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


def _lines(table: File) -> Iterator[str]:
    """Bytes that are not UTF-8 become surrogates, so that only their record is bad."""
    if table.encoding is None:
        check_looks_like_text(table.source.name, table.source.head)
    for block in blocks(table.source, table.encoding, _BLOCK_BYTES):
        yield from block.data.decode(errors="surrogateescape").split("\n")[:-1]


def _is_utf8(text: str) -> bool:
    return text.isascii() or text.encode(errors="ignore") == text.encode(errors="surrogateescape")


def _json(table: File) -> Iterator[Row]:
    for place, line in enumerate(_lines(table), 1):
        if not (line := line.strip(" \t\ufeff")):  # joined files keep their marks
            continue
        if place == 1 and (line in ("{", "[") or re.match(r"\[\s*\{", line)):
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
            yield Row(place, fields, len(line), line)


def _delimited(table: File) -> Iterator[Row]:
    """The first row names the columns, unless the field is a column's number."""
    name, names = table.source.name, list[str]()
    if table.format == "tsv":
        rows = delimited.tsv_rows(name, _lines(table), table.reject)
    else:
        head = preview(table.source.head, table.encoding)
        rows = delimited.csv_rows(name, _lines(table), head, table.reject)
    for place, cells in rows:
        if not names:
            least = max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)
            numbers = [str(n + 1) for n in range(len(cells))]
            names = numbers if table.field in numbers else _distinct(cells)
            if table.field not in names:
                raise _no_field(table, names)
            if names is not numbers:
                continue
        if len(cells) < least or "".join(cells[len(names) :]).strip():
            table.reject(place, f"{len(cells)} columns, where the first row has {len(names)}")
        elif not all(map(_is_utf8, cells)):
            table.reject(place, _NOT_UTF8)
        else:
            yield Row(place, dict(zip(names, cells, strict=False)), sum(map(len, cells)))


def _distinct(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for n, name in enumerate((cell.strip() for cell in header), 1):
        names[f"{name}.{n}" if name in names else name] = None
    return list(names)


def _parquet(table: File, all_fields: bool) -> Iterator[Row]:
    import pyarrow.parquet as pq

    source, field = table.source, table.field or ""
    data = source.path or pa.BufferReader(source.whole())
    try:
        with pq.ParquetFile(data, buffer_size=_BLOCK_BYTES, pre_buffer=False) as file:
            names = file.schema_arrow.names
            column = field if field in names else field.partition(".")[0]
            if column not in names:
                raise _no_field(table, names)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            size = max((g.total_byte_size // max(g.num_rows, 1) for g in groups), default=0)
            batch_size = min(_BLOCK_BYTES // (size + 1) + 1, 1024)
            places = count(1)
            for batch in file.iter_batches(batch_size, columns=None if all_fields else [column]):
                size = batch.nbytes // max(len(batch), 1)
                if all_fields:
                    batch = batch.cast(pa.schema(map(_without_times, batch.schema)))
                yield from (Row(next(places), fields, size) for fields in batch.to_pylist())
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"{source.name} is not a sound Parquet file ({cause:.200}). Copy or write it again."
        ) from None


def _without_times(field: pa.Field) -> pa.Field:
    """Dates and times as strings, since Python's own have no nanoseconds, and end in 9999."""
    kind = field.type
    if pa.types.is_temporal(kind):
        return field.with_type(pa.string())
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct([_without_times(inner) for inner in kind]))
    if pa.types.is_map(kind):
        return field.with_type(pa.map_(*map(_without_times, (kind.key_field, kind.item_field))))
    if hasattr(kind, "value_field"):
        return field.with_type(pa.large_list(_without_times(kind.value_field)))
    return field


def _no_field(table: File, names: Iterable[str]) -> InputError:
    name, kind = table.source.name, TABLES[table.format]
    cause = f"has no field {table.field!r}" if table.field else f"is {kind}, not plain text"
    number = ", or a column's number if there is no header" if "SV" in kind else ""
    return InputError(
        f"{name} {cause}. Name the field that holds the text with --field: one of "
        f"{_listed(names)}{number}. To read it as plain text, pass --format text."
    )


def _listed(names: Iterable[str]) -> str:
    return f"{', '.join(f'{name!r:.40}' for name in names):.300}" or "no fields"
