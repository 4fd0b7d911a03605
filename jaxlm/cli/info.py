"""`jaxlm info`."""

import os
from typing import Any

import jaxlm
from jaxlm.cli import options
from jaxlm.cli.output import print_record
from jaxlm.cli.runtime import start_jax


def info(model: options.ModelPath, as_json: options.Json = False) -> None:
    """Check a model file, and say what it holds."""
    start_jax("cpu")
    print_record(describe(jaxlm.TextModel.load(model), model), as_json)


def describe(text_model: "jaxlm.TextModel", path: str) -> dict[str, Any]:
    from jaxlm.storage.model_file import summarize

    record = {
        "file": path,
        "file_bytes": os.path.getsize(path),
        "unit": text_model.tokenizer.unit,
        "vocabulary": text_model.model.alphabet.size,
        **summarize(text_model.model),
    }
    return record | {name: value for name, value in text_model.notes.items() if name not in record}
