"""The example's CTC decoder, simulated utterances for it, and the word error rate."""

import runpy
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import jaxlm

UTTERANCES, WIDTH = 128, 32
# The order of the model of characters.
ORDER = 8

example = SimpleNamespace(
    **runpy.run_path(
        str(Path(__file__).parents[1] / "examples/ctc_beam_search.py"), run_name="ctc_beam_search"
    )
)


class Utterances(NamedTuple):
    """Sentences, and the log-probabilities of the labels in each of their frames."""

    texts: list[str]
    frames: list[np.ndarray]

    def word_error_rate(self, transcripts: Sequence[str]) -> float:
        pairs = zip(self.texts, transcripts, strict=True)
        errors = sum(_edit_distance(text.split(), found.split()) for text, found in pairs)
        return errors / sum(len(text.split()) for text in self.texts)


def speak(texts: list[str], tokenizer: jaxlm.Tokenizer, clarity: float, seed: int) -> Utterances:
    random, spelled = np.random.default_rng(seed), map(tokenizer.encode_prompt, texts)
    frames = [example.hear(ids, tokenizer.alphabet, clarity, random) for ids in spelled]
    return Utterances(texts, frames)


def tune(error: Callable[..., float], grids: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """From the middle of the grids, move one weight at a time for as long as `error` falls."""

    def weights(point: tuple[int, ...]) -> dict[str, float]:
        return {name: grids[name][n] for name, n in zip(grids, point, strict=True)}

    error_at = cache(lambda point: error(**weights(point)))
    here = tuple(len(grid) // 2 for grid in grids.values())
    while True:
        nearby = [
            (*here[:axis], n, *here[axis + 1 :])
            for axis, grid in enumerate(grids.values())
            for n in (here[axis] - 1, here[axis] + 1)
            if 0 <= n < len(grid)
        ]
        if (best := min([here, *nearby], key=error_at)) == here:
            return weights(here)
        here = best


def _edit_distance(one: list[str], other: list[str]) -> int:
    row = list(range(len(other) + 1))
    for i, word in enumerate(one, 1):
        above, row = row, [i]
        for j, rival in enumerate(other):
            row.append(min(above[j + 1] + 1, row[j] + 1, above[j] + (word != rival)))
    return row[-1]
