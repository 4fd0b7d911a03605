"""Write output files atomically without overwriting anything of value, and format output values.

The command line imports this module to start up, so it does not load NumPy or PyArrow.
"""

import base64
import contextlib
import json
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxlm.errors import InputError
from jaxlm.io import formats
from jaxlm.io.formats import Kind
from jaxlm.io.sources import compression_for, inner_suffix

PathLike = str | os.PathLike[str]

# An ARPA file of this name goes to standard output.
STDOUT = "-"
NO_ZEROS_IN_ARPA = (
    "ARPA cannot hold an mle model, or any with back-off weights of zero; use another smoothing "
    "method, or a .jaxlm file."
)
KENLM_SUFFIXES = ".bin", ".binary", ".klm", ".trie", ".mmap"
_FOREIGN_SUFFIXES = *KENLM_SUFFIXES, ".zip", ".lz4", ".7z", ".txt"

_VALUABLE = formats.MODEL, formats.ARPA, formats.COUNTS, formats.TOKENIZER, formats.PLOT
# Compressed or restored data and splits may replace any file that is not of a valuable kind.
BYTES = Kind("an ordinary file", lambda *file: not any(kind.matches(*file) for kind in _VALUABLE))
TEXT = BYTES._replace(name="a text")
# The trainer checks the contents of this folder whenever it opens it.
CHECKPOINTS = Kind("a folder of checkpoints", lambda *_: False)

_staging_folders: set[Path] = set()


class Output(str):
    """A path that has passed `guard`, with the arguments that `replacing` needs to repeat it."""

    others: tuple[str, ...] = ()
    replace_existing: bool = True


def guard(
    path: PathLike,
    kind: Kind,
    others: Iterable[PathLike | None] = (),
    *,
    replace_existing: bool = True,
) -> Output:
    """Refuse an output that cannot be written, or whose writing would lose or corrupt data.

    Call it before the work, and save to the path that it returns. `replacing` calls it again just
    before it renames the finished file.

    Args:
        path: Where the output goes.
        kind: What the output is. It replaces only an empty file, or a file of this kind.
        others: The command's inputs, which may be folders, and its other outputs.
        replace_existing: If false, any file at `path` is refused.
    """
    output = Output(os.fspath(path))
    output.others = tuple(os.fspath(other) for other in others if other is not None)
    output.replace_existing = replace_existing
    if _is_stdout(output, kind):
        return output
    if output.split(os.sep)[0] == STDOUT:  # The rest of the path may be a file in an output folder.
        raise InputError(f"Cannot write {kind.name} to standard output; give a name in place of -.")
    for other in output.others:
        _check_apart(output, kind, other)
    if kind is CHECKPOINTS:
        return output
    with _staging(output) as (_, target):
        if not target.exists():
            return output
        if target.stat().st_size and not formats.kind_of(str(target), [kind]):
            raise InputError(
                f"{path} exists and is not {kind.name}; remove it, or choose another name."
            )
    if not replace_existing:
        raise _exists(output, kind)
    return output


@contextlib.contextmanager
def replacing(path: PathLike, kind: Kind, source: os.stat_result | None = None) -> Iterator[Path]:
    """Yield a scratch file that replaces `path` when the block ends without an error.

    The file gets the permissions of the one that it replaces, or else those of any new file. Given
    the status of a `source` file, only those who can read the source can read the result.
    """
    rules = path if isinstance(path, Output) else Output(os.fspath(path))
    guard(path, kind, rules.others, replace_existing=rules.replace_existing)
    with _staging(path) as (scratch, target):
        mode = (target if target.exists() else scratch).stat().st_mode
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.chmod(mode & _allowed_by(source, scratch) if source else mode)
        guard(path, kind, rules.others, replace_existing=rules.replace_existing)
        if not rules.replace_existing:
            try:  # If several writers have passed the guard, only one can create the file.
                target.touch(exist_ok=False)
            except FileExistsError:
                raise _exists(rules, kind) from None
        scratch.replace(target)


@contextlib.contextmanager
def writing(path: PathLike, kind: Kind) -> Iterator[Callable[[memoryview], object]]:
    """Yield a function that writes to the file that will replace `path`, or to standard output."""
    if not _is_stdout(path, kind):
        with replacing(path, kind) as scratch, scratch.open("wb") as file:
            yield file.write
        return
    if not hasattr(sys.stdout, "buffer"):
        raise InputError("Standard output takes no bytes here, as in a notebook. Name a file.")
    sys.stdout.flush()
    yield _write_to_stdout
    sys.stdout.flush()


def _write_to_stdout(data: memoryview) -> None:
    """Write all of `data`. An unbuffered pipe takes only part of it if the job is suspended."""
    while data:
        data = data[sys.stdout.buffer.write(data) :]


