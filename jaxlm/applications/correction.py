"""Find the words of a text that are probably wrong, and offer replacements."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from jaxlm.applications.noisy_channel import Channel, Posterior, Typed, split_core
from jaxlm.errors import InputError, check_integer, check_interval
from jaxlm.io.documents import Document
from jaxlm.io.encodings import decode
from jaxlm.io.reader import TextLike, as_text
from jaxlm.io.rows import json_line, pick
from jaxlm.text.corpus import warn_if_unknown
from jaxlm.text.words import BLANKS
from jaxlm.text_model import TextModel, check_text_model

_WORD = re.compile(f"[^{BLANKS}]+")
_LINE = re.compile(r"([^\r\n]*)(\r\n?|\n)")
# The approximate number of words that are scored at a time.
_BATCH_WORDS = 8192


@dataclass(frozen=True)
class Suspect:
    """A word that is unknown or probably wrong.

    Attributes:
        word: The word as it was typed.
        start: Its offset in the line, in characters from 0.
        unknown: Whether the word is outside the model's vocabulary.
        probability: The probability that the word is wrong.
        replacements: Other words, best first, each with the probability that it was meant.
    """

    word: str
    start: int
    unknown: bool
    probability: float
    replacements: list[tuple[str, float]]


@dataclass(frozen=True)
class Correction:
    """The result of `correct` for one line.

    Attributes:
        text: The line as it was typed.
        corrected: The line with every replacement that is more likely than the typed word.
        suspects: The suspect words, in order.
    """

    text: str
    corrected: str
    suspects: list[Suspect]


def correct(
    model: TextModel, text: TextLike, *, top: int = 3, error_rate: float = 0.02
) -> list[Correction]:
    """Find the words that are probably wrong, and offer replacements that fit their context.

    A word is suspect if it is unknown, or if it is more likely wrong than right. This function runs
    on the host.

    Args:
        model: A model of words.
        text: The text, with one sentence on each line.
        top: The maximum number of replacements for each suspect.
        error_rate: The prior probability that a word is wrong. A higher rate finds more errors, and
            also changes more correct words.

    Returns:
        One `Correction` for each line.

    Examples:
        >>> tokenizer, stream = jaxlm.tokenize(["the cat sat on the mat"] * 50)
        >>> counts = ngram.count(stream, tokenizer.alphabet, 2)
        >>> model = jaxlm.TextModel(ngram.estimate(counts, ngram.WittenBell()), tokenizer)
        >>> jaxlm.correct(model, "teh cat sat on the mat")[0].corrected
        'the cat sat on the mat'
    """
    check_text_model("correct", model)
    if (unit := model.tokenizer.unit) != "word":
        raise InputError(
            f"This model's tokens are {unit}s, but replacements come from a vocabulary of words; "
            'train a model with `unit="word"`.'
        )
    check_integer("`top`", top, 1)
    check_interval("`error_rate`", error_rate, 0, 1, "()")
    text = as_text(text)
    channel, lines, alphabet = Channel(model, error_rate), text.lines(), model.model.alphabet
    suspects: list[list[Suspect]] = [[] for _ in lines]
    total = 0
    for batch in _batches(lines):
        words = [channel.read(m[0]) if m else Typed(alphabet.boundary) for _, m in batch]
        found = dict(channel.posteriors(words))
        for position, posterior in found.items():
            (line, match), unknown = batch[position], words[position].token == alphabet.unknown
            # An error also lowers the scores of the adjacent words, which must not be blamed.
            rivals = [found[n].odds for n in (position - 1, position + 1) if n in found]
            if match and (unknown or posterior.odds >= max(rivals, default=0)):
                offers = _replacements(match[0], posterior, channel.tokens)[:top]
                wrong = posterior.odds / (1 + posterior.odds)
                suspects[line].append(Suspect(match[0], match.start(), unknown, wrong, offers))
        total += sum(word.spelling is not None for word in words)
    warn_if_unknown(sum(each.unknown for some in suspects for each in some), total, str(text))
    return [Correction(s, _applied(s, some), some) for s, some in zip(lines, suspects, strict=True)]


def rewrite(
    documents: Iterable[Document], lines: Iterable[Correction], field: str
) -> Iterator[str]:
    """Yield the corrected lines of a file, given the corrections of all its lines.

    Each record of a table becomes a line of JSON, in which only the text of `field` has changed.
    """
    rest = iter(lines)

    def corrected(match: re.Match[str]) -> str:
        line = next(rest)
        return match[1].removesuffix(line.text) + line.corrected + match[2]

    for document in documents:
        if document.rows is None:
            yield from (line.corrected for line in islice(rest, decode(document).count(b"\n")))
        for row in document.rows or ():
            text = pick(row.fields, field)
            end = "" if text.endswith("\n") else "\n"
            new = _LINE.sub(corrected, text + end).removesuffix(end)
            yield json_line(row, replaced={field: new})


def _batches(lines: list[str]) -> Iterator[list[tuple[int, re.Match[str] | None]]]:
    """Yield batches of whole lines as (line index, word) pairs, where `None` ends a line."""
    batch: list[tuple[int, re.Match[str] | None]] = []
    for n, line in enumerate(lines):
        batch += [(n, match) for match in _WORD.finditer(line) if match[0] not in ("<s>", "</s>")]
        batch.append((n, None))
        if len(batch) >= _BATCH_WORDS or n == len(lines) - 1:
            yield batch
            batch = []


def _replacements(word: str, posterior: Posterior, tokens: list[str]) -> list[tuple[str, float]]:
    """Give each replacement the typed word's capitals and punctuation, and merge equal ones."""
    before, core, after = split_core(word)
    offers = Counter[str]()
    for token, probability in posterior.meant.items():
        name = split_core(tokens[token])[1]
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
