"""The work to compile: calls of jaxlm's public functions, at the benchmarks' GPU sizes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxlm
from benchmarks import speech, workloads
from benchmarks.compiling import blanks, internals
from benchmarks.compiling.rehearsal import Rehearsal
from benchmarks.compiling.targets import DEVICES
from jaxlm import mixtures, neural, ngram, suffixes
from jaxlm.bench.shapes import LARGE, SMALL, Shape

TOKENS = 101_000_000
# The 228 M n-grams are divided among the orders in the proportions of the 10 M-token corpus.
SIZES = 876_814, 35_700_000, 57_500_000, 66_000_000, 67_900_000
# So long a stream is still counted at once, but each order is indexed by a program of its own.
LONG_TOKENS = 140_000_000
# With this budget the corpus is counted in four chunks.
CHUNK_MEMORY = 3 << 30
SENTENCES = 10_000
NETWORKS = {"small": (SMALL, 2000), "large": (LARGE, 100)}
LANES = 4096
PHRASES = 200_000
# The decoder's model of the Penn Treebank's characters, and the frames of its longest utterance.
CHARACTERS, FRAMES = 5_000_000, 1024
CHARACTER_SIZES = 51, 841, 6825, 31_000, 107_000, 282_000, 566_000, 931_000

_ALPHABET = jaxlm.Alphabet(SIZES[0])


class _FinishedError(Exception):
    """Ends training, which blank results would never do."""


def run_all(rehearsal: Rehearsal) -> None:
    with rehearsal.installed():
        counting = count_model, counting_in_chunks, counting_without_repeats
        for job in *counting, networks, decoding, suffix_array:
            job(rehearsal)
            gc.collect()
    coding(rehearsal)


def count_model(rehearsal: Rehearsal) -> None:
    """Count and smooth the corpus, then score it and sample. Score it again with a packed model."""
    with _counting(rehearsal, "count at once", TOKENS, SIZES):
        model = _estimate(TOKENS)
    stream = _stream(TOKENS)
    with rehearsal.job("score, 5-gram"):
        jaxlm.score_tokens(model, stream)
        ids = jax.device_put(stream, may_alias=True)
        jaxlm.score_tokens(model, ids)
        model.log_probs(ids)
    with rehearsal.job("sample, 5-gram"):
        jaxlm.sample(model, jax.random.key(0), SENTENCES)
    del ids
    model = internals.packed(SIZES)
    with rehearsal.job("score, packed 5-gram"):
        jaxlm.score_tokens(model, stream)
        jaxlm.next_log_probs(model)


def counting_in_chunks(rehearsal: Rehearsal) -> None:
    mesh = jax.make_mesh((DEVICES,), ("devices",))
    ways: dict[str, Any] = {"in chunks": {"memory": CHUNK_MEMORY}, "on a mesh": {"mesh": mesh}}
    for name, options in ways.items():
        with (
            rehearsal.job(f"count {name}"),
            internals.corpus(rehearsal, TOKENS, SIZES),
            rehearsal.planning(internals.plan_of_model(SIZES)),
        ):
            _estimate(TOKENS, **options)
        gc.collect()


def counting_without_repeats(rehearsal: Rehearsal) -> None:
    """Every n-gram is distinct, which is the case that the plan for counting at once allows for."""
    for tokens in TOKENS, LONG_TOKENS:
        sizes = SIZES[0], *[tokens] * (len(SIZES) - 1)
        with _counting(rehearsal, f"count {tokens // 10**6} M, no repeats", tokens, sizes):
            _estimate(tokens)


def suffix_array(rehearsal: Rehearsal) -> None:
    """Index the corpus, search it, and use the index as a model."""
    with rehearsal.job("index"), internals.sorting_suffixes(rehearsal, TOKENS, SIZES[0]):
        index = suffixes.build(_stream(TOKENS), _ALPHABET)
    with rehearsal.job("search, suffix array"):
        index.count(_stream(PHRASES * 8).reshape(-1, 8))
        index.match_lengths(_stream(1 << 20))
    with rehearsal.job("score, suffix array"):
        jaxlm.score_tokens(index, _stream(TOKENS // 100))
        jaxlm.next_log_probs(index)


def networks(rehearsal: Rehearsal) -> None:
    for name, (shape, steps) in NETWORKS.items():
        model = shape.model()
        train(rehearsal, f"train, {name} network", shape, steps)
        with rehearsal.job(f"score, {name} network"):
            jaxlm.score_tokens(model, _stream(steps * shape.batch))
        with rehearsal.job(f"sample, {name} network"):
            jaxlm.sample(model, jax.random.key(0), SENTENCES)


def train(rehearsal: Rehearsal, job: str, shape: Shape, steps: int) -> None:
    def stop_at_the_end(progress: Any) -> None:
        if progress.step == progress.steps:
            raise _FinishedError

    model, stream, recipe = shape.model(), _stream(steps * shape.batch), shape.recipe()
    key, plan = jax.random.key(0), internals.training(rehearsal, model, len(stream), recipe)
    with rehearsal.job(job), plan, suppress(_FinishedError):
        neural.train(model, stream, key, recipe, report=stop_at_the_end)


def decoding(rehearsal: Rehearsal) -> None:
    """The example's CTC beam search, with all utterances in one batch."""
    alphabet = jaxlm.Alphabet(CHARACTER_SIZES[0])
    with internals.corpus(rehearsal, CHARACTERS, CHARACTER_SIZES):
        model = workloads.count_model(_stream(CHARACTERS), alphabet, len(CHARACTER_SIZES))
    log_probs = blanks.on_host((speech.UTTERANCES, FRAMES, alphabet.size), np.float32)
    search, fusion = rehearsal.stand_in(speech.example.beam_search), speech.example.Fusion(model)
    with rehearsal.job("decode, CTC"):
        search(fusion, log_probs, np.full(speech.UTTERANCES, FRAMES), width=speech.WIDTH)


def coding(rehearsal: Rehearsal) -> None:
    """The host lays out the coder's tables from their values, so the count model is a real one."""
    alphabet = jaxlm.Alphabet(256, boundary=ord("\n"))
    text = np.random.default_rng(0).integers(alphabet.size, size=1 << 16, dtype=np.int32)
    counted = ngram.estimate(ngram.count(text, alphabet, len(SIZES)), ngram.KneserNey())
    exact = internals.predictor(counted)
    with rehearsal.installed():
        network = neural.feed_forward(jax.random.key(0), alphabet)
        parts = counted, mixtures.cache(alphabet, 1000), network
        mixed = internals.predictor(mixtures.Mixture(parts, jnp.ones(len(parts))))
        for name, predictor in ("5-gram", exact), ("mixture", mixed):
            with rehearsal.job(f"code, {name}"):
                internals.encode(predictor, [b"a"] * LANES)


@contextmanager
def _counting(
    rehearsal: Rehearsal, job: str, tokens: int, sizes: tuple[int, ...]
) -> Iterator[None]:
    with (
        rehearsal.job(job),
        internals.corpus(rehearsal, tokens, sizes),
        rehearsal.planning(internals.plan_at_once(tokens, sizes)),
    ):
        yield


def _estimate(tokens: int, **options: Any) -> ngram.BackoffModel:
    return ngram.estimate(ngram.count(_stream(tokens), _ALPHABET, len(SIZES), **options))


def _stream(tokens: int) -> np.ndarray:
    return blanks.on_host((tokens,), np.int32)
