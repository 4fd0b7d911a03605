"""Six slower ways to score a corpus, and jaxlm's own. Each gives every token's log-probability."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jaxlm
from benchmarks.baselines.host import CountModel, Network
from benchmarks.baselines.loops import Eager, shares
from jaxlm.bench.corpus import Corpus
from jaxlm.bench.variants import Variant


def ways(
    model: jaxlm.Model, host: CountModel | Network, corpus: Corpus, rows: int
) -> dict[str, Variant]:
    """Return the variants. Slower ones get less text, and `vmap` takes `rows` sentences."""
    stream, size = corpus.stream, model.context_size
    windows = sliding_window_view(np.pad(stream, (size, 0), constant_values=jaxlm.PAD), size + 1)
    few, some, many = shares(corpus)

    def score_one(model: jaxlm.Model, window: Any) -> jax.Array:
        """Score one token with whichever query is cheaper for this kind of model."""
        if isinstance(host, CountModel):
            return model.log_probs(window)[-1]
        return model.next_log_probs(window[:-1])[window[-1]]

    def loop(score: Callable[..., Any], model: Any, tokens: int) -> Variant:
        def run(*windows: jax.Array) -> list[jax.Array]:
            return [score(model, window) for window in windows]

        return Variant(run, tokens, tuple(windows[:tokens]), calls=tokens)

    def on_host() -> np.ndarray:
        scores, state = np.empty(some), host.start()
        for n, token in enumerate(stream[:some].tolist()):
            scores[n], state = host.advance(state, token)
        return scores

    def padded(tokens: int, sentences: int) -> Variant:
        batches = list(jaxlm.batches(stream[:tokens], model.alphabet, sentences))
        score = jax.jit(jax.vmap(type(model).log_probs, (None, 0)))

        def real(scores: list[jax.Array]) -> list[np.ndarray]:
            return [np.asarray(s)[batch.mask] for s, batch in zip(scores, batches, strict=True)]

        return Variant(
            lambda *batches: [score(model, ids) for ids in batches],
            tokens,
            tuple(batch.ids for batch in batches),
            padded=sum(batch.ids.size for batch in batches),
            calls=len(batches),
            answer=real,
        )

    scan = jax.jit(lambda model, windows: jax.lax.map(partial(score_one, model), windows))
    return {
        "eager loop": loop(score_one, Eager(model), few),
        "jitted loop": loop(jax.jit(score_one), model, some),
        "NumPy loop": Variant(on_host, some, calls=some),
        "compiled loop": Variant(scan, many, (model, windows[:many])),
        "a sentence a call": padded(many, 1),
        "vmap over sentences": padded(len(stream), rows),
        "flat stream": Variant(lambda: jaxlm.score_tokens(model, stream), len(stream)),
    }
