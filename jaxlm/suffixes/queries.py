"""The compiled queries of a suffix array, on batches of ids. `SuffixArray` documents them."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxlm.model import unpadded_lengths
from jaxlm.ngram.columns import take
from jaxlm.streams import PAD, Alphabet
from jaxlm.suffixes.search import Match, Suffixes


@jax.jit(static_argnums=1)
def find(suffixes: Suffixes, alphabet: Alphabet, phrases: Int[Array, "*batch length"]) -> Match:
    *batch, width = phrases.shape
    rows = phrases.reshape(-1, width) if width else jnp.full((*batch, 1), PAD).reshape(-1, 1)
    offsets = jnp.arange(rows.shape[1])[:, None]
    # Even the empty phrase must be followed by a token, or it would match the padding of the text.
    padding = suffixes.empty(()).where(offsets > 0, suffixes.empty((), continued=True))
    tokens = suffixes.match_known(rows.T, alphabet).where(offsets < unpadded_lengths(rows), padding)
    return suffixes.find(tokens).map(lambda column: column.reshape(batch))


@jax.jit(static_argnums=1)
def count(
    suffixes: Suffixes, alphabet: Alphabet, phrases: Int[Array, "*batch length"]
) -> Int[Array, "*batch"]:
    return find(suffixes, alphabet, phrases).size


@jax.jit(static_argnums=(1, 3))
def locate(
    suffixes: Suffixes, alphabet: Alphabet, phrases: Int[Array, "*batch length"], limit: int
) -> Int[Array, "*batch limit"]:
    found, steps = find(suffixes, alphabet, phrases), jnp.arange(limit, dtype=jnp.int32)
    positions = take(suffixes.positions, found.low[..., None] + steps) - 1
    real = steps < found.size[..., None]
    return jnp.where(real, jnp.sort(jnp.where(real, positions, len(suffixes.positions))), -1)


@jax.jit
def read(suffixes: Suffixes, positions: Int[Array, "*n"]) -> Int[Array, "*n"]:
    inside = jnp.clip(positions, -1, len(suffixes.ranks))
    return suffixes.tokens_at(take(suffixes.ranks, inside + 1))


@jax.jit(static_argnums=1)
def match_lengths(
    suffixes: Suffixes, alphabet: Alphabet, text: Int[Array, "*batch tokens"]
) -> Int[Array, "*batch tokens"]:
    if not text.size:
        return text
    tokens, width = suffixes.match_known(text.ravel(), alphabet), text.shape[-1]
    ends = jnp.arange(text.size, dtype=jnp.int32)
    found = suffixes.longest(tokens, ends, suffixes.empty(ends.shape), ends % width + 1, width)
    return found.length.reshape(text.shape)


@jax.jit(static_argnums=1)
def continuations(
    suffixes: Suffixes, alphabet: Alphabet, contexts: Int[Array, "*batch length"]
) -> tuple[Int[Array, "*batch vocabulary"], Int[Array, "*batch"]]:
    @partial(jnp.vectorize, signature="(n)->(v),()")
    def of_one(context: Array) -> tuple[Array, Array]:
        ids, end = jnp.append(jnp.int32(PAD), context), unpadded_lengths(context)[None]
        tokens, empty = suffixes.match_known(ids, alphabet), suffixes.empty((1,), continued=True)
        found = suffixes.longest(tokens, end, empty, end, len(ids))
        return suffixes.continuations(found), found.length[0]

    return of_one(contexts)
