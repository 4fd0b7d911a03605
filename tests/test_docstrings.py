"""The examples in the docstrings run, in a folder that holds the demo's names."""

import doctest
import importlib
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm

ROOT = Path(jaxlm.__file__).parent
MODULES = [
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES)
def test_examples(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "data/names.txt", tmp_path)
    names = {"jax": jax, "jnp": jax.numpy, "np": np, "jaxlm": jaxlm}
    names |= {name: getattr(jaxlm, name) for name in ("ngram", "neural", "mixtures", "suffixes")}
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    result = doctest.testmod(importlib.import_module(module), globs=names, optionflags=flags)
    assert result.attempted
    assert not result.failed
