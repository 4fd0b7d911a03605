"""Recognise the kinds of file that jaxlm writes by their content, whatever their names."""

import re
from collections.abc import Callable
from typing import NamedTuple


class Kind(NamedTuple):
    """A kind of file. `matches` gets a file's first bytes, once unpacked, and its path."""

    name: str
    matches: Callable[[bytes, str], bool]


def starting_with(name: str, pattern: bytes) -> Kind:
    """Return the kind of the files whose first bytes match a pattern."""
    signature = re.compile(pattern, re.DOTALL)
    return Kind(name, lambda head, _: bool(signature.match(head)))


def is_model_file(head: bytes) -> bool:
    return head[8:9] == b"{" and b"\0" in head[:8] and b'"jaxlm"' in head[:64]


def holds_counts(head: bytes) -> bool:
    return head[8:9] == b"{" and b"\0" in head[:8] and b'"jaxlm-counts"' in head[:64]


_CLASS_LINE = re.compile(rb"(?:[^\t \n]++|[\t ]+)\t([1-9]\d{0,9})\n")


def _is_class_list(head: bytes, path: str) -> bool:
    """Match only what `format_classes` writes: every class from 1 up, in order and without a gap.

    A list of word frequencies can start in the same way, so the whole file is read.
    """
    if not _CLASS_LINE.match(head):
        return False
    last = 0
    with open(path, "rb") as file:
        while line := file.readline(len(head)):
            found = _CLASS_LINE.fullmatch(line)
            if not found or int(found[1]) not in (last, last + 1):
                return False
            last = int(found[1])
    return True


MODEL = Kind("a model", lambda head, _: is_model_file(head))
COUNTS = Kind("a count file", lambda head, _: holds_counts(head))
CLASSES = Kind("a class list that jaxlm saved", _is_class_list)
# Only comments may come first, so that a text which quotes an ARPA file is not taken for one.
ARPA = starting_with(
    "an ARPA model", rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*+)*+\\data\\\s+ngram\s+1\s*="
)
PLOT = starting_with("a plot", rb"\x89PNG\r\n\x1a\n.{,256}?tEXtSoftware\x00Matplotlib")
COMPRESSED = starting_with("a compressed file", rb"\x89JLZ")
# A SentencePiece model starts with its first piece and that piece's score.
_SENTENCEPIECE = rb"\n[\x08-\x7f]\n[\x01-\x7f].{1,127}?\x15.{4}[\x18\n]"
_HUGGING_FACE = rb'\s*\{\s*(?:"version".{,1024}?)?"added_tokens"\s*:\s*\['
TOKENIZER = starting_with("a tokenizer", _SENTENCEPIECE + b"|" + _HUGGING_FACE)
OUTPUTS = MODEL, COUNTS, ARPA, PLOT, COMPRESSED, TOKENIZER, CLASSES
