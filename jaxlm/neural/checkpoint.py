"""Save a training run, and resume it only with the settings that it began with."""

import contextlib
import json
import logging
import os
import re
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import xxhash
from jax.sharding import Mesh

from jaxlm import streams
from jaxlm.errors import InputError
from jaxlm.neural import replicas
from jaxlm.neural.feedforward import FeedForward
from jaxlm.neural.recipe import OPTIMIZER_SETTINGS, Recipe
from jaxlm.runtime import cluster

# A folder that holds a run's last checkpoint. docs/neural.md gives the format.
#
# A checkpoint is written under another name, put on the disk, and renamed. Only then is the one
# before it removed, so that a whole one remains however the process or the disk's room ends.

FORMAT, VERSION = "jaxlm-checkpoint", 1
_UNFINISHED = "jaxlm-unfinished"
_FINISHED = re.compile(r"jaxlm-step-(0|[1-9][0-9]*)")
# What a file manager or a file system leaves in an empty folder.
_LITTER = ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"

Arrays = dict[str, np.ndarray]


def last_step(folder: str) -> int | None:
    """Of the checkpoint in a folder, if any. Refuses a folder that is not new, empty or ours."""
    if not folder or "://" in folder:
        raise InputError(f"Cannot keep checkpoints in '{folder}'; name a folder on a mounted disk.")
    with _writing(folder):
        names = os.listdir(folder) if os.path.lexists(folder) else []
    steps = [int(found[1]) for name in names if (found := _FINISHED.fullmatch(name))]
    if not steps and _UNFINISHED not in names and (others := {*names} - {*_LITTER}):
        raise InputError(
            f"{folder} holds {min(others)} and no checkpoint of jaxlm's; name a new or empty "
            "folder for checkpoints."
        )
    return max(steps, default=None)


@contextlib.contextmanager
def claimed(folder: str) -> Iterator[None]:
    """Make the folder, and keep other runs out of it. The lock ends with the process."""
    last_step(folder)
    with contextlib.ExitStack() as stack:
        with _writing(folder):
            os.makedirs(folder, exist_ok=True)
            if sys.platform != "win32":
                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                _lock(handle, folder)
        yield


def write_checkpoint(folder: str, step: int, settings: dict[str, Any], arrays: Arrays) -> None:
    scratch = Path(folder, _UNFINISHED).absolute()
    try:
        with _writing(folder):
            _tidy(folder)
            scratch.mkdir()
            with _orbax() as checkpointer:
                checkpointer.save(scratch / "arrays", arrays)
            for receipt in scratch.glob("arrays/commit_success.txt"):
                receipt.write_text("")  # it names this path, which is about to change
            paths = sorted(path for path in scratch.rglob("*") if path.is_file())
            files = {path.relative_to(scratch).as_posix(): _digest_file(path) for path in paths}
            record = {"format": FORMAT, "version": VERSION, "settings": settings, "files": files}
            record["checksum"] = _checksum(record)
            (scratch / "run.json").write_text(json.dumps(record, indent=1) + "\n")
            for path in *scratch.rglob("*"), scratch:
                _flush(path)
            scratch.rename(scratch.with_name(f"jaxlm-step-{step}"))
            _flush(scratch.parent)
    finally:
        _tidy(folder)


def read_checkpoint(folder: str) -> tuple[dict[str, Any], Arrays] | None:
    """The settings and arrays of the last checkpoint, if there is one."""
    if (step := last_step(folder)) is None:
        return None
    with _opened(folder, step) as (path, record):
        for name, digest in record["files"].items():
            if not (path / name).is_file() or _digest_file(path / name) != digest:
                raise ValueError(f"{name} is missing or changed")
        with _orbax() as checkpointer:
            return record["settings"], checkpointer.restore(path.absolute() / "arrays")


def read_settings(folder: str) -> dict[str, Any]:
    """The settings of the last checkpoint, which are empty if there is none."""
    if (step := last_step(folder)) is None:
        return {}
    with _opened(folder, step) as (_, record):
        return dict(record["settings"])


