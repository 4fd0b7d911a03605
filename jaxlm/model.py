"""The interface that every model has, and that all of `jaxlm.inference` is written against."""

from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxlm.errors import InputError
from jaxlm.streams import PAD, Alphabet

# Ids on the host, on a device, or traced.
Ids = Int[jax.typing.ArrayLike, " tokens"]


@runtime_checkable
class Model(Protocol):
    """An immutable pytree that answers two questions, in natural logs.

    Both queries are pure, so they cannot check their ids; the functions that drive them do.
    A model may also have a `scoring_width`: about how many numbers `log_probs` holds for each
    token. It sizes the blocks in which a corpus is scored, and defaults to the alphabet's size.
    """

    @property
    def alphabet(self) -> Alphabet: ...

    @property
    def context_size(self) -> int:
        """How many tokens before a position can change its probability."""

    def log_probs(self, stream: Ids) -> Float[Array, " tokens"]:
        """The log-probability of each token, and 0 for padding. The stream starts a sentence."""

    def next_log_probs(self, context: Ids) -> Float[Array, " vocabulary"]:
        """The distribution of the token that follows `context`, a stream of any length."""


@runtime_checkable
class Sampler(Protocol):
    """A pytree that draws tokens one after another. A model that can do so without building the
    distribution returns one from a method `fast_sampler`.
    """

    def start(self, context: Ids) -> Any:
        """The state after `context`."""

    def attempt(self, key: Array, state: Any) -> tuple[Int[Array, ""], Any]:
        """The next token and the state after it; or `PAD` and the same state, to try again.

        After too many failures, the sentence is finished from the model's distribution.
        """


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(f"A {type(model).__name__} is not a model; of a TextModel, pass `.model`.")


def check_host_call(name: str, instead: str, *arguments: Any) -> None:
    """Refuse a call to the host function `name` under a transformation, and name the remedy."""
    if is_traced(arguments):
        raise InputError(
            f"`{name}` runs on the host, so it cannot be called under jit, vmap or grad; {instead}."
        )


def scoring_width(model: Model) -> int:
    return getattr(model, "scoring_width", model.alphabet.size)


def signature(model: Any) -> int:
    """A static argument that keeps `jit` from taking one class of model for another.

    Registered dataclasses of one shape have tree structures that hash apart but compare equal,
    so a collision in the cache of compilations would run the wrong class's code.
    """
    return hash(jax.tree.structure(model))


def last_tokens(context: Ids, size: int) -> Int[Array, " size"]:
    """The end of a context, with padding before it if it is short."""
    padded = jnp.pad(jnp.asarray(context, jnp.int32), (size, 0), constant_values=PAD)
    return padded[len(padded) - size :]


def is_traced(tree: Any) -> bool:
    """Whether some leaf has no value yet, so that the host cannot check it."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
