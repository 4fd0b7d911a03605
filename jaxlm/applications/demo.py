"""Train three models on the list of names that ships with jaxlm, and measure them."""

import time
from collections.abc import Callable
from importlib.resources import files
from typing import NamedTuple

import jax
import numpy as np

from jaxlm import neural, ngram
from jaxlm.inference.scoring import context_window, score_tokens
from jaxlm.model import Model
from jaxlm.text.corpus import tokenize
from jaxlm.text.splits import split_text
from jaxlm.text_model import Sample, TextModel

# The test text is repeated this often, so that scoring it takes long enough to time.
_REPEATS = 64
_LOOP_TOKENS = 2000


class Result(NamedTuple):
    name: str
    perplexity: float
    tokens_per_second: float
    samples: list[Sample]


def demo_names() -> str:
    return files("jaxlm").joinpath("data/names.txt").read_text("ascii")


def run_demo(seed: int, report: Callable[[str, int, int], object]) -> tuple[list[Result], float]:
    """Return each model's results, and the last model's tokens per second in a per-token loop."""
    train, valid, test = split_text(demo_names(), seed=seed)
    tokenizer, stream = tokenize(train, unit="char")
    alphabet, corpus = tokenizer.alphabet, np.tile(tokenizer.encode(test), _REPEATS)

    def feed_forward() -> Model:
        init_key, train_key = jax.random.split(jax.random.key(seed))
        model = neural.feed_forward(init_key, alphabet, dropout=0.2)
        recipe = neural.Recipe(epochs=25, batch_size=256, patience=None)
        return neural.train(model, stream, train_key, recipe, tokenizer.encode(valid)).model

    trainers: dict[str, Callable[[], Model]] = {
        "bigram": lambda: ngram.estimate(ngram.count(stream, alphabet, 2), ngram.AddK()),
        "Kneser-Ney 5-gram": lambda: ngram.estimate(ngram.count(stream, alphabet, 5)),
        "feed-forward": feed_forward,
    }
    results = []
    for done, (name, trainer) in enumerate(trainers.items()):
        report(f"training the {name} model", done, len(trainers))
        lm = TextModel(trainer(), tokenizer)
        perplexity, rate = lm.evaluate(test).perplexity, _batched_rate(lm.model, corpus)
        results.append(Result(name, perplexity, rate, lm.sample(5, seed=seed, max_length=16)))
    return results, _per_token_rate(lm.model, corpus[:_LOOP_TOKENS])


def _batched_rate(model: Model, stream: np.ndarray) -> float:
    score_tokens(model, stream[:1])  # This call compiles.
    start = time.perf_counter()
    score_tokens(model, stream)
    return len(stream) / (time.perf_counter() - start)


def _per_token_rate(model: Model, stream: np.ndarray) -> float:
    """Time one compiled call for each token, with the model already on the device."""
    score = jax.jit(lambda model, context, token: model.next_log_probs(context)[token])
    calls = [(context_window(model, stream[:n]), token) for n, token in enumerate(stream)]
    score(model, *calls[0]).block_until_ready()  # This call compiles.
    start = time.perf_counter()
    jax.block_until_ready([score(model, *call) for call in calls])
    return len(stream) / (time.perf_counter() - start)