def abandon() -> None:
    """Remove every unfinished file, from any thread of a process that is about to end abruptly."""
    for folder in tuple(_staging_folders):
        # Rename the folder first, so that a writer cannot add anything to it.
        with contextlib.suppress(OSError):
            shutil.rmtree(folder.rename(f"{folder}-gone"))


def _is_stdout(path: PathLike, kind: Kind) -> bool:
    return kind is formats.ARPA and path == STDOUT


def _check_apart(path: str, kind: Kind, other: str) -> None:
    """Refuse an output that would overwrite `other`, or become part of its corpus."""
    target = Path(os.path.realpath(path))
    if kind is CHECKPOINTS:
        if target.is_relative_to(os.path.realpath(other)):
            raise InputError(f"`checkpoint` {path} lies at or in {other}; name another folder.")
        return
    files = [other]
    entered: set[str] = set()
    if other != "-" and os.path.isdir(other):
        files = list(formats.walk(other, entered))
        if formats.kind_of(path):  # An earlier output is not part of the folder's corpus.
            files = []
    for file in files:
        if _same_file(file, target):
            raise InputError(f"Writing {path} would overwrite {file}; choose another name.")
    # Every other kind of output is recognised and skipped when the folder is read.
    is_corpus = kind is TEXT or (kind is formats.COUNTS and formats.is_folder_of_counts(other))
    if is_corpus and _is_listed(target, entered):
        raise InputError(
            f"{path} would become part of the corpus in {other}, and be counted twice. Write it "
            "outside that folder, or under a name that starts with _."
        )


def _is_listed(target: Path, entered: set[str]) -> bool:
    """Return whether a walk through these folders would find a new file at `target`."""
    routes = (target.relative_to(each) for each in target.parents if str(each) in entered)
    return any(not any(map(formats.is_hidden, route.parts)) for route in routes)


def _same_file(source: str, target: Path) -> bool:
    try:
        return os.path.samestat(os.stat(0 if source == "-" else source), target.stat())
    except OSError:  # One of the files does not exist yet.
        return os.path.realpath(source) == str(target)


def _exists(path: str, kind: Kind) -> InputError:
    force = ", or pass `force=True` to replace it" if kind in (BYTES, TEXT) else ""
    return InputError(f"{path} exists; remove it, or choose another name{force}.")


def _allowed_by(source: os.stat_result, file: Path) -> int:
    """Return the permissions that give a file's group and others no more than the source does."""
    if file.stat().st_gid == source.st_gid:
        return stat.S_IRWXU | source.st_mode
    # The groups differ, so any user could be in the source's group or among its others.
    common = source.st_mode & source.st_mode >> 3 & stat.S_IRWXO
    return stat.S_IRWXU | common << 3 | common


@contextlib.contextmanager
def _staging(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """Yield an empty file in a temporary folder beside the target, and the resolved target."""
    target = Path(os.path.realpath(path))  # A symbolic link will point at the new file.
    folder = target.parent / f".jaxlm-{secrets.token_hex(8)}"
    try:
        if os.path.basename(path) in ("", "-") or (os.path.exists(path) and not target.is_file()):
            raise InputError(f"Cannot write '{path}': it is a folder or a stream. Name a file.")
        if target.exists() and not os.access(target, os.W_OK):
            raise InputError(f"Cannot write {path}: it is read-only. Choose another name.")
        _staging_folders.add(folder)
        folder.mkdir(stat.S_IRWXU)
        (folder / target.name).touch()
        yield folder / target.name, target
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Choose a folder that exists, is "
            "writable and has free space."
        ) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        _staging_folders.discard(folder)


def is_arpa_name(path: PathLike) -> bool:
    """Return whether a name asks for ARPA, and refuse one that asks for an unsupported format."""
    if path == STDOUT or inner_suffix(path) in (".arpa", ".lm"):
        return True
    name = Path(Path(path).name.lower())
    if compression_for(name) or (name.suffix in _FOREIGN_SUFFIXES and ".arpa" in name.suffixes):
        raise InputError(
            f"Cannot write {path} as its name asks. Use .jaxlm, or .arpa with or without .gz, "
            ".bz2, .xz or .zst; KenLM's build_binary makes its binary file from that."
        )
    return False


def visible(token: str) -> str:
    """Return a token for display, quoted if it is a space or holds an unprintable character."""
    return token if token.isprintable() and token != " " else repr(token)


def to_json(value: Any, escaped: bool = True) -> str:
    """Return valid JSON, in which infinity and NaN are null. If `escaped`, the result is ASCII."""
    try:
        return json.dumps(value, ensure_ascii=escaped, allow_nan=False, default=_as_string)
    except ValueError:
        finite = json.loads(json.dumps(value, default=_as_string), parse_constant=lambda _: None)
        return json.dumps(finite, ensure_ascii=escaped)


def _as_string(value: Any) -> str:
    """Convert a value that Parquet can hold and JSON cannot."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
