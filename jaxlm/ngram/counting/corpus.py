"""Add up texts and count files that were counted apart, each with a vocabulary of its own.

Input: streams with their tokenizers, and count files. Output: one tokenizer, and either `Counts` or
a count file. The result is that of counting all the text at once, in the order given.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from jax.sharding import Mesh

from jaxlm.errors import InputError
from jaxlm.io.outputs import PathLike
from jaxlm.ngram.counting import count_file
from jaxlm.ngram.counting.accumulator import ACCUMULATOR_BYTES, CountAccumulator
from jaxlm.ngram.counting.chunked import ChunkCounter, Progress
from jaxlm.ngram.counting.counts import MODEL_BYTES, Counts, link_runs
from jaxlm.ngram.counting.runs import Run
from jaxlm.runtime import cluster, meshes
from jaxlm.text import serialization, vocabulary
from jaxlm.text.tokenizer import Tokenizer, id_tokenizer

# The units whose vocabularies are learnt from the text, and so may differ between its parts.
_LEARNT = "word", "char"


class CorpusCounts:
    """An accumulator of counts up to `order`, together with their tokenizer.

    Every process of a job adds the same parts in the same order. Only the first process gets the
    sum, so only that process calls the other methods.
    """

    # This is set by the first part. Later parts append their new words, so earlier ids stay valid.
    tokenizer: Tokenizer

    def __init__(self, order: int | None) -> None:
        self._order, self._total = order, CountAccumulator(np.zeros(0, np.int64))
        self._first_name: str | None = None

    @property
    def sizes(self) -> list[int]:
        """The number of distinct n-grams of each order."""
        return [len(self._total.unigrams), *(run.size for run in self._total.total())]

    @property
    def tokens(self) -> int:
        return int(self._total.unigrams.sum())

    def add_file(self, path: PathLike) -> None:
        if cluster.is_first():
            self._add(os.fspath(path), *count_file.read(path, self._order))

    def add_stream(
        self,
        name: str,
        tokenizer: Tokenizer,
        stream: np.ndarray,
        *,
        memory: int | None,
        mesh: Mesh | None,
        report: Callable[[Progress], object] | None,
        will_smooth: bool,
    ) -> None:
        """Count a text, of which each process gives its own shard.

        The text is refused before it is counted if its n-grams would not fit in memory, as counts
        or, with `will_smooth`, as a model.
        """
        assert self._order is not None
        alphabet, mesh = tokenizer.alphabet, meshes.flat(mesh)
        counter = ChunkCounter(stream, alphabet, self._order, memory, mesh, own_shard=True)
        counter.check_size(MODEL_BYTES if will_smooth else ACCUMULATOR_BYTES)
        part = counter.count(report)
        if cluster.is_first():
            self._add(name, tokenizer, part.unigrams, part.pop_runs())

    def rank_vocabulary(self, min_count: int, max_vocab: int | None) -> None:
        """Choose and number the words or characters as `tokenize` would for the whole text."""
        old, unigrams = self.tokenizer, self._total.unigrams
        tokens, ids = vocabulary.most_frequent(old.token_strings, unigrams, min_count, max_vocab)
        self._total.relabel(ids, len(tokens))
        self.tokenizer = Tokenizer.from_strings(old.unit, tokens, old.normalizer)

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Renumber the counts for a given tokenizer. Tokens that it lacks become unknown."""
        old = self.tokenizer
        _check_compatible("The counts", old, "the tokenizer that was asked for", tokenizer)
        if old.unit in _LEARNT:
            ids = vocabulary.look_up(old.token_strings, tokenizer.token_strings)
        elif old.alphabet.size <= tokenizer.alphabet.size:
            ids = np.arange(old.alphabet.size, dtype=np.int32)
        else:
            raise InputError(f"The counts have {old.alphabet.size} ids; give that `vocab_size`.")
        self._total.relabel(ids, tokenizer.alphabet.size)
        self.tokenizer = tokenizer

    def drain_to_file(self, path: PathLike) -> None:
        """Move the n-grams into a count file. Only the tokenizer and the unigrams remain here."""
        count_file.write(path, self.tokenizer, self._total.unigrams, self._total.pop_runs())

    def drain_to_counts(self) -> Counts:
        """Move the n-grams into `Counts`. Only the tokenizer and the unigrams remain here."""
        return link_runs(self._total.unigrams, self._total.pop_runs(), self.tokenizer.alphabet)

    def _add(self, name: str, own: Tokenizer, unigrams: np.ndarray, runs: Iterable[Run]) -> None:
        if self._first_name is None:
            self._first_name, self.tokenizer = name, own
        _check_compatible(self._first_name, self.tokenizer, name, own)
        part = CountAccumulator(unigrams, runs)
        if own.unit in _LEARNT and own is not self.tokenizer:
            types, (_, ids) = vocabulary.union([self.tokenizer.token_strings, own.token_strings])
            self.tokenizer = Tokenizer.from_strings(own.unit, types, own.normalizer)
            part.relabel(ids, len(types))
        elif own.alphabet.size > self.tokenizer.alphabet.size:
            self.tokenizer = own
        self._total.add_unigrams(part.unigrams)
        self._total.add_runs(part.pop_runs())


def _check_compatible(name: str, one: Tokenizer, other_name: str, other: Tokenizer) -> None:
    """Refuse tokenizers that differ in more than their words, characters or number of ids."""
    settings = serialization.summarize_tokenizer(one), serialization.summarize_tokenizer(other)
    if one.unit == other.unit == "id":
        size = max(one.alphabet.size, other.alphabet.size)
        one, other = (id_tokenizer(replace(each.alphabet, size=size)) for each in (one, other))
    if settings[0] != settings[1] or not (one.unit in _LEARNT or serialization.is_same(one, other)):
        shown = [", ".join(f"{key} {value}" for key, value in each.items()) for each in settings]
        raise InputError(
            f"{name} ({shown[0]}) and {other_name} ({shown[1]}) have different tokenizers. Count "
            "each text with the same `unit`, `tokenizer`, `lowercase`, `normalize` and special ids."
        )
