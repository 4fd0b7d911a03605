"""Find the words of a text that are probably wrong, and offer others by a noisy channel."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxlm import ngram
from jaxlm.applications import candidates
from jaxlm.applications.candidates import Spellings
from jaxlm.errors import InputError, check_integer, check_interval
from jaxlm.inference.scoring import score_sentences
from jaxlm.io.encodings import decode
from jaxlm.io.reader import Part, TextLike, as_text
from jaxlm.io.rows import json_line, pick
from jaxlm.text.corpus import tokenize, warn_if_unknown
from jaxlm.text.words import BLANKS
from jaxlm.text_model import TextModel

# Which word was meant, by a noisy channel.
#
# `P(meant | typed, context) ∝ P(the sentence with meant) P(typed | meant)`. A word is typed rightly
# with the probability `1 - error_rate`. An error is a slip of a letter or two, or another word. A
# word that the model lacks may also be right, the more so the more it is spelt like the known
# words.

# The probability that an error is a wholly different word, and that a slip has a second edit.
_OTHER_WORD, _SECOND_EDIT = 0.2, 0.1
# An edit is one of four kinds, and a letter that it brings in is one of about this many.
_KINDS, _LETTERS = 4, 26
# At least this share of the words of clean text is taken to be new to the model.
_NEW_WORDS = 0.1
# The order of the character model that spells new words. A high order remembers whole stems.
_SPELLING_ORDER = 7
# How many replacements are tried for their spelling, and how many for the words before them.
_BY_SPELLING, _BY_CONTEXT = 32, 16

# What is left of a word without the punctuation around it.
_CORE = re.compile(r"[^\W_](?:.*[^\W_])?", re.DOTALL)


class Typed(NamedTuple):
    """A word as the model reads it. If it has no `spelling`, it is left alone."""

    token: int
    # In lower case, and without the punctuation `before` and `after` it.
    spelling: str | None = None
    before: str = ""
    after: str = ""


class Weighed(NamedTuple):
    """The odds that a word is wrong, and the probability of each token being the one meant."""

    odds: float
    meant: dict[int, float]


class Channel:
    """Case and the punctuation around a word are never taken for errors, so the tokens that differ
    only in those have one spelling.
    """

    def __init__(self, text_model: TextModel, error_rate: float) -> None:
        self.base, self._alphabet = text_model.model, text_model.model.alphabet
        self._normal = text_model.tokenizer.normalizer.apply_to_str
        self._odds = math.log(error_rate / (1 - error_rate))
        self.names = text_model.tokenizer.tokens(np.arange(self._alphabet.size))
        self._ids = {name: token for token, name in enumerate(self.names)}
        self._spellings = [_spelling(name) for name in self.names]
        # The first token of each spelling, which is the commonest if the ids go by count.
        self._spelt: dict[str, int] = {}
        for token, spelling in enumerate(self._spellings):
            if spelling is not None:
                self._spelt.setdefault(spelling, token)
        self._known = list(self._spelt)
        self._near, self.read = cache(Spellings(self._known or [""]).near), cache(self._read)

    def weigh(self, words: list[Typed]) -> Iterator[tuple[int, Weighed]]:
        """The place of each word of some sentences that is unknown, or more likely wrong."""
        model = self.base
        stream = np.array([word.token for word in words], np.int32)
        places = np.flatnonzero([word.spelling is not None for word in words])
        rows, tokens = candidates.windows(model, stream)[places], stream[places]
        typed = candidates.fit(model, rows, tokens)
        usual = candidates.background(model, tokens)
        # A tenth is uniform, since a model of a small corpus allows next to nothing in any place.
        common = np.log(0.9 * np.exp(usual) + 0.1 / self._alphabet.size)
        if (unknown := tokens == self._alphabet.unknown).any():
            # <unk> stands for all new words, and a model that never met one expects too few.
            rate = np.maximum(usual[unknown], math.log(_NEW_WORDS))
            spelt = self._spell([words[place].spelling or "" for place in places[unknown]])
            typed[unknown, 0] = np.minimum(typed[unknown, 0] + rate - usual[unknown], 0) + spelt
            common[unknown] = rate + spelt

        low = unknown | (typed[:, 0] < -math.log(self._alphabet.size))
        guesses = iter(candidates.likeliest(model, rows[low], _BY_CONTEXT).tolist())
        options = [
            self._options(words[place], next(guesses) if is_low else [], frequency)
            for place, is_low, frequency in zip(places, low, common.tolist(), strict=True)
        ]
        owners = np.repeat(np.arange(len(places)), [len(some) for some in options])
        tried = np.array([token for some in options for token in some], np.int32)
        gains = candidates.fit(model, rows[owners], tried).sum(axis=1, dtype=np.float64)
        gains += np.array([odds for some in options for odds in some.values()])
        odds = np.exp(gains - typed.sum(axis=1)[owners] + self._odds)
        totals = np.bincount(owners, odds, len(places))
        for n in np.flatnonzero((totals > 1) | unknown):
            span = slice(*np.searchsorted(owners, [n, n + 1]))
            meant = dict(zip(options[n], (odds[span] / (1 + totals[n])).tolist(), strict=True))
            yield int(places[n]), Weighed(float(totals[n]), meant)

    def _options(self, word: Typed, guesses: list[int], frequency: float) -> dict[int, float]:
        """`log P(typed | meant, an error)` for each replacement."""
        assert word.spelling is not None
        other = math.log(_OTHER_WORD) + frequency
        options = {
            token: other for token in guesses if self._spellings[token] not in (None, word.spelling)
        }
        unknown = word.token == self._alphabet.unknown
        near = self._near(word.spelling, 2 if unknown and len(word.spelling) > 3 else 1)
        for place, edits in list(near.items())[:_BY_SPELLING]:
            if edits:
                slip = _slip(word.spelling, meant := self._known[place], edits)
                options[self._token(word._replace(spelling=meant))] = np.logaddexp(slip, other)
        return options

    def _read(self, word: str) -> Typed:
        name, unknown = self._normal(word), self._alphabet.unknown
        assert unknown is not None
        before, core, after = split_core(name)
        # A single letter is usually an initial, a symbol or a clitic such as "'s".
        if (spelling := _spelling(name)) is None or len(spelling) == 1:
            return Typed(self._ids.get(name, self._ids.get(core, unknown)))
        typed = Typed(unknown, spelling, before, after)
        if spelling not in self._spelt:
            # A new contraction or compound is far likelier than a slip that adds its mark.
            return Typed(unknown) if any(map(_is_joiner, spelling)) else typed
        return typed._replace(token=self._ids.get(name) or self._token(typed))

    def _token(self, word: Typed) -> int:
        """The token of a known spelling, with the same punctuation if the model has that."""
        assert word.spelling is not None
        first = self._spelt[word.spelling]
        core = split_core(self.names[first])[1]
        return self._ids.get(word.before + core + word.after, self._ids.get(core, first))

    def _spell(self, words: list[str]) -> Float[np.ndarray, " words"]:
        """The log-probability that a new word is spelt like each of these."""
        if not self._known:
            return np.zeros(len(words))
        speller = self._speller
        return score_sentences(speller.model, speller.tokenizer.encode(words)).log_prob

    @cached_property
    def _speller(self) -> TextModel:
        """Each spelling counts once, because new words resemble rare ones."""
        tokenizer, stream = tokenize(self._known, unit="char")
        counts = ngram.count(stream, tokenizer.alphabet, _SPELLING_ORDER)
        return TextModel(ngram.estimate(counts, ngram.KneserNey()), tokenizer)


def split_core(word: str) -> tuple[str, str, str]:
    """The punctuation before a word, the word without it, and the punctuation after it."""
    core = _CORE.search(word)
    return (word[: core.start()], core[0], word[core.end() :]) if core else (word, "", "")


def _spelling(name: str) -> str | None:
    """Numbers, punctuation and markers such as `<unk>` are neither corrected nor offered."""
    marker = name.startswith("<") and name.endswith(">")
    if marker or not any(map(str.isalpha, name)) or any(map(str.isdigit, name)):
        return None
    return split_core(name)[1].lower()


def _is_joiner(character: str) -> bool:
    """Whether it is neither a letter nor a combining mark, as an apostrophe or a hyphen is."""
    return unicodedata.category(character)[0] not in "LM"


def _slip(typed: str, meant: str, edits: int) -> float:
    """The log-probability of the edits that turn one spelling into another."""
    letters = (Counter(typed) - Counter(meant)).total()
    choices = (_KINDS * len(meant)) ** edits * _LETTERS**letters
    return (edits - 1) * math.log(_SECOND_EDIT) - math.log(choices)


# Find the words of a text that are probably wrong, and offer others.

_WORD = re.compile(f"[^{BLANKS}]+")
_LINE = re.compile(r"([^\r\n]*)(\r\n?|\n)")
# About how many words are weighed at a time.
_PART = 8192


@dataclass(frozen=True)
class Suspect:
    """A word as typed, from `start` in its line. `probability` is that of its being wrong, and
    each replacement, best first, comes with that of being the word meant.
    """

    word: str
    start: int
    unknown: bool
    probability: float
    replacements: list[tuple[str, float]]


@dataclass(frozen=True)
class Correction:
    """A line; the same with each replacement that is likelier than its word; and its suspects."""

    text: str
    corrected: str
    suspects: list[Suspect]


def correct(
    model: TextModel, text: TextLike, *, top: int = 3, error_rate: float = 0.02
) -> list[Correction]:
    """One `Correction` for each line. A suspect is an unknown word, or one that is more likely
    wrong than right if `error_rate` of all words are wrong; it gets up to `top` replacements.
    """
    if not isinstance(model, TextModel):
        raise InputError(f"A {type(model).__name__} has no tokenizer; give a TextModel.")
    if (unit := model.tokenizer.unit) != "word":
        raise InputError(
            f"This model's tokens are {unit}s, and replacements come from a vocabulary of words; "
            "train one with --unit word."
        )
    check_integer("The number of replacements", top, 1)
    check_interval("The error rate", error_rate, 0, 1, "()")
    text = as_text(text)
    channel, lines, alphabet = Channel(model, error_rate), text.lines(), model.model.alphabet
    suspects: list[list[Suspect]] = [[] for _ in lines]
    total = 0
    for part in _parts(lines):
        words = [channel.read(m[0]) if m else Typed(alphabet.boundary) for _, m in part]
        found = dict(channel.weigh(words))
        for place, weighed in found.items():
            (line, match), unknown = part[place], words[place].token == alphabet.unknown
            # An error makes its neighbours score low too, and they are not to blame.
            rivals = [found[n].odds for n in (place - 1, place + 1) if n in found]
            if match and (unknown or weighed.odds >= max(rivals, default=0)):
                offers = _offers(match[0], weighed, channel.names)[:top]
                wrong = weighed.odds / (1 + weighed.odds)
                suspects[line].append(Suspect(match[0], match.start(), unknown, wrong, offers))
        total += sum(word.spelling is not None for word in words)
    warn_if_unknown(sum(each.unknown for some in suspects for each in some), total, str(text))
    return [Correction(s, _applied(s, some), some) for s, some in zip(lines, suspects, strict=True)]


def rewrite(parts: Iterable[Part], lines: Iterable[Correction], field: str) -> Iterator[str]:
    """The corrected form of a file, given the corrections of all its lines.

    Each record of a table becomes a line of JSON, in which only the text of `field` has changed.
    """
    rest = iter(lines)

    def corrected(match: re.Match[str]) -> str:
        line = next(rest)
        return match[1].removesuffix(line.text) + line.corrected + match[2]

    for document, rows in parts:
        if rows is None:
            yield from (line.corrected for line in islice(rest, decode(document).count(b"\n")))
        for row in rows or ():
            text = pick(row.fields, field)
            end = "" if text.endswith("\n") else "\n"
            new = _LINE.sub(corrected, text + end).removesuffix(end)
            yield json_line(row, replaced={field: new})


def _parts(lines: list[str]) -> Iterator[list[tuple[int, re.Match[str] | None]]]:
    """Whole lines, as each word with the number of its line, and then `None` for the end."""
    part: list[tuple[int, re.Match[str] | None]] = []
    for n, line in enumerate(lines):
        part += [(n, match) for match in _WORD.finditer(line) if match[0] not in ("<s>", "</s>")]
        part.append((n, None))
        if len(part) >= _PART or n == len(lines) - 1:
            yield part
            part = []


def _offers(word: str, weighed: Weighed, names: list[str]) -> list[tuple[str, float]]:
    """Replacements keep the punctuation around the typed word, and its capitals."""
    before, core, after = split_core(word)
    offers = Counter[str]()
    for token, probability in weighed.meant.items():
        name = split_core(names[token])[1]
        if core.isupper():
            name = name.upper()
        elif core[0].isupper():
            name = name[0].upper() + name[1:]
        elif name.istitle() and name[0].lower() == core[0]:
            name = name.lower()
        offers.update({before + name + after: probability})
    return [(name, float(p)) for name, p in offers.most_common() if name != word]


def _applied(line: str, suspects: list[Suspect]) -> str:
    for each in reversed(suspects):
        if each.replacements and each.replacements[0][1] > 1 - each.probability:
            stop = each.start + len(each.word)
            line = line[: each.start] + each.replacements[0][0] + line[stop:]
    return line
