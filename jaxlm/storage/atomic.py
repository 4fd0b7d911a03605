"""Write a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxlm.errors import InputError

PathLike = str | os.PathLike[str]

_in_use: set[Path] = set()


def check_writable(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Find out now, not after the work, that `path` cannot be written or is one of the inputs."""
    with _staging(path):
        for source in inputs:
            if _same_file(source, path):
                raise InputError(f"Writing {path} would overwrite {source}; choose another name.")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Give a scratch file that takes the place of `path` once the block ends without an error."""
    with _staging(path) as (scratch, target):
        mode = (target if target.exists() else scratch).stat().st_mode
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.chmod(mode)
        scratch.replace(target)


def abandon() -> None:
    """Remove every unfinished file, from any thread of a process that is about to end abruptly."""
    for folder in tuple(_in_use):
        # Under another name first, so that a writer can put nothing more into it.
        with contextlib.suppress(OSError):
            shutil.rmtree(folder.rename(f"{folder}-gone"))


def _same_file(source: PathLike, path: PathLike) -> bool:
    try:
        return os.path.samestat(os.stat(0 if source == "-" else source), os.stat(path))
    except OSError:  # one of them is yet to be written
        return os.path.realpath(source) == os.path.realpath(path)


@contextlib.contextmanager
def _staging(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """An empty file on the target's disk, in a folder of its own that is always removed."""
    target = Path(os.path.realpath(path))  # a link keeps pointing at the new file
    folder = target.parent / f".jaxlm-{secrets.token_hex(8)}"
    try:
        if os.path.basename(path) in ("", "-") or (os.path.exists(path) and not target.is_file()):
            raise InputError(f"Cannot write '{path}': it is a folder or a stream. Name a file.")
        if target.exists() and not os.access(target, os.W_OK):
            raise InputError(f"Cannot write {path}: it is read-only. Choose another name.")
        _in_use.add(folder)
        folder.mkdir()
        (folder / target.name).touch()
        yield folder / target.name, target
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Choose a folder that exists, is "
            "writable and has room."
        ) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        _in_use.discard(folder)
