"""Store a model of a user's own class, and rebuild it from code that the caller supplies.

A file holds the model's leaves, and an outline of everything else: the names of its classes and
functions, its settings, and the shapes of its arrays. A name is only ever looked up among the
objects that the caller supplies, so a file can neither import nor run anything.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxlm.errors import InputError
from jaxlm.io.container import under, within
from jaxlm.model import (
    Model,
    Storable,
    Stored,
    check_pytree,
    flatten_to_parts,
    is_key,
    is_model,
    parts_of,
)
from jaxlm.streams import Alphabet

_Number = bool | int | float
_Leaf = _Number | np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct
_CONTAINERS: dict[str, Any] = {
    "dict": dict,
    "list": lambda **items: list(items.values()),
    "tuple": lambda **items: tuple(items.values()),
    "Alphabet": Alphabet,
}
# The classes that `neural.adapt` wraps around a user's network, which no caller has to supply.
_ADAPTER_CLASSES = "Adapter", "Static"
# Only an example model can supply an object of these types.
_NAMELESS = "method", "partial", "dict with other keys"


class UnsuitedError(Exception):
    """The caller's code cannot rebuild a stored model. The message follows the file's name."""


@dataclasses.dataclass(frozen=True)
class _Slot:
    """The place of an array in a pytree or, without a shape, of a model that stores itself."""

    shape: str | None


def store(model: Any) -> Stored:
    """Return what a model file holds of a model that is not of a built-in kind."""
    name = type(model).__name__
    if _stores_itself(model):
        own = model.to_stored()
        for array_name, array in own.arrays.items():
            if not isinstance(array, _Leaf):
                raise InputError(f"{name}.to_stored gave {array_name!r} a value that is no array.")
        return Stored(
            {"class": name, "settings": own.settings}, under("own", own.arrays), own.parts
        )
    check_pytree(model)
    leaves, _ = flatten_to_parts(model)
    values: list[Any] = [leaf for leaf in leaves if isinstance(leaf, _Leaf)]
    arrays = {str(n): jax.random.key_data(x) if is_key(x) else x for n, x in enumerate(values)}
    settings = {"class": name, "outline": _outline_of(model), "forms": [*map(_form, values)]}
    return Stored(settings, under("own", arrays), parts_of(model))


class Supplied:
    """The classes, functions and example models that the caller of `load` has supplied."""

    def __init__(self, objects: Sequence[Any]) -> None:
        if not isinstance(objects, list | tuple):
            objects = [objects]
        self._named: dict[str, Any] = {}
        self._examples: list[Any] = []
        for item in objects:
            self._add(item)

    def restore(self, stored: Stored, alphabet: Alphabet) -> Model:
        """Undo `store`."""
        stored.check_settings("class", "settings", "outline", "forms")
        name, arrays = stored.settings["class"], within("own", stored.arrays)
        if "outline" in stored.settings:
            leaves, tree = flatten_to_parts(self._template(name, stored.settings["outline"]))
            forms = enumerate(stored.settings["forms"])
            values = [_in_form(arrays[str(n)], form) for n, form in forms]
            rebuild = functools.partial(_filled, tree, leaves, values, stored.parts)
        else:
            own = Stored(stored.settings["settings"], arrays, stored.parts)
            rebuild = functools.partial(_from_stored, self._find(name), own, alphabet)
        try:
            model = rebuild()
            if model.alphabet != alphabet:
                raise ValueError(f"it has {model.alphabet}, and the saved one had {alphabet}")
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise _rejected(name, error) from error
        return model

    def _add(self, item: Any) -> None:
        if inspect.isclass(item) or not is_model(item):
            if not hasattr(item, "__name__"):
                raise InputError(
                    f"`custom` holds a {type(item).__name__}; give classes, functions, or models "
                    "of ids such as `TextModel.model`."
                )
            if self._named.setdefault(item.__name__, item) != item:
                raise InputError(
                    f"`custom` holds two objects named `{item.__name__}`, which a file cannot tell "
                    "apart; give a model that is built like the saved one instead."
                )
            return
        self._examples.append(item)
        for part in parts_of(item):
            self._add(part)

    def _find(self, name: str) -> Any:
        named = {type(example).__name__: type(example) for example in self._examples} | self._named
        if name in named:
            return named[name]
        if name in _ADAPTER_CLASSES:
            from jaxlm.neural import adapter  # No other model may cause Flax to be imported.

            return getattr(adapter, name)
        either = "" if name in _NAMELESS else f"either `{name}` or "
        raise UnsuitedError(
            f"holds a model whose code is not in the file: it needs `{name}`. Load it in Python "
            f"with TextModel.load(path, custom=[...]), and list {either}a model that is built like "
            "the saved one."
        )

    def _template(self, name: str, outline: Any) -> Any:
        """Return a pytree with the stored model's structure, whatever its leaves are."""
        examples = [example for example in self._examples if type(example).__name__ == name]
        conflicts = [next(_conflicts(outline, _outline_of(x), name), None) for x in examples]
        if None in conflicts:
            # Moving the example to the end pairs those that are alike with stored ones in order.
            chosen = examples[conflicts.index(None)]
            self._examples.sort(key=lambda example: example is chosen)
            return chosen
        try:
            return self._build(outline)
        except UnsuitedError:
            if not conflicts:
                raise
            raise UnsuitedError(
                f"holds a model that is built differently from yours: {conflicts[0]}. Supply a "
                "model that is built like the saved one."
            ) from None

    def _build(self, outline: Any) -> Any:
        """Undo `_outline`, as far as the supplied names allow."""
        match outline:
            case {"shape": shape}:
                return _Slot(shape)
            case {"float": text}:
                return float(text)
            case {"name": name}:
                return self._find(name)
            case {"type": name, "items": items}:
                make = _CONTAINERS.get(name) or self._find(name)
                built = {key: self._build(item) for key, item in items.items()}
                try:
                    return make(**built)
                except (TypeError, ValueError, AttributeError) as error:
                    raise _rejected(name, error) from error
        return outline


