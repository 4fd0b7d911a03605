"""Draw from a back-off model by rejection, at a cost that does not grow with the vocabulary.

Every stored continuation of the context, at every order, is proposed in proportion to its
probability times the back-off weights above it. A proposal stands if no longer n-gram holds its
token, and what stands is exactly the model's distribution. Each order offers a mass of at most 1,
so a token takes fewer attempts on average than the model has orders.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from jaxlm import tuning
from jaxlm.meshes import AXIS
from jaxlm.model import Ids
from jaxlm.ngram.index import MISSING, Index, context_rows, mulhi, take
from jaxlm.ngram.sharded_table import ShardedTable
from jaxlm.ngram.sums import cumulative
from jaxlm.text.streams import PAD

# A probability of 1 in fixed point. Float32 sums would lose the rare words of a large vocabulary.
_ONE = 2.0**31


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BackoffSampler:
    """A `Sampler` whose state is the row of the context at each order."""

    indexes: tuple[Index, ...]
    log_backoffs: tuple[Float[Array, " _rows"], ...]
    sums: tuple[UInt32[Array, " _rows"], ...]
    boundary: int = field(metadata={"static": True})

    def start(self, context: Ids) -> Int[Array, " contexts"]:
        return context_rows(self.indexes, context, self.boundary)

    def attempt(
        self, key: PRNGKeyArray, rows: Int[Array, " contexts"]
    ) -> tuple[Int[Array, ""], Int[Array, " contexts"]]:
        order_bits, row_bits = jax.random.bits(key, (2,), jnp.uint32)
        size = len(self.sums[0]) - 1
        token, total = _pick(self.sums[0], jnp.int32(0), jnp.int32(size), size, row_bits)
        tokens, offers = [token], [total]
        for n, index in enumerate(self.indexes):
            row, mass = _pick(self.sums[n + 1], *index.span(rows[n]), index.width, row_bits)
            log_backoff = jnp.where(rows[n] == MISSING, 0, take(self.log_backoffs[n], rows[n]))
            total = jnp.exp(log_backoff) * total + mass
            offers = [*(jnp.exp(log_backoff) * offer for offer in offers), total]
            tokens.append(take(index.tokens, row))
        point = (order_bits >> 8) * 2.0**-24 * total
        order = jnp.minimum(jnp.sum(jnp.stack(offers) <= point, dtype=jnp.int32), len(rows))
        token = lax.optimization_barrier(lax.select_n(order, *tokens))

        found = [index.find(rows[n, None], token[None]) for n, index in enumerate(self.indexes)]
        after = jnp.concatenate([token[None], *found])
        stands = jnp.all((after == MISSING) | (jnp.arange(len(after)) <= order))
        return jnp.where(stands, token, PAD), jnp.where(stands, after[:-1], rows)


@jax.jit
def running_sums(log_probs: Float[Array, " rows"] | ShardedTable) -> Any:
    """The probability before each row, and after the last. It wraps around, which leaves
    differences exact.
    """
    if isinstance(log_probs, ShardedTable):
        return replace(log_probs.mapped(_sums_of_run), rows=len(log_probs) + 1)
    weights = jnp.round(jnp.exp(log_probs) * _ONE).astype(jnp.uint32)
    return cumulative(jnp.pad(weights, (1, 0)))


def _sums_of_run(log_probs: Array, first: Array) -> Array:
    sums = running_sums(log_probs)
    totals, firsts = lax.all_gather((sums[-1], first), AXIS)
    return sums[:-1] + jnp.sum(totals, where=firsts < first, dtype=jnp.uint32)


def _pick(sums: Any, start: Array, size: Array, width: int, bits: Array) -> tuple[Array, Array]:
    """One of `size` rows, at most `width`, in proportion to its probability; and their total."""
    if isinstance(sums, ShardedTable):
        base, end = sums.take(jnp.stack([start, start + size]))
    else:
        base, end = take(sums, start), take(sums, start + size)
    mass = end - base
    query = start, size, base, mulhi(bits, mass)
    if isinstance(sums, ShardedTable):
        return start + sums.summed(partial(_passed_in_run, width), *query), mass / _ONE
    return start + _passed(width, sums, *query), mass / _ONE


def _passed(width: int, sums: Array, start: Array, size: Array, base: Array, point: Array) -> Array:
    """How many of the `size` sums after `start` exceed `base` by at most `point`."""
    levels = (width - 1).bit_length()

    def halve(level: int | Array, offset: Array) -> Array:
        later = jnp.minimum(offset + jnp.int32(1 << (levels - 1 - level)), size)
        return jnp.where(take(sums, start + later) - base <= point, later, offset)

    def search(unroll: bool) -> Callable[[], Array]:
        return lambda: lax.fori_loop(0, levels, halve, jnp.int32(0), unroll=unroll)

    return tuning.select(lambda t: t.unrolled_search, search(True), search(False))


def _passed_in_run(
    width: int, run: Array, first: Array, start: Array, size: Array, *level: Array
) -> Array:
    """Each device searches the sums that it holds, so that a search takes one exchange."""
    low, high = (jnp.clip(row - first, -1, len(run) - 1) for row in (start, start + size))
    return _passed(width, run, low, high - low, *level)
