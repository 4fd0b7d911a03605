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
from jaxlm import Model, neural
from jaxlm.applications.compression import coder
from jaxlm.applications.compression.coder import Predictor
from jaxlm.applications.compression.predictors import exact_predictor, is_exact
from jaxlm.neural import training as epochs
from jaxlm.neural.steps import planned_bytes
from jaxlm.ngram import index
from jaxlm.ngram.counting import chunked, count, counts, kernel
from jaxlm.ngram.counting import merge as merging
from jaxlm.ngram.counting import runs as device_runs
from jaxlm.runtime import devices


@contextmanager
def corpus(rehearsal: Rehearsal, tokens: int, sizes: Sequence[int]) -> Iterator[None]:
    """Count as if a stream of `tokens` had `sizes` distinct n-grams at the orders from 1 up.

    A chunk has its share of the n-grams, and no n-gram is in two chunks. Some context at every
    order is followed by the whole vocabulary, which is the worst case for sampling.
    """
    orders, fraction, merged = cycle(sizes[1:]), 1.0, 0
    count_chunk, merge = chunked.Chunks._count, device_runs.merge_on_device

    def counting_a_chunk(self: Any, ids: jax.Array, *arguments: Any) -> Any:
        nonlocal fraction
        fraction = 1 / (width := self.mesh.size if self.mesh else 1)
        fraction /= -(-tokens // (self.size * width))
        plan = Plan("_token_bytes", self.size * self._token_bytes, _held_besides(ids))
        with rehearsal.planning(plan):
            return count_chunk(self, ids, *arguments)

    def tallying(self: Any, *arguments: Any) -> Any:
        with rehearsal.planning(Plan("_token_bytes", self.size * self._token_bytes)):
            return tally(self, *arguments)

    def merging_runs(runs: Any, *arguments: Any) -> Any:
        nonlocal merged
        merged = sum(run.size for run in runs)
        planned = device_runs.MERGE_BYTES * sum(index.work_size(run.size) for run in runs)
        with rehearsal.planning(Plan("MERGE_BYTES", planned, _held_besides(runs))):
            return merge(runs, *arguments)

    def bounded(results: Any) -> Any:
        def is_linked(node: Any) -> bool:
            return isinstance(node, counts.Linked)

        def bound(node: Any) -> Any:
            bounds = np.array([1, sizes[0]], np.int32)
            return replace(node, bounds=bounds) if is_linked(node) else node

        return jax.tree.map(bound, results, is_leaf=is_linked)

    tally = chunked.Chunks.tally
    answers = {
        kernel.extend: lambda blank: _with_size(blank, int(next(orders) * fraction)),
        device_runs._merge: lambda blank: _with_size(blank, merged),
        count._linked: bounded,
        merging._link: bounded,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.object(chunked.Chunks, "tally", tallying))
        stack.enter_context(patch.object(chunked.Chunks, "_count", counting_a_chunk))
        stack.enter_context(patch.object(merging, "merge_on_device", merging_runs))
        stack.enter_context(
            patch.dict(rehearsal.answers, {name_of(key): value for key, value in answers.items()})
        )
        yield


def plan_at_once(tokens: int, sizes: Sequence[int]) -> Plan:
    return Plan("counting.planned_bytes", count.planned_bytes(tokens, sizes[0], len(sizes)))


def plan_of_model(sizes: Sequence[int]) -> Plan:
    return Plan("MODEL_BYTES", merging.MODEL_BYTES * sum(sizes))


@contextmanager
def training(
    rehearsal: Rehearsal, model: neural.FeedForward, tokens: int, recipe: neural.Recipe
) -> Iterator[None]:
    """Compare training with its plan, which leaves out the model that the caller holds."""
    planned = planned_bytes(model, tokens, recipe)
    steps = {name_of(epochs.advance): lambda results: results[-1].shape[0]}
    plan = Plan("updates.planned_bytes", planned, _held_besides(()))
    with patch.dict(rehearsal.steps, steps), rehearsal.planning(plan):
        yield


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
