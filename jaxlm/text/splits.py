"""Seeded training, validation and test sets."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlm.errors import InputError, check_integer, check_interval
from jaxlm.limits import MAX_SEED
from jaxlm.text.decoding import Document, decode
from jaxlm.text.reading import Text, TextLike, as_text, documents
from jaxlm.text.units import BLANKS, split_lines


def split_text(
    text: TextLike, *, valid: float = 0.1, test: float = 0.1, seed: int = 0
) -> tuple[Text, Text, Text]:
    """Deal the lines that are not blank into training, validation and test text.

    `valid` and `test` are shares of the lines, and a share above zero gets at least one line.
    Each part keeps the order of the text.
    """
    check_interval("The validation share", valid, 0, 1, "[)")
    check_interval("The test share", test, 0, 1, "[)")
    check_interval("The sum of the two shares", valid + test, 0, 1, "[)")
    check_integer("The seed", seed, 0, MAX_SEED)
    text = as_text(text)
    lines = split_lines(b"".join(decode(document) for document in documents(text)))
    lines = lines.filter(pc.not_equal(pc.ascii_trim(lines, BLANKS), ""))
    held_out = [max(round(share * len(lines)), share > 0) for share in (valid, test)]
    if sum(held_out) >= len(lines):
        raise InputError(
            f"{text} has {len(lines)} lines of text, which leaves none to train on; give more "
            "text, or smaller shares."
        )
    parts = np.repeat([0, 1, 2], [len(lines) - sum(held_out), *held_out])
    # NumPy freezes RandomState's sequence, so a seed gives the same split in every release.
    np.random.RandomState(seed).shuffle(parts)
    return (
        _text("the training split", lines.filter(parts == 0)),
        _text("the validation split", lines.filter(parts == 1)),
        _text("the test split", lines.filter(parts == 2)),
    )


def _text(name: str, lines: pa.Array) -> Text:
    data = "\n".join([*lines.to_pylist(), ""]).encode()
    return Text((Document(name, data, "utf-8"),))
