"""What a model costs to run."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import jax
import numpy as np

from jaxlm.inference.sampling import sample_quietly
from jaxlm.inference.scoring import score_tokens
from jaxlm.model import Model, scoring_width
from jaxlm.runtime import devices, tuning
from jaxlm.streams import PAD

_REPEATS = 5
# Scoring goes through this many working sets, which is enough blocks to fill the device.
_SCORED_SETS = 8


def profile(model: Model, sentences: int, max_length: int, seed: int) -> dict[str, Any]:
    """Latency, throughput and memory. Times are medians, warm, with the result on the host.

    Latency is that of one sentence. Throughput is that of drawing `sentences` at once, and of
    scoring the model's own samples, repeated.
    """
    keys, warm_up = list(jax.random.split(jax.random.key(seed), _REPEATS)), 0.0

    def timed(work: Callable[[jax.Array], Any]) -> list[tuple[np.ndarray, float]]:
        nonlocal warm_up
        runs = []
        for key in keys[:1] + keys:
            start = time.perf_counter()
            runs.append((np.asarray(work(key)), time.perf_counter() - start))
        warm_up += max(runs[0][1] - runs[1][1], 0)
        return runs[1:]

    first = timed(lambda key: sample_quietly(model, key, max_length=1))
    last = timed(lambda key: sample_quietly(model, key, max_length=max_length))
    drawn = timed(lambda key: sample_quietly(model, key, sentences, max_length=max_length))
    texts = [ids[ids != PAD] for ids, _ in drawn]
    size = max(_SCORED_SETS * tuning.current().working_set // scoring_width(model), 1)
    stream = np.resize(np.concatenate(texts), size)
    scored = timed(lambda _: score_tokens(model, stream))
    return {
        "model_bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(model)),
        "peak_bytes": devices.peak_memory(),
        "warm_up_seconds": warm_up,
        "first_token_seconds": median(seconds for _, seconds in first),
        "last_token_seconds": median(seconds for _, seconds in last),
        "sentence_tokens": median(int((ids != PAD).sum()) for ids, _ in last),
        "sampled_tokens_per_second": median(int((i != PAD).sum()) / s for i, s in drawn),
        "scored_tokens_per_second": size / median(seconds for _, seconds in scored),
    }
