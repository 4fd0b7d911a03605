"""Small back-off models as dictionaries and dense vectors, with loops instead of tables."""

import numpy as np

from jaxlm.ngram.tables import tables_of


def stored(model):
    """Each n-gram's probability and back-off weight."""
    grams, found = [()], {}
    for table in tables_of(model):
        grams = [(*grams[c], t) for c, t in zip(table.contexts, table.tokens.tolist(), strict=True)]
        found |= zip(grams, np.exp(np.float64(table[2:])).T, strict=True)
    return found


def after(grams, h):
    """The probability of each id after the context `h`, by the back-off rule."""
    if not h:
        return np.array([grams[w,][0] for w in range(sum(len(gram) == 1 for gram in grams))])
    lower = grams.get(h, (1, 1))[1] * after(grams, h[1:])
    return np.array([grams.get((*h, w), [p])[0] for w, p in enumerate(lower)])
