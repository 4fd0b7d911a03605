"""Save a training run, and resume it only with the settings that it started with.

A folder holds the run's latest checkpoint, in the format of docs/formats.md. A new checkpoint is
written under a temporary name, flushed and renamed, and only then is the previous one removed. A
complete checkpoint therefore survives a kill or a full disk. In a job of many processes, only the
first uses the folder.
"""

import contextlib
import hashlib
import json
import math
import os
import re
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import flax
import jax
import numpy as np
import optax
import xxhash
from jax.sharding import Mesh

from jaxlm import streams
from jaxlm.errors import InputError, check_interval
from jaxlm.model import Composite, is_key
from jaxlm.neural import softmax
from jaxlm.neural.adapter import Adapter
from jaxlm.neural.batches import examples
from jaxlm.neural.freezing import partition
from jaxlm.runtime import cluster, devices, meshes

FORMAT, VERSION = "jaxlm-checkpoint", 1
_UNFINISHED = "jaxlm-unfinished"
_FINISHED = re.compile(r"jaxlm-step-(0|[1-9][0-9]*)")
# A file manager or a file system may leave these in an empty folder.
_IGNORED_FILES = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}
_INITIAL_PARAMETERS = "starting parameters"
# The settings that a checkpoint records only if they have another value.
_IMPLIED: dict[str, Any] = {"loss": "the cross-entropy", "triggers": 0}
# By default a run is saved once a minute, unless that would take over a twentieth of its time.
_DEFAULT_SECONDS, _MIN_TRAINING_TO_SAVING_RATIO = 60, 20

Arrays = dict[str, np.ndarray]


class Checkpointer:
    """Saves and restores a state, which is a pytree with a `step`. `checkpointing` creates one."""

    def __init__(self, folder: str, every: float | None, settings: dict[str, Any]) -> None:
        self._folder, self._every, self._settings = folder, every, settings
        self._saved_step, self._next_save = -1, 0.0
        self.received_signal = 0

    def restore_or_start(self, initial_state: Callable[[], Any], mesh: Mesh | None) -> Any:
        """Return the saved state. If there is none, save the initial state and return that."""
        state, started = initial_state(), time.monotonic()
        arrays = _on_first_process(lambda: self._read(state))
        if not cluster.gather_json(arrays is not None)[0]:
            self.save(state)
            return state

        def restore(number: int, leaf: Any) -> Any:
            like, own = _as_array(leaf), (arrays or {}).pop(str(number), np.zeros(0))
            array: Any = cluster.gather(own.ravel().view(np.uint8))[0]
            array = array.view(like.dtype).reshape(like.shape)
            if not isinstance(leaf, jax.Array):
                return array.copy() if like.ndim else array.item()
            if is_key(leaf):
                array = jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
            leaf.delete()  # The device may not have the memory for two states.
            return meshes.replicate(array, mesh)

        leaves = [restore(number, leaf) for number, leaf in enumerate(jax.tree.leaves(state))]
        state = jax.tree.unflatten(jax.tree.structure(state), leaves)
        self._schedule_next_save(state.step, started)
        return state

    def is_interrupted(self) -> bool:
        """Return whether any process of the job has received Ctrl-C or SIGTERM."""
        if number := max(cluster.gather_json(self.received_signal)):
            self.received_signal = number
        return bool(number)

    def save_if_due(self, state: Any) -> None:
        if any(cluster.gather_json(time.monotonic() >= self._next_save)):
            self.save(state)

    def save(self, state: Any) -> None:
        def write() -> None:
            arrays = {name: np.asarray(leaf) for name, leaf in _stored_arrays(state).items()}
            write_checkpoint(self._folder, state.step, self._settings, arrays)

        if state.step != self._saved_step:
            started = time.monotonic()
            _on_first_process(write)
            self._schedule_next_save(state.step, started)

    def _schedule_next_save(self, step: int, started: float) -> None:
        now = time.monotonic()
        default = max(_DEFAULT_SECONDS, _MIN_TRAINING_TO_SAVING_RATIO * (now - started))
        self._saved_step = step
        self._next_save = now + (default if self._every is None else self._every)

    def _read(self, like: Any) -> Arrays | None:
        if (found := read_checkpoint(self._folder)) is None:
            return None
        settings, arrays = found[0], _by_number(found[1])
        changes = differences(settings, self._settings)
        if not changes and _shapes(arrays) != _shapes(_by_number(_stored_arrays(like))):
            changes = ["which leaves are trained, or their shapes or types, or the optimizer"]
        if changes:
            raise InputError(
                f"The checkpoint in {self._folder} belongs to another run. What differs: "
                f"{'; '.join(changes)}. Resume it with its original settings, or name a new folder."
            )
        return arrays


