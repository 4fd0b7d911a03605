"""The types of a text that comes in batches, and how often each is used."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlm import hosts
from jaxlm.text import coding, units
from jaxlm.text.assembly import Coded, Rules, assemble
from jaxlm.text.documents import Document
from jaxlm.text.lexicon import Lexicon
from jaxlm.text.normalization import Normalizer
from jaxlm.text.spool import Spool
from jaxlm.text.vocabulary import RESERVED, union


class Discovery:
    """`coding.discover` for batches whose codes go to a spool, `size` of which may be in memory.

    Merging types means hashing them all. So the tokens that the lexicon misses get new codes in
    every batch, and are merged only once they are as many as the types. That costs each of them
    two hashes at most, and each code in the spool one change.
    """

    def __init__(self, unit: str, normalizer: Normalizer, spool: Spool, size: int) -> None:
        self._unit, self._normalizer, self._spool, self._size = unit, normalizer, spool, size
        self._types = pa.array(RESERVED[:1], pa.large_string())
        self._counts = np.zeros(1, np.int64)
        self._lexicon: Lexicon | None = None
        # The names of the codes that follow those of the types, and where their use starts.
        self._fresh: list[pa.Array] = []
        self._codes, self._settled = 1, 0

    def encode(self, batch: Sequence[Document]) -> Coded:
        """The caller appends the stream to the spool."""
        if self._codes == 1:
            self._types, pieces = coding.discover(batch, self._unit, self._normalizer)
            self._codes = len(self._types)
            return assemble(batch, pieces, Rules(keep_blank=False))
        if self._codes >= 2 * len(self._types):
            self._settle()
        self._lexicon = self._lexicon or Lexicon(self._types)
        words = partial(units.words, lexicon=self._lexicon)
        split = units.characters if self._unit == "char" else words
        pieces = coding.cut(batch, self._unit, self._normalizer, split)
        coding.resolve([piece for some in pieces for piece in some], self._new_codes)
        return assemble(batch, pieces, Rules(keep_blank=False))

    def agree(self) -> tuple[pa.Array, np.ndarray, np.ndarray]:
        """The types of all processes by first use, their counts, and the type of each code here."""
        self._settle()
        if hosts.count() == 1:
            return self._types, self._counts, np.arange(len(self._types))
        lengths = pc.binary_length(self._types).to_numpy()
        data = np.frombuffer(self._types.buffers()[2], np.uint8, lengths.sum())
        gathered = zip(hosts.gather(data), hosts.gather(lengths), strict=True)
        types, places = union([units.strings(x, np.append(0, n.cumsum())) for x, n in gathered])
        total = np.zeros(len(types), np.int64)
        for own, counts in zip(places, hosts.gather(self._counts), strict=True):
            total[own] += counts
        return types, total, places[hosts.index()]

    def renumber(self, ids: np.ndarray) -> None:
        for codes in self._spool.edit(0, max(self._size, len(ids))):
            coding.renumber(codes, ids)

    def _new_codes(self, fresh: pa.Array) -> np.ndarray:
        self._fresh.append(fresh)
        self._codes += len(fresh)
        return np.arange(self._codes - len(fresh), self._codes, dtype=np.int32)

    def _settle(self) -> None:
        """Merge the fresh tokens into the types, and count the codes since the last time."""
        merged = None
        if self._fresh:
            self._types, places = union([self._types, *self._fresh])
            merged = np.concatenate(places)
        self._counts = np.pad(self._counts, (0, len(self._types) - len(self._counts)))
        for codes in self._spool.edit(self._settled, max(self._size, self._codes)):
            if merged is not None:
                coding.renumber(codes, merged)
            self._counts += coding.histogram(codes, len(self._types))
        self._fresh, self._lexicon = [], None
        self._codes, self._settled = len(self._types), len(self._spool)
