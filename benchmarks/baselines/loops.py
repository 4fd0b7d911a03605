"""What the slow loops have in common."""

import numpy as np

from benchmarks.corpus import Corpus


def shares(corpus: Corpus) -> tuple[int, int, int]:
    """How many tokens to give an eager loop, another Python loop, and a compiled loop.

    The last is a number of whole sentences.
    """
    ends = np.cumsum(corpus.lengths)
    tenth = int(ends[ends.searchsorted(len(corpus) // 10)])
    return 2 + len(corpus) // 20_000, 2 + len(corpus) // 100, tenth
