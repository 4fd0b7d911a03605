"""Link counted n-grams into `Counts`, the form that smoothing reads.

Input: the n-grams of each order in index order, from the kernel or as runs. Output: the same rows
on a device, with an index, and linked to their contexts and suffixes one order down.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Real

from jaxlm.errors import MAX_ORDER, InputError, check_integer
from jaxlm.io.outputs import PathLike
from jaxlm.model import check_host_call
from jaxlm.ngram import segments
from jaxlm.ngram.columns import histogram
from jaxlm.ngram.counting import count_file, links, queries
from jaxlm.ngram.counting.kernel import PADDING, SortedNgrams
from jaxlm.ngram.counting.links import find_suffixes
from jaxlm.ngram.counting.queries import CARRY_BITS, CountLevel, PositionStatistics
from jaxlm.ngram.counting.runs import (
    REMEDY,
    CountAccumulator,
    DeviceRun,
    HostRun,
    Run,
    keys_of,
    narrowed,
    on_device,
    on_host,
    run_of,
)
from jaxlm.ngram.index import Index, build_index, capacity, with_bounds
from jaxlm.runtime import devices, forks, memory, tuning
from jaxlm.runtime.transfers import padded, to_device, to_host, tree_to_device
from jaxlm.streams import Alphabet
from jaxlm.text.serialization import is_same, summarize_tokenizer
from jaxlm.text.tokenizer import Tokenizer, id_tokenizer
from jaxlm.text.vocabulary import look_up

# The peak memory for each n-gram, from linking the counts to saving their model.
MODEL_BYTES = 48
# The units whose vocabularies are learnt from the text, and so may differ between its parts.
LEARNT = "word", "char"
# The memory of each row of a run.
_RUN_BYTES = 12


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Counts:
    """How often each n-gram of a corpus occurs, up to some order.

    `count` makes one, its methods answer questions about the corpus, and `estimate` turns it into
    a model. It is a pytree of integer arrays whose layout is internal to jaxlm.

    No n-gram crosses the end of a sentence. The boundary id stands for `<s>` at the start of an
    n-gram, and for `</s>` at its end or as a unigram.

    Attributes:
        alphabet: The ids that were counted.
    """

    levels: tuple[CountLevel, ...] = field(repr=False)  # orders 1 to n
    indexes: tuple[Index, ...] = field(repr=False)  # orders 2 to n
    alphabet: Alphabet = field(metadata={"static": True})

    @property
    def order(self) -> int:
        """The length of the longest n-grams."""
        return len(self.levels)

    @property
    @forks.checked
    def sizes(self) -> Int[Array, " order"]:
        """The number of distinct n-grams of each order. Every id counts as a unigram."""
        return jnp.array([self.alphabet.size, *(index.size for index in self.indexes)])

    @property
    def device(self) -> jax.Device:
        """The device that holds the counts. Counts that outgrow an accelerator are on the CPU."""
        (device,) = self.levels[0].counts.devices()
        return device

    def unigram_counts(self) -> Int[np.ndarray, " vocabulary"]:
        """Return how often each id occurs. This method runs on the host.

        Returns:
            The exact counts, as int64 of shape `[vocabulary]`.
        """
        check_host_call("unigram_counts", "call it outside jit", self)
        return self.levels[0].exact().astype(np.int64)

    @forks.checked
    def lookup(self, ngrams: Any) -> Real[Array, "..."]:
        """Look up how often n-grams occur. This method is pure.

        Args:
            ngrams: Ids of shape `[*batch, n]`, oldest first, for any `n` from 1 to `order`.

        Returns:
            The count of each n-gram, of shape `[*batch]`. It is 0 for an unseen n-gram, which
                includes any that holds `PAD` or an id outside the alphabet. The counts are int32,
                or float32 if the corpus has 2**31 tokens or more.

        Examples:
            >>> counts = ngram.count([1, 2, 1, 2, 0], jaxlm.Alphabet(3), order=2)
            >>> counts.lookup([[1, 2], [0, 1], [2, 2]]).tolist()
            [2, 1, 0]
        """
        _check_single("lookup", self)
        ids = queries.as_ids("ngrams", ngrams, self.alphabet)
        if ids.ndim == 0 or not 1 <= ids.shape[-1] <= self.order:
            raise InputError(
                f"`ngrams` has the shape {ids.shape}, but the counts are of order {self.order}; "
                f"give one n-gram of 1 to {self.order} ids in each row."
            )
        n = ids.shape[-1]
        return queries.lookup(self.levels[n - 1], self.indexes[: n - 1], ids, self.alphabet)

    def most_frequent(
        self, n: int, top: int | None = 10
    ) -> tuple[Int[np.ndarray, "found n"], Int[np.ndarray, " found"]]:
        """List the most frequent n-grams of one order. This method runs on the host.

        Args:
            n: The length of the n-grams, from 1 to `order`.
            top: The most n-grams to list, or `None` for all that occur.

        Returns:
            The ids of the n-grams, of shape `[found, n]`, and their exact counts as int64. The
                most frequent comes first, and ties are in the order of their ids.

        Examples:
            >>> tokenizer, stream = jaxlm.tokenize("to be or not to be")
            >>> ngrams, times = ngram.count(stream, tokenizer.alphabet, 2).most_frequent(2, top=1)
            >>> tokenizer.tokens(ngrams[0]), times.tolist()
            (['to', 'be'], [2])
        """
        _check_on_host("most_frequent", self)
        check_integer("`n`", n, 1, self.order)
        if top is not None:
            check_integer("`top`", top, 1)
        return queries.most_frequent(self.levels[:n], self.indexes[: n - 1], top)

    @forks.checked
    def counts_of_counts(self, largest: int = 10) -> Int[Array, "order _columns"]:
        """Count the n-grams that occur once, twice, and so on. This method is pure.

        Args:
            largest: The largest count of interest. It must be static.

        Returns:
            An array of shape `[order, largest + 1]`, whose entry `[n - 1, k]` is the number of
                distinct n-grams that occur exactly `k` times. Column 0 holds zeros.

        Examples:
            >>> counts = ngram.count([1, 2, 1, 2, 0], jaxlm.Alphabet(3), order=2)
            >>> counts.counts_of_counts(2).tolist()
            [[0, 1, 2], [0, 3, 1]]
        """
        _check_single("counts_of_counts", self)
        check_integer("`largest`", largest, 1, 2**CARRY_BITS - 1)
        return queries.counts_of_counts(self.levels, int(largest))

    @forks.checked
    def per_position(self, stream: Any, *, leave_one_out: bool = False) -> PositionStatistics:
        """Look up the n-grams that end at each position of a stream. This method is pure.

        Every call adds up the counts of all contexts, so one call on a long stream, or under
        `vmap`, is much faster than many calls on short streams.

        Args:
            stream: Ids of shape `[tokens]`, which start a sentence.
            leave_one_out: Whether to subtract each position's own occurrence. Use it if `stream`
                is part of the counted text, whose n-grams would otherwise all appear to be known.
                An n-gram that was never counted has nothing subtracted.

        Returns:
            The statistics of each position and order, as arrays of shape `[tokens, order]`.

        Examples:
            >>> counts = ngram.count([1, 2, 1, 2, 0], jaxlm.Alphabet(3), order=2)
            >>> counts.per_position([1, 2, 0]).probability[:, 1].tolist()
            [1.0, 1.0, 0.5]
        """
        _check_single("per_position", self)
        ids = queries.as_ids("stream", stream, self.alphabet)
        if ids.ndim != 1:
            raise InputError(
                f"`stream` has the shape {ids.shape}; give a flat array, and use vmap for a batch."
            )
        return queries.per_position(self.levels, self.indexes, ids, leave_one_out, self.alphabet)

    def save(self, path: PathLike, tokenizer: Tokenizer | None = None) -> None:
        """Write a count file, which the commands read as they read one from `jaxlm count`.

        This method runs on the host.

        Args:
            path: The file to write. An earlier count file is replaced, but no other file is, and
                the name of a model, such as `a.jaxlm`, is refused.
            tokenizer: The tokenizer that made the counted stream. Without one, the file holds
                plain ids.

        Examples:
            >>> tokenizer, stream = jaxlm.tokenize("to be or not to be")
            >>> ngram.count(stream, tokenizer.alphabet, order=3).save("play.counts", tokenizer)
            >>> ngram.Counts.load("play.counts", tokenizer, order=2).sizes.tolist()
            [6, 6]
            >>> jaxlm.load_tokenizer("play.counts").decode(stream)
            ['to be or not to be']
        """
        _check_on_host("save", self)
        tokenizer = id_tokenizer(self.alphabet) if tokenizer is None else tokenizer
        if not isinstance(tokenizer, Tokenizer) or tokenizer.alphabet != self.alphabet:
            raise InputError(
                f"These counts are over {self.alphabet}, but `tokenizer` is {tokenizer!r:.60}; "
                "give the tokenizer that made the counted stream."
            )
        runs = map(_host_run, self.levels[1:], self.indexes)
        count_file.write(path, tokenizer, self.unigram_counts(), runs)

    @classmethod
    def load(
        cls, path: PathLike, tokenizer: Tokenizer | None = None, *, order: int | None = None
    ) -> "Counts":
        """Read a count file from `save` or from `jaxlm count`. This method runs on the host.

        Args:
            path: The file to read.
            tokenizer: The tokenizer whose ids the counts will have. Tokens that it lacks become
                unknown. `jaxlm.load_tokenizer(path)` reads the file's own. Only a file of plain ids
                needs none, because other files may each number their tokens differently.
            order: The highest order to keep, by default the highest in the file.

        Returns:
            The counts that `count` gives for the file's text, when `tokenizer` encodes it.
        """
        check_host_call("load", "load the counts first and pass them in")
        if order is not None:
            check_integer("`order`", order, 1, MAX_ORDER)
        own, unigrams, runs = count_file.read(path, order)
        tokenizer = own if tokenizer is None and own.unit == "id" else tokenizer
        if not isinstance(tokenizer, Tokenizer):
            raise InputError(
                f"{path} numbers its tokens in its own way; give the `tokenizer` of the streams "
                "and counts that you will use with it. `jaxlm.load_tokenizer` reads a file's own."
            )
        ids = ids_in(tokenizer, own, str(path))
        with jax.set_mesh(None):
            total = CountAccumulator(unigrams, runs)
            total.relabel(ids, tokenizer.alphabet.size)
            return link_runs(total.unigrams, total.pop_runs(), tokenizer.alphabet)


def merge(counts: Any, *others: Any) -> Counts:
    """Add up the counts of several corpora. This function runs on the host.

    Args:
        counts: The `Counts` of one corpus.
        *others: The `Counts` of the other corpora, of the same order. All must have been counted
            or loaded with one tokenizer.

    Returns:
        The counts of all the corpora together.
    """
    for each in counts, *others:
        if not isinstance(each, Counts):
            raise InputError("`merge` takes the results of `count`, one argument each.")
        _check_on_host("merge", each)
        if (each.alphabet, each.order) != (counts.alphabet, counts.order):
            raise InputError(
                f"Counts of order {counts.order} over {counts.alphabet} cannot merge with those of "
                f"order {each.order} over {each.alphabet}; count with one tokenizer and one order."
            )
    total = CountAccumulator(np.zeros(counts.alphabet.size, np.int64))
    with jax.set_mesh(None):  # A mesh that the caller has set would clash with one device's work.
        for each in counts, *others:
            total.add_unigrams(each.unigram_counts())
            total.add_runs(runs_of(each))
        return link_runs(total.unigrams, total.pop_runs(), counts.alphabet)


def check_counts(counts: object) -> None:
    if not isinstance(counts, Counts):
        raise InputError(
            f"`counts` is a {type(counts).__name__}; give the result of ngram.count or "
            "ngram.Counts.load."
        )
    if np.ndim(counts.levels[0].counts) > 1:
        raise InputError(
            "`counts` is a batch of counts; call this function under jax.vmap, or pick one with "
            "jax.tree.map(lambda x: x[i], counts)."
        )


def ids_in(tokenizer: Tokenizer, old: Tokenizer, name: str) -> np.ndarray:
    """Return the id in `tokenizer` of each id of `old`, which `name` was counted with."""
    check_compatible(name, old, "the tokenizer that was asked for", tokenizer)
    if old.unit in LEARNT:
        return look_up(old.token_strings, tokenizer.token_strings)
    if old.alphabet.size > tokenizer.alphabet.size:
        raise InputError(f"The counts have {old.alphabet.size} ids; give that `vocab_size`.")
    return np.arange(old.alphabet.size, dtype=np.int32)


def check_compatible(name: str, one: Tokenizer, other_name: str, other: Tokenizer) -> None:
    """Refuse tokenizers that differ in more than their words, characters or number of ids."""
    settings = summarize_tokenizer(one), summarize_tokenizer(other)
    if one.unit == other.unit == "id":
        size = max(one.alphabet.size, other.alphabet.size)
        one, other = (id_tokenizer(replace(each.alphabet, size=size)) for each in (one, other))
    if settings[0] != settings[1] or not (one.unit in LEARNT or is_same(one, other)):
        shown = [", ".join(f"{key} {value}" for key, value in each.items()) for each in settings]
        raise InputError(
            f"{name} ({shown[0]}) and {other_name} ({shown[1]}) have different tokenizers. Count "
            "each text with the same `unit`, `tokenizer`, `documents`, `lowercase`, `normalize` "
            "and special ids."
        )


def runs_of(counts: Counts) -> Iterator[Run]:
    for level, index in zip(counts.levels[1:], counts.indexes, strict=True):
        if level.carries is None and tuning.current().merges_on_device:
            rows = SortedNgrams(level.contexts, index.tokens, level.counts, None)
            yield run_of(rows, int(index.size))
        else:
            yield _host_run(level, index)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LinkedOrder:
    """The result of linking one order above the first: on a device, in index order, and padded."""

    # Linking an order counts the predecessors of the order below, and leaves its own unknown.
    predecessors_below: Int[Array, " below"]
    level: CountLevel
    index: Index
    # The true bounds of the index, or None if the index already has the bounds that it will keep.
    bounds: Int[Array, " 2"] | None


def link(rows: SortedNgrams, below: int, vocabulary: int) -> LinkedOrder:
    """Index one order, given the number of rows `below` it."""
    assert rows.suffixes is not None
    index = build_index(rows.contexts, rows.tokens, below, vocabulary)
    level = CountLevel(rows.counts, None, rows.contexts, rows.suffixes)
    predecessors = histogram(rows.suffixes, below)
    bounds = jnp.array([jnp.diff(index.buckets).max(), jnp.diff(index.starts).max()])
    return LinkedOrder(predecessors, level, index, bounds)


def assemble(unigrams: Array, orders: Sequence[LinkedOrder], alphabet: Alphabet) -> Counts:
    """Put the unigram counts and the higher orders together. This compiles no program."""
    zeros = jax.device_put(np.zeros(alphabet.size, np.int32))
    levels, indexes = [CountLevel(unigrams, None, zeros, zeros)], []
    for each in orders:
        levels[-1:] = levels[-1]._replace(predecessors=each.predecessors_below), each.level
        found = each.bounds
        indexes.append(each.index if found is None else with_bounds(each.index, *found.tolist()))
    return Counts(tuple(levels), tuple(indexes), alphabet)


def link_runs(unigrams: np.ndarray, runs: Iterable[Run], alphabet: Alphabet) -> Counts:
    """Index and link runs. Counts that are too large for an accelerator to smooth go to the CPU."""
    owned = list(runs)
    rows, wide = len(unigrams) + sum(run.size for run in owned), unigrams.sum() >= 2**31
    size = rows * (MODEL_BYTES + (16 if wide else 0))
    carries = [_carries(unigrams)] if wide else []
    for n in range(len(owned) if wide else 0):
        owned[n], own_carries = _split_off_carries(owned[n])
        carries.append(own_carries)

    def finish(orders: list[LinkedOrder]) -> Counts:
        counts = assemble(to_device(_remainders(unigrams), alphabet.size, 0), orders, alphabet)
        if wide:
            levels = (
                level._replace(carries=to_device(own, len(level.counts), 0))
                for level, own in zip(counts.levels, carries, strict=True)
            )
            counts = replace(counts, levels=tuple(levels))
        jax.block_until_ready(counts)
        owned.clear()  # Until now, the host might have had to take over from the device.
        memory.release()
        return counts

    # The runs are freed before smoothing, so their memory counts as free.
    on_accelerator = sum(_RUN_BYTES * run.size for run in owned if isinstance(run, DeviceRun))
    if tuning.current().merges_on_device and size <= devices.free_memory() + on_accelerator:
        with devices.unless_exhausted():
            return finish(_link_on_device(owned, alphabet))
    for n in range(len(owned)):
        owned[n] = on_host(owned[n])
    with jax.default_device(home := _home_of_large_counts()):
        held = _RUN_BYTES * (rows - len(unigrams)) if tuning.current().host_memory else 0
        memory.require(size, f"a model of {rows:,} n-grams", REMEDY, devices.free_memory() + held)
        tables = []
        while owned:
            tables.append(_table_of(owned.pop(0)))
            memory.release()
        counts = finish(link_on_host(tables, alphabet))
    return counts if home == devices.current() else jax.device_put(counts, home)


def _link_on_device(runs: Sequence[Run], alphabet: Alphabet) -> list[LinkedOrder]:
    orders: list[LinkedOrder] = []
    for run in runs:
        rows, below = on_device(run), orders[-1] if orders else None
        orders.append(_link_run(rows, below, capacity(run.size), alphabet.size))
    return orders


@jax.jit(static_argnums=(2, 3))
def _link_run(
    rows: SortedNgrams, below: LinkedOrder | None, size: int, vocabulary: int
) -> LinkedOrder:
    """Find the suffixes, and link."""
    rows = rows.resized(size)
    if below is None:
        return link(rows._replace(suffixes=rows.tokens), vocabulary, vocabulary)
    suffixes = find_suffixes(below.index, below.level.suffixes, rows.contexts, rows.tokens)
    return link(rows._replace(suffixes=suffixes), len(below.level.counts), vocabulary)


def link_on_host(tables: list[SortedNgrams], alphabet: Alphabet) -> list[LinkedOrder]:
    """Link the orders from 2, which are on the host and padded to their capacities."""
    orders = []
    for rows, found in zip(tables, links.in_blocks(tables, alphabet.size), strict=True):
        columns: Any = rows.counts, None, rows.contexts, found.suffixes
        level = CountLevel(*columns)
        orders.append(LinkedOrder(found.predecessors_below, level, found.index, None))
    return tree_to_device(jax.tree.map(segments.compacted, orders))


def _table_of(run: Run) -> SortedNgrams:
    contexts, tokens, counts = run.columns()
    size, columns = capacity(run.size), (contexts, tokens, _remainders(counts))
    table: Any = [padded(x, size, padding) for x, padding in zip(columns, PADDING, strict=False)]
    return SortedNgrams(*table)


def _home_of_large_counts() -> jax.Device:
    """Return the device for counts that the host indexes: the CPU, if JAX may use it."""
    if not tuning.current().host_memory:
        with contextlib.suppress(InputError):
            return devices.find("cpu")
    return devices.current()


def _check_on_host(name: str, counts: Counts) -> None:
    forks.check()
    check_host_call(name, "call it outside jit, on the result of `count`", counts)
    _check_single(name, counts)


def _check_single(name: str, counts: Counts) -> None:
    if np.ndim(counts.levels[0].counts) != 1:
        raise InputError(f"`{name}` cannot take a batch of counts; give those of one corpus.")


def _host_run(level: CountLevel, index: Index) -> HostRun:
    size = int(index.size)
    keys = keys_of(to_host(level.contexts)[:size], to_host(index.tokens)[:size])
    return HostRun(keys, narrowed(level.exact()[:size]))


def _split_off_carries(run: Run) -> tuple[Run, np.ndarray]:
    if isinstance(run, DeviceRun):
        return run, np.zeros(0, np.int32)
    return run._replace(counts=_remainders(run.counts)), _carries(run.counts)


def _carries(counts: np.ndarray) -> np.ndarray:
    return np.maximum((counts >> CARRY_BITS) - 1, 0).astype(np.int32)


def _remainders(counts: np.ndarray) -> np.ndarray:
    if counts.dtype == np.int32:
        return counts
    return (counts - (_carries(counts).astype(np.int64) << CARRY_BITS)).astype(np.int32)
