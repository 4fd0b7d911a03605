"""A table cut into equal runs of rows, one on each device of a mesh.

Every device sees every query. It answers for the rows that it holds and gives zero for the others,
so one sum over the devices is the exact answer, and no rows move.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxlm.runtime import meshes
from jaxlm.runtime.meshes import AXIS
from jaxlm.runtime.transfers import to_host


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ShardedTable(meshes.Sharded):
    """`rows` rows, then at least one of padding, which leaves room for their running sums."""

    padded: Array
    rows: int = field(metadata={"static": True})
    mesh: Mesh = field(metadata={"static": True})

    @classmethod
    def of(cls, table: np.ndarray, mesh: Mesh) -> "ShardedTable":
        """Each run goes from the host straight to its device."""
        size = len(table) // mesh.size + 1

        def run(index: Any) -> np.ndarray:
            real = table[index]
            return real if len(real) == size else np.pad(real, (0, size - len(real)))

        padded = jax.make_array_from_callback((size * mesh.size,), meshes.split(mesh), run)
        return cls(padded, len(table), mesh)

    def __reduce__(self) -> tuple[Any, ...]:
        """A mesh belongs to one process, so a pickle holds the whole table instead."""
        return np.asarray, (self.whole(),)

    def __len__(self) -> int:
        return self.rows

    @property
    def ndim(self) -> int:
        return self.padded.ndim

    def whole(self) -> np.ndarray:
        """On the host."""
        return to_host(self.padded)[: self.rows]

    @jax.jit(inline=True)
    def take(self, row: Int[Array, "*n"]) -> Array:
        """`table[row]`, with rows clipped to the table."""

        def own(run: Array, first: Array, row: Array) -> Array:
            return run.at[row - first].get(mode="fill", fill_value=0, wrap_negative_indices=False)

        return self.summed(own, jnp.clip(row, 0, self.rows - 1))

    def summed(self, own: Callable[..., Array], *queries: Any) -> Array:
        """The sum over the devices of `own(run, its first row, *queries)`."""
        return self._on_runs(lambda *given: lax.psum(own(*given), AXIS), jax.P(), queries)

    def mapped(self, own: Callable[..., Array], *queries: Any) -> "ShardedTable":
        """With each run replaced by `own(run, its first row, *queries)`."""
        return replace(self, padded=self._on_runs(own, jax.P(AXIS), queries))

    def _on_runs(self, own: Callable[..., Array], result: jax.P, queries: Any) -> Array:
        given = jax.P(AXIS), jax.P()

        # Unchecked: the loops in `own` serve whole tables too, and do not say what varies.
        @jax.shard_map(mesh=self.mesh, in_specs=given, out_specs=result, check_vma=False)
        def local(run: Array, queries: Any) -> Array:
            return own(run, lax.axis_index(AXIS) * len(run), *queries)

        return local(self.padded, queries)


@jax.jit
def filled(table: Any, start: int | Array, size: int | Array, value: int | Array) -> Any:
    """A table, sharded or not, with `value` in the `size` rows from `start`."""

    def own(run: Array, first: int | Array, start: Array, size: Array, value: Array) -> Array:
        offsets = first - start + jnp.arange(len(run), dtype=jnp.int32)
        return jnp.where((offsets >= 0) & (offsets < size), value, run)

    change: Any = start, size, value
    return table.mapped(own, *change) if isinstance(table, ShardedTable) else own(table, 0, *change)


def rows_per_device(table: Any) -> int:
    return len(table.padded) // table.mesh.size if isinstance(table, ShardedTable) else len(table)