def _rejected(name: str, error: Exception) -> UnsuitedError:
    return UnsuitedError(
        f"holds a `{name}` that your code could not rebuild ({type(error).__name__}: {error}). "
        "Supply the class as it was when the model was saved, or a model that is built like it."
    )


def _stores_itself(model: Any) -> bool:
    """A subclass of a built-in model may have fields that the inherited methods would lose."""
    return isinstance(model, Storable) and not model.to_stored.__module__.startswith("jaxlm.")


def _from_stored(cls: Any, stored: Stored, alphabet: Alphabet) -> Any:
    return cls.from_stored(stored, alphabet)


def _slot(leaf: Any) -> Any:
    if isinstance(leaf, _Leaf):
        return _Slot(str(list(np.shape(leaf))))
    return _Slot(None) if is_model(leaf) else leaf


def _filled(tree: Any, leaves: list[Any], values: list[Any], parts: tuple[Any, ...]) -> Any:
    """Put the stored arrays and models in their slots, and keep any other leaf."""
    slots = [(n, slot) for n, slot in enumerate(map(_slot, leaves)) if isinstance(slot, _Slot)]
    arrays = [(n, slot) for n, slot in slots if slot.shape is not None]
    places = [n for n, slot in slots if slot.shape is None]
    if [slot for _, slot in arrays] != [*map(_slot, values)] or len(places) != len(parts):
        raise ValueError("its arrays differ in number, order or shape")
    stored = dict(zip([n for n, _ in arrays] + places, [*values, *parts], strict=True))
    return tree.unflatten(stored.get(n, leaf) for n, leaf in enumerate(leaves))


def _form(leaf: Any) -> str:
    """Return "array", "number", or the name of a random key's algorithm."""
    if is_key(leaf):
        return str(jax.random.key_impl(leaf))
    return "number" if isinstance(leaf, _Number) else "array"


def _in_form(array: Any, form: str) -> Any:
    if form in ("array", "number"):
        return array if form == "array" else array.item()
    return jax.random.wrap_key_data(array, impl=form)


def _outline_of(model: Any) -> Any:
    leaves, tree = flatten_to_parts(model)
    return _outline(tree.unflatten(map(_slot, leaves)), ())


def _outline(node: Any, ancestors: tuple[int, ...]) -> Any:
    """Describe an object as JSON."""
    if isinstance(node, np.generic):
        node = node.item()
    if isinstance(node, _Slot):
        return {"shape": node.shape}
    if isinstance(node, float) and not math.isfinite(node):
        return {"float": str(node)}
    if node is None or type(node) in (bool, int, float, str):
        return node
    has_parts = inspect.ismethod(node) or dataclasses.is_dataclass(type(node))
    if callable(node) and hasattr(node, "__name__") and not has_parts:
        return {"name": node.__name__}
    items = {} if id(node) in ancestors else _items(node)
    inner = {key: _outline(item, (*ancestors, id(node))) for key, item in items.items()}
    plain = type(node) is not dict or all(isinstance(key, str) for key in node)
    return {"type": type(node).__name__ if plain else "dict with other keys", "items": inner}


def _items(node: Any) -> dict[str, Any]:
    """Name the objects that an object is made of."""
    if dataclasses.is_dataclass(node):
        fields = (field.name for field in dataclasses.fields(node) if field.init)
        return {name: getattr(node, name, None) for name in fields}
    if inspect.ismethod(node):
        return {"name": node.__name__, "self": node.__self__}
    if isinstance(node, functools.partial):
        return {"function": node.func, "args": node.args, "keywords": node.keywords}
    if isinstance(node, Mapping):
        return {str(key): item for key, item in node.items()}
    if isinstance(node, list | tuple):
        names = getattr(node, "_fields", map(str, range(len(node))))
        return dict(zip(names, node, strict=True))
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children if path}


def _conflicts(saved: Any, given: Any, path: str) -> Iterator[str]:
    """Say where two outlines disagree. A field that one lacks may come from a library's upgrade."""
    match saved, given:
        case {"type": name, "items": old}, {"type": other, "items": new} if name == other:
            if name in ("dict", "list", "tuple") and old.keys() != new.keys():
                yield f"{path} has the entries {[*old]} in the file, and {[*new]} in yours"
            for key in old:
                if key in new:
                    yield from _conflicts(old[key], new[key], f"{path}.{key}")
        case _ if saved != given:
            yield f"{path} is {_shown(saved)} in the file, and {_shown(given)} in yours"


def _shown(outline: Any) -> str:
    match outline:
        case {"shape": shape}:
            return "a model" if shape is None else f"an array of shape {shape}"
        case {"type": name} | {"name": name} | {"float": name}:
            return f"`{name}`"
    return repr(outline)
