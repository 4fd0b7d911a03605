"""The options that give every unknown word a probability of its own."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from typer import Option

import jaxlm
from jaxlm.cli import models
from jaxlm.errors import InputError, check_interval


@dataclass(frozen=True)
class Spelling:
    """The options of `OpenVocabulary`."""

    spelling: Annotated[
        str | None,
        Option(
            metavar="MODEL|auto",
            help="Spell unknown words with this char or byte model; auto makes one.",
        ),
    ] = None
    unknown_share: Annotated[
        float | None,
        Option(metavar="X", help="Spell them, and give them this share in every context."),
    ] = None

    @property
    def wanted(self) -> bool:
        return self.spelling is not None or self.unknown_share is not None

    def check(self) -> None:
        if self.unknown_share is not None:
            check_interval("--unknown-share", self.unknown_share, 0, 1, "()")

    def open(self, words: "jaxlm.TextModel", path: str) -> "jaxlm.OpenVocabulary | None":
        if not self.wanted:
            return None
        if (unit := words.tokenizer.unit) != "word":
            raise InputError(
                f"{path} is a model of {unit}s; --spelling and --unknown-share are for word "
                "models, so leave them out."
            )
        return jaxlm.OpenVocabulary(words, self._speller, unknown_share=self.unknown_share)

    @cached_property
    def _speller(self) -> "jaxlm.TextModel | None":
        if self.spelling is None or self.spelling == "auto":
            return None
        unit = None if models.says_its_tokens(self.spelling) else "char"
        return jaxlm.TextModel.load(self.spelling, unit=unit)
