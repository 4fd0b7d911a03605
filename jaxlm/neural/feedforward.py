"""The feed-forward model of Bengio et al. (2003), with its dropout and its embeddings."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm.errors import InputError, check_choice, check_integer, check_interval
from jaxlm.model import Model, is_traced
from jaxlm.neural.softmax import Head, Softmax
from jaxlm.runtime import devices, forks
from jaxlm.streams import Alphabet

# Dropout for steps so cheap that its random bits would show.


class ByteDropout(nn.Module):
    """Spends 8 random bits on a unit where Flax spends 32, so the rate is rounded to 256ths."""

    rate: float
    deterministic: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dropped = min(round(256 * self.rate), 255)
        if self.deterministic or not dropped:
            return x
        words = jax.random.bits(self.make_rng("dropout"), (-(-x.size // 4),), jnp.uint32)
        noise = jax.lax.bitcast_convert_type(words, jnp.uint8).ravel()[: x.size].reshape(x.shape)
        return jnp.where(noise >= dropped, x * (256 / (256 - dropped)), 0)


# The feed-forward model of Bengio et al. (2003), "A neural probabilistic language model".

MAX_CONTEXT = 1024

_ACTIVATIONS = {"relu": nn.relu, "tanh": nn.tanh}
_INITIALIZERS = {
    "lecun": nn.initializers.lecun_normal(),
    "xavier": nn.initializers.xavier_uniform(),
}
CHOICES: dict[str, Collection[str]] = {
    "activation": _ACTIVATIONS,
    "initializer": _INITIALIZERS,
    "dtype": ("float32", "bfloat16"),
}


class Network(nn.Module):
    """Embed each token of a window, concatenate, apply the hidden layers, give logits."""

    vocabulary: int
    context: int
    embedding: int
    hidden: tuple[int, ...]
    activation: str
    tied: bool
    dropout: float
    initializer: str
    dtype: str

    @nn.compact
    def __call__(
        self,
        windows: Int[Array, "*n size"],
        training: bool = False,
        factored: bool = False,
        dropout_layer: Any = nn.Dropout,
    ) -> Any:
        """If `factored`, stop before the last product: give its input, weights and bias."""
        init = _INITIALIZERS[self.initializer]
        dropout = dropout_layer(self.dropout, deterministic=not training)

        def dense(features: int, name: str) -> nn.Dense:
            return nn.Dense(features, dtype=self.dtype, kernel_init=init, name=name)

        # A token's row has one input, so LeCun's rule would read the vocabulary as the fan-in.
        embed_init = init if self.initializer == "xavier" else nn.linear.default_embed_init
        table = self.param("embedding", embed_init, (self.vocabulary, self.embedding), jnp.float32)
        x = dropout(
            table[windows]
            .reshape(*windows.shape[:-1], self.context * self.embedding)
            .astype(self.dtype)
        )
        for n, features in enumerate(self.hidden):
            x = dropout(_ACTIVATIONS[self.activation](dense(features, f"hidden_{n}")(x)))
        if self.tied:
            bias = self.param("bias", nn.initializers.zeros, self.vocabulary, jnp.float32)
            x = dense(self.embedding, "projection")(x)
            return (x, table, bias) if factored else x @ table.T.astype(self.dtype) + bias
        if factored:
            output: Any = self.get_variable("params", "output")
            return x, output["kernel"].T, output["bias"]
        return dense(self.vocabulary, "output")(x).astype(jnp.float32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class FeedForward(Softmax):
    """A Flax network with its float32 parameters. `feed_forward` makes one."""

    params: dict[str, Any] = field(repr=False)
    network: Network = field(metadata={"static": True})
    alphabet: Alphabet = field(metadata={"static": True})

    @property
    def context_size(self) -> int:
        return self.network.context

    @property
    def scoring_width(self) -> int:
        network = self.network
        return network.context * network.embedding + sum(network.hidden) + network.vocabulary

    def logits(
        self, contexts: Int[Array, "*n size"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "*n vocabulary"]:
        """Unnormalised scores after windows made by `examples`. A key turns dropout on."""
        rngs = None if key is None else {"dropout": key}
        logits: Any = self.network.apply({"params": self.params}, contexts, bool(rngs), rngs=rngs)
        return logits

    def with_bias(self, function: Callable[[Array], Array]) -> "FeedForward":
        """Return the same model with `function` applied to the bias of its logits."""
        if self.network.tied:
            return replace(self, params=self.params | {"bias": function(self.params["bias"])})
        output = self.params["output"] | {"bias": function(self.params["output"]["bias"])}
        return replace(self, params=self.params | {"output": output})

    def _factors(self, contexts: Int[Array, "*n size"], key: PRNGKeyArray) -> Any:
        """`x`, `weights` and `bias`, where the logits under dropout are `x @ weights.T + bias`."""
        variables, rngs = {"params": self.params}, {"dropout": key}
        return self.network.apply(
            variables, contexts, training=True, factored=True, dropout_layer=ByteDropout, rngs=rngs
        )

    def _head(self, contexts: Int[Array, "*n size"], key: PRNGKeyArray | None) -> Head:
        """`logits` before its last product. The features' gradient adds up in float32."""
        variables, rngs = {"params": self.params}, None if key is None else {"dropout": key}
        factors: Any = self.network.apply(variables, contexts, bool(rngs), True, rngs=rngs)
        x, weights, bias = factors

        def apply(features: Array, columns: tuple[Array, Array]) -> Array:
            dtype = self.network.dtype
            return features.astype(dtype) @ columns[0].astype(dtype) + columns[1]

        return Head(Partial(apply), x.astype(jnp.float32), (weights.T, bias))


