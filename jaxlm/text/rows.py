"""One record of a table: finding its fields by name, and writing it back as JSON."""

import base64
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

# The text before a value in a JSON object. The group is the key.
_MEMBER = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')


class Row(NamedTuple):
    """A record of a table."""

    # The line on which the record starts, or its row number in Parquet.
    place: int
    fields: dict[str, Any]
    # Roughly how many bytes the fields take.
    size: int
    # The record as it was written, if the table is JSON Lines.
    line: str | None = None


def matching(names: Iterable[str], wanted: str) -> list[str]:
    """Return the names that equal `wanted`, or else those that differ only in case and blanks."""
    names, folded = list(names), wanted.strip().casefold()
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if name.strip().casefold() == folded]


def first_known(names: Iterable[str], known: Iterable[str]) -> str | None:
    """Return the name that matches the earliest entry of `known`, which is in lower case."""
    folded = {name.strip().casefold(): name for name in reversed(list(names))}
    return next((folded[name] for name in known if name in folded), None)


def pick(fields: Any, name: str) -> Any:
    """Return a field's value, or `...` if there is none. Dots in `name` reach into objects."""
    if not isinstance(fields, dict):
        return ...
    if name in fields:
        return fields[name]
    key, inner = _step(fields, name)
    value = ... if key is None else fields[key]
    return pick(value, inner) if inner else value


def json_line(
    row: Row, added: Mapping[str, Any] | None = None, replaced: Mapping[str, Any] | None = None
) -> str:
    """Return a record as one line of JSON, with the `added` fields at its end.

    The keys of `replaced` name existing fields, as `--field` does. Everything else in a record
    from JSON Lines keeps its spelling, so large numbers are not rounded.
    """
    line = row.line or to_json(row.fields, escaped=False)
    for name, value in (replaced or {}).items():
        if pick(row.fields, name) != value:
            line = _replace(line, name, value)
    return f"{line[:-1]}, {to_json(added)[1:]}" if added else line


def to_json(value: Any, escaped: bool = True) -> str:
    """Return valid JSON, in which infinity and NaN are null. If it is `escaped`, it is ASCII."""
    try:
        return json.dumps(value, ensure_ascii=escaped, allow_nan=False, default=_plain)
    except ValueError:
        finite = json.loads(json.dumps(value, default=_plain), parse_constant=lambda _: None)
        return json.dumps(finite, ensure_ascii=escaped)


def listed(names: Iterable[str]) -> str:
    """Format the names of fields for a message."""
    return f"{', '.join(f'{name!r:.40}' for name in names):.300}" or "no fields"


def _step(fields: Mapping[str, Any], name: str) -> tuple[str | None, str]:
    """Return the one key that `name` starts with, and the part of `name` that lies inside it."""
    outer, _, inner = (name, "", "") if matching(fields, name) else name.partition(".")
    keys = matching(fields, outer)
    return keys[0] if len(keys) == 1 else None, inner


def _replace(text: str, name: str, value: Any) -> str:
    """Replace one value in the text of a JSON object."""
    decode, spans, stop = json.JSONDecoder().raw_decode, {}, 0
    while member := _MEMBER.match(text, stop):
        stop = decode(text, member.end())[1]
        spans[json.loads(member[1])] = slice(member.end(), stop)
    key, inner = _step(spans, name)
    span = spans[key]
    new = _replace(text[span], inner, value) if inner else to_json(value, escaped=False)
    return text[: span.start] + new + text[span.stop :]


def _plain(value: Any) -> str:
    """Convert a value that Parquet can hold and JSON cannot."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
