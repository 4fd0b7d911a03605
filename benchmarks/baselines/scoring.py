"""Six slower ways to score a corpus, and jaxlm's own. Each gives every token's log-probability."""

import jax
import numpy as np

import jaxlm
from benchmarks.baselines.host import CountModel, Network
from benchmarks.baselines.loops import bucketed, eager, shares
from jaxlm.bench.corpus import Corpus
from jaxlm.bench.variants import Variant
from jaxlm.bench.workloads import compiled_loop, jitted_loop, window_scorer, windows


def ways(
    model: jaxlm.Model, host: CountModel | Network, corpus: Corpus, rows: int
) -> dict[str, Variant]:
    """Return the variants. Slower ones get less text, and `vmap` takes `rows` sentences."""
    stream, (few, some, many) = corpus.stream, shares(corpus)
    each, score, unjitted = windows(model, stream), window_scorer(model), eager(model)

    def eagerly(*rows: jax.Array) -> list[jax.Array]:
        return [score(unjitted, row) for row in rows]

    def on_host() -> np.ndarray:
        scores, state = np.empty(some), host.start()
        for n, token in enumerate(stream[:some].tolist()):
            scores[n], state = host.advance(state, token)
        return scores

    def padded(tokens: int, sentences: int) -> Variant:
        batches, places = bucketed(corpus, tokens, sentences)
        score = jax.jit(jax.vmap(type(model).log_probs, (None, 0)))
        return Variant(
            lambda *batches: [score(model, ids) for ids in batches],
            tokens,
            tuple(batches),
            padded=sum(ids.size for ids in batches),
            calls=len(batches),
            answer=lambda scores: np.concatenate(scores, None)[places],
            details={"sentences_a_call": sentences},
        )

    return {
        "eager loop": Variant(eagerly, few, tuple(each[:few]), calls=few),
        "jitted loop": jitted_loop(model, each[:some]),
        "NumPy loop": Variant(on_host, some, calls=some),
        "compiled loop": compiled_loop(model, each[:many]),
        "a sentence a call": padded(many, 1),
        "vmap over sentences": padded(len(stream), rows),
        "flat stream": Variant(lambda: jaxlm.score_tokens(model, stream), len(stream)),
    }
