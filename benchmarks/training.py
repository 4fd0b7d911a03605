"""One epoch of the small feed-forward model: 27 tokens, context 5, embedding 64, hidden 64."""

import functools
import importlib.util
import os
import time

import jax
import numpy as np
import optax

import jaxlm
from benchmarks.results import Measurement, check_same
from jaxlm import neural

_WORK, _UNIT = "train the small model", "us/step"
_BATCH, _RATE = 32, 1e-3


def measure(tokens: int, device: str, repeats: int) -> list[Measurement]:
    """Both sides shuffle, then take plain Adam steps from the same weights. Both are warm."""
    key, steps = jax.random.key(0), tokens // _BATCH
    stream = np.random.RandomState(0).randint(27, size=steps * _BATCH).astype(np.int32)
    model = neural.feed_forward(
        key, jaxlm.Alphabet(27), context=5, embedding=64, hidden=64, dropout=0
    )
    recipe = neural.Recipe(epochs=1, batch_size=_BATCH, optimizer=optax.adam(_RATE))
    epochs = {"jaxlm": lambda: jax.block_until_ready(neural.train(model, stream, key, recipe))}
    peers = {f"eager PyTorch, threads: {n}": n for n in (1, os.cpu_count() or 1)}
    if device != "tpu" and importlib.util.find_spec("torch"):
        from benchmarks.pytorch import Trainer

        trainer = Trainer(
            model, neural.examples(model, stream), _BATCH, _RATE, device.replace("gpu", "cuda")
        )
        check_same("the loss after five steps", _fifth_loss(model, stream), trainer.fifth_loss())
        epochs |= {name: functools.partial(trainer.epoch, n) for name, n in peers.items()}

    found = {name: Measurement(_WORK, name, _UNIT) for name in ("jaxlm", *peers)}
    for n in range(1 + repeats):
        for name, epoch in epochs.items():
            start = time.perf_counter()
            epoch()
            if n:
                found[name].samples.append((time.perf_counter() - start) / steps * 1e6)
    return list(found.values())


def _fifth_loss(model: neural.FeedForward, stream: np.ndarray) -> float:
    """The loss on the first batch at the fifth step on it."""
    optimizer, batch = optax.adam(_RATE), neural.examples(model, stream[:_BATCH])
    state = optimizer.init(model)
    with jax.default_matmul_precision("float32"):
        for _ in range(5):
            model, state, loss = neural.step(model, state, batch, None, optimizer)
    return float(loss)
