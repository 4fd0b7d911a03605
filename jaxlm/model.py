"""The interface that every model implements, and the checks and helpers that go with it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Float, Int

from jaxlm.errors import InputError
from jaxlm.streams import PAD, Alphabet

# Token ids on the host, on a device, or traced.
Ids = Int[jax.typing.ArrayLike, " tokens"]
# Integers of any shape, as a caller of a pure function may give them.
Integers = jax.typing.ArrayLike | Sequence[Any]

with jax.ensure_compile_time_eval():  # This module may be imported during a trace.
    _OUTSIDE_TRACES = get_opaque_trace_state()


@runtime_checkable
class Model(Protocol):
    """A language model: an immutable pytree with two pure queries, which return natural logs.

    The queries work under `jit`, `vmap` and `grad`, so they cannot check their ids. Host functions
    such as `score_tokens` do. A model may also have an integer attribute `scoring_width`, which
    estimates how many numbers `log_probs` holds in memory for each token. It sets the size of the
    blocks in which a corpus is scored, and defaults to the size of the alphabet.
    """

    @property
    def alphabet(self) -> Alphabet:
        """The ids that the model predicts."""

    @property
    def context_size(self) -> int:
        """The number of preceding tokens that can affect a token's probability."""

    def log_probs(self, stream: Ids) -> Float[Array, " tokens"]:
        """Score every token of a stream. This method is pure.

        Args:
            stream: Ids of shape `[tokens]`. The first one starts a sentence.

        Returns:
            The log-probability of each token, and 0 for padding, of shape `[tokens]`.
        """

    def next_log_probs(self, context: Ids) -> Float[Array, " vocabulary"]:
        """Predict the token that follows a context. This method is pure.

        Args:
            context: A stream of any length.

        Returns:
            The log-probability of every id, of shape `[alphabet.size]`.
        """


@runtime_checkable
class Sampler(Protocol):
    """A pytree that draws the tokens of a sentence one at a time."""

    def start(self, context: Ids) -> Any:
        """Return the state after `context`."""

    def attempt(self, key: Array, state: Any) -> tuple[Int[Array, ""], Any]:
        """Return the next token and state, or `PAD` and the same state if the draw is rejected."""


class SentenceModel(ABC):
    """The base class of n-gram models, whose context never reaches past a sentence's start."""

    @abstractmethod
    def without_start(self) -> Model:
        """Return a model in which the first token of a sentence has no context."""

    @abstractmethod
    def fast_sampler(self) -> Sampler | None:
        """Return a sampler that needs no whole distribution, if the weights suit one."""


class Composite(ABC):
    """The base class of models that combine `models`, each best scored in its own blocks."""

    models: tuple[Model, ...]

    @abstractmethod
    def score_by_parts(self, score: Callable[[Model], np.ndarray], positions: Any) -> np.ndarray:
        """Combine on the host what `score` gives each of `models` at these `blocks.Positions`."""


