"""Write the stored continuations of a context over the distribution of the order below.

A context has anything from no continuations to most of the vocabulary. An accelerator pads every
context to the widest one. A CPU would spend nearly all its time on that padding, so it cuts the
contexts of a whole batch into short pieces, and loops over only the pieces that exist.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Int

from jaxlm.ngram.columns import as_column, take
from jaxlm.runtime import meshes, tuning

# The rows in one piece, and the least and the most pieces in one step of the loop.
_PIECE = 64
_STEP = 16, 64


class Continuations(NamedTuple):
    """The `size` rows from `start`, whose log-probabilities are each raised by `penalty`."""

    start: Int[Array, "*contexts"]
    size: Int[Array, "*contexts"]
    penalty: Float[Array, "*contexts"]


def overwrite(
    width: int, tokens: Any, log_probs: Any, below: Float[Array, " vocabulary"], rows: Continuations
) -> Float[Array, " vocabulary"]:
    """Set `below[tokens[row]]` for each of the `rows`, of which there are at most `width`."""
    operands = tokens, log_probs, below, rows
    if width <= 2 * _PIECE or as_column(tokens).mesh is not None or meshes.in_types(*rows):
        return _padded(width, *operands)
    forms = partial(_unpadded, width), partial(_padded, width)
    return tuning.select(lambda t: t.ragged_loops, *forms, *operands)


def _padded(width: int, tokens: Any, log_probs: Any, below: Array, rows: Continuations) -> Array:
    offsets = jnp.arange(width, dtype=jnp.int32)
    ids = jnp.where(offsets < rows.size, take(tokens, rows.start + offsets), len(below))
    return below.at[ids].set(take(log_probs, rows.start + offsets) + rows.penalty, mode="drop")


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _unpadded(_width: int, tokens: Any, log_probs: Any, below: Array, rows: Continuations) -> Array:
    return _in_pieces(tokens, log_probs, below, rows)


@_unpadded.defjvp
def _unpadded_jvp(width: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """A loop of unknown length cannot be transposed, so the tangents take the padded form."""
    return _unpadded(width, *primals), jax.jvp(partial(_padded, width), primals, tangents)[1]


@custom_vmap
def _in_pieces(tokens: Any, log_probs: Any, below: Array, rows: Continuations) -> Array:
    """`below` and `rows` may have any batch axes."""
    if not below.size:
        return below
    start, size, penalty = map(jnp.ravel, rows)
    vocabulary, width = below.shape[-1], min(_PIECE, len(tokens))
    pieces = (size + width - 1) // width
    ends, step = jnp.cumsum(pieces), min(max(len(size), _STEP[0]), _STEP[1])
    origin, stop = start - (ends - pieces) * width, start + size

    def write(n: Array, result: Array) -> Array:
        piece = n * step + jnp.arange(step, dtype=jnp.int32)
        context = jnp.searchsorted(ends[:-1], piece, side="right")
        # The table's last piece moves back to fit, and then overlaps rows that are not its own.
        first = origin[context] + piece * width
        left = jnp.minimum(first, len(tokens) - width)
        # The barrier keeps XLA from repeating this work for every row of a piece.
        each = left, first - left, stop[context] - left, penalty[context], context * vocabulary
        left, *columns = lax.optimization_barrier(each)
        low, high, raised, offset = (column[:, None] for column in columns)
        ids, k = as_column(tokens).windows(width, left), jnp.arange(width, dtype=jnp.int32)
        places = jnp.where((low <= k) & (k < high) & (ids < vocabulary), offset + ids, below.size)
        values = as_column(log_probs).windows(width, left) + raised
        return result.at[places.astype(jnp.uint32)].set(values, mode="drop")

    steps = (pieces.sum() + step - 1) // step
    return lax.fori_loop(0, steps, write, below.ravel()).reshape(below.shape)


@_in_pieces.def_vmap
def _in_pieces_vmap(count: int, batched: Any, *operands: Any) -> tuple[Array, bool]:
    """A batch of contexts shares one loop. Under plain `vmap`, each would run the longest loop."""

    def with_axis(array: Array, has_axis: bool) -> Array:
        return array if has_axis else jnp.broadcast_to(array, (count, *array.shape))

    tables, contexts = operands[:2], jax.tree.map(with_axis, operands[2:], tuple(batched[2:]))
    if not any(jax.tree.leaves(batched[:2])) and contexts[0].size < 2**31:
        return _in_pieces(*tables, *contexts), True

    def one_by_one(n: Array) -> Array:
        own = jax.tree.map(lambda x, axis: x[n] if axis else x, tables, tuple(batched[:2]))
        return _in_pieces(*own, *jax.tree.map(lambda array: array[n], contexts))

    return lax.map(one_by_one, jnp.arange(count)), True
