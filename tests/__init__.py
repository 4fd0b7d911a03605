"""What depends on optional packages, above all the checker of every annotated function."""

import importlib.util

import pytest

# Without it the tests still run, as on a GPU host that has little installed, but check no shapes.
_HAS_BEARTYPE = bool(importlib.util.find_spec("beartype"))
_CHECKERS = {}


def needs_subwords():
    pytest.importorskip("sentencepiece", reason="this needs the subwords extra")


def check_shapes(stub):
    """Check calls of `stub`, which jaxtyping makes from a function's signature alone."""
    if stub.__name__ == "__init__":  # JAX rebuilds a pytree around leaves of any type
        return stub
    if not _HAS_BEARTYPE:
        return stub
    from beartype import BeartypeConf, beartype

    # An inner function is decorated whenever its `def` runs, and beartype takes milliseconds.
    signature = stub.__module__, stub.__qualname__, *stub.__annotations__.items()
    if signature not in _CHECKERS:
        _CHECKERS[signature] = beartype(stub, conf=BeartypeConf(is_pep484_tower=True))
    return _CHECKERS[signature]
