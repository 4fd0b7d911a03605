"""What makes a run the same run, so that a checkpoint goes on only as it began."""

import re
from dataclasses import fields
from typing import Any

import jax
import numpy as np
import optax
import xxhash

from jaxlm.neural import replicas
from jaxlm.neural.feedforward import FeedForward
from jaxlm.neural.recipe import OPTIMIZER_SETTINGS, Recipe
from jaxlm.text import streams

_START = "starting parameters"
NETWORK = "embedding", "hidden", "activation", "tied", "dropout", "initializer", "dtype"


def describe(model: Any, stream: Any, key: Any, recipe: Recipe, valid: Any) -> dict[str, Any]:
    """Values that JSON can hold, by name. A digest is a dictionary, and is never shown."""
    settings = {
        "training data": _digest_ids(stream),
        "validation data": _digest_ids(valid),
        "seed or key": _digest(jax.random.key_data(key) if replicas.is_key(key) else key),
        "model": type(model).__name__,
        "vocabulary size": model.alphabet.size,
        "boundary id": model.alphabet.boundary,
        "unknown id": model.alphabet.unknown,
        "context": model.context_size,
        _START: [_sketch(leaf) for leaf in jax.tree.leaves(model)],
    }
    if isinstance(model, FeedForward):
        settings |= {name: getattr(model._network, name) for name in NETWORK}
    settings |= {f.name.replace("_", " "): getattr(recipe, f.name) for f in fields(recipe)}
    settings["negatives"] = recipe.negatives or None
    settings["weight decay"] = 0 if recipe.weight_decay is None else recipe.weight_decay
    if recipe.has_own_optimizer:
        for name in OPTIMIZER_SETTINGS:
            del settings[name.replace("_", " ")]
        # Its arithmetic is spelled otherwise by other versions, and so has another name there.
        name = f"optimizer's settings (JAX {jax.__version__}, optax {optax.__version__})"
        settings |= {"optimizer": "optax", name: _digest_optimizer(recipe.optimizer, model)}
    plain = (dict, list)
    return {n: x if isinstance(x, plain) else np.asarray(x).tolist() for n, x in settings.items()}


def differences(saved: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """In words. A setting that only one of them has is no difference."""
    changed = [name for name, x in given.items() if name != _START and saved.get(name, x) != x]
    if not changed and not _alike(saved[_START], given[_START]):
        return [f"the {_START}"]
    return [
        f"the {name}" + f" (was {saved[name]}, now {given[name]})" * (type(given[name]) is not dict)
        for name in changed
    ]


def _sketch(leaf: Any) -> list[float]:
    """The sum of squares and a few values. A digest would not do: devices round differently."""
    values = np.asarray(leaf).ravel()
    squares = sum(np.square(slab, dtype=float).sum() for slab in streams.slabs(values))
    return np.nan_to_num(np.append(squares, values[:: len(values) // 8 + 1].astype(float))).tolist()


def _alike(saved: list[list[float]], given: list[list[float]]) -> bool:
    return [*map(len, saved)] == [*map(len, given)] and all(
        np.allclose(one, other, rtol=1e-3, atol=1e-6)
        for one, other in zip(saved, given, strict=True)
    )


def _digest_ids(stream: Any) -> dict[str, str]:
    digest = xxhash.xxh3_128()
    for _, part in streams.parts(np.asarray([] if stream is None else stream)):
        digest.update(np.ascontiguousarray(part).data)
    return {"xxh3": digest.hexdigest()}


def _digest_optimizer(optimizer: Any, model: Any) -> dict[str, str]:
    """An optimiser keeps its settings in closures, but they show in the program of a step."""

    def update(model: Any) -> Any:
        extras = {"value": 0.0, "grad": model, "value_fn": optax.tree.sum}
        extended = optax.with_extra_args_support(optimizer)
        return extended.update(model, optimizer.init(model), model, **extras)

    program = jax.make_jaxpr(update)(jax.eval_shape(lambda: model))
    constants = [jax.random.key_data(x) if replicas.is_key(x) else x for x in program.consts]
    return _digest(re.sub("0x[0-9a-f]+", "", str(program)), *constants)


def _digest(*values: Any) -> dict[str, str]:
    return {"xxh3": xxhash.xxh3_128_hexdigest(b"".join(np.asarray(x).tobytes() for x in values))}
