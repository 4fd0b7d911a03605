"""How much clean text `jaxlm.correct` damages, and how many seeded typos it fixes."""

import random
import re
import string
from pathlib import Path

import jaxlm

# Shorter words are given no typo.
_SHORTEST = 3


def sentences(path: Path) -> list[str]:
    """The texts of a file that has a label, a tab and a text on each line."""
    lines = path.read_text(encoding="utf-8").rstrip("\n").split("\n")
    return [line.partition("\t")[2] for line in lines]


def as_typed(lines: list[str]) -> list[str]:
    """Rejoin the punctuation and the contractions that a treebank splits off."""
    return [re.sub(r" (?=[.,;:!?]|n't\b|'(?:s|re|ve|ll|d|m)\b)", "", line) for line in lines]


def changed(model: jaxlm.TextModel, lines: list[str]) -> float:
    """The share of the words of clean lines that correction changes."""
    changes = [
        typed != corrected
        for line in jaxlm.correct(model, lines)
        for typed, corrected in zip(line.text.split(), line.corrected.split(), strict=True)
    ]
    return sum(changes) / len(changes)


def fixed(model: jaxlm.TextModel, lines: list[str], seed: int = 0) -> float:
    """The share of typos that correction undoes exactly.

    Each line gets one edit in one word, which the model need not know. An edit that makes a word
    of the model's vocabulary is left out.
    """
    rng, tokenizer = random.Random(seed), model.tokenizer
    known = {word.lower() for word in tokenizer.tokens(range(tokenizer.alphabet.size))}
    typed, answers = [], []
    for words in map(str.split, lines):
        places = [n for n, word in enumerate(words) if word.isalpha() and len(word) >= _SHORTEST]
        if places:
            word = words[place := rng.choice(places)]
            words[place] = _edit(word, rng)
            if words[place] != word and words[place].lower() not in known:
                typed.append(" ".join(words))
                answers.append((place, word))
    pairs = zip(jaxlm.correct(model, typed), answers, strict=True)
    return sum(line.corrected.split()[place] == word for line, (place, word) in pairs) / len(typed)


def _edit(word: str, rng: random.Random) -> str:
    """Delete, insert or change a letter, or swap two."""
    place, letter = rng.randrange(len(word)), rng.choice(string.ascii_lowercase)
    first, second, rest = word[place], word[place + 1 : place + 2], word[place + 2 :]
    edits = second, letter + first + second, letter + second, second + first
    return word[:place] + rng.choice(edits) + rest
