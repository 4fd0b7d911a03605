"""Six ways to draw sequences from a model's distribution. The same Gumbel noise gives each the
same tokens.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxlm
from benchmarks.baselines.host import CountModel, Network
from benchmarks.baselines.loops import eager
from jaxlm.bench.corpus import SEED
from jaxlm.bench.variants import Variant


def ways(
    model: jaxlm.Model, host: CountModel | Network, rows: int, length: int
) -> dict[str, Variant]:
    """Return variants that draw `rows` sequences of `length` tokens. Slower ones draw fewer."""
    shape = rows, length, model.alphabet.size
    noise = np.random.default_rng(SEED).gumbel(size=shape).astype(np.float32)
    start = jnp.full(model.context_size, jaxlm.PAD, jnp.int32)
    some = noise[: -(-rows // 8)]
    tokens = len(some) * length

    def draw(model: jaxlm.Model, context: jax.Array, noise: jax.Array) -> tuple[Any, jax.Array]:
        token = jnp.argmax(model.next_log_probs(context) + noise).astype(jnp.int32)
        return jnp.append(context[1:], token), token

    def sequence(model: jaxlm.Model, noise: jax.Array) -> jax.Array:
        return jax.lax.scan(partial(draw, model), start, noise)[1]

    def loop(draw: Callable[..., Any], model: Any, noise: np.ndarray) -> Variant:
        def run(*rows: list[jax.Array]) -> list[jax.Array]:
            drawn = []
            for row in rows:
                context = start
                for step in row:
                    context, token = draw(model, context, step)
                    drawn.append(token)
            return drawn

        count = noise[..., 0].size
        return Variant(run, count, tuple(map(list, noise)), calls=count)

    def on_host() -> np.ndarray:
        drawn = []
        for row in some:
            state = host.start()
            for step in row:
                drawn.append(int(np.argmax(host.next_log_probs(state) + step)))
                state = host.after(state, drawn[-1])
        return np.array(drawn)

    jitted = jax.jit(sequence)
    scan = jax.jit(lambda model, noise: jax.lax.map(partial(sequence, model), noise))
    return {
        "eager loop": loop(draw, eager(model), noise[:1, : length // 4 + 1]),
        "jitted loop": loop(jax.jit(draw), model, some),
        "NumPy loop": Variant(on_host, tokens, calls=tokens),
        "compiled loop": Variant(scan, tokens, (model, some)),
        "a sentence a call": Variant(
            lambda *rows: [jitted(model, row) for row in rows], tokens, tuple(some), calls=len(some)
        ),
        "vmap over sentences": Variant(
            jax.jit(jax.vmap(sequence, (None, 0))),
            rows * length,
            (model, noise),
            details={"sentences_a_call": rows},
        ),
    }
