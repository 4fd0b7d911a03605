"""Choose a few levels for a column of log-weights, and round each weight to the nearest level.

The levels nearly minimize the squared error. Each is the mean of its weights, so the errors cancel
in a sum of log-probabilities. KenLM's bins of equal population are coarser for the rare weights.
"""

import numpy as np
from jaxtyping import Float, UInt16

from jaxlm.runtime import threads
from jaxlm.runtime.transfers import padded

# Further steps of Lloyd's algorithm gain under 1% of the error.
_LLOYD_STEPS = 10


def quantize(
    weights: Float[np.ndarray, " rows"], size: int
) -> tuple[UInt16[np.ndarray, " rows"], Float[np.ndarray, " size"]]:
    """Return the code of each weight, and `size` levels in rising order.

    Minus infinity, which is impossible, and 0, which costs nothing, keep their exact values.
    """
    values, counts = np.unique(weights, return_counts=True)
    exact = (values == 0) | (values == -np.inf)
    free = _levels(values[~exact].astype(np.float64), counts[~exact], size - int(exact.sum()))
    levels = np.union1d(free.astype(np.float32), values[exact]).astype(np.float64)
    bounds, codes = (levels[1:] + levels[:-1]) / 2, np.empty(len(weights), np.uint16)

    def encode(part: slice) -> None:
        codes[part] = bounds.searchsorted(weights[part])

    threads.each(encode, threads.slices(len(weights)))
    return codes, padded(levels.astype(np.float32), size, levels[-1] if len(levels) else 0)


def _levels(values: np.ndarray, counts: np.ndarray, size: int) -> np.ndarray:
    """Cut sorted distinct values into at most `size` cells, and return the mean of each cell."""
    if len(values) <= size:
        return values
    totals = counts * values
    squares = totals * values

    def means(starts: np.ndarray) -> np.ndarray:
        return np.add.reduceat(totals, starts) / np.add.reduceat(counts, starts)

    # Split the cells that have the largest errors at their means, which also isolates outliers.
    starts = np.zeros(1, np.intp)
    while len(starts) < size:
        middles, stops = means(starts), np.append(starts[1:], len(values))
        errors = np.add.reduceat(squares, starts) - middles * np.add.reduceat(totals, starts)
        wide = np.flatnonzero(stops - starts > 1)
        worst = wide[np.argsort(-errors[wide])][: min(len(starts) // 4 + 1, size - len(starts))]
        cuts = values.searchsorted(middles[worst]).clip(starts[worst] + 1, stops[worst] - 1)
        starts = np.union1d(starts, cuts)
    for _ in range(_LLOYD_STEPS):
        middles = means(starts)
        starts = np.union1d([0], values.searchsorted((middles[1:] + middles[:-1]) / 2))
    return means(starts)
