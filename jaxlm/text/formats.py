"""Tell what a file holds, by its name and its first bytes."""

import csv
import json
import re

from jaxlm.errors import InputError
from jaxlm.text.compression import inner_suffix
from jaxlm.text.decoding import preview
from jaxlm.text.sources import Source

TABLES = {"jsonl": "JSON Lines", "csv": "CSV", "tsv": "TSV", "parquet": "Parquet"}
FORMATS = ("text", *TABLES)
IDS = "npy"
KENLM_SIGNATURE = b"mmap lm http://kheafield.com/code"

_SUFFIXES = {".ndjson": "jsonl", ".json": "jsonl"} | {f".{name}": name for name in TABLES}
_ARPA = re.compile(r"^[ \t]*\\data\\\s*^[ \t]*ngram\s+1\s*=", re.MULTILINE)
_CSV_HEADER = re.compile(r'(|"?[A-Za-z_][\w .-]{0,30}"?)(,"?[A-Za-z_][\w .-]{0,30}"?)+')
# Fewer lines may line up by chance.
_ENOUGH_LINES = 4


def detect(source: Source, encoding: str | None, expect_table: bool) -> str:
    """One of `FORMATS`, or `IDS`. A model is refused."""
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
    if source.head[257:262] == b"ustar":
        raise InputError(f"{source.name} is a tar archive; unpack it, and give its folder.")
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    lines = [line for line in head.split("\n", 50)[:50] if line.strip()]
    if found := _by_lines(lines):
        return found
    if not expect_table or not lines or suffix == ".txt":
        return "text"
    if any(line.lstrip().startswith("{") for line in lines):
        return "jsonl"
    return "tsv" if "\t" in lines[0] else "csv"


def is_model_file(head: bytes) -> bool:
    return head[8:9] == b"{" and b"\0" in head[:8] and b'"jaxlm"' in head[:64]


def _by_lines(lines: list[str]) -> str | None:
    """The last line may be cut short."""
    if lines and (_is_object(lines[0]) or re.match(r'\{\s*"[^"]+"\s*:\s*["\d{\[]', lines[0])):
        return "jsonl"
    if len(lines) < _ENOUGH_LINES:
        return None
    rows = [line.strip().split("\t") for line in lines[:-1]]
    if _is_grid(rows) and any(" " in cell.strip() for row in rows for cell in row):
        return "tsv"
    if _CSV_HEADER.fullmatch(lines[0].strip()) and _is_grid(list(csv.reader(lines))[:-1]):
        return "csv"
    return None


def _is_object(line: str) -> bool:
    try:
        return isinstance(record := json.loads(line), dict) and bool(record)
    except (ValueError, RecursionError):
        return False


def _is_grid(rows: list[list[str]]) -> bool:
    return len({len(row) for row in rows}) == 1 and len(rows[0]) > 1
