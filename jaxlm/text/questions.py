"""Files of prompts with their answers."""

from typing import Any

from jaxlm.errors import InputError
from jaxlm.text import delimited, formats, tables
from jaxlm.text.decoding import check_encoding, preview
from jaxlm.text.documents import Rejects
from jaxlm.text.sources import open_source
from jaxlm.text.tables import File

_REMEDY = (
    'On each line give {"prompt": "...", "answers": ["...", "..."]}, or a prompt and its answers '
    "with tabs between."
)


class _Refusals(Rejects):
    """A skipped question would shift the results of all after it."""

    def add(self, where: str, cause: str) -> None:
        raise InputError(f"{where}: {cause}. {_REMEDY}")


def read_questions(path: str, encoding: str | None) -> list[tuple[str, dict[str, Any]]]:
    """Where each question is, and its fields, among them `prompt` and `answers`."""
    check_encoding(encoding)
    with open_source(path) as source:
        found = formats.detect(source, encoding, None, guess=False)
        file = File(source, found, "prompt", encoding, _Refusals())
        if found in ("jsonl", "parquet"):
            rows = tables._json(file) if found == "jsonl" else tables._parquet(file, True)
            records = [(row.place, row.fields) for row in rows]
        else:
            records = _of_cells(file)
    for place, fields in records:
        if "prompt" not in fields or not fields.get("answers"):
            file.reject(place, "no prompt with answers")
    if not records:
        raise InputError(f"There are no questions in {source.name}. {_REMEDY}")
    return [(f"{source.name}, {file.noun} {place}", fields) for place, fields in records]


def _of_cells(file: File) -> list[tuple[int, dict[str, Any]]]:
    """A first row that starts with "prompt" is a header, and may have a column "correct"."""
    name, lines = file.source.name, tables._lines(file)
    if file.format == "csv":
        rows = delimited.csv_rows(
            name, lines, preview(file.source.head, file.encoding), file.reject
        )
    else:
        rows = delimited.tsv_rows(name, lines, file.reject)
    records, names = [], list[str]()
    for n, (place, cells) in enumerate(rows):
        if not all(map(tables._is_utf8, cells)):
            file.reject(place, tables._NOT_UTF8)
        if n == 0 and cells[0].strip().lower() in ("prompt", "question"):
            names = [cell.strip().lower() for cell in cells]
        elif "".join(cells).strip():
            marked = "correct" in names[: len(cells)]
            correct = cells.pop(names.index("correct")) if marked else ""
            answers = [cell for cell in cells[1:] if cell]
            records.append(
                (place, {"prompt": cells[0], "answers": answers, "correct": correct or None})
            )
    return records
