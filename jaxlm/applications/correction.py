"""Find the words of a text that are probably wrong, and offer others."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from jaxlm.applications.channel import Channel, Typed, Weighed, split_core
from jaxlm.applications.text_model import TextModel
from jaxlm.errors import InputError, check_integer, check_interval
from jaxlm.text.corpora import warn_if_unknown
from jaxlm.text.decoding import decode
from jaxlm.text.reading import Part, TextLike, as_text
from jaxlm.text.rows import json_line, pick
from jaxlm.text.units import BLANKS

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
