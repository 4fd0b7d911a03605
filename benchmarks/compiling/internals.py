"""All that compiling knows of jaxlm's private names.

Blank results say nothing about the data, so this module supplies the few numbers that the host
code reads back from a program. It also says which of jaxlm's memory plans governs which calls.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import cycle
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

from benchmarks.compiling import blanks
from benchmarks.compiling.rehearsal import Plan, Rehearsal, name_of
from jaxlm import Alphabet, Model, neural
from jaxlm.applications.compression import coder
from jaxlm.applications.compression.coder import Predictor
from jaxlm.applications.compression.predictors import exact_predictor, is_exact
from jaxlm.neural.steps import planned_bytes, take_steps
from jaxlm.ngram import index
from jaxlm.ngram.counting import chunked, count, counts, kernel, runs
from jaxlm.ngram.packed import PackedIndex, PackedModel
from jaxlm.ngram.packed_columns import WORD, Fields, Offsets, Quantized, padded_rows
from jaxlm.runtime import devices
from jaxlm.suffixes import sorting


@contextmanager
def corpus(rehearsal: Rehearsal, tokens: int, sizes: Sequence[int]) -> Iterator[None]:
    """Count as if a stream of `tokens` had `sizes` distinct n-grams at the orders from 1 up.

    A chunk has its share of the n-grams, and no n-gram is in two chunks. Some context at every
    order is followed by the whole vocabulary, which is the worst case for sampling.
    """
    orders, fraction, merged = cycle(sizes[1:]), 1.0, 0
    counter, merge = chunked.ChunkCounter, runs.merge_on_device
    count_corpus, count_chunk = counter.count, counter._count_chunk

    def counting_a_chunk(self: Any, ids: jax.Array, *arguments: Any) -> Any:
        nonlocal fraction
        fraction = 1 / (width := self.mesh.size if self.mesh else 1)
        fraction /= -(-tokens // (self.chunk_size * width))
        plan = Plan("token_bytes", self.chunk_size * self.token_bytes, _held_besides(ids))
        with rehearsal.planning(plan):
            yield from count_chunk(self, ids, *arguments)

    def counting_the_corpus(self: Any, *arguments: Any) -> Any:
        with rehearsal.planning(Plan("token_bytes", self.chunk_size * self.token_bytes)):
            return count_corpus(self, *arguments)

    def merging(parts: Any, *arguments: Any) -> Any:
        nonlocal merged
        merged = sum(run.size for run in parts)
        planned = runs.MERGE_BYTES * sum(index.work_size(run.size) for run in parts)
        with rehearsal.planning(Plan("MERGE_BYTES", planned, _held_besides(parts))):
            return merge(parts, *arguments)

    def bounded(results: Any) -> Any:
        def is_linked(node: Any) -> bool:
            return isinstance(node, counts.LinkedOrder)

        def bound(node: Any) -> Any:
            bounds = np.array([1, sizes[0]], np.int32)
            return replace(node, bounds=bounds) if is_linked(node) else node

        return jax.tree.map(bound, results, is_leaf=is_linked)

    answers = {
        kernel.extend: lambda blank: _with_size(blank, int(next(orders) * fraction)),
        runs._merge: lambda blank: _with_size(blank, merged),
        count._link_orders: bounded,
        counts._link_run: bounded,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.object(counter, "count", counting_the_corpus))
        stack.enter_context(patch.object(counter, "_count_chunk", counting_a_chunk))
        stack.enter_context(patch.object(runs, "merge_on_device", merging))
        stack.enter_context(
            patch.dict(rehearsal.answers, {name_of(key): value for key, value in answers.items()})
        )
        yield


def plan_at_once(tokens: int, sizes: Sequence[int]) -> Plan:
    return Plan("count.planned_bytes", count.planned_bytes(tokens, sizes[0], len(sizes)))


def plan_of_model(sizes: Sequence[int]) -> Plan:
    return Plan("MODEL_BYTES", counts.MODEL_BYTES * sum(sizes))


@contextmanager
def training(
    rehearsal: Rehearsal, model: neural.FeedForward, tokens: int, recipe: neural.Recipe
) -> Iterator[None]:
    """Compare training with its plan, which leaves out the model that the caller holds."""
    planned = planned_bytes(model, tokens, recipe)
    steps = {name_of(take_steps): lambda results: results[-1].shape[0]}
    plan = Plan("steps.planned_bytes", planned, _held_besides(()))
    with patch.dict(rehearsal.steps, steps), rehearsal.planning(plan):
        yield


@contextmanager
def sorting_suffixes(rehearsal: Rehearsal, tokens: int, vocabulary: int) -> Iterator[None]:
    """Sort as if the ties fell to a fifth, and then to none, which takes arrays of two sizes."""
    ties = iter([tokens // 5, 0])
    answers = {name_of(sorting._round): lambda blank: _with_size(blank, next(ties))}
    plan = Plan("sorting.planned_bytes", sorting.planned_bytes(tokens, vocabulary))
    with patch.dict(rehearsal.answers, answers), rehearsal.planning(plan):
        yield


def packed(sizes: Sequence[int], bits: int = 8) -> PackedModel:
    """A blank packed model. Packing reads a model's values on the host, so it cannot be rehearsed.

    A fifth of the contexts are marked, and some context is followed by the whole vocabulary.
    """

    def blank(size: int, dtype: Any) -> Any:
        return jax.device_put(blanks.on_host((size,), dtype), may_alias=True)

    def fields(rows: int, bits: int) -> Fields:
        return Fields(blank(padded_rows(rows) // WORD * bits + 1, np.uint32), bits)

    def weights(sizes: Sequence[int]) -> Any:
        rounded = (Quantized(fields(n, bits), blank(1 << bits, np.float32)) for n in sizes[1:])
        return blank(sizes[0], np.float32), *rounded

    def order(contexts: int, rows: int) -> Any:
        marks = blank(padded_rows(contexts + 1) // WORD * 2, np.uint32)
        starts = Offsets(marks, blank(contexts // 5, np.int32), 1, contexts + 1)
        token_bits = sizes[0].bit_length()
        return PackedIndex(fields(rows, token_bits), starts, token_bits // 2 + 1, sizes[0])

    indexes = tuple(map(order, sizes, sizes[1:]))
    return PackedModel(indexes, weights(sizes), weights(sizes[:-1]), Alphabet(sizes[0]), bits)


def predictor(model: Model) -> Predictor:
    """Lay out a model of bytes as `compress` does. This reads the model's real tables."""
    whole = Predictor((model,), np.zeros(1, np.float32))
    return jax.device_put(exact_predictor(model) if is_exact(model) else whole)


def encode(predictor: Predictor, pieces: Sequence[bytes]) -> None:
    coder.encode(predictor, coder.batch_size(predictor, len(pieces)), pieces)


def _held_besides(tree: Any) -> int:
    """The bytes that the current device holds, less those of the arrays in `tree`."""
    here = devices.current()
    own = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and x.devices() == {here})
    return blanks.held()[here] - sum(x.nbytes for x in own)


def _with_size(results: Any, size: int) -> Any:
    """Replace the one scalar among a program's results, which is its number of real rows."""
    return jax.tree.map(lambda x: x if x.ndim else np.int32(size), results)