@contextlib.contextmanager
def checkpointing(
    folder: str, every: float | None, describe: Callable[[], dict[str, Any]]
) -> Iterator[Checkpointer]:
    """Lock the folder, and defer Ctrl-C and SIGTERM until the end of the block."""
    with contextlib.ExitStack() as stack:
        _on_first_process(lambda: stack.enter_context(locked(folder)))
        checkpointer = Checkpointer(folder, every, _on_first_process(describe) or {})

        def defer(number: int, _: object) -> None:
            checkpointer.received_signal = number

        is_main = threading.current_thread() is threading.main_thread()
        for number in signal.SIGINT, signal.SIGTERM:
            if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None):
                stack.callback(signal.signal, number, signal.signal(number, defer))
        yield checkpointer
    if received := checkpointer.received_signal:
        signal.raise_signal(received)
        # Even if the handler returns, an unfinished run must not be mistaken for a result.
        raise KeyboardInterrupt if received == signal.SIGINT else SystemExit(128 + received)


def check_checkpoint_interval(checkpoint: object, every: float | None) -> None:
    if every is not None:
        check_interval("`checkpoint_every`", every, 0, math.inf, "[)")
        if checkpoint is None:
            raise InputError("`checkpoint_every` needs a checkpoint folder; give `checkpoint` too.")


def saved_settings(folder: str) -> dict[str, Any]:
    """Return the settings of the run in a folder on every process, or `{}` if there is no run."""

    def read() -> dict[str, Any]:
        if (step := last_step(folder)) is None:
            return {}
        with _open_checkpoint(folder, step) as (_, record):
            return dict(record["settings"])

    return dict(cluster.gather_json(_on_first_process(read))[0])


def _on_first_process(work: Callable[[], Any]) -> Any:
    """Run `work` on the first process. The others wait, and get `None` or the same error."""
    result, message = None, ""
    try:
        result = work() if cluster.is_first() else None
    except InputError as error:
        message = str(error)
    if message := cluster.gather_json(message)[0]:
        raise InputError(message)
    return result


def _named_leaves(state: Any) -> list[tuple[str, Any]]:
    """Name each leaf by its number and its path, as in `22.model.params.embedding`."""
    return [
        (re.sub(r"\W+", ".", f"{n}{jax.tree_util.keystr(path)}", flags=re.A).rstrip("."), leaf)
        for n, (path, leaf) in enumerate(jax.tree.leaves_with_path(state))
    ]


def _stored_arrays(state: Any) -> dict[str, Any]:
    """Orbax cannot store empty arrays, so they are left out."""
    return {name: _as_array(leaf) for name, leaf in _named_leaves(state) if np.size(leaf)}


def _by_number(arrays: dict[str, Any]) -> dict[str, Any]:
    """Drop the paths from the names, so that renaming a field does not spoil a checkpoint."""
    return {name.partition(".")[0]: array for name, array in arrays.items()}


def _as_array(leaf: Any) -> Any:
    if is_key(leaf):
        return jax.random.key_data(leaf)
    return np.asarray(leaf, np.int64) if isinstance(leaf, int) else leaf


def _shapes(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}


def describe_run(model: Any, stream: Any, key: Any, valid: Any, recipe: Any) -> dict[str, Any]:
    """Return the JSON values that identify a run. `recipe` is the result of `describe_recipe`."""
    settings = {
        "training data": _digest_ids(stream),
        "validation data": _digest_ids(valid),
        "seed or key": _digest_values(_as_array(key)),
        "model": type(model).__name__,
        "vocabulary size": model.alphabet.size,
        "boundary id": model.alphabet.boundary,
        "unknown id": model.alphabet.unknown,
        "context": model.context_size,
        _INITIAL_PARAMETERS: [_sketch(leaf) for leaf in jax.tree.leaves(model)],
    }
    if isinstance(model, softmax.SoftmaxModel):
        settings |= model.settings
    settings |= recipe
    params, constants = partition(model, settings.pop("frozen", None))
    if constants is not None:
        leaves = jax.tree.leaves(params, is_leaf=lambda leaf: leaf is None)
        settings["choice of frozen leaves"] = _digest_values([leaf is None for leaf in leaves])
    if (loss := settings.pop("loss", None)) is not None:
        settings["loss"] = "a custom function"
    if loss is not None or isinstance(model, Adapter | Composite):
        where = f"JAX {jax.__version__}, Flax {flax.__version__}, {devices.current().platform}"
        settings[f"computation of the loss ({where})"] = _digest_loss(loss or softmax.loss, model)
    if not isinstance(optimizer := recipe["optimizer"], str):
        # Other versions trace to other programs, so they use another name and are not compared.
        name = f"optimizer's settings (JAX {jax.__version__}, optax {optax.__version__})"
        settings |= {"optimizer": "optax", name: _digest_optimizer(optimizer, params)}
    plain = (dict, list)
    return {n: x if isinstance(x, plain) else np.asarray(x).tolist() for n, x in settings.items()}


