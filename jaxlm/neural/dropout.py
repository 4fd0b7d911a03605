"""Dropout for steps so cheap that its random bits would show."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array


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
