import jax
import numpy as np

from jaxlm.runtime import meshes


def test_every_kind_of_array_is_replicated(mesh):
    row, values = meshes.flat(mesh), np.arange(8, dtype=np.int32)
    split = jax.device_put(values, meshes.split(row))
    assert (meshes.mesh_of([values, split]), meshes.mesh_of(values)) == (row, None)
    key = jax.random.key(3)
    *arrays, number = meshes.replicate([key, values, jax.device_put(values), split, 0.5], row)
    assert [each.sharding for each in arrays] == [meshes.replicated(row)] * 4
    np.testing.assert_array_equal(jax.random.key_data(arrays[0]), jax.random.key_data(key))
    np.testing.assert_array_equal(arrays[1:], [values] * 3)
    assert isinstance(number, float)
    assert isinstance(meshes.replicate(values, None), jax.Array)
