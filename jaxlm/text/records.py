"""Strings as records, each of which may have several lines."""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxlm.errors import InputError
from jaxlm.text.documents import Document, Records, Rejects
from jaxlm.text.reading import Text, TextLike, as_text


def as_records(texts: TextLike) -> Text:
    """`as_text`, but an item of a list may hold line breaks."""
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        return as_text(texts)
    items = list(texts)
    return records_of("the texts", items, range(1, len(items) + 1), "item", Rejects())


def records_of(
    name: str, texts: Sequence[object], places: Iterable[int], noun: str, rejects: Rejects
) -> Text:
    """An error names a text by its `noun` and its place, as in "line 3"."""
    encoded, places = [], list(places)
    for place, text in zip(places, texts, strict=True):
        where = f"{name}, {noun} {place}"
        if not isinstance(text, str):
            raise InputError(f"{where}: {type(text).__name__} is not str; give text.")
        try:
            encoded.append(text.removesuffix("\n").encode(errors="surrogateescape") + b"\n")
        except UnicodeEncodeError:
            raise InputError(f"{where}: a lone surrogate; remove it.") from None
    ends = np.cumsum([len(text) for text in encoded], dtype=np.int64)
    layout = Records(ends, places, noun) if encoded else None
    return Text((Document(name, b"".join(encoded), "utf-8", records=layout, rejects=rejects),))
