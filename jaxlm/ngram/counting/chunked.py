"""Count a stream in chunks, and estimate how many distinct n-grams it has."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, UInt32

from jaxlm.errors import MAX_ROWS, MIN_MEMORY, InputError, check_rows
from jaxlm.ngram.counting import exchange
from jaxlm.ngram.counting.exchange import Turn
from jaxlm.ngram.counting.kernel import Rows, extend, group_starts, spare_rows
from jaxlm.ngram.counting.merge import Tally, Total, merged, total
from jaxlm.ngram.counting.runs import (
    REMEDY,
    DeviceRun,
    Run,
    columns_on_host,
    keys_of,
    on_host,
    trimmed,
)
from jaxlm.ngram.index import capacity, work_size
from jaxlm.runtime import cluster, devices, memory, threads, tuning
from jaxlm.runtime.transfers import to_host
from jaxlm.streams import PAD, Alphabet, drop_pages
from jaxlm.text.encode import histogram

# Estimate how many distinct n-grams a corpus has, in one pass and a few kilobytes.
#
# Each n-gram hashes to a register and to a number, and a register keeps its least number. The more
# distinct n-grams, the smaller those are (Lumbroso 2010). The standard error is under 1%.

_REGISTER_BITS = 14
_EMPTY = np.uint32(2**32 - 1)


def blank(order: int) -> UInt32[np.ndarray, "orders registers"]:
    return np.full((order - 1, 1 << _REGISTER_BITS), _EMPTY)


@jax.jit
def sketch(
    least: UInt32[Array | np.ndarray, "orders registers"],
    ids: Int[Array | np.ndarray, " ids"],
    boundary: int | Array,
) -> UInt32[Array, "orders registers"]:
    """Add the n-grams that start in a chunk, at each order from 2."""
    size = len(ids) - len(least)
    first = jnp.where(ids[:size] == PAD, boundary, ids[:size]).astype(jnp.uint32)
    register, number, growing = _mix(first), _mix(~first), jnp.ones(size, bool)
    orders = []
    for n, row in enumerate(least, 1):
        token = ids[n : n + size]
        growing &= token != PAD
        register = _mix(register + token.astype(jnp.uint32))
        number = _mix(number ^ register)
        orders.append(
            row.at[register >> 32 - _REGISTER_BITS].min(jnp.where(growing, number, _EMPTY))
        )
        growing &= token != boundary
    return jnp.stack(orders)


def distinct(least: UInt32[np.ndarray, "orders registers"]) -> list[int]:
    """The likeliest number at each order, if a register's numbers are a Poisson process."""
    rate = np.count_nonzero(least != _EMPTY, axis=1) / ((least + 0.5) / 2**32).sum(axis=1)
    return np.round(rate * least.shape[1]).astype(np.int64).tolist()


