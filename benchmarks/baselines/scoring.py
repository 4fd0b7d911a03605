"""Six slower ways to score a corpus, and jaxlm's own. Each gives every token's log-probability."""

import jax
import numpy as np

import jaxlm
from benchmarks.baselines.host import CountModel, Network
from benchmarks.baselines.loops import bucketed, eager, shares
from jaxlm.bench.corpus import Corpus
from jaxlm.bench.variants import Variant
from jaxlm.bench.workloads import compiled_loop, python_loop, score_one, windows


def ways(
    model: jaxlm.Model, host: CountModel | Network, corpus: Corpus, rows: int
) -> dict[str, Variant]:
    """Return the variants. Slower ones get less text, and `vmap` takes `rows` sentences."""
    stream, (few, some, many) = corpus.stream, shares(corpus)
    each = windows(model, stream)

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
        "eager loop": python_loop(score_one, eager(model), each[:few]),
        "jitted loop": python_loop(jax.jit(score_one), model, each[:some]),
        "NumPy loop": Variant(on_host, some, calls=some),
        "compiled loop": compiled_loop(model, each[:many]),
        "a sentence a call": padded(many, 1),
        "vmap over sentences": padded(len(stream), rows),
        "flat stream": Variant(lambda: jaxlm.score_tokens(model, stream), len(stream)),
    }
