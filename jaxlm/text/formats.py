"""Tell a file's format from its name, and refuse the files that are not text at all."""

import re

from jaxlm.errors import InputError
from jaxlm.text.compression import inner_suffix
from jaxlm.text.decoding import preview
from jaxlm.text.signatures import holds_counts, is_model_file
from jaxlm.text.sources import Source

# CSV or TSV in a file whose name does not say which.
DELIMITED = "delimited"
IDS = "npy"
TABLES = {"jsonl": "JSON Lines", "csv": "CSV", "tsv": "TSV", "parquet": "Parquet"}
FORMATS = ("text", *TABLES)
KENLM_SIGNATURE = b"mmap lm http://kheafield.com/code"

_SUFFIXES = {".ndjson": "jsonl", ".json": "jsonl"} | {f".{name}": name for name in TABLES}
_ARPA = re.compile(r"^[ \t]*+\\data\\[ \t]*+\n\s*+ngram\s++1\s*+=", re.MULTILINE)
_OBJECT = re.compile(r'\{\s*+"[^"]*+"\s*+:')
# An array of objects, or an object that is spread over several lines.
JSON_VALUE = re.compile(r'\s*+(\[\s*+\{|\{ *+\n)\s*+"[^"\n]*+"\s*+:')


def detect(source: Source, encoding: str | None, field: str | None = None) -> str:
    """Return one of `FORMATS`, or `IDS`. Tabs and commas never make a file a table."""
    if source.head.startswith(b"\x93NUMPY"):
        return IDS
    if source.head.startswith(b"PAR1\x15"):
        return "parquet"
    head = preview(source.head, encoding)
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
    if source.head[257:265].startswith((b"ustar\0", b"ustar  \0")):
        raise InputError(f"{source.name} is a tar archive; unpack it, and give its folder.")
    named = _SUFFIXES.get(inner_suffix(source.name))
    return named or ("jsonl" if _is_json(head, field) else "text")


def _is_json(head: str, field: str | None) -> bool:
    """Whether most lines are JSON objects. With a field, the first line's brace is enough."""
    *whole, last = (line.strip(" \t\ufeff") for line in head.split("\n"))
    objects = [bool(_OBJECT.match(line)) and line.endswith("}") for line in whole if line]
    if last:  # which the head may have cut short
        objects.append(bool(_OBJECT.match(last)) and (last.endswith("}") or len(last) > 4096))
    braced = field is not None and head.lstrip().startswith("{")
    return braced or 2 * sum(objects) > len(objects) or bool(JSON_VALUE.match(head))
