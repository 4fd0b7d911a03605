"""The envelope of a compressed file, and the model fingerprint that it records."""

import itertools
import json
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash

from jaxlm.applications.compression.predictors import sorted_tables
from jaxlm.errors import InputError
from jaxlm.model import Model
from jaxlm.ngram.model import BackoffModel
from jaxlm.storage import codecs

# The envelope of a compressed file. `docs/compression.md` describes the format.

FORMAT_VERSION = 1
# The most bytes in a lane, and the most lanes in a batch. They bound what a header can ask for.
MAX_LANE, MAX_BATCH = 8192, 4096
# In the place of a batch size, where the frequencies are exact and so depend on none.
EXACT = 0

_MAGIC = b"\x89JLZ"
_HEADER = struct.Struct("<4sBQIH8s8s")
_CRC_BYTES = 4


class Envelope(NamedTuple):
    length: int
    batch: int
    fingerprint: bytes
    checksum: bytes
    codes: list[bytes]


def checksum(data: bytes) -> bytes:
    return xxhash.xxh3_64_digest(data)


def lane_lengths(length: int, lanes: int) -> list[int]:
    """As equal as they can be, the longer ones first."""
    return [length // lanes + (lane < length % lanes) for lane in range(lanes)]


def pack(envelope: Envelope) -> bytes:
    length, batch, fingerprint, digest, codes = envelope
    header = _HEADER.pack(_MAGIC, FORMAT_VERSION, length, len(codes), batch, fingerprint, digest)
    body = b"".join([header, np.array([*map(len, codes)], "<u2").tobytes(), *codes])
    return body + _crc(body)


def unpack(data: bytes) -> Envelope:
    """Every size is checked against the bytes that are there before it is used."""
    if not data.startswith(_MAGIC):
        raise InputError("The data was not compressed by jaxlm; give what `compress` wrote.")
    body = data[:-_CRC_BYTES]
    if len(body) <= len(_MAGIC) or _crc(body) != data[-_CRC_BYTES:]:
        raise _damaged("it was cut short or changed")
    if (version := body[len(_MAGIC)]) > FORMAT_VERSION:
        raise InputError(
            f"The data was compressed by a newer jaxlm (format version {version}); upgrade jaxlm."
        )
    if len(body) < _HEADER.size or version != FORMAT_VERSION:
        raise _damaged("its header is broken")
    _, _, length, lanes, batch, fingerprint, digest = _HEADER.unpack_from(body)
    first = _HEADER.size + 2 * lanes
    if first > len(body) or not lanes <= length <= MAX_LANE * lanes:
        raise _damaged("its lanes do not fit its length")
    if batch > min(MAX_BATCH, max(4 * lanes, 1)):
        raise _damaged("its batches do not fit its lanes")
    sizes = np.frombuffer(body, "<u2", lanes, _HEADER.size)
    stops = first + np.cumsum(sizes, dtype=np.int64)
    fitting = (sizes > 0) & (sizes <= lane_lengths(length, lanes))
    if stops.max(initial=first) != len(body) or not fitting.all():
        raise _damaged("its codes do not fit its lanes")
    codes = [body[stop - size : stop] for size, stop in zip(sizes, stops, strict=True)]
    return Envelope(length, batch, fingerprint, digest, codes)


def _crc(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CRC_BYTES, "little")


def _damaged(cause: str) -> InputError:
    return InputError(f"The compressed data is damaged: {cause}. Copy it again.")


# Eight bytes that tell models apart. Compressed files record them, so they can never change.

_NGRAM_ARRAY = re.compile(r"(.*/)?\d+/(log_probs|log_backoffs|tokens|starts|buckets)")


def fingerprint(model: Model) -> bytes:
    """A hash of what a model file holds of the model, with n-grams in an order of their own."""
    try:
        settings, named = codecs.encode(model)
        arrays = [named[name] for name in sorted(named) if not _NGRAM_ARRAY.fullmatch(name)]
    except InputError:  # a user's own kind of model
        settings, arrays = {}, [x for x in _parts(model) if not isinstance(x, BackoffModel)]
    digest = xxhash.xxh3_64(json.dumps(_without_indexes(settings), sort_keys=True).encode())
    for array in _columns(model, arrays):
        array = np.asarray(array)
        digest.update(array.size.to_bytes(8, "little"))
        digest.update(array.astype(array.dtype.newbyteorder("<")).tobytes())
    return digest.digest()


def _parts(model: Model) -> list[Any]:
    return jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, BackoffModel))


def _without_indexes(settings: Any) -> Any:
    if isinstance(settings, list | tuple):
        return [*map(_without_indexes, settings)]
    if not isinstance(settings, dict):
        return settings
    kept = ("kind", "alphabet") if settings.get("kind") == "ngram" else settings
    return {name: _without_indexes(settings[name]) for name in kept}


def _columns(model: Model, arrays: list[Any]) -> Iterator[Any]:
    """The arrays, then the columns of each n-gram model's tables."""
    yield from arrays
    for part in _parts(model):
        if isinstance(part, BackoffModel):
            yield from itertools.chain(*sorted_tables(part))
