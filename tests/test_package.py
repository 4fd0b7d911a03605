import ast
import subprocess
import sys
from pathlib import Path

import pytest

import jaxlm

LAYERS = [
    {"errors"},
    {"streams", "model", "runtime"},
    {"io"},
    {"text"},
    {"inference"},
    {"ngram", "neural"},
    {"mixtures"},
    {"storage"},
    {"applications", "text_model", "pipeline"},
    {"cli", "__main__", "__init__"},
]


def modules_after(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_imports_point_down():
    height = {name: n for n, layer in enumerate(LAYERS) for name in layer}
    root = Path(jaxlm.__file__).parent
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = f"{getattr(node, 'module', '')}.{alias.name}.__init__".lstrip(".")
                    package, layer, *_ = name.split(".")
                    assert package != "jaxlm" or height[layer] <= height[own], (path, name)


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
