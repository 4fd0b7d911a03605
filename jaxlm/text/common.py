"""One text for models of different units: what the coarsest of them can tell of it."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlm.text import coding, units
from jaxlm.text.assembly import Rules, assemble
from jaxlm.text.corpora import _check_filled
from jaxlm.text.decoding import end_last_line, raw_bytes
from jaxlm.text.documents import Document, Records
from jaxlm.text.normalization import Normalizer
from jaxlm.text.reading import Text, documents
from jaxlm.text.streams import PAD
from jaxlm.text.units import LINE_END


class CommonText(NamedTuple):
    """`data` is all the lines of `text`, and `words` counts their ends too."""

    text: Text
    data: bytes
    words: int


def common_text(text: Text, of_units: Collection[str]) -> CommonText:
    """Only byte models see blank lines, blanks at a line's ends and the bytes of an encoding, so
    those stay only if all models are such. Word models take any run of blanks for one space.
    """
    if set(of_units) != {"byte"}:
        text = _rewritten(text, "word" if {"word", "id"} & set(of_units) else "char")
    data = b"".join(end_last_line(raw_bytes(document)) for document in documents(text))
    counts = (units.fields(chunk)[1] for chunk in units.chunks(data))
    return CommonText(text, data, sum(int(words.sum()) + len(words) for words in counts))


def _rewritten(text: Text, unit: str) -> Text:
    """The text's tokens, spelt out again. Each file or record becomes a record."""
    found = documents(text)
    types, pieces = coding.discover(found, unit, Normalizer())
    stream, sizes, _ = assemble(found, pieces, Rules(keep_blank=False))
    _check_filled(found, sizes)
    # Each type, then each with what parts it from a following token, then nothing for padding.
    line_end, gap, nothing = pa.array(["\n", " " * (unit == "word"), ""], pa.large_string())
    types = pa.concat_arrays([pa.repeat(line_end, 1), types[1:]])
    parted = pc.binary_join_element_wise(types, gap, nothing)
    table = pa.concat_arrays([types, parted, pa.repeat(nothing, 1)])
    inside = (stream > LINE_END) & (np.roll(stream, -1) > LINE_END)
    spelt = table.take(np.where(stream == PAD, len(table) - 1, stream + inside * len(types)))
    offsets = np.frombuffer(spelt.buffers()[1], np.int64, len(spelt) + 1)
    ends = np.setdiff1d(offsets[np.append(stream == PAD, True)], [0])
    records = Records(ends, [*range(1, len(ends) + 1)], "record")
    data = spelt.buffers()[2][: ends[-1]].to_pybytes()
    return Text((Document(str(text), data, "utf-8", records=records),))
