"""When a run is saved, and how it resumes. Of many processes, the first alone uses the disk."""

import contextlib
import json
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxlm import hosts
from jaxlm.errors import InputError
from jaxlm.neural import checkpoints, identity, replicas

# By default a run is saved once a minute, unless that would take over a twentieth of its time.
_SECONDS, _RATIO = 60, 20


class Saver:
    """Keeps a state, which is any pytree with a `step`. `saving` makes one."""

    def __init__(self, folder: str, every: float | None, settings: dict[str, Any]) -> None:
        self.folder, self.every, self.settings = folder, every, settings
        self.heard, self.stopped_by, self.step, self.due = 0, 0, -1, 0.0

    def resume(self, start: Any, mesh: Mesh | None) -> Any:
        """The saved state, for which `start` is given up. If there is none, `start` is saved."""
        began = time.monotonic()
        arrays = _by_first(lambda: self._read(start))
        if not _any(arrays is not None):
            self.save(start)
            return start

        def restore(name: str, leaf: Any) -> Any:
            like = _raw(leaf)
            own = arrays.pop(name, np.zeros(0)) if arrays else np.zeros(0)
            array = hosts.gather(own.ravel().view(np.uint8))[0].view(like.dtype).reshape(like.shape)
            if not isinstance(leaf, jax.Array):
                return array.copy() if like.ndim else array.item()
            if replicas.is_key(leaf):
                array = jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
            leaf.delete()
            return replicas.place(array, mesh)

        leaves = [restore(name, leaf) for name, leaf in _named(start)]
        state = jax.tree.unflatten(jax.tree.structure(start), leaves)
        self._note(state.step, began)
        return state

    def stops(self, state: Any) -> bool:
        """Between calls: save if it is time to, and tell whether any process has had a signal."""
        self.stopped_by = _any(self.heard)
        if _any(time.monotonic() >= self.due):
            self.save(state)
        return bool(self.stopped_by)

    def save(self, state: Any) -> None:
        def write() -> None:
            arrays = {name: np.asarray(leaf) for name, leaf in _stored(state).items()}
            checkpoints.write(self.folder, state.step, self.settings, arrays)

        if state.step != self.step:
            began = time.monotonic()
            _by_first(write)
            self._note(state.step, began)

    def _note(self, step: int, began: float) -> None:
        now = time.monotonic()
        wait = max(_SECONDS, _RATIO * (now - began)) if self.every is None else self.every
        self.step, self.due = step, now + wait

    def _read(self, start: Any) -> checkpoints.Arrays | None:
        if (found := checkpoints.read(self.folder)) is None:
            return None
        settings, arrays = found
        changes = identity.differences(settings, self.settings)
        if not changes and _shapes(arrays) != _shapes(_stored(start)):
            changes = ["the shapes or types of the parameters and the optimiser's state"]
        if changes:
            raise InputError(
                f"The checkpoint in {self.folder} is of another run. What differs: "
                f"{'; '.join(changes)}. Resume it as it began, or name a new folder."
            )
        return arrays


@contextlib.contextmanager
def saving(folder: str, every: float | None, describe: Callable[[], Any]) -> Iterator[Saver]:
    """Within the block, Ctrl-C and SIGTERM are only noted. They take effect after it."""
    with contextlib.ExitStack() as stack:
        _by_first(lambda: stack.enter_context(checkpoints.claimed(folder)))
        saver = Saver(folder, every, _by_first(describe) or {})
        for number in signal.SIGINT, signal.SIGTERM:
            ours = threading.current_thread() is threading.main_thread()
            if ours and signal.getsignal(number) not in (signal.SIG_IGN, None):
                before = signal.signal(number, lambda n, _: setattr(saver, "heard", n))
                stack.callback(signal.signal, number, before)
        yield saver
    if heard := saver.stopped_by or saver.heard:
        signal.raise_signal(heard)
        # Even if its handler returns, the run is unfinished, and must not pass for a result.
        raise KeyboardInterrupt if heard == signal.SIGINT else SystemExit(128 + heard)


def saved_settings(folder: str) -> dict[str, Any]:
    """The settings of the run that a folder holds, if any, on every process."""
    settings = _by_first(lambda: checkpoints.read_settings(folder))
    return dict(json.loads(_from_first(json.dumps(settings))))


def _by_first(work: Callable[[], Any]) -> Any:
    """The others wait and get `None`, or the same error."""
    result, message = None, ""
    try:
        result = work() if hosts.is_first() else None
    except InputError as error:
        message = str(error)
    if message := _from_first(message):
        raise InputError(message)
    return result


def _from_first(text: str) -> str:
    """Every process gets the first one's text."""
    data = np.frombuffer(text.encode(errors="backslashreplace"), np.uint8)
    return hosts.gather(data)[0].tobytes().decode()


def _any(value: int) -> int:
    return int(np.max(hosts.gather(np.array([value], np.int32))))


def _named(state: Any) -> list[tuple[str, Any]]:
    """Each leaf, by its number and its path."""
    return [
        (re.sub(r"\W+", ".", f"{n}{jax.tree_util.keystr(path)}", flags=re.A).rstrip("."), leaf)
        for n, (path, leaf) in enumerate(jax.tree.leaves_with_path(state))
    ]


def _stored(state: Any) -> dict[str, Any]:
    """Orbax takes no empty array."""
    return {name: _raw(leaf) for name, leaf in _named(state) if np.size(leaf)}


def _raw(leaf: Any) -> Any:
    if replicas.is_key(leaf):
        return jax.random.key_data(leaf)
    return np.asarray(leaf, np.int64) if isinstance(leaf, int) else leaf


def _shapes(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}
