"""Many devices as one row, over which work and tables are split."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxlm.errors import InputError

AXIS = "devices"


def flat(mesh: Any) -> Mesh | None:
    """The devices of a user's mesh, of any shape, along `AXIS`."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise InputError(
            f"The mesh is a {type(mesh).__name__}; give one such as "
            'jax.make_mesh((jax.device_count(),), ("devices",)).'
        )
    return Mesh(np.ravel(mesh.devices), (AXIS,))


def split(mesh: Mesh) -> NamedSharding:
    """Equal parts of the first axis."""
    return NamedSharding(mesh, jax.P(AXIS))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, jax.P())
