"""Normalize text before it is split into tokens."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

from jaxlm.errors import InputError, check_choice

FORMS = ("NFC", "NFD", "NFKC", "NFKD")

# This matches a marker such as <unk>, or a character that may be punctuation. An apostrophe between
# two letters is part of its word, and an emoji keeps the selectors and joiners that follow it.
_MARK = re.compile(r"(?<!\S)<(?:/?s|unk)>(?!\S)|(?!(?<=\w)['\u2019]\w)(?:[^\w\s]|_)[\ufe0f\u200d]*")


@dataclass(frozen=True)
class Normalizer:
    """Applies a Unicode form, converts to lower case, and splits punctuation from words.

    The first two give the same results as Python's `unicodedata.normalize` and `str.lower`.
    """

    lowercase: bool = False
    normalize: str | None = None
    split_punctuation: bool = False

    def __post_init__(self) -> None:
        if self.normalize is not None:
            check_choice("`normalize`", str(self.normalize).upper(), FORMS)
            object.__setattr__(self, "normalize", self.normalize.upper())

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value}

    def check_unit(self, unit: str) -> None:
        if self.split_punctuation and unit != "word":
            raise InputError(f"`split_punctuation` applies only to words, and the unit is {unit}.")
        if self.settings and unit == "byte":
            raise InputError("Bytes are never decoded; leave out `lowercase` and `normalize`.")

    def apply(self, data: bytes) -> bytes:
        """Normalize valid UTF-8, without changing the number of lines."""
        if not self.settings:
            return data
        if data.isascii() and not self.split_punctuation:
            return data.lower() if self.lowercase else data
        return self.apply_to_str(data.decode()).encode()

    def apply_to_str(self, text: str) -> str:
        # A compatibility form can produce capitals, and lower-casing can undo any form.
        text = self._normal(text)
        text = self._normal(text.lower()) if self.lowercase else text
        return _MARK.sub(_set_apart, text) if self.split_punctuation else text

    def _normal(self, text: str) -> str:
        form: Any = self.normalize
        return unicodedata.normalize(form, text) if form else text


def _set_apart(match: re.Match[str]) -> str:
    """Put spaces around punctuation and symbols, but not around combining marks."""
    return f" {match[0]} " if unicodedata.category(match[0][0])[0] in "PS" else match[0]
