"""One file for any model, with its tokenizer. `docs/model-file.md` describes the format."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from jaxlm import devices
from jaxlm.model import Model
from jaxlm.storage import container, kinds, tokenizers
from jaxlm.storage.atomic import PathLike
from jaxlm.storage.container import Arrays, Header, check_known
from jaxlm.storage.kinds import take, under
from jaxlm.text.streams import Alphabet
from jaxlm.text.tokenizer import Tokenizer


def save(path: PathLike, model: Model, tokenizer: Tokenizer, notes: Mapping[str, Any]) -> None:
    settings, arrays = kinds.encode(model)
    tokenizer_settings, tokenizer_arrays = tokenizers.encode(tokenizer)
    header = {"model": settings, "tokenizer": tokenizer_settings, "notes": dict(notes)}
    container.write(path, header, under("model", arrays) | under("tokenizer", tokenizer_arrays))


def load(path: PathLike) -> tuple[Model, Tokenizer, dict[str, Any]]:
    size = os.path.getsize(path) * 5 // 4
    devices.require_memory(size, f"loading {path}", "Free some memory, or prune the model.")
    with _opened(path) as (header, arrays, tokenizer):
        model = kinds.decode(header["model"], take("model", arrays))
        return model, tokenizer, dict(header["notes"])


def load_tokenizer(path: PathLike) -> Tokenizer:
    with _opened(path) as (_, _, tokenizer):
        return tokenizer


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[tuple[Header, Arrays, Tokenizer]]:
    header, arrays = container.read(path)
    try:
        check_known("part", header, ("version", "model", "tokenizer", "notes"))
        alphabet = Alphabet(*header["model"]["alphabet"])
        yield (
            header,
            arrays,
            tokenizers.decode(header["tokenizer"], take("tokenizer", arrays), alphabet),
        )
    except NotImplementedError as feature:
        raise container.newer(path, str(feature)) from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise container.damaged(path, "its parts do not fit together") from None
