"""Find the words of a vocabulary that are spelt nearly as a given one is."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

# Nothing longer is taken for a word.
_LONGEST = 40


class Spellings:
    """Words, to be searched by edit distance. Case is ignored."""

    def __init__(self, words: Sequence[str]) -> None:
        lowered = [word.lower() if len(word.lower()) <= _LONGEST else "" for word in words]
        lengths = np.array([len(word) for word in lowered])
        self._ids = np.argsort(lengths, kind="stable")
        self._lengths = lengths[self._ids]
        self._letters = _letters(lowered)[self._ids]
        self._sets = _sets(self._letters)

    def near(self, word: str, edits: int) -> dict[int, int]:
        """The distance of each word within `edits`, by its id: the nearest and first ones first.

        An edit adds at most one letter to a word's set of letters and removes at most one, which
        rules out nearly all of the vocabulary before any distance is worked out.
        """
        letters = _letters([word.lower()])
        size, own = letters.shape[1], _sets(letters)
        start, stop = np.searchsorted(self._lengths, [max(size - edits, 1), size + edits + 1])
        sets = self._sets[start:stop]
        changed = np.maximum(np.bitwise_count(sets & ~own), np.bitwise_count(own & ~sets))
        if not len(rows := start + np.flatnonzero(changed <= edits)):
            return {}
        table = _distances(letters[0], self._letters[rows, : size + edits])
        distances, ids = table[np.arange(len(rows)), self._lengths[rows]], self._ids[rows]
        order = np.lexsort([ids, distances])[: np.count_nonzero(distances <= edits)]
        return dict(zip(ids[order].tolist(), distances[order].tolist(), strict=True))


def _letters(words: list[str]) -> np.ndarray:
    """Code points, a word to a row, padded with zeros."""
    return np.array(words, str).view(np.uint32).reshape(len(words), -1)


def _sets(letters: np.ndarray) -> np.ndarray:
    bits = np.where(letters > 0, np.uint64(1) << (letters % 64), np.uint64(0))
    return np.bitwise_or.reduce(bits, axis=1)


def _distances(word: np.ndarray, others: np.ndarray) -> Int[np.ndarray, "others prefixes"]:
    """From `word` to each prefix of the others: the fewest letters to insert, delete or change,
    or pairs of neighbours to swap (Damerau 1964), with no letter edited twice.
    """
    steps = np.arange(others.shape[1] + 1)
    same = others == word[:, None, None]
    earlier = last = np.broadcast_to(steps, (len(others), len(steps)))
    for n in range(len(word)):
        row = last + 1
        row[:, 1:] = np.minimum(row[:, 1:], last[:, :-1] + ~same[n])
        if n:
            swapped = same[n, :, :-1] & same[n - 1, :, 1:]
            np.minimum(row[:, 2:], earlier[:, :-2] + 1, out=row[:, 2:], where=swapped)
        earlier, last = last, np.minimum.accumulate(row - steps, axis=1) + steps  # insertions
    return last
