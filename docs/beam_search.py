"""Beam search with an n-gram model fused into another model's scores, in one compiled call.

The other model simulates a speech recognizer, which hears each letter of a name through noise.
"""

from importlib.resources import files

import jax
import jax.numpy as jnp

import jaxlm
from jaxlm import ngram

BEAMS, LENGTH, NAMES = 8, 12, 256


def beam_search(lm: jaxlm.Model, heard: jax.Array, weight: float) -> jax.Array:
    """Return the best ids, given the other model's log-probabilities `heard[step, id]`."""
    size, end = lm.alphabet.size, lm.alphabet.boundary
    stay = jnp.where(jnp.arange(size) == end, 0, -jnp.inf)

    def extend(beam: tuple[jax.Array, ...], step: jax.Array) -> tuple[tuple[jax.Array, ...], None]:
        ids, scores = beam
        # A recognizer whose scores depend on the hypotheses would be given `ids` here.
        # The floor prevents a NaN from multiplying minus infinity by a weight of 0.
        fused = heard[step] + weight * jnp.maximum(jaxlm.score_next(lm, ids, step), -1e4)
        ended = (ids == end).any(axis=1, keepdims=True)
        totals = scores[:, None] + jnp.where(ended, heard[step] + stay, fused)
        scores, best = jax.lax.top_k(totals.ravel(), BEAMS)
        return (ids[best // size].at[:, step].set(best % size), scores), None

    start = jnp.full((BEAMS, LENGTH), jaxlm.PAD), jnp.full(BEAMS, -jnp.inf).at[0].set(0)
    (ids, _), _ = jax.lax.scan(extend, start, jnp.arange(LENGTH))
    return ids[0]


def main() -> None:
    train, _, test = jaxlm.split_text(files("jaxlm").joinpath("data/names.txt").read_text())
    tokenizer, stream = jaxlm.tokenize(train, unit="char")
    alphabet = tokenizer.alphabet
    lm = ngram.estimate(ngram.count(stream, alphabet, 4), ngram.KneserNey())

    batch = next(jaxlm.batches(tokenizer.encode(test), alphabet, NAMES, length=LENGTH))
    spoken = jnp.where(batch.mask, batch.ids, alphabet.boundary)
    signal = 3 * jax.nn.one_hot(spoken, alphabet.size)
    heard = jax.nn.log_softmax(3 * (signal + jax.random.normal(jax.random.key(0), signal.shape)))

    search = jax.jit(jax.vmap(beam_search, (None, 0, None)))
    for name, weight in ("the recognizer alone", 0.0), ("with the 4-gram", 1.0):
        right = (search(lm, heard, weight) == spoken).all(axis=1).mean()
        print(f"{name}: {right:.0%} of the names are right")


if __name__ == "__main__":
    main()
