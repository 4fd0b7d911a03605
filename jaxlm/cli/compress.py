"""`jaxlm compress` and `jaxlm decompress`."""

import math
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.checks import check_flags
from jaxlm.cli.corpus import input_paths
from jaxlm.cli.output import note, print_record, progress_bar
from jaxlm.cli.runtime import start_jax
from jaxlm.errors import InputError
from jaxlm.storage.atomic import BYTES, guard, replacing

Out = Annotated[str, Option(metavar="FILE", help="The file to write.")]
Force = Annotated[bool, Option("--force", help="Replace the file if it exists.")]


def compress(
    model: options.ModelPath,
    file: Annotated[str, Argument(metavar="FILE", help="Any bytes, as they are; - is stdin.")],
    out: Out,
    force: Force = False,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Compress a file with a model of bytes."""
    out = _check(model, file, out, force, tokens)
    device = start_jax(device)
    from jaxlm.applications.exactness import is_exact

    text_model = models.load(model, tokens)
    data, source = _read(file)
    size = _write(out, source, "compressing", partial(jaxlm.compress, text_model, data))
    if not is_exact(text_model.model):
        note("This model rounds by the device: decompress on the same kind, with the same JAX.")
    _report(out, len(data), size, device, as_json)


def decompress(
    model: options.ModelPath,
    file: Annotated[str, Argument(metavar="FILE", help="What compress wrote; - is stdin.")],
    out: Out,
    force: Force = False,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Restore a file with the model that compressed it."""
    out = _check(model, file, out, force, tokens)
    device = start_jax(device)
    text_model = models.load(model, tokens)
    data, source = _read(file)
    size = _write(out, source, "decompressing", partial(jaxlm.decompress, text_model, data))
    _report(out, size, len(data), device, as_json)


def _check(model: str, file: str, out: str, force: bool, tokens: options.Tokens) -> str:
    check_flags(tokens)
    return guard(out, BYTES, input_paths([model, file]), replace_existing=force)


def _read(file: str) -> tuple[bytes, os.stat_result]:
    """Return the bytes, neither unpacked nor decoded, and their owner and permissions."""
    from jaxlm import memory

    if file == "-" and sys.stdin is None:
        raise InputError("Standard input is closed; give the name of a file.")
    try:
        if file == "-":
            return sys.stdin.buffer.read(), os.stat(0)
        status = os.stat(file)
        memory.require(status.st_size, f"reading {file}", "Work on it in parts.")
        return Path(file).read_bytes(), status
    except OSError as error:
        raise InputError(
            f"Cannot read {file}: {error.strerror}. Give the path of a readable file."
        ) from None


def _write(out: str, source: os.stat_result, task: str, work: Callable[..., bytes]) -> int:
    with progress_bar() as show:
        result = work(progress=partial(show, task))
    with replacing(out, BYTES, source) as scratch:
        scratch.write_bytes(result)
    return len(result)


def _report(out: str, size: int, compressed_size: int, device: str, as_json: bool) -> None:
    record = {
        "file": out,
        "bytes": size,
        "compressed_bytes": compressed_size,
        "bits_per_byte": 8 * compressed_size / size if size else math.nan,
        "device": device,
    }
    print_record(record, as_json)