def _mix(x: Array) -> Array:
    """The last step of MurmurHash3, in which every bit stirs all the others."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16


# Count a stream a chunk at a time, on one device or many, and add the chunks up.

# Peak bytes for each token of a chunk: to count it, then for each order's rows.
_COUNTING_BYTES, _ROW_BYTES = 64, 12


class Progress(NamedTuple):
    """Where `count` is. `loads` are the tokens that each device has counted so far, and
    `exchanged_bytes` is all that has passed between devices to give them those.
    """

    loads: tuple[int, ...]
    tokens: int
    exchanged_bytes: int


@dataclass(frozen=True, eq=False)
class Chunks:
    """A checked stream, and how to cut it. An n-gram belongs to the chunk in which it starts, so
    a chunk reads on past its end, and may be cut anywhere.

    If the mesh spans processes, each takes some chunks of the one stream that they all have, or
    else all the chunks of its `own_share` of the corpus.
    """

    stream: Int[np.ndarray, " _tokens"]
    alphabet: Alphabet
    order: int
    budget: int | None
    mesh: Mesh | None
    own_share: bool = False

    def __post_init__(self) -> None:
        owners = {device.process_index for device in self.mesh.devices.flat} if self.mesh else {0}
        if self.mesh and owners != {cluster.index()} and len(owners) < cluster.process_count():
            raise InputError("The mesh leaves out some processes; give it a device of each.")

    def check_size(self, bytes_per_row: int) -> None:
        """Refuse now what would not fit when counted. Only a corpus that might not is read."""
        free = int(self.gather(memory.free()).min())
        most = [min(self.tokens, self.alphabet.size**n) for n in range(2, self.order + 1)]
        fits = (self.alphabet.size + sum(most)) * bytes_per_row <= free
        if most and not (fits and max(most) <= MAX_ROWS):
            most = self.distinct()
            check_rows(max(most))
        rows = self.alphabet.size + sum(most)
        work = f"a model of some {float(f'{rows:.3g}'):,.0f} n-grams"
        memory.require(rows * bytes_per_row, work, REMEDY, free)

    def distinct(self) -> list[int]:
        """About how many n-grams each order from 2 has."""
        least = blank(self.order)
        for ids in self.cut(min(self.size, tuning.current().working_set)):
            least = np.asarray(sketch(least, ids, self.alphabet.boundary))
        return distinct(self.gather(least).min(axis=0))

    def tally(self, report: Callable[[Progress], object] | None, everywhere: bool = True) -> Tally:
        """The whole corpus's. Unless it is wanted `everywhere`, only the first process gets it.

        If the device runs out of memory, a process that works alone starts again with smaller
        chunks.
        """
        if self.spans:
            return total(_collected(self._own_tally(report), everywhere))
        chunks = self
        while (smaller := chunks.size * chunks._token_bytes // 4) >= MIN_MEMORY:
            with devices.unless_exhausted():
                return chunks._own_tally(report)
            chunks = replace(chunks, budget=smaller)
        return chunks._own_tally(report)  # the last attempt, whose failure is the caller's

    def cut(self, size: int) -> Iterator[Int[np.ndarray, " _ids"]]:
        """This process's chunks. Each has `size` tokens, the one before, and some after."""
        starts = range(0, len(self.stream), size)
        if self.spans and not self.own_share:
            starts = starts[cluster.index() :: cluster.process_count()]
        for start in starts:
            ids = np.full(size + max(self.order - 1, 1), PAD, np.int32)
            real = self.stream[max(start - 1, 0) : start - 1 + len(ids)]
            ids[start == 0 :][: len(real)] = real
            drop_pages(real)
            yield ids

    def gather(self, value: int | np.ndarray) -> np.ndarray:
        """A row for each process."""
        rows = cluster.gather(np.ravel(value)) if self.spans else [np.ravel(value)]
        return np.reshape(rows, (-1, *np.shape(value)))

    @property
    def spans(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    @cached_property
    def tokens(self) -> int:
        return int(self.gather(len(self.stream)).sum()) if self.own_share else len(self.stream)

    @cached_property
    def size(self) -> int:
        """The tokens in a chunk: as many as the budget allows, evened out over the devices."""
        count, local = (self.mesh.size, len(self.mesh.local_devices)) if self.mesh else (1, 1)
        tuned = tuning.current()
        sharing = local if tuned.host_memory else 1
        budget = min(self.budget or 1 << 62, devices.free_memory() // (2 * sharing))
        # A chunk's windows must not outgrow 32-bit positions.
        most = min(budget // self._token_bytes, tuned.chunk_tokens, (1 << 30) // self.order)
        most = max(int(self.gather(most).min()), 1)
        rounds = -(-self.tokens // (most * count))
        even = -(-self.tokens // (rounds * count))
        return work_size(even) if rounds == 1 and work_size(even) <= most else capacity(even)

    @property
    def _token_bytes(self) -> int:
        """The peak for each token of a chunk."""
        each = _COUNTING_BYTES + _ROW_BYTES * (self.order - 1)
        return each + each // 8 + 9 * self.order if self.mesh else each

    def _own_tally(self, report: Callable[[Progress], object] | None) -> Tally:
        """Of this process's n-grams. Each device adds up its own, and they meet once at the end."""
        unigrams = np.zeros(self.alphabet.size, np.int64)

        def chunks() -> Iterator[np.ndarray]:
            for ids in self.cut(self.size):
                unigrams[:] += histogram(ids[1 : self.size + 1], len(unigrams))
                yield ids

        alone = self.mesh is None or self.order == 1
        totals: defaultdict[jax.Device, Total] = defaultdict(Total)
        loads, exchanged = np.zeros(1, np.int64), 0
        for turn in self._alone(chunks()) if alone else self._shared(chunks()):
            add = partial(self._add, step=1 if alone else self.order)
            own = [totals[ids.device] for ids in turn.windows]
            threads.each(tuning.carried(add), turn.windows, own)
            loads, exchanged = loads + turn.loads, exchanged + turn.sent_bytes
            if report:
                report(Progress(tuple(loads.tolist()), self.tokens, exchanged))
        found = [tally for each in totals.values() for tally in each.stack]
        return Tally(unigrams, merged(found).runs if found else [])

    def _alone(self, chunks: Iterator[np.ndarray]) -> Iterator[Turn]:
        for ids in chunks:
            load = np.array([np.count_nonzero(ids[1 : self.size + 1] != PAD)])
            yield Turn([jax.device_put(ids)] if self.order > 1 else [], load, 0)

    def _shared(self, chunks: Iterator[np.ndarray]) -> Iterator[Turn]:
        assert self.mesh
        local, empty = len(self.mesh.local_devices), np.full(self.size + self.order - 1, PAD, "i4")
        while self.gather(len(some := [*islice(chunks, local)])).any():
            some += [empty] * (local - len(some))
            yield from exchange.turns(some, self.mesh, self.order, self.alphabet.boundary)

    def _add(self, ids: Array, running: Total, step: int) -> None:
        """Count the n-grams that start at every `step`-th position, on the device that has them."""
        size = self.size if step == 1 else len(ids) // step
        with jax.default_device(ids.device):
            if devices.free_memory() < size * self._token_bytes:
                for tally in running.stack:
                    tally.move_to_host()
            running.add(self._count(ids, size, step))

    def _count(self, ids: Array, size: int, step: int) -> Tally:
        runs: list[Run | DeviceRun] = []
        groups, heads = group_starts(ids, size, step, self.alphabet.boundary)
        rows = spare_rows(groups)
        for _ in range(self.order - 1):
            groups, rows, real = extend(groups, rows, ids, self.alphabet.boundary)
            runs.append(_run(rows, int(real), None if runs else heads))
        return Tally(np.broadcast_to(np.int64(0), self.alphabet.size), runs)


def _run(rows: Rows, size: int, heads: Array | None) -> Run | DeviceRun:
    """A copy of the real rows. The contexts of bigrams become ids, by `heads`."""
    if tuning.current().merges_on_device:
        return trimmed(rows, size, heads)
    contexts, tokens, counts = columns_on_host(rows, size)
    if heads is not None:
        contexts = to_host(heads).take(contexts)
    return Run(keys_of(contexts, tokens), counts.copy())


def _collected(own: Tally, everywhere: bool) -> list[Tally]:
    """The tally of every process. Where they are not wanted, they pass by."""

    def gather(column: np.ndarray) -> list[np.ndarray]:
        if everywhere or cluster.is_first():
            return cluster.gather(column)
        for _ in cluster.exchange(column):
            pass
        return [column[:0]] * cluster.process_count()

    tallies = [Tally(unigrams, []) for unigrams in cluster.gather(own.unigrams)]
    while own.runs:
        keys, counts = on_host(own.runs.pop(0))
        widest = max(cluster.gather(np.array([counts.itemsize])))[0]
        columns = gather(keys), gather(counts.astype(f"i{widest}", copy=False))
        for tally, *run in zip(tallies, *columns, strict=True):
            tally.runs.append(Run(*run))
    return tallies
