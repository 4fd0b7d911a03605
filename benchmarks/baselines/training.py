"""Seven ways to add up what training takes from each token: a count, or a gradient."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxlm
from benchmarks.baselines.host import Network
from benchmarks.baselines.loops import bucketed, shares
from jaxlm import neural
from jaxlm.bench.corpus import Corpus
from jaxlm.bench.variants import Variant
from jaxlm.neural import Examples


class Statistic(NamedTuple):
    """`add(model, total, examples)` returns a new total; `add_one` changes one on the host."""

    zero: Any
    add: Callable[[Any, Any, Examples], Any]
    add_one: Callable[[Any, Any, int], None]


def counts(size: int) -> Statistic:
    """A dense table of trigrams, which unlike a sorted one can take a token at a time."""

    def add(_: Any, table: jax.Array, batch: Examples) -> jax.Array:
        cells = batch.contexts[..., -2], batch.contexts[..., -1], batch.targets
        return table.at[cells].add((batch.targets != jaxlm.PAD).astype(table.dtype))

    def add_one(table: np.ndarray, window: Any, token: int) -> None:
        table[window[-2], window[-1], token] += 1

    return Statistic(np.zeros((size,) * 3, np.int32), add, add_one)


def gradient(model: neural.FeedForward) -> Statistic:
    """Return the statistic that sums the gradient of the log-likelihood."""

    def add(model: neural.FeedForward, total: Any, batch: Examples) -> Any:
        tokens = jnp.count_nonzero(batch.targets != jaxlm.PAD)
        slope = jax.grad(lambda model: -tokens * neural.loss(model, batch))(model)
        return jax.tree.map(jnp.add, total, slope.params)

    return Statistic(jax.tree.map(np.zeros_like, model.params), add, Network(model).add_gradient)


def ways(
    model: neural.FeedForward, statistic: Statistic, corpus: Corpus, rows: int
) -> dict[str, Variant]:
    """Return the variants. Slower ones get less text. The model sets the window size."""
    stream, (zero, add, add_one) = corpus.stream, statistic
    data = jax.device_get(jax.jit(neural.examples)(model, stream))
    few, some, many = shares(corpus)
    jitted, flat = jax.jit(add, donate_argnums=1), jax.jit(add)

    def first(tokens: int) -> Examples:
        return Examples(data.contexts[:tokens], data.targets[:tokens])

    def each(tokens: int) -> list[Examples]:
        return [Examples(data.contexts[n], data.targets[n]) for n in range(tokens)]

    def loop(add: Callable[..., Any], tokens: int, parts: list[Any]) -> Variant:
        def run(*parts: Any) -> Any:
            total = jax.tree.map(jnp.array, zero)
            for part in parts:
                total = add(model, total, part)
            return total

        return Variant(run, tokens, tuple(parts), calls=len(parts))

    def on_host() -> Any:
        total = jax.tree.map(np.copy, zero)
        for window, token in zip(*(part.tolist() for part in first(some)), strict=True):
            add_one(total, window, token)
        return total

    @jax.jit
    def scan(model: Any, total: Any, batch: Examples) -> Any:
        return jax.lax.scan(lambda total, one: (add(model, total, one), None), total, batch)[0]

    @jax.jit(donate_argnums=1)
    def add_sentences(model: Any, total: Any, ids: jax.Array) -> Any:
        return add(model, total, neural.examples(model, ids))  # which maps over the rows

    def padded(tokens: int, sentences: int) -> Variant:
        batches, _ = bucketed(corpus, tokens, sentences)
        size, details = sum(ids.size for ids in batches), {"sentences_a_call": sentences}
        return replace(loop(add_sentences, tokens, batches), padded=size, details=details)

    def checked(variant: Variant) -> Variant:
        tokens: Any = variant.items
        targets = jnp.where(np.arange(len(stream)) < tokens, data.targets, jaxlm.PAD)
        return replace(variant, expected=flat(model, zero, Examples(data.contexts, targets)))

    found = {
        "eager loop": loop(add, few, each(few)),
        "jitted loop": loop(jitted, some, each(some)),
        "NumPy loop": Variant(on_host, some, calls=some),
        "compiled loop": Variant(scan, many, (model, zero, first(many))),
        "a sentence a call": padded(many, 1),
        "vmap over sentences": padded(len(stream), rows),
        "flat stream": Variant(flat, len(stream), (model, zero, data)),
    }
    return {name: checked(variant) for name, variant in found.items()}
