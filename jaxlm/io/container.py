"""The container of model files and count files: safetensors with a version and a checksum."""

import contextlib
import json
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from jaxlm.errors import InputError
from jaxlm.io import formats
from jaxlm.io.outputs import PathLike, replacing
from jaxlm.runtime import memory

Header = dict[str, Any]
Arrays = dict[str, np.ndarray]


class Envelope(NamedTuple):
    """A file format: the metadata key of its header, its newest version, and its kind of file."""

    key: str
    version: int
    kind: formats.Kind


MODEL = Envelope("jaxlm", version=1, kind=formats.MODEL)
COUNTS = Envelope("jaxlm-counts", version=1, kind=formats.COUNTS)


class ArrayReader:
    """Hands out each array of a file once, so that a caller who copies an array can free it."""

    def __init__(self, arrays: Arrays) -> None:
        self._unread = dict(arrays)

    def read(self, name: str) -> np.ndarray:
        return self._unread.pop(name)

    def read_all(self) -> Arrays:
        arrays, self._unread = self._unread, {}
        return arrays

    def part(self, part: str) -> "ArrayReader":
        """Hand the arrays under `part` over to a new reader."""
        names = within(part, self._unread)
        return ArrayReader({name: self.read(f"{part}/{name}") for name in names})


def write(path: PathLike, header: Header, arrays: Arrays, envelope: Envelope = MODEL) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    # The checksum covers the header as a reader will parse it, with null in place of infinity.
    text = json.dumps({**header, "version": envelope.version}, default=_as_list)
    header = json.loads(text, parse_constant=lambda _: None)
    text = json.dumps({**header, "checksum": _checksum(header, arrays)})
    with replacing(path, envelope.kind) as scratch:
        try:
            safetensors.numpy.save_file(arrays, scratch, {envelope.key: text})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None


def read(path: PathLike, envelope: Envelope = MODEL) -> tuple[Header, Arrays]:
    """Read a whole file, and verify its checksum."""
    size = os.path.getsize(path)
    remedy = "prune the model" if envelope == MODEL else "use a larger machine"
    memory.require(size + size // 4, f"loading {path}", f"Free some memory, or {remedy}.")
    with _opened(path, envelope) as (header, file):
        arrays = file.get_tensors()
        if header.pop("checksum") != _checksum(header, arrays):
            raise _damaged(path, "its checksum does not match")
    return header, arrays


def peek(path: PathLike, envelope: Envelope) -> Header:
    """Read only the header, without verifying the checksum."""
    with _opened(path, envelope) as (header, _):
        return header


def under(part: str, arrays: Arrays) -> Arrays:
    """Put the prefix "part/" before the name of every array."""
    return {f"{part}/{name}": array for name, array in arrays.items()}


def within(part: str, arrays: Arrays) -> Arrays:
    """Select the arrays that have the prefix "part/", and remove the prefix."""
    prefix = f"{part}/"
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


@contextlib.contextmanager
def decoding(path: PathLike) -> Iterator[None]:
    """Report an error in interpreting a header and its arrays as a newer or a damaged file."""
    try:
        yield
    except NotImplementedError as feature:
        raise _newer(path, str(feature)) from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise _damaged(path, "its parts do not fit together") from None


def check_known(what: str, found: Iterable[str], known: Collection[str]) -> None:
    """Refuse a name that a later release added, because ignoring it could give wrong scores."""
    for name in found:
        if name not in known:
            raise NotImplementedError(f"{what} {name!r}")


def _damaged(path: PathLike, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Copy the file again, or make it again.")


def _newer(path: PathLike, feature: str) -> InputError:
    return InputError(f"{path} was written by a newer jaxlm ({feature}); upgrade jaxlm to read it.")


@contextlib.contextmanager
def _opened(path: PathLike, envelope: Envelope) -> Iterator[tuple[Header, Any]]:
    try:
        with safetensors.safe_open(os.fspath(path), "numpy", backend="pread") as file:
            header = json.loads(file.metadata()[envelope.key])
            if header["version"] > envelope.version:
                raise _newer(path, f"format version {header['version']}")
            yield header, file
    except InputError:
        raise
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError):
        raise _damaged(path, "it is cut short, or its header is broken") from None


def _as_list(value: Any) -> Any:
    """Convert a NumPy or JAX value for JSON."""
    try:
        return value.tolist()
    except AttributeError:
        raise InputError(
            f"A model file cannot hold {value!r}; keep notes to what JSON can hold."
        ) from None


def _checksum(header: Header, arrays: Arrays) -> str:
    names = sorted(arrays)
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in names]
    digest = xxhash.xxh3_128(json.dumps([header, layout], sort_keys=True).encode())
    for name in names:
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
