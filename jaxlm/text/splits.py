"""Seeded training, validation and test sets."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlm.errors import MAX_SEED, InputError, check_integer, check_interval
from jaxlm.io.documents import Document, Rejects, report_skipped
from jaxlm.io.encodings import decode, skip_undecodable
from jaxlm.io.reader import Text, TextLike, as_corpus, documents
from jaxlm.text.words import BLANKS, NOTHING, split_lines


def split_text(
    text: TextLike, *, valid: float = 0.1, test: float = 0.1, seed: int = 0
) -> tuple[Text, Text, Text]:
    """Deal the lines that are not blank into training, validation and test text.

    A table's record stays together, and counts as one line. `valid` and `test` are shares of the
    lines, and a share above zero gets at least one. Each part keeps the order of the text.
    """
    check_interval("The validation share", valid, 0, 1, "[)")
    check_interval("The test share", test, 0, 1, "[)")
    check_interval("The sum of the two shares", valid + test, 0, 1, "[)")
    check_integer("The seed", seed, 0, MAX_SEED)
    text = as_corpus(text)
    for document in documents(text):
        skip_undecodable(document)
    report_skipped(documents(text))
    found = [split_lines(decode(document)) for document in documents(text)]
    lines = pa.concat_arrays([NOTHING, *found])
    opens = np.concatenate([np.zeros(0, bool), *map(_opens, documents(text), found)])
    filled = pc.not_equal(pc.ascii_trim(lines, BLANKS), "").to_numpy(zero_copy_only=False)
    lines, hands = lines.filter(filled), np.cumsum(opens)[filled]
    sizes = np.unique_counts(hands).counts
    held_out = [max(round(share * len(sizes)), share > 0) for share in (valid, test)]
    if sum(held_out) >= len(sizes):
        raise InputError(
            f"{text} has {len(sizes)} lines of text, which leaves none to train on; give more "
            "text, or smaller shares."
        )
    parts = np.repeat([0, 1, 2], [len(sizes) - sum(held_out), *held_out])
    # NumPy freezes RandomState's sequence, so a seed gives the same split in every release.
    np.random.RandomState(seed).shuffle(parts)
    parts = np.repeat(parts, sizes)
    return (
        _text("the training split", lines.filter(parts == 0)),
        _text("the validation split", lines.filter(parts == 1)),
        _text("the test split", lines.filter(parts == 2)),
    )


def _opens(document: Document, lines: pa.Array) -> np.ndarray:
    """Which lines are dealt apart from the one before."""
    opens = np.zeros(len(lines), bool)
    opens[document.first_lines() if document.records else slice(None)] = True
    return opens


def _text(name: str, lines: pa.Array) -> Text:
    data = "\n".join([*lines.to_pylist(), ""]).encode()
    return Text((Document(name, data, "utf-8", rejects=Rejects()),))
