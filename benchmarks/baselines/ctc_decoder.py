"""pyctcdecode with a KenLM model, in a process of its own.

Its pool of workers must be forked, which is not safe in a process that has started JAX.
"""

import importlib.util
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.baselines import kenlm_tools
from jaxlm.bench.variants import Absent, Timed
from jaxlm.runtime.threads import cores


def absence() -> Absent | None:
    missing = [name for name in ("pyctcdecode", "kenlm") if not importlib.util.find_spec(name)]
    return Absent(f"{', '.join(missing)} not installed") if missing else kenlm_tools.absence()


@contextmanager
def started(labels: list[str], model: Path, words: list[str]) -> Iterator[Callable[..., Timed]]:
    """Yield `_Decoder.__call__` of a decoder in the other process. The blank's label is empty."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _start, (labels, model, words)) as child:
        yield lambda *arguments, **options: child.submit(_call, *arguments, **options).result()


class _Decoder:
    def __init__(self, labels: list[str], model: Path, words: list[str]) -> None:
        from pyctcdecode import build_ctcdecoder

        self._decoder = build_ctcdecoder(labels, str(model), words)
        self._weights: dict[str, float] = {}
        self._pool: Pool | None = None

    def __call__(
        self, utterances: list[np.ndarray], weights: dict[str, float], **options: Any
    ) -> Timed:
        """Time `decode_batch` alone. A worker keeps the weights with which it was forked."""
        if self._pool is None or weights != self._weights:
            if self._pool is not None:
                self._pool.terminate()
            self._decoder.reset_params(**weights)
            self._weights = weights
            self._pool = multiprocessing.get_context("fork").Pool(cores())
        start = time.perf_counter()
        texts = self._decoder.decode_batch(self._pool, utterances, **options)
        return Timed(texts, time.perf_counter() - start)


_decoder: _Decoder


def _start(*arguments: Any) -> None:
    global _decoder
    _decoder = _Decoder(*arguments)


def _call(*arguments: Any, **options: Any) -> Timed:
    return _decoder(*arguments, **options)