@contextlib.contextmanager
def _opened(folder: str, step: int) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Give a checkpoint's path and its checked `run.json`. A failure in the block means damage."""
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
    except Exception as error:  # orbax raises many kinds, `Exception` itself among them
        raise InputError(
            f"The checkpoint {path} is damaged or unreadable ({_cause(error)}). Restore it from a "
            f"copy, or remove {folder} to start again."
        ) from None


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    """For the first process alone, which holds every array whole. It fails by one exception."""
    import orbax.checkpoint as ocp

    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    logger, hook = logging.getLogger("absl"), sys.unraisablehook

    def quiet(lost: Any) -> None:
        if str(lost.exc_value) != "Event loop is closed":
            hook(lost)

    disabled, logger.disabled, sys.unraisablehook = logger.disabled, True, quiet
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer
        sys.unraisablehook = hook  # not after a failure, whose other writes are yet to end
    finally:
        logger.disabled = disabled


def _checksum(record: dict[str, Any]) -> str:
    contents = json.dumps([record["settings"], record["files"]], sort_keys=True)
    return xxhash.xxh3_128_hexdigest(contents.encode())


def _digest_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _tidy(folder: str) -> None:
    """Remove all that is ours but the last checkpoint."""
    with contextlib.suppress(OSError, InputError):
        last = f"jaxlm-step-{last_step(folder)}"
        for path in Path(folder).iterdir():
            if path.name != last and (path.name == _UNFINISHED or _FINISHED.fullmatch(path.name)):
                shutil.rmtree(path, ignore_errors=True)


def _lock(handle: int, folder: str) -> None:
    import fcntl

    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(
            f"Another run is keeping its checkpoints in {folder}; stop it, or name another folder."
        ) from None
    except OSError:  # a network's file system may have no locks
        pass


def _flush(path: Path) -> None:
    if sys.platform != "win32":
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


