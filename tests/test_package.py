import ast
import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxlm

# A part of the package may import only from the layers before its own.
LAYERS = [
    {"errors"},
    {"streams"},
    {"model"},
    {"runtime"},
    {"io"},
    {"text"},
    {"inference"},
    {"ngram", "neural"},
    {"mixtures", "suffixes"},
    {"storage"},
    {"text_model"},
    {"stages"},
    {"pipeline"},
    {"applications"},
    {"bench"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]
ROOT = Path(jaxlm.__file__).parent


@functools.cache
def imports():
    """Return each source file with each dotted name that it imports, as a list of its parts."""
    return [
        (
            path.relative_to(ROOT),
            f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split("."),
        )
        for path in ROOT.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]


def modules_after(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_imports_point_down():
    height = {name: n for n, layer in enumerate(LAYERS) for name in layer}
    for path, name in imports():
        own, (package, layer, *_) = path.parts[0].removesuffix(".py"), [*name, "__init__"]
        assert package != "jaxlm" or layer == own or height[layer] < height[own], (path, name)


def test_no_module_imports_a_private_name():
    for path, name in imports():
        assert not any(re.match("_[^_]", part) for part in name[1:]), (path, name)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import jaxlm.cli; jaxlm.cli.run(['--help'])", "jax numpy pyarrow"),
        ("import jaxlm.cli; jaxlm.cli.run(['train', 'mlp', '--help'])", "jax"),
        ("import jaxlm; jaxlm.tokenize('a b')", "jax"),
        ("import jaxlm; jaxlm.train_ngram", "jax"),  # so that reading overlaps with that import
        ("import jaxlm; jaxlm.TextModel, jaxlm.ngram, jaxlm.mixtures", "flax matplotlib"),
    ],
)
@pytest.mark.slow
def test_heavy_imports_wait(code, absent):
    modules = modules_after(code)
    assert "jaxlm" in modules
    assert not set(absent.split()) & set(modules)


@pytest.mark.slow
def test_importing_sets_no_jax_option():
    code = "import jax; old = dict(jax.config.values); from jaxlm import *; "
    assert "flax" in modules_after(code + "assert old.items() <= jax.config.values.items()")
