"""Lossless compression of any bytes with a model of bytes."""

import contextlib
import itertools
from collections.abc import Callable
from functools import cached_property
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jaxlm.applications.compression import coder, file
from jaxlm.applications.compression.coder import Predictor
from jaxlm.applications.compression.file import (
    EXACT,
    MAX_LANE,
    Envelope,
    checksum,
    fingerprint,
    lane_lengths,
)
from jaxlm.applications.compression.predictors import exact_predictor, is_exact
from jaxlm.errors import InputError
from jaxlm.model import Model
from jaxlm.ngram.sharding import gathered
from jaxlm.runtime import devices, memory
from jaxlm.text_model import TextModel

Bytes = bytes | bytearray | memoryview


class _Prepared:
    """What takes a sort of every table, and would dwarf the work on a short message."""

    def __init__(self, model: Model) -> None:
        model = gathered(model)  # the coder runs on one device
        self.base, self.fingerprint, self.is_exact = model, fingerprint(model), is_exact(model)

    def predictor(self, exact: bool) -> Predictor:
        whole = Predictor((self.base,), np.zeros(1, np.float32))
        return jax.device_put(self._exact if exact else whole, devices.current())

    @cached_property
    def _exact(self) -> Predictor:
        return jax.device_put(exact_predictor(self.base))


_PREPARED: WeakKeyDictionary[TextModel, _Prepared] = WeakKeyDictionary()


def compress(
    model: TextModel, data: Bytes, *, progress: Callable[[int, int], None] | None = None
) -> bytes:
    """The arithmetic code of `data`, in an envelope that `decompress` checks.

    Unless the model is exact, the result is also decoded, and an `InputError` is raised if that
    does not restore `data`. Now and then `progress(done, total)` hears how much of the work is
    done, the decoding included.
    """
    prepared, data = _prepared(model), _as_bytes(data)
    passes, copies = (1, 4) if prepared.is_exact else (2, 5)
    memory.require(copies * len(data), "compressing", "Compress the data in parts.")
    stops = itertools.accumulate(lane_lengths(len(data), -(-len(data) // MAX_LANE)), initial=0)
    pieces = [data[start:stop] for start, stop in itertools.pairwise(stops)]
    predictor = prepared.predictor(prepared.is_exact)
    batch = coder.batch_size(predictor, len(pieces))
    codes = coder.encode(predictor, batch, pieces, _in_pass(progress, 0, passes))
    if not prepared.is_exact:
        _check_decodes(predictor, batch, codes, pieces, _in_pass(progress, 1, passes))
    batch = EXACT if prepared.is_exact else batch
    return file.pack(Envelope(len(data), batch, prepared.fingerprint, checksum(data), codes))


def decompress(
    model: TextModel, data: Bytes, *, progress: Callable[[int, int], None] | None = None
) -> bytes:
    """The bytes that `compress` was given with the same model; otherwise an `InputError`."""
    prepared, envelope = _prepared(model), file.unpack(_as_bytes(data))
    exact, codes = envelope.batch == EXACT, envelope.codes
    if envelope.fingerprint != prepared.fingerprint or (exact and not prepared.is_exact):
        raise InputError(
            f"The data was compressed with another model (fingerprint {envelope.fingerprint.hex()},"
            f" and this one has {prepared.fingerprint.hex()}); give that very model."
        )
    memory.require(2 * envelope.length, "decompressing", "Free some memory.")
    predictor, lengths = prepared.predictor(exact), lane_lengths(envelope.length, len(codes))
    batch = coder.batch_size(predictor, len(codes)) if exact else envelope.batch
    try:
        result = b"".join(coder.decode(predictor, batch, codes, lengths, progress))
    except coder.AstrayError:
        raise _mismatch(exact) from None
    if checksum(result) != envelope.checksum:
        raise _mismatch(exact)
    return result


def _in_pass(progress: coder.Progress | None, number: int, passes: int) -> coder.Progress | None:
    """Report the progress of one pass over the lanes as a part of all the passes."""
    if progress is None:
        return None
    return lambda done, total: progress(number * total + done, passes * total)


def _check_decodes(
    predictor: Predictor,
    batch: int,
    codes: list[bytes],
    pieces: list[bytes],
    progress: coder.Progress | None,
) -> None:
    with contextlib.suppress(coder.AstrayError):
        if coder.decode(predictor, batch, codes, [*map(len, pieces)], progress) == pieces:
            return
    raise InputError(
        "The compressed data does not decode, because the model's probabilities change from one "
        f"call to the next on {devices.describe(devices.current())}. Keep the original data, and "
        "compress it on another device or with an n-gram model."
    )


def _prepared(model: object) -> _Prepared:
    if not isinstance(model, TextModel):
        raise InputError(
            f"A {type(model).__name__} is not a TextModel; give TextModel(model, tokenizer)."
        )
    if model.tokenizer.unit != "byte":
        raise InputError(
            f"The model is of {model.tokenizer.unit}s, and compression needs one of bytes; train "
            "one with --unit byte, or give that option for another tool's ARPA file of bytes."
        )
    if model not in _PREPARED:
        _PREPARED[model] = _Prepared(model.model)
    return _PREPARED[model]


def _as_bytes(data: object) -> bytes:
    if not isinstance(data, Bytes):
        raise InputError(f"The data is a {type(data).__name__}; give bytes, such as text.encode().")
    return bytes(data)


def _mismatch(exact: bool) -> InputError:
    if exact:
        return InputError("The compressed data is damaged: its checksum differs. Copy it again.")
    return InputError(
        "The data does not decode to its checksum, because the model rounds differently here. "
        "Decompress it on the kind of device, and with the version of JAX, that compressed it."
    )
