"""NLTK's maximum-likelihood trigram, with one <s> as jaxlm has it."""

import math

import numpy as np
from nltk.lm import MLE
from nltk.util import everygrams

ORDER = 3


def train(lines: list[str]) -> MLE:
    sentences = [_padded(line) for line in lines]
    model = MLE(ORDER)
    words = (word for sentence in sentences for word in sentence)
    model.fit((everygrams(sentence, max_len=ORDER) for sentence in sentences), words)
    return model


def score(model: MLE, lines: list[str]) -> np.ndarray:
    """The natural log-probability of each line."""

    def total(words: list[str]) -> float:
        contexts = (words[max(n - ORDER + 1, 0) : n] for n in range(1, len(words)))
        return sum(map(model.logscore, words[1:], contexts))

    return np.array([total(_padded(line)) for line in lines]) * math.log(2)


def _padded(line: str) -> list[str]:
    return ["<s>", *line.split(" "), "</s>"]