def feed_forward(
    key: PRNGKeyArray,
    alphabet: Alphabet,
    *,
    context: int = 8,
    embedding: int = 32,
    hidden: int | Sequence[int] = 256,
    activation: str = "relu",
    tied: bool = False,
    dropout: float = 0.1,
    initializer: str = "lecun",
    dtype: jax.typing.DTypeLike = "float32",
) -> FeedForward:
    """An untrained model. `vmap` over the key gives an ensemble.

    `hidden` is the width of one layer, or of each. `tied` reuses the embeddings as output weights,
    through a projection. Dropout acts on the embeddings and on every hidden layer. `dtype` is
    that of the layers' arithmetic; parameters and the softmax stay in float32. `default_network`
    gives the settings that suit a particular corpus.
    """
    layers = tuple(hidden) if isinstance(hidden, Sequence) else (hidden,)
    check_integer("The context", context, 1, MAX_CONTEXT)
    check_integer("The embedding size", embedding, 1)
    check_integer("The number of hidden layers", len(layers), 1)
    for width in layers:
        check_integer("The hidden size", width, 1)
    check_interval("The dropout rate", dropout, 0, 1, "[)")
    dtype = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    for name, value in ("activation", activation), ("initializer", initializer), ("dtype", dtype):
        check_choice(f"The {name}", value, CHOICES[name])
    network = Network(
        alphabet.size, int(context), int(embedding), tuple(map(int, layers)), activation,
        bool(tied), float(dropout), initializer, dtype,
    )  # fmt: skip
    size = sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(network)))
    remedy = "Use a smaller vocabulary, embedding or hidden layer."
    devices.require_memory(8 * size, f"a model of {size:,} parameters", remedy)
    return FeedForward(_init(network, key), network, alphabet)


@jax.jit(static_argnums=0)
def _init(network: Network, key: PRNGKeyArray) -> Any:
    return network.init(key, jnp.zeros(network.context, jnp.int32))["params"]


def parameter_shapes(network: Network) -> Any:
    return jax.eval_shape(lambda: _init(network, jax.random.key(0)))


# What a model's embeddings say about its tokens.


@forks.checked
def neighbours(
    model: Model, token: jax.typing.ArrayLike, *, top: int = 10
) -> tuple[Int[Array, " top"], Float[Array, " top"]]:
    """The ids of the `top` other tokens whose embeddings are nearest to that of the id `token`,
    and their cosines, nearest first. It is pure, so `vmap` runs over tokens.
    """
    if not isinstance(model, FeedForward):
        raise InputError(f"A {type(model).__name__} has no embeddings; give a feed-forward model.")
    check_integer("The number of neighbours", top, 1)
    if not is_traced(token):
        check_integer("The token's id", np.asarray(token)[()], 0, model.alphabet.size - 1)
    return _nearest(model.params["embedding"], jnp.asarray(token), int(top))


@jax.jit(static_argnums=2)
def _nearest(table: Array, token: Array, top: int) -> tuple[Array, Array]:
    lengths = jnp.linalg.norm(table, axis=-1, keepdims=True)
    directions = table / jnp.where(lengths > 0, lengths, 1)
    cosines = jnp.clip(jnp.sum(directions * directions[token], axis=-1), -1, 1)
    cosines, ids = jax.lax.top_k(cosines.at[token].set(-jnp.inf), min(top, len(table) - 1))
    return ids, cosines