@dataclass(frozen=True)
class Stored:
    """What a model file holds of one model.

    Attributes:
        settings: JSON data. A scalar array is stored as a number.
        arrays: Named arrays. They are NumPy arrays when they are read, and may be read-only.
        parts: The models that this one is made of, each of which stores itself.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Any] = field(default_factory=dict)
    parts: tuple[Any, ...] = ()

    def check_settings(self, *known: str) -> None:
        """Refuse a file that has a setting from a later release. This method runs on the host.

        Args:
            *known: The names of the settings that the caller understands.
        """
        for name in self.settings.keys() - known:
            raise NotImplementedError(f"model setting {name!r}")


class Storable(ABC):
    """The base class of models that choose how they are stored, as every built-in model does.

    Any other model is stored leaf by leaf. Subclass this to check what is read, to leave out what
    can be recomputed, or to keep old files readable when your class changes.
    """

    @abstractmethod
    def to_stored(self) -> Stored:
        """Say what a model file must hold. This method runs on the host.

        Returns:
            The settings, arrays and parts to store.
        """

    @classmethod
    @abstractmethod
    def from_stored(cls, stored: Stored, alphabet: Alphabet) -> "Storable":
        """Rebuild a model. This method runs on the host.

        Leave the arrays as NumPy arrays, so that loading does not start JAX. They move to the
        device when the model is first used.

        Args:
            stored: What `to_stored` returned.
            alphabet: The model's alphabet.

        Returns:
            The model.

        Raises:
            ValueError: If the settings, arrays and parts do not fit together.
        """

    def summary(self, summarize: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """Describe the model as `jaxlm info` shows it. This method runs on the host.

        Args:
            summarize: The function that describes a part.

        Returns:
            JSON data, in which `"parameters"` is the number of parameters.
        """
        return {"parameters": count_parameters(self)}


def is_model(node: Any) -> bool:
    """Return whether a node of a pytree is a model, without reading its leaves."""
    queries = (getattr(type(node), name, None) for name in ("log_probs", "next_log_probs"))
    return all(map(callable, queries))


def has_logits(model: Any) -> bool:
    """Return whether a model has the method `logits`. A field of that name does not count."""
    return callable(getattr(model, "logits", None))


def is_network(model: Any) -> bool:
    """Return whether a model computes logits itself, instead of mixing those of other models."""
    return has_logits(model) and not isinstance(model, Composite)


def flatten_to_parts(model: Any) -> tuple[list[Any], Any]:
    """Flatten a model as `jax.tree.flatten` does, but keep the models inside it as leaves."""
    return jax.tree.flatten(model, is_leaf=lambda node: node is not model and is_model(node))


def parts_of(model: Any) -> tuple[Any, ...]:
    """Return the outermost models inside a model."""
    return tuple(x for x in flatten_to_parts(model)[0] if x is not model and is_model(x))


def count_parameters(model: Any) -> int:
    return sum(map(np.size, jax.tree.leaves(model)))


def stored_scalar(setting: Any) -> Any:
    """Turn a stored number back into a leaf."""
    return np.array(float(setting), np.float32)


def check_model(model: object) -> None:
    """Do what `isinstance(model, Model)` does, which is many times slower on Python 3.11."""
    for name in "log_probs", "next_log_probs", "alphabet", "context_size":
        if not hasattr(model, name):
            raise InputError(
                f"A {type(model).__name__} is not a model of ids, because it has no `{name}`. If "
                "you have a TextModel, pass its `.model` and encode the text with its `.tokenizer`."
            )


def check_pytree(model: object) -> None:
    if jax.tree_util.all_leaves([model]):
        raise InputError(
            f"{type(model).__name__} is not a pytree, so its arrays cannot be found; decorate the "
            "class with jax.tree_util.register_dataclass."
        )


def check_host_call(name: str, instead: str, *arguments: Any) -> None:
    """Refuse a call to the host function `name` under a transformation, and name the remedy."""
    if is_transformed(*arguments):
        raise InputError(
            f"`{name}` runs on the host, so it cannot be called under jit, vmap or grad; {instead}."
        )


def is_transformed(*arguments: Any) -> bool:
    """Return whether a computation on these arguments would give tracers.

    Under `jit`, arguments that are closed over are not tracers, but every new array is.
    """
    in_trace = get_opaque_trace_state() != _OUTSIDE_TRACES
    return in_trace and (is_traced(arguments) or is_traced(jax.device_put(0)))


def is_traced(tree: Any) -> bool:
    """Return whether any leaf is a tracer, whose value the host cannot read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_key(leaf: Any) -> bool:
    """Return whether a leaf is a random key, which NumPy cannot hold."""
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def scoring_width(model: Model) -> int:
    """Estimate how many numbers `log_probs` holds in memory for each token."""
    return getattr(model, "scoring_width", model.alphabet.size)


def distribution_width(model: Model) -> int:
    """Estimate how many numbers one call of `next_log_probs` holds in memory."""
    return max(model.alphabet.size, scoring_width(model)) + model.context_size


def signature(tree: Any) -> int:
    """Return a static argument that keeps `jit` from confusing two classes of model.

    The tree structures of registered dataclasses with the same fields have different hashes but
    compare equal, so a collision in the compilation cache would run the wrong class's code.
    """
    return hash(jax.tree.structure(tree))


def last_tokens(context: Ids, size: int) -> Int[Array, " size"]:
    """Return the last `size` ids of a context, padded on the left if it is shorter."""
    padded = jnp.pad(jnp.asarray(context, jnp.int32), (size, 0), constant_values=PAD)
    return padded[len(padded) - size :]


def as_integers(name: str, values: Integers) -> Array:
    """Convert the argument `name` of a pure function to int32.

    A wider number is clipped, because it would otherwise wrap around to a valid id.
    """
    try:
        on_device = isinstance(values, jax.Array) or is_traced(values)
        array: Any = jnp.asarray(values) if on_device else np.asarray(values)
    except (ValueError, TypeError):
        array = None
    if array is None or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"`{name}` is not an array of integers; give one, padded with PAD.")
    if array.size and not np.can_cast(array.dtype, np.int32):
        array = array.clip(max(np.iinfo(array.dtype).min, -(2**31)), 2**31 - 1)
    return jnp.asarray(array, jnp.int32)


def as_rows(name: str, values: Integers) -> Array:
    """Like `as_integers`, for a batch that has its ids on the last axis."""
    if (rows := as_integers(name, values)).ndim == 0:
        raise InputError(f"`{name}` is a scalar; give an array with the ids on its last axis.")
    return rows


def unpadded_lengths(rows: Int[Array, "*batch length"]) -> Int[Array, "*batch"]:
    """Return the length of each row up to its last id that is not `PAD`."""
    lengths = jnp.arange(1, rows.shape[-1] + 1, dtype=jnp.int32)
    return jnp.max(jnp.where(rows != PAD, lengths, 0), axis=-1, initial=0)
