"""The envelope of models and counts: safetensors, with a version and a checksum in its header."""

import contextlib
import json
import os
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import safetensors
import xxhash

from jaxlm import memory
from jaxlm.errors import InputError
from jaxlm.storage.atomic import PathLike, replacing

Header = dict[str, Any]
Arrays = dict[str, np.ndarray]

# The disk starts on an array of this size while the next one is being written.
_FLUSH_BYTES = 1 << 24
# The names that safetensors gives to NumPy's types.
_DTYPES = {"bool": "BOOL", "bfloat16": "BF16"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}


class Envelope(NamedTuple):
    """A format: the key of its header among the metadata, and its newest version."""

    key: str
    version: int


MODEL, COUNTS = Envelope("jaxlm", version=1), Envelope("jaxlm-counts", version=1)


def write(path: PathLike, header: Header, arrays: Arrays, envelope: Envelope = MODEL) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    # The checksum covers the header as a reader will parse it. JSON has no infinity.
    text = json.dumps({**header, "version": envelope.version}, default=_plain)
    header = json.loads(text, parse_constant=lambda _: None)
    # As safetensors orders them, which aligns every array.
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, arrays[name].dtype.kind, name))

    def start(checksum: str) -> bytes:
        text = json.dumps({**header, "checksum": checksum})
        return _table_of_contents({envelope.key: text}, {name: arrays[name] for name in names})

    # The library's writer would leave the checksum, the copy and the disk to take turns. On a GPU
    # those three are most of the time that it takes to build a large model.
    with replacing(path) as scratch, scratch.open("wb") as file, ThreadPoolExecutor(2) as pool:
        checksum, flushes = pool.submit(_checksum, header, arrays), []
        file.seek(len(start(xxhash.xxh3_128().hexdigest())))
        for name in names:
            file.write(_bytes(arrays[name]))
            if arrays[name].nbytes > _FLUSH_BYTES:
                flushes.append(pool.submit(os.fsync, file.fileno()))
        file.seek(0)
        file.write(start(checksum.result()))
        for flush in flushes:  # the system reports a failure only once
            flush.result()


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


def _table_of_contents(metadata: dict[str, str], arrays: Arrays) -> bytes:
    """The start of a safetensors file whose arrays follow in this order."""
    table: Header = {"__metadata__": metadata}
    stop = 0
    for name, array in arrays.items():
        start, stop = stop, stop + array.nbytes
        dtype = _DTYPES[array.dtype.name]
        table[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (start, stop)}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InputError(f"A model file cannot hold {value!r}; keep notes to what JSON can hold.")


def _checksum(header: Header, arrays: Arrays) -> str:
    names = sorted(arrays)
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in names]
    digest = xxhash.xxh3_128(json.dumps([header, layout], sort_keys=True).encode())
    for name in names:
        digest.update(_bytes(arrays[name]))
    return digest.hexdigest()
