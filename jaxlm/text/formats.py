"""Tell what a file holds, by its name and its first bytes."""

import re

from jaxlm.errors import InputError
from jaxlm.text.compression import inner_suffix
from jaxlm.text.decoding import preview
from jaxlm.text.delimited import DELIMITERS, first_rows, is_grid
from jaxlm.text.sources import Source

TABLES = {"jsonl": "JSON Lines", "csv": "CSV", "tsv": "TSV", "parquet": "Parquet"}
FORMATS = ("text", *TABLES)
IDS = "npy"
KENLM_SIGNATURE = b"mmap lm http://kheafield.com/code"

_SUFFIXES = {".ndjson": "jsonl", ".json": "jsonl"} | {f".{name}": name for name in TABLES}
_ARPA = re.compile(r"^[ \t]*\\data\\\s*^[ \t]*ngram\s+1\s*=", re.MULTILINE)
_JSON = re.compile(r'\s*\[?\s*\{\s*"[^"\n]*"\s*:\s*(["\d{\[-]|true|false|null)')
_COLUMN_NAME = re.compile(r"[A-Za-z_][\w .-]{0,30}")
# Fewer rows may line up by chance, unless they are this long.
_ENOUGH_ROWS, _ENOUGH_TEXT = 4, 10_000


def detect(source: Source, encoding: str | None, field: str | None, guess: bool) -> str:
    """One of `FORMATS`, or `IDS`. A model is refused. To `guess` is to take for a table whatever
    could be one.
    """
    if source.head.startswith(b"\x93NUMPY"):
        return IDS
    if source.head.startswith(b"PAR1\x15"):
        return "parquet"
    head, suffix = preview(source.head, encoding), inner_suffix(source.name)
    if _ARPA.search(head) or source.head.startswith(KENLM_SIGNATURE) or is_model_file(source.head):
        kind = "an ARPA model" if _ARPA.search(head) else "a model"
        raise InputError(
            f"{source.name} is {kind}, not a corpus. Give it where a command takes MODEL, or pass "
            "--format text to read it as text all the same."
        )
    if holds_counts(source.head):
        raise InputError(
            f"{source.name} is a count file. Only `train ngram` and `count` take one, as a CORPUS "
            "that is neither compressed nor piped."
        )
    if source.head[257:262] == b"ustar":
        raise InputError(f"{source.name} is a tar archive; unpack it, and give its folder.")
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    objects = [bool(_JSON.match(line)) for line in head.split("\n", 50)[:50] if line.strip()]
    if _JSON.match(head) or (field is not None and 2 * sum(objects) > len(objects)):
        return "jsonl"
    for delimiter in reversed(DELIMITERS):
        if _is_delimited(head, delimiter, field):
            return "tsv" if delimiter == "\t" else "csv"
    if not guess or not objects or suffix == ".txt":
        return "text"
    return "jsonl" if re.search(r"^\s*\{", head, re.MULTILINE) else "csv"


def is_model_file(head: bytes) -> bool:
    return head[8:9] == b"{" and b"\0" in head[:8] and b'"jaxlm"' in head[:64]


def holds_counts(head: bytes) -> bool:
    return head[8:9] == b"{" and b"\0" in head[:8] and b'"jaxlm-counts"' in head[:64]


def _is_delimited(head: str, delimiter: str, field: str | None) -> bool:
    rows = first_rows(head, delimiter)
    if len(rows) < 2 or len(rows[0]) < 2:
        return False
    names = [cell.strip() for cell in rows[0]]
    if field in names:
        return True
    if not is_grid(rows) or (len(rows) < _ENOUGH_ROWS and len(head) < _ENOUGH_TEXT):
        return False
    if field is not None and field.isdecimal():
        return True
    # Prose has commas, and may have tabs for indentation or between all its words.
    columns = [column for column in zip(*rows[:-1], strict=True) if "".join(column).strip()]
    named = all(map(_COLUMN_NAME.fullmatch, names[not names[0] :]))
    numbered = named and any("".join(column[1:]).isdecimal() for column in columns)
    if delimiter == "\t":
        phrases = any(" " in cell.strip() for column in columns for cell in column)
        return len(columns) > 1 and (phrases or numbered)
    return numbered or (named and f"{delimiter} " not in head.lstrip().partition("\n")[0])
