"""The text that a run measures."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

import jaxlm


def generate(path: Path, words: int) -> Path:
    """Write a seeded corpus of Zipf-distributed words, twenty a line."""
    ranks = np.random.RandomState(0).zipf(1.3, words) % (words // 10)
    np.savetxt(path, ranks.reshape(-1, 20), fmt="w%d")
    return path


def describe(path: Path, model: "jaxlm.TextModel") -> dict[str, Any]:
    assert isinstance(model.model, jaxlm.ngram.BackoffModel)
    return {
        "name": path.name,
        "md5": hashlib.md5(path.read_bytes()).hexdigest(),
        "tokens": model.notes["training_tokens"],
        "ngrams": model.model.sizes.tolist(),
    }
