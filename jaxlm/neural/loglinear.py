"""The log-linear model: softmax(b + Σ_j W_j[x_(t-j)])."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm.errors import check_integer
from jaxlm.neural.softmax import Head, Softmax
from jaxlm.runtime import devices
from jaxlm.streams import Alphabet

MAX_CONTEXT = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LogLinear(Softmax):
    """`weights[j, x]` is added to the logits when place `j` of the window holds the token `x`.
    The last place is the nearest. `log_linear` makes one.
    """

    weights: Array = field(repr=False)
    bias: Array = field(repr=False)
    alphabet: Alphabet = field(metadata={"static": True})

    @property
    def context_size(self) -> int:
        return self.weights.shape[-3]

    def logits(
        self, contexts: Int[Array, "*n size"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "*n vocabulary"]:
        """Unnormalised scores after windows made by `examples`. There is no dropout to key."""
        # Gathers that are added fuse into one loop; one gather and a sum would hold every row.
        rows = (self.weights[j, contexts[..., j]] for j in range(self.context_size))
        return sum(rows, start=self.bias)

    def with_bias(self, function: Callable[[Array], Array]) -> "LogLinear":
        """Return the same model with `function` applied to its bias."""
        return replace(self, bias=function(self.bias))

    def _block_width(self, examples: int) -> int:
        """Blocks read every weight, so they pay only when the logits outnumber those."""
        size = self.alphabet.size
        return super()._block_width(examples) if examples * size > self.weights.size else size

    def _head(self, contexts: Int[Array, "*n size"], key: PRNGKeyArray | None) -> Head:
        """The whole model is one layer."""
        return Head(Partial(lambda contexts, _, part: part.logits(contexts), contexts), (), self)


def log_linear(alphabet: Alphabet, *, context: int = 3) -> LogLinear:
    """An untrained model, which is uniform. Its loss is convex, so it needs no random start."""
    check_integer("The context", context, 1, MAX_CONTEXT)
    context, size = int(context), alphabet.size
    count = (context * size + 1) * size
    remedy = "Use a smaller vocabulary or context."
    devices.require_memory(4 * count, f"a model of {count:,} parameters", remedy)
    weights, bias = jnp.zeros((context, size, size), jnp.float32), jnp.zeros(size, jnp.float32)
    return LogLinear(weights, bias, alphabet)
