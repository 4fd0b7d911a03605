"""Keep a model on the host until it is needed on a device.

Reading a model therefore starts no JAX backend, and the process can still fork. On a CPU, JAX
adopts the n-gram tables without a copy, so forked workers share them with their parent.
"""

import threading
from typing import Any

import jax

from jaxlm import forks
from jaxlm.model import Model
from jaxlm.ngram import sharding


class Placement:
    """A model, and whether its NumPy arrays have yet to go to the device.

    `held` is the model as it is now. Its kind, shapes and settings can be read without JAX.
    """

    def __init__(self, model: Model, pending: bool = True) -> None:
        self.held, self._pending = model, pending
        self._device, self._lock = jax.config.jax_default_device, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling must neither compute nor fail: a `Pool` would wait for ever for that task."""
        return Placement, (jax.device_get(sharding.gathered(self.held)),)

    def placed(self) -> Model:
        """The model on the device that had been chosen when it was read, or else the default."""
        forks.check()
        with self._lock:
            if self._pending:
                self.held, self._pending = self._moved(), False
        return self.held

    def _moved(self) -> Model:
        """The result is kept, so it must not depend on a `jit` or a mesh around the first use."""
        device = self._device or jax.config.jax_default_device
        with jax.core.eval_context(), jax.set_mesh(None), jax.default_device(device):
            return sharding.placed(self.held)
