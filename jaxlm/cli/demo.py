"""`jaxlm demo`."""

import time
import warnings
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import jaxlm
from jaxlm.cli import options
from jaxlm.cli.output import progress_bar
from jaxlm.cli.startup import start_jax
from jaxlm.errors import MAX_SEED, check_integer

_REPEATS = 64
_LOOP_TOKENS = 2000


def demo(seed: options.Seed = 0, device: options.Device = "auto") -> None:
    """Train three models on a list of names, and compare them."""
    check_integer("--seed", seed, 0, MAX_SEED)
    device = start_jax(device)
    import jax
    import numpy as np

    from jaxlm import neural, ngram

    names = files("jaxlm").joinpath("data/names.txt").read_text("ascii")
    train, valid, test = jaxlm.split_text(names, seed=seed)
    tokenizer, stream = jaxlm.tokenize(train, unit="char")
    alphabet, corpus = tokenizer.alphabet, np.tile(tokenizer.encode(test), _REPEATS)
    print(
        f"{len(names.split()):,} first names from the 1990 US Census, by character, on {device}\n"
    )

    def feed_forward() -> Any:
        init_key, train_key = jax.random.split(jax.random.key(seed))
        model = neural.feed_forward(init_key, alphabet, dropout=0.2)
        recipe = neural.Recipe(epochs=25, batch_size=256, patience=None)
        return neural.train(model, stream, train_key, recipe, tokenizer.encode(valid)).model

    trainers: dict[str, Callable[[], Any]] = {
        "bigram": lambda: ngram.estimate(ngram.count(stream, alphabet, 2), ngram.AddK()),
        "Kneser-Ney 5-gram": lambda: ngram.estimate(ngram.count(stream, alphabet, 5)),
        "feed-forward": feed_forward,
    }
    rows = [f"{'model':<19}{'test perplexity':>15}{'scored tokens/s':>17}  sampled names"]
    with progress_bar() as show, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using the discounts")  # as characters always do
        warnings.filterwarnings("ignore", ".* were truncated")  # the table shows which
        for done, (name, trainer) in enumerate(trainers.items()):
            show(f"training the {name} model", done, len(trainers))
            model = trainer()
            paired = jaxlm.TextModel(model, tokenizer)
            perplexity = paired.evaluate(test).perplexity
            batched = _batched_rate(model, corpus)
            drawn = paired.sample(5, seed=seed, max_length=16)
            samples = " ".join(each + "..." * each.truncated for each in drawn)
            rows.append(f"{name:<19}{perplexity:>15.2f}{batched:>17,.0f}  {samples}")
    looped = _per_token_rate(model, corpus[:_LOOP_TOKENS])
    print("\n".join(rows))
    print(
        f"\nBatched, the {name} model scores {batched / looped:,.0f} times as fast as a jitted "
        f"per-token loop ({looped:,.0f} tokens/s)."
    )


def _batched_rate(model: "jaxlm.Model", stream: Any) -> float:
    jaxlm.score_tokens(model, stream[:1])  # compiles
    start = time.perf_counter()
    jaxlm.score_tokens(model, stream)
    return len(stream) / (time.perf_counter() - start)


def _per_token_rate(model: "jaxlm.Model", stream: Any) -> float:
    """One compiled call for each token, with the model already on the device."""
    import jax

    from jaxlm.inference.scoring import context_window

    score = jax.jit(lambda model, context, token: model.next_log_probs(context)[token])
    calls = [(context_window(model, stream[:n]), token) for n, token in enumerate(stream)]
    score(model, *calls[0]).block_until_ready()  # compiles
    start = time.perf_counter()
    jax.block_until_ready([score(model, *call) for call in calls])
    return len(stream) / (time.perf_counter() - start)
