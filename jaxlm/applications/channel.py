"""Which word was meant, by a noisy channel.

`P(meant | typed, context) ∝ P(the sentence with meant) P(typed | meant)`. A word is typed rightly
with the probability `1 - error_rate`. An error is a slip of a letter or two, or another word.
"""

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from jaxlm.applications.text_model import TextModel
from jaxlm.inference import substitution
from jaxlm.text.likeness import Spellings

# The log-probability of one given edit.
_EDIT = -4.0
# That of one given letter of a word that the model lacks.
_LETTER = -3.0
# That of an error being a wholly different word.
_OTHER_WORD = math.log(0.2)
# How many replacements are tried for their spelling, and how many for the words before them.
_BY_SPELLING, _BY_CONTEXT = 32, 16

# What is left of a word without the punctuation around it.
CORE = re.compile(r"[^\W_](?:.*[^\W_])?", re.DOTALL)


class Typed(NamedTuple):
    """A word as the model reads it. If it has no `spelling`, it is left alone."""

    token: int
    spelling: str | None
    # Where the spelling had to be cut out of punctuation.
    bare: bool = False


class Weighed(NamedTuple):
    """The odds that a word is wrong, and the probability of each token being the one meant."""

    odds: float
    meant: dict[int, float]


class Channel:
    def __init__(self, text_model: TextModel, error_rate: float) -> None:
        self._model, self._alphabet = text_model.model, text_model.model.alphabet
        self._normal = text_model.tokenizer._normalizer.apply_to_str
        self._odds = math.log(error_rate / (1 - error_rate))
        self.names = text_model.tokenizer.tokens(np.arange(self._alphabet.size))
        self._ids = {name: token for token, name in enumerate(self.names)}
        self._offered = np.array([_is_word(name) for name in self.names])
        spellings = Spellings([name if _is_word(name) else "" for name in self.names])
        self._near, self.read = cache(spellings.near), cache(self._read)

    def weigh(self, words: list[Typed]) -> Iterator[tuple[int, Weighed]]:
        """The place of each word of some sentences that is unknown, or more likely wrong."""
        model, unknown = self._model, self._alphabet.unknown
        stream = np.array([word.token for word in words], np.int32)
        places = np.flatnonzero([word.spelling is not None for word in words])
        rows, tokens = substitution.windows(model, stream)[places], stream[places]
        typed = substitution.fit(model, rows, tokens)
        common = substitution.background(model, tokens)
        low = (tokens == unknown) | (typed[:, 0] < -math.log(self._alphabet.size))
        guesses = iter(substitution.likeliest(model, rows[low], _BY_CONTEXT).tolist())
        options = [
            self._options(words[place], next(guesses) if is_low else [], frequency)
            for place, is_low, frequency in zip(places, low, common.tolist(), strict=True)
        ]
        owners = np.repeat(np.arange(len(places)), [len(some) for some in options])
        tried = np.array([token for some in options for token in some], np.int32)
        gains = substitution.fit(model, rows[owners], tried).sum(axis=1, dtype=np.float64)
        gains += np.array([odds for some in options for odds in some.values()])
        odds = np.exp(gains - typed.sum(axis=1)[owners] + self._odds)
        totals = np.bincount(owners, odds, len(places))
        for n in np.flatnonzero((totals > 1) | (tokens == unknown)):
            span = slice(*np.searchsorted(owners, [n, n + 1]))
            meant = dict(zip(options[n], (odds[span] / (1 + totals[n])).tolist(), strict=True))
            yield int(places[n]), Weighed(float(totals[n]), meant)

    def _options(self, word: Typed, guesses: list[int], frequency: float) -> dict[int, float]:
        """`log P(typed | meant, an error)` for each replacement. `<unk>` stands for all unknown
        words, so the typed one has only a share of it, by which this is divided.
        """
        assert word.spelling is not None
        unknown, size = word.token == self._alphabet.unknown, len(word.spelling)
        share = _LETTER * (size + 1) * unknown
        other = _OTHER_WORD + frequency
        options = {token: other for token in guesses if self._offered[token]}
        near = self._near(word.spelling, 2 if unknown and size + word.bare > 3 else 1)
        for token, edits in list(near.items())[:_BY_SPELLING]:
            slip = _EDIT * max(edits, 1) - share
            options[token] = math.log(math.exp(slip) + math.exp(other))
        options.pop(word.token, None)
        return options

    def _read(self, word: str) -> Typed:
        """An unknown word may be a known one with punctuation around it."""
        name, unknown = self._normal(word), self._alphabet.unknown
        assert unknown is not None
        core = CORE.search(name)
        if name in self._ids or core is None:
            return Typed(self._ids.get(name, unknown), name if _is_word(name) else None)
        spelling = core[0] if _is_word(core[0]) else None
        return Typed(self._ids.get(core[0], unknown), spelling, bare=core[0] != name)


def _is_word(name: str) -> bool:
    """Numbers, punctuation and markers such as `<unk>` are neither corrected nor offered."""
    marker = name.startswith("<") and name.endswith(">")
    return not marker and any(map(str.isalpha, name)) and not any(map(str.isdigit, name))
