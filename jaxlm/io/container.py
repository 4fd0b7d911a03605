"""The envelope of models and counts: safetensors, with a version and a checksum in its header."""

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
    """A format: the key of its header among the metadata, its newest version, and its kind."""

    key: str
    version: int
    kind: formats.Kind


MODEL = Envelope("jaxlm", version=1, kind=formats.MODEL)
COUNTS = Envelope("jaxlm-counts", version=1, kind=formats.COUNTS)


def write(path: PathLike, header: Header, arrays: Arrays, envelope: Envelope = MODEL) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    # The checksum covers the header as a reader will parse it. JSON has no infinity.
    text = json.dumps({**header, "version": envelope.version}, default=_plain)
    header = json.loads(text, parse_constant=lambda _: None)
    text = json.dumps({**header, "checksum": _checksum(header, arrays)})
    with replacing(path, envelope.kind) as scratch:
        try:
            safetensors.numpy.save_file(arrays, scratch, {envelope.key: text})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None


def read(path: PathLike, envelope: Envelope = MODEL) -> tuple[Header, Arrays]:
    size = os.path.getsize(path)
    remedy = "prune the model" if envelope == MODEL else "use a larger machine"
    memory.require(size + size // 4, f"loading {path}", f"Free some memory, or {remedy}.")
    with _opened(path, envelope) as (header, file):
        arrays = file.get_tensors()
        if header.pop("checksum") != _checksum(header, arrays):
            raise damaged(path, "its checksum does not match")
    return header, arrays


def peek(path: PathLike, envelope: Envelope) -> Header:
    """Only the header, which is not yet known to match its checksum."""
    with _opened(path, envelope) as (header, _):
        return header


def under(part: str, arrays: Arrays) -> Arrays:
    return {f"{part}/{name}": array for name, array in arrays.items()}


def take(part: str, arrays: Arrays) -> Arrays:
    """Moving the arrays lets a decoder free each one as soon as it has been padded."""
    names = [name for name in arrays if name.startswith(f"{part}/")]
    return {name.removeprefix(f"{part}/"): arrays.pop(name) for name in names}


@contextlib.contextmanager
def decoding(path: PathLike) -> Iterator[None]:
    """Around the code that makes sense of a header and its arrays."""
    try:
        yield
    except NotImplementedError as feature:
        raise newer(path, str(feature)) from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise damaged(path, "its parts do not fit together") from None


def check_known(what: str, found: Iterable[str], known: Collection[str]) -> None:
    """Refuse what a later release added: ignoring it could give wrong scores."""
    for name in found:
        if name not in known:
            raise NotImplementedError(f"{what} {name!r}")


def damaged(path: PathLike, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Copy the file again, or make it again.")


def newer(path: PathLike, feature: str) -> InputError:
    return InputError(f"{path} was written by a newer jaxlm ({feature}); upgrade jaxlm to read it.")


@contextlib.contextmanager
def _opened(path: PathLike, envelope: Envelope) -> Iterator[tuple[Header, Any]]:
    try:
        with safetensors.safe_open(os.fspath(path), "numpy", backend="pread") as file:
            header = json.loads(file.metadata()[envelope.key])
            if header["version"] > envelope.version:
                raise newer(path, f"format version {header['version']}")
            yield header, file
    except InputError:
        raise
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError):
        raise damaged(path, "it is cut short, or its header is broken") from None


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InputError(f"A model file cannot hold {value!r}; keep notes to what JSON can hold.")


def _checksum(header: Header, arrays: Arrays) -> str:
    names = sorted(arrays)
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in names]
    digest = xxhash.xxh3_128(json.dumps([header, layout], sort_keys=True).encode())
    for name in names:
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
