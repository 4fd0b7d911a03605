"""Read and sum the columns of n-gram tables, whether they are plain, sharded or packed.

A model holds each column as a plain array, a `ShardedColumn` or a `PackedColumn`. `as_column` makes
any of them a `Column`, so that the index, the queries and the sampler are each written once.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int, Integer

from jaxlm.runtime import meshes, tuning
from jaxlm.runtime.meshes import AXIS
from jaxlm.runtime.transfers import to_host

# The row of an n-gram that is not in the table.
MISSING = -1
# With this few bins, an accelerator compares faster than it scatters.
_FEW_BINS = 4

_serial, _separate = attrgetter("serial_sums"), attrgetter("separate_gathers")
_unrolled = attrgetter("unrolled_search")


class Column:
    """One value for each row of a table. Rows outside the column are clipped to it.

    This class is a temporary view of a plain array. Its subclasses override how it is read.
    """

    # On a mesh every read is a collective operation, so reads should be batched.
    mesh: Mesh | None = None

    def __init__(self, values: Any) -> None:
        self.values = values

    @property
    def rows_per_device(self) -> int:
        return len(self.values)

    def take(self, row: Integer[Array, "*n"]) -> Array:
        return jnp.asarray(self.values).at[row].get(mode="clip", wrap_negative_indices=False)

    def take_pair(self, one: Array, other: Array) -> tuple[Array, Array]:
        return self.take(one), self.take(other)

    def take_step(self, row: Array) -> tuple[Array, Array]:
        """Return a row's value, and the step to the next row's. A row outside has no step."""

        def apart(row: Array) -> tuple[Array, Array]:
            low, high = self.take_pair(row, row + 1)
            return low, high - low

        def in_one_loop(row: Array) -> tuple[Array, Array]:
            low, high = jnp.unstack(read_alone(partial(windows, self.values, 2), row), axis=-1)
            return low, jnp.where((row >= 0) & (row < len(self.values) - 1), high - low, 0)

        return tuning.select(_separate, in_one_loop, apart, row)

    def windows(self, size: int, row: Array) -> Array:
        return windows(self.values, size, row)

    def last(self) -> Any:
        return self.values[-1]

    def to_array(self) -> Array:
        """Return the whole column on every device. This may be traced."""
        return self.values

    def gathered(self) -> Any:
        """Return the column as one array, which is on the host if the column was sharded."""
        return self.values

    def widest_step(self, rows: Array) -> Array:
        """Return the largest of `column[rows + 1] - column[rows]`."""
        return jnp.max(self.take_step(rows)[1], initial=0)

    def find(self, search: Callable[..., Array], at: Array, start: Array, *key: Array) -> Array:
        """Search from the rows `at` and `start` for the only matching row, or return `MISSING`."""
        return search(self.values, at, start, *key)

    def count(self, counter: Callable[..., Array], start: Array, size: Array, *key: Array) -> Array:
        """Count the rows that `counter` accepts among the `size` rows after `start`."""
        return counter(self.values, start, size, *key)

    def map(self, function: Callable[..., Array], *operands: Any) -> Any:
        """Replace the values on each device by `function(values, first_row, *operands)`."""
        return function(self.values, 0, *operands)

    def scan(self, function: Callable[..., Any]) -> Any:
        """Return `function(values, prefix_sums)`: columns with one more row than this one."""
        return function(self.values, _prefix_sums)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ShardedColumn(Column, meshes.Sharded):
    """A `Column` that is cut into equal shards of consecutive rows, one on each device.

    Every device sees every query. It answers for its own rows and gives zero for the others, so
    one sum over the devices is the exact answer, and no rows move. At least one row of padding
    follows the real `rows`, so that their prefix sums fit the same shards.
    """

    padded: Array
    rows: int = field(metadata={"static": True})
    mesh: Mesh = field(metadata={"static": True})

    @classmethod
    def from_host(cls, values: np.ndarray, mesh: Mesh) -> "ShardedColumn":
        """Copy each shard straight to its device."""
        size = len(values) // mesh.size + 1

        def shard(index: Any) -> np.ndarray:
            real = values[index]
            return real if len(real) == size else np.pad(real, (0, size - len(real)))

        padded = jax.make_array_from_callback((size * mesh.size,), meshes.split(mesh), shard)
        return cls(padded, len(values), mesh)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the whole column, because a mesh is valid in only one process."""
        return np.asarray, (self.gathered(),)

    def __len__(self) -> int:
        return self.rows

    @property
    def rows_per_device(self) -> int:
        return len(self.padded) // self.mesh.size

    @jax.jit(inline=True)
    def take(self, row: Array) -> Array:
        def read(shard: Array, first: Array, row: Array) -> Array:
            return shard.at[row - first].get(mode="fill", fill_value=0, wrap_negative_indices=False)

        return self._sum(read, jnp.clip(row, 0, self.rows - 1).astype(jnp.int32))

    def take_pair(self, one: Array, other: Array) -> tuple[Array, Array]:
        both = self.take(jnp.stack([one, other]))
        return both[0], both[1]

    def take_step(self, row: Array) -> tuple[Array, Array]:
        low, high = self.take_pair(row, row + 1)
        return low, high - low

    def last(self) -> Array:
        return self.take(jnp.int32(self.rows - 1))

    def to_array(self) -> Array:
        return self.take(jnp.arange(self.rows, dtype=jnp.int32))

    def gathered(self) -> np.ndarray:
        return to_host(self.padded)[: self.rows]

    def find(self, search: Callable[..., Array], at: Array, start: Array, *key: Array) -> Array:
        def in_shard(shard: Array, first: Array, at: Array, start: Array, *key: Array) -> Array:
            row = search(shard, jnp.maximum(at - first, 0), start - first, *key)
            return jnp.where(row == MISSING, 0, first + row - MISSING)

        return MISSING + self._sum(in_shard, at, start, *key)

    def count(self, counter: Callable[..., Array], start: Array, size: Array, *key: Array) -> Array:
        def in_shard(shard: Array, first: Array, start: Array, size: Array, *key: Array) -> Array:
            low, high = (jnp.clip(row - first, -1, len(shard) - 1) for row in (start, start + size))
            return counter(shard, low, high - low, *key)

        return self._sum(in_shard, start, size, *key)

    def map(self, function: Callable[..., Array], *operands: Any) -> "ShardedColumn":
        return replace(self, padded=self._shard_map(function, jax.P(AXIS), operands))

    def scan(self, function: Callable[..., Any]) -> Any:
        def in_shard(shard: Array, first: Array) -> Any:
            def prefix_sums(values: Array) -> Array:
                sums = _prefix_sums(values)
                totals, firsts = lax.all_gather((sums[-1], first), AXIS)
                return sums + jnp.sum(totals, where=firsts < first, dtype=jnp.uint32)

            return jax.tree.map(lambda sums: sums[:-1], function(shard, prefix_sums))

        results = self._shard_map(in_shard, jax.P(AXIS), ())
        return jax.tree.map(lambda sums: ShardedColumn(sums, self.rows + 1, self.mesh), results)

    def _sum(self, function: Callable[..., Array], *operands: Any) -> Array:
        return self._shard_map(lambda *given: lax.psum(function(*given), AXIS), jax.P(), operands)

    def _shard_map(self, function: Callable[..., Any], out_specs: jax.P, operands: Any) -> Any:
        in_specs = jax.P(AXIS), jax.P()

        # The functions also serve whole columns, so their loops do not declare what varies.
        @jax.shard_map(mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        def local(shard: Array, operands: Any) -> Any:
            return function(shard, lax.axis_index(AXIS) * len(shard), *operands)

        return local(self.padded, operands)


def as_column(values: Any) -> Column:
    return values if isinstance(values, Column) else Column(values)


def take(column: Any, row: Int[Array, "*n"]) -> Array:
    """Return `column[row]`. `MISSING` reads row 0, which costs no cache miss."""
    return as_column(column).take(row)


@jax.jit(inline=True)
def take_alone(column: Any, row: Int[Array, "*n"]) -> Array:
    """Run `take` in a loop of its own. A CPU overlaps more cache misses in a short loop."""
    read = as_column(column).take
    return tuning.select(_separate, partial(read_alone, read), read, row)


def read_alone(read: Callable[[Array], Array], row: Int[Array, "*n"]) -> Array:
    """Keep `read` in a loop of its own. Unsigned rows need one bound less, which shortens it."""
    unsigned = lax.optimization_barrier(jnp.maximum(row, 0).astype(jnp.uint32))
    return lax.optimization_barrier(read(unsigned))


def windows(values: Array, size: int, row: Integer[Array, "*n"]) -> Array:
    """Read `size` values from each row. A window that overhangs an end is moved inside."""
    axes = lax.GatherDimensionNumbers((row.ndim,), (), (0,))
    return lax.gather(values, row[..., None], axes, (size,), mode="clip")


@jax.jit(inline=True)
def unfused(x: Any) -> Any:
    """Place a barrier to fusion, if the device gains from one."""
    return tuning.select(_separate, lax.optimization_barrier, lambda x: x, x)


def search_loop(steps: int, halve: Callable[[Any, Array], Array], start: Array) -> Array:
    """Apply `halve(step, row)` for each step of a binary search, unrolled if the device gains."""
    loop = partial(lax.fori_loop, 0, steps, halve, start)
    return tuning.select(_unrolled, partial(loop, unroll=True), partial(loop, unroll=False))


def cumulative(values: Integer[Array, " n"]) -> Integer[Array, " n"]:
    def loop(values: Array) -> Array:
        return lax.scan(lambda total, x: (total + x,) * 2, jnp.zeros((), values.dtype), values)[1]

    return tuning.select(_serial, loop, lax.cumsum, values)


@jax.jit(static_argnames=("size", "is_sorted"), inline=True)
def histogram(values: Int[Array, " n"], size: int, is_sorted: bool = False) -> Int[Array, " size"]:
    """Count how often each number below `size` occurs. Other values are ignored."""

    def scatter(values: Array) -> Array:
        return jax.ops.segment_sum(jnp.ones_like(values), values, size, is_sorted)

    def compare(values: Array) -> Array:
        return jnp.stack([jnp.sum(values == k, dtype=jnp.int32) for k in range(size)])

    if size > _FEW_BINS:
        return scatter(values)
    return tuning.select(_serial, scatter, compare, values)


def _prefix_sums(values: Array) -> Array:
    """Return the sum before each row and after the last row, modulo 2**32."""
    return cumulative(jnp.pad(values.astype(jnp.uint32), (1, 0)))


def gathered(tree: Any) -> Any:
    """Gather a model's sharded tables on the host. Every process of a job must make this call."""
    return jax.tree.map(lambda x: as_column(x).gathered(), tree, is_leaf=meshes.is_sharded)
