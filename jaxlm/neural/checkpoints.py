"""A folder that holds a run's last checkpoint. docs/neural.md gives the format.

A checkpoint is written under another name, put on the disk, and renamed. Only then is the one
before it removed, so that a whole one remains however the process or the disk's room ends.
"""

import contextlib
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from jaxlm.errors import InputError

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


def write(folder: str, step: int, settings: dict[str, Any], arrays: Arrays) -> None:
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
            files = {path.relative_to(scratch).as_posix(): _digest(path) for path in paths}
            record = {"format": FORMAT, "version": VERSION, "settings": settings, "files": files}
            record["checksum"] = _checksum(record)
            (scratch / "run.json").write_text(json.dumps(record, indent=1) + "\n")
            for path in *scratch.rglob("*"), scratch:
                _flush(path)
            scratch.rename(scratch.with_name(f"jaxlm-step-{step}"))
            _flush(scratch.parent)
    finally:
        _tidy(folder)


def read(folder: str) -> tuple[dict[str, Any], Arrays] | None:
    """The settings and arrays of the last checkpoint, if there is one."""
    if (step := last_step(folder)) is None:
        return None
    with _opened(folder, step) as (path, record):
        for name, digest in record["files"].items():
            if not (path / name).is_file() or _digest(path / name) != digest:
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


def _digest(path: Path) -> str:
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
