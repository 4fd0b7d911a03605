"""Between the counts on a device and the tallies that add up on the host."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxlm import devices, memory
from jaxlm.errors import InputError
from jaxlm.model import is_traced
from jaxlm.ngram.counts import CARRY_BITS, Counts, Level, linked
from jaxlm.ngram.grouping import Rows
from jaxlm.ngram.index import MISSING, Index
from jaxlm.ngram.tables import Table, index_of, suffix_rows
from jaxlm.ngram.tallies import REMEDY, Run, Tally, keys_of, total
from jaxlm.text.streams import Alphabet
from jaxlm.transfers import to_device, to_host

# The peak for each n-gram, from linking the counts to saving their model.
MODEL_BYTES = 48


def merge(counts: Any, *others: Any) -> Counts:
    """The counts of all their corpora together. They must share an alphabet and an order."""
    for each in counts, *others:
        if not isinstance(each, Counts) or is_traced(each) or np.ndim(each._levels[0].counts) != 1:
            raise InputError("merge takes what count returns, one argument each, and not in jit.")
        if (each.alphabet, each.order) != (counts.alphabet, counts.order):
            raise InputError(
                f"Counts of order {counts.order} over {counts.alphabet} cannot merge with those of "
                f"order {each.order} over {each.alphabet}; count with one tokenizer and one order."
            )
    return counts_of(total(map(tally_of, (counts, *others))), counts.alphabet)


def tally_of(counts: Counts) -> Tally:
    runs = []
    for level, index in zip(counts._levels[1:], counts._indexes, strict=True):
        size = int(index.size)
        keys = keys_of(to_host(level.contexts)[:size], to_host(index.tokens)[:size])
        runs.append(Run(keys, _whole(level)[:size]))
    return Tally(_whole(counts._levels[0]).astype(np.int64), runs)


def counts_of(tally: Tally, alphabet: Alphabet) -> Counts:
    """Index and link a tally, which is used up. Counts too large for an accelerator to smooth are
    left with the host's CPU.
    """
    rows, wide = sum(tally.sizes), tally.unigrams.sum() >= 2**31
    held = sum(run.keys.nbytes + run.counts.nbytes for run in tally.runs)
    size, work = rows * (MODEL_BYTES + 16 * bool(wide)), f"a model of {rows:,} n-grams"
    home = devices.current()
    if home.platform != "cpu" and size > devices.free_memory():
        with contextlib.suppress(RuntimeError):  # JAX was told to leave the CPU alone
            home = jax.local_devices(backend="cpu")[0]
    with jax.default_device(home):
        room = devices.free_memory() + held * (home.platform == "cpu")
        memory.require(size, work, REMEDY, room)
        large = [tally.unigrams, *(run.counts for run in tally.runs)] if wide else []
        tables = [*_tables(tally, alphabet)]
        counts = linked(to_device(_remainders(tally.unigrams), alphabet.size, 0), tables, alphabet)
        if wide:
            levels = (
                level._replace(carries=to_device(_carries(whole), len(level.counts), 0))
                for level, whole in zip(counts._levels, large, strict=True)
            )
            counts = replace(counts, _levels=tuple(levels))
    memory.release()
    return counts if home == devices.current() else jax.device_put(counts, home)


def _tables(tally: Tally, alphabet: Alphabet) -> Iterator[tuple[Rows, Index]]:
    indexes: list[Index] = []
    suffixes = np.zeros(0, np.int32)
    while tally.runs:
        run = tally.runs.pop(0)
        contexts, tokens, counts = run.contexts.copy(), run.tokens, _remainders(run.counts)
        del run
        memory.release()
        suffixes = suffix_rows(indexes[-1] if indexes else None, suffixes, contexts, tokens)
        no_weights = np.broadcast_to(np.float32(0), len(tokens))
        indexes.append(index_of(Table(contexts, tokens, no_weights, no_weights), indexes, alphabet))
        size = len(indexes[-1].tokens)
        columns = (contexts, MISSING), (counts, 0), (suffixes, MISSING)
        placed = [to_device(column, size, padding) for column, padding in columns]
        yield Rows(placed[0], indexes[-1].tokens, *placed[1:]), indexes[-1]


def _carries(counts: np.ndarray) -> np.ndarray:
    return np.maximum((counts >> CARRY_BITS) - 1, 0).astype(np.int32)


def _remainders(counts: np.ndarray) -> np.ndarray:
    if counts.dtype == np.int32:
        return counts
    return (counts - (_carries(counts).astype(np.int64) << CARRY_BITS)).astype(np.int32)


def _whole(level: Level) -> np.ndarray:
    if level.carries is None:
        return to_host(level.counts)
    return to_host(level.counts) + (to_host(level.carries).astype(np.int64) << CARRY_BITS)