def differences(saved: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """Describe how two runs differ. A setting that only one of them has is not a difference."""
    changes, saved = [], _IMPLIED | saved
    for name, value in (_IMPLIED | given).items():
        if name != _INITIAL_PARAMETERS and saved.get(name, value) != value:
            # A dictionary is a digest, which would tell the user nothing.
            values = "" if isinstance(value, dict) else f" (was {saved[name]}, now {value})"
            changes.append(f"the {name}{values}")
    if changes or _sketches_match(saved[_INITIAL_PARAMETERS], given[_INITIAL_PARAMETERS]):
        return changes
    return [f"the {_INITIAL_PARAMETERS}"]


def _sketch(leaf: Any) -> list[float]:
    """Return the sum of squares and a few values. A digest would depend on a device's rounding."""
    values = np.asarray(_as_array(leaf)).ravel()
    squares = sum(np.square(slab, dtype=float).sum() for slab in streams.slabs(values))
    return np.nan_to_num(np.append(squares, values[:: len(values) // 8 + 1].astype(float))).tolist()


def _sketches_match(saved: list[list[float]], given: list[list[float]]) -> bool:
    if [*map(len, saved)] != [*map(len, given)]:
        return False
    return all(np.allclose(*pair, rtol=1e-3, atol=1e-6) for pair in zip(saved, given, strict=True))


def _digest_ids(stream: Any) -> dict[str, str]:
    digest = xxhash.xxh3_128()
    for slab in streams.slabs(np.asarray([] if stream is None else stream)):
        digest.update(np.ascontiguousarray(slab, np.int32).data)
    return {"xxh3": digest.hexdigest()}


def _digest_optimizer(optimizer: Any, model: Any) -> dict[str, str]:
    """An optimizer hides its settings in closures, but they appear in the jaxpr of an update."""

    def update(model: Any) -> Any:
        extras = {"value": 0.0, "grad": model, "value_fn": optax.tree.sum}
        extended = optax.with_extra_args_support(optimizer)
        return extended.update(model, optimizer.init(model), model, **extras)

    return _digest_program(update, model)


def _digest_loss(loss: Callable[..., Any], model: Any) -> dict[str, str]:
    def of_stream(model: Any, stream: Any) -> Any:
        return loss(model, examples(model, stream), jax.random.key(0))

    return _digest_program(of_stream, model, np.zeros(2, np.int32))


def _digest_program(function: Callable[..., Any], *arguments: Any) -> dict[str, str]:
    jaxpr = jax.make_jaxpr(function)(*jax.eval_shape(lambda: arguments))
    return _digest_values(re.sub("0x[0-9a-f]+", "", str(jaxpr)), *map(_as_array, jaxpr.consts))


def _digest_values(*values: Any) -> dict[str, str]:
    return {"xxh3": xxhash.xxh3_128_hexdigest(b"".join(np.asarray(x).tobytes() for x in values))}


def last_step(folder: str) -> int | None:
    """Return the step of a folder's checkpoint, if any. Refuse a folder with only other files."""
    if not folder or "://" in folder:
        raise InputError(f"Cannot keep checkpoints in '{folder}'; name a folder on a mounted disk.")
    with _write_errors(folder):
        names = os.listdir(folder) if os.path.lexists(folder) else []
    steps = [int(found[1]) for name in names if (found := _FINISHED.fullmatch(name))]
    if not steps and _UNFINISHED not in names and (others := {*names} - _IGNORED_FILES):
        raise InputError(
            f"{folder} holds {min(others)} and no checkpoint of jaxlm's; name a new or empty "
            "folder for checkpoints."
        )
    return max(steps, default=None)


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    """Create the folder and keep other runs out of it. The lock does not outlive the process."""
    last_step(folder)
    with contextlib.ExitStack() as stack:
        with _write_errors(folder):
            os.makedirs(folder, exist_ok=True)
            if sys.platform != "win32":
                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                _lock(handle, folder)
        yield


def write_checkpoint(folder: str, step: int, settings: dict[str, Any], arrays: Arrays) -> None:
    scratch = Path(folder, _UNFINISHED).absolute()
    try:
        with _write_errors(folder):
            _remove_all_but_latest(folder)
            scratch.mkdir()
            with _orbax() as checkpointer:
                checkpointer.save(scratch / "arrays", arrays)
            for marker in scratch.glob("arrays/commit_success.txt"):
                marker.write_text("")  # It names the temporary path.
            paths = sorted(path for path in scratch.rglob("*") if path.is_file())
            files = {path.relative_to(scratch).as_posix(): _digest_file(path) for path in paths}
            record = {"format": FORMAT, "version": VERSION, "settings": settings, "files": files}
            record["checksum"] = _checksum(record)
            (scratch / "run.json").write_text(json.dumps(record, indent=1) + "\n")
            for path in *scratch.rglob("*"), scratch:
                _fsync(path)
            scratch.rename(scratch.with_name(f"jaxlm-step-{step}"))
            _fsync(scratch.parent)
    finally:
        _remove_all_but_latest(folder)


def read_checkpoint(folder: str) -> tuple[dict[str, Any], Arrays] | None:
    """Return the settings and arrays of the latest checkpoint, if there is one."""
    if (step := last_step(folder)) is None:
        return None
    with _open_checkpoint(folder, step) as (path, record):
        for name, digest in record["files"].items():
            if not (path / name).is_file() or _digest_file(path / name) != digest:
                raise ValueError(f"{name} is missing or changed")
        with _orbax() as checkpointer:
            return record["settings"], checkpointer.restore(path.absolute() / "arrays")


@contextlib.contextmanager
def _open_checkpoint(folder: str, step: int) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield a checkpoint's path and its checked `run.json`. An error in the block means damage."""
    path = Path(folder, f"jaxlm-step-{step}")
    try:
        record = json.loads((path / "run.json").read_bytes())
        if record["format"] == FORMAT and record["version"] > VERSION:
            raise InputError(
                f"{path} has version {record['version']} of the checkpoint format, and this jaxlm "
                f"reads up to {VERSION}; upgrade jaxlm."
            )
        if (record["format"], record["version"]) != (FORMAT, VERSION):
            raise ValueError("run.json names no known format")
        if record["checksum"] != _checksum(record):
            raise ValueError("run.json has the wrong checksum")
        yield path, record
    except (InputError, MemoryError, ImportError):
        raise
    except Exception as error:  # Orbax raises many kinds, including `Exception` itself.
        raise InputError(
            f"The checkpoint {path} is damaged or unreadable ({_short_cause(error)}). Restore it "
            f"from a copy, or remove {folder} to start again."
        ) from None


def _orbax() -> Any:
    """Return an orbax checkpointer for the first process alone, which holds every array whole."""
    import orbax.checkpoint as ocp

    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _checksum(record: dict[str, Any]) -> str:
    contents = json.dumps([record["settings"], record["files"]], sort_keys=True)
    return xxhash.xxh3_128_hexdigest(contents.encode())


def _digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _remove_all_but_latest(folder: str) -> None:
    with contextlib.suppress(OSError, InputError):
        latest = f"jaxlm-step-{last_step(folder)}"
        for path in Path(folder).iterdir():
            if path.name != latest and (path.name == _UNFINISHED or _FINISHED.fullmatch(path.name)):
                shutil.rmtree(path, ignore_errors=True)


def _lock(handle: int, folder: str) -> None:
    import fcntl

    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(
            f"Another run is keeping its checkpoints in {folder}; stop it, or name another folder."
        ) from None
    except OSError:  # A network file system may not support locks.
        pass


def _fsync(path: Path) -> None:
    if sys.platform != "win32":
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


@contextlib.contextmanager
def _write_errors(folder: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:  # TensorStore, which orbax uses, raises `ValueError`.
        raise InputError(
            f"Cannot write a checkpoint in {folder}: {_short_cause(error)}. Any earlier one is "
            "kept. Free some space, or name a folder that is writable, and run again."
        ) from None


def _short_cause(error: BaseException) -> str:
    """Reduce an error to a few words. TensorStore's messages fill a page."""
    if code := re.search(r"(?:os_error_code='|OS error )(\d+)", str(error)):
        return os.strerror(int(code[1]))
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    return re.split(r"[\n\[]", str(error))[0].strip()[:120] or type(error).__name__