@contextlib.contextmanager
def _writing(folder: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:  # TensorStore, under orbax, raises the second
        raise InputError(
            f"Cannot write a checkpoint in {folder}: {_cause(error)}. Any earlier one is kept. "
            "Make room, or name a folder that is writable, and run again."
        ) from None


def _cause(error: BaseException) -> str:
    """A few words, where TensorStore would give a page."""
    if code := re.search(r"(?:os_error_code='|OS error )(\d+)", str(error)):
        return os.strerror(int(code[1]))
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    return re.split(r"[\n\[]", str(error))[0].strip()[:120] or type(error).__name__


# What makes a run the same run, so that a checkpoint goes on only as it began.

_START = "starting parameters"
NETWORK = "embedding", "hidden", "activation", "tied", "dropout", "initializer", "dtype"


def describe_run(model: Any, stream: Any, key: Any, recipe: Recipe, valid: Any) -> dict[str, Any]:
    """Values that JSON can hold, by name. A digest is a dictionary, and is never shown."""
    settings = {
        "training data": _digest_ids(stream),
        "validation data": _digest_ids(valid),
        "seed or key": _digest_values(jax.random.key_data(key) if replicas.is_key(key) else key),
        "model": type(model).__name__,
        "vocabulary size": model.alphabet.size,
        "boundary id": model.alphabet.boundary,
        "unknown id": model.alphabet.unknown,
        "context": model.context_size,
        _START: [_sketch(leaf) for leaf in jax.tree.leaves(model)],
    }
    if isinstance(model, FeedForward):
        settings |= {name: getattr(model.network, name) for name in NETWORK}
    settings |= {f.name.replace("_", " "): getattr(recipe, f.name) for f in fields(recipe)}
    settings["negatives"] = recipe.negatives or None
    settings["weight decay"] = 0 if recipe.weight_decay is None else recipe.weight_decay
    if recipe.has_own_optimizer:
        for name in OPTIMIZER_SETTINGS:
            del settings[name.replace("_", " ")]
        # Its arithmetic is spelled otherwise by other versions, and so has another name there.
        name = f"optimizer's settings (JAX {jax.__version__}, optax {optax.__version__})"
        settings |= {"optimizer": "optax", name: _digest_optimizer(recipe.optimizer, model)}
    plain = (dict, list)
    return {n: x if isinstance(x, plain) else np.asarray(x).tolist() for n, x in settings.items()}


def differences(saved: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """In words. A setting that only one of them has is no difference."""
    changed = [name for name, x in given.items() if name != _START and saved.get(name, x) != x]
    if not changed and not _alike(saved[_START], given[_START]):
        return [f"the {_START}"]
    return [
        f"the {name}" + f" (was {saved[name]}, now {given[name]})" * (type(given[name]) is not dict)
        for name in changed
    ]


def _sketch(leaf: Any) -> list[float]:
    """The sum of squares and a few values. A digest would not do: devices round differently."""
    values = np.asarray(leaf).ravel()
    squares = sum(np.square(slab, dtype=float).sum() for slab in streams.slabs(values))
    return np.nan_to_num(np.append(squares, values[:: len(values) // 8 + 1].astype(float))).tolist()


def _alike(saved: list[list[float]], given: list[list[float]]) -> bool:
    return [*map(len, saved)] == [*map(len, given)] and all(
        np.allclose(one, other, rtol=1e-3, atol=1e-6)
        for one, other in zip(saved, given, strict=True)
    )


def _digest_ids(stream: Any) -> dict[str, str]:
    digest = xxhash.xxh3_128()
    for _, part in streams.parts(np.asarray([] if stream is None else stream)):
        digest.update(np.ascontiguousarray(part).data)
    return {"xxh3": digest.hexdigest()}


def _digest_optimizer(optimizer: Any, model: Any) -> dict[str, str]:
    """An optimiser keeps its settings in closures, but they show in the program of a step."""

    def update(model: Any) -> Any:
        extras = {"value": 0.0, "grad": model, "value_fn": optax.tree.sum}
        extended = optax.with_extra_args_support(optimizer)
        return extended.update(model, optimizer.init(model), model, **extras)

    program = jax.make_jaxpr(update)(jax.eval_shape(lambda: model))
    constants = [jax.random.key_data(x) if replicas.is_key(x) else x for x in program.consts]
    return _digest_values(re.sub("0x[0-9a-f]+", "", str(program)), *constants)


def _digest_values(*values: Any) -> dict[str, str]:
    return {"xxh3": xxhash.xxh3_128_hexdigest(b"".join(np.asarray(x).tobytes() for x in values))}


# When a run is saved, and how it resumes. Of many processes, the first alone uses the disk.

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
            array = (
                cluster.gather(own.ravel().view(np.uint8))[0].view(like.dtype).reshape(like.shape)
            )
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
            write_checkpoint(self.folder, state.step, self.settings, arrays)

        if state.step != self.step:
            began = time.monotonic()
            _by_first(write)
            self._note(state.step, began)

    def _note(self, step: int, began: float) -> None:
        now = time.monotonic()
        wait = max(_SECONDS, _RATIO * (now - began)) if self.every is None else self.every
        self.step, self.due = step, now + wait

    def _read(self, start: Any) -> Arrays | None:
        if (found := read_checkpoint(self.folder)) is None:
            return None
        settings, arrays = found
        changes = differences(settings, self.settings)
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
        _by_first(lambda: stack.enter_context(claimed(folder)))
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
    settings = _by_first(lambda: read_settings(folder))
    return dict(json.loads(_from_first(json.dumps(settings))))


def _by_first(work: Callable[[], Any]) -> Any:
    """The others wait and get `None`, or the same error."""
    result, message = None, ""
    try:
        result = work() if cluster.is_first() else None
    except InputError as error:
        message = str(error)
    if message := _from_first(message):
        raise InputError(message)
    return result


def _from_first(text: str) -> str:
    """Every process gets the first one's text."""
    data = np.frombuffer(text.encode(errors="backslashreplace"), np.uint8)
    return cluster.gather(data)[0].tobytes().decode()


def _any(value: int) -> int:
    return int(np.max(cluster.gather(np.array([value], np.int32))))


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
