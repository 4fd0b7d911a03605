"""Collect a section's rows, block after block. Touching fresh memory is slow, so each row is
written once, where it will stay.
"""

import numpy as np

from jaxlm import memory
from jaxlm.storage.arpa.entries import Entries
from jaxlm.storage.arpa.sections import Section

# The room that a declared size gets on trust, and by how much it grows.
_TRUSTED_ROWS = 1 << 23
_GROWTH = 4
# What an n-gram takes on its way into a model, besides its ids.
_PEAK_BYTES = 60


class Columns:
    def __init__(self, name: str, section: Section) -> None:
        self._name, self._section, self.rows = name, section, 0
        self._ids, self._weights = np.empty((section.order, 0), np.int32), np.empty((2, 0), "f4")
        # From each of these rows on, lines are so much higher than rows.
        self._steps: list[np.ndarray] = []

    @property
    def ids(self) -> np.ndarray:
        return self._ids[:, : self.rows]

    @property
    def weights(self) -> np.ndarray:
        """The log-probabilities, and the log back-off weights."""
        return self._weights[:, : self.rows]

    def lines(self, rows: np.ndarray) -> np.ndarray:
        firsts, offsets = np.concatenate(self._steps, axis=1)
        return rows + offsets[np.searchsorted(firsts, rows, "right") - 1]

    def add(self, entries: Entries, ids: np.ndarray) -> None:
        start, stop = self.rows, self.rows + len(entries.lines)
        if stop > self._ids.shape[1]:
            self._grow(stop)
        self._ids[:, start:stop] = ids
        self._weights[0, start:stop], self._weights[1, start:stop] = entries[1:]
        offsets = entries.lines - np.arange(start, stop)
        changes = np.flatnonzero(np.diff(offsets, prepend=0))
        self._steps.append(np.stack([changes + start, offsets[changes]]))
        self.rows = stop

    def _grow(self, least: int) -> None:
        size = max(_GROWTH * least, _TRUSTED_ROWS)
        size = min(size, self._section.declared) if least <= self._section.declared else 2 * least
        needed = min(size, _GROWTH * least) * (_PEAK_BYTES + 4 * self._section.order)
        memory.require(needed, f"reading {self._name}", "Free some memory, or prune the model.")
        old = self.ids, self.weights
        self._ids, self._weights = (np.empty((len(x), size), x.dtype) for x in old)
        self.ids[:], self.weights[:] = old
