"""Lower-casing and Unicode normalisation, as Python's `str.lower` and `unicodedata` do them."""

import unicodedata
from dataclasses import dataclass
from typing import Any

from jaxlm.errors import check_choice

FORMS = ("NFC", "NFD", "NFKC", "NFKD")


@dataclass(frozen=True)
class Normalizer:
    lowercase: bool = False
    normalize: str | None = None

    def __post_init__(self) -> None:
        if self.normalize is not None:
            check_choice("The normal form", str(self.normalize).upper(), FORMS)
            object.__setattr__(self, "normalize", self.normalize.upper())

    @property
    def settings(self) -> dict[str, Any]:
        """Those that change any text."""
        return {name: value for name, value in vars(self).items() if value}

    def apply(self, data: bytes) -> bytes:
        """Of valid UTF-8. No line is added or lost."""
        if not self.settings:
            return data
        if data.isascii():
            return data.lower() if self.lowercase else data
        return self.apply_to_str(data.decode()).encode()

    def apply_to_str(self, text: str) -> str:
        # A compatibility form can bring out capitals, and lowering can spoil any form.
        text = self._normal(text)
        return self._normal(text.lower()) if self.lowercase else text

    def _normal(self, text: str) -> str:
        form: Any = self.normalize
        return unicodedata.normalize(form, text) if form else text
