"""The envelope of a model file: safetensors, with a version and a checksum in its header."""

import json
import os
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from jaxlm import memory
from jaxlm.errors import InputError
from jaxlm.storage.atomic import PathLike, replacing

FORMAT_VERSION = 1

Header = dict[str, Any]
Arrays = dict[str, np.ndarray]


def write(path: PathLike, header: Header, arrays: Arrays) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    # The checksum covers the header as a reader will parse it. JSON has no infinity.
    text = json.dumps({**header, "version": FORMAT_VERSION}, default=_plain)
    header = json.loads(text, parse_constant=lambda _: None)
    text = json.dumps({**header, "checksum": _checksum(header, arrays)})
    with replacing(path) as scratch:
        try:
            safetensors.numpy.save_file(arrays, scratch, {"jaxlm": text})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None


def read(path: PathLike) -> tuple[Header, Arrays]:
    size = os.path.getsize(path)
    memory.require(size + size // 4, f"loading {path}", "Free some memory, or prune the model.")
    try:
        with safetensors.safe_open(os.fspath(path), "numpy", backend="pread") as file:
            header = json.loads(file.metadata()["jaxlm"])
            if header["version"] > FORMAT_VERSION:
                raise newer(path, f"format version {header['version']}")
            arrays = file.get_tensors()
        if header.pop("checksum") != _checksum(header, arrays):
            raise damaged(path, "its checksum does not match")
    except InputError:
        raise
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError):
        raise damaged(path, "it is cut short, or its header is broken") from None
    return header, arrays


def check_known(what: str, found: Iterable[str], known: Collection[str]) -> None:
    """Refuse what a later release added: ignoring it could give wrong scores."""
    for name in found:
        if name not in known:
            raise NotImplementedError(f"{what} {name!r}")


def damaged(path: PathLike, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Copy the file again, or train it again.")


def newer(path: PathLike, feature: str) -> InputError:
    return InputError(f"{path} was written by a newer jaxlm ({feature}); upgrade jaxlm to read it.")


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
