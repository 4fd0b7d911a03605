"""This study races the CTC beam search of `examples/ctc_beam_search.py` against pyctcdecode.

Both decode 128 held-out sentences at beam 32, from the same simulated frames of characters, and on
all cores. jaxlm fuses an 8-gram model of characters, and pyctcdecode a KenLM trigram model of words
from the same text. Each system's weights are tuned on 128 other utterances, for each level of
noise. Both are faster on clearer frames, where the example skips more frames and pyctcdecode prunes
more prefixes. By default pyctcdecode ignores the labels whose log-probability is below -5. That
causes most of its errors here, so a second row lowers the limit to -10. An utterance has at most
the first 100 words of its sentence.

The last race compares `score_next` with a plain copy. Both rates count the bytes that are written.
The `limits` study times the same copy but also counts the bytes that it reads, so its figure is
twice this one. The copy overwrites a buffer that exists, whereas `score_next` allocates its result.
The hypotheses end at random positions of the corpus, so their contexts are as common, and have as
many continuations, as those of real text.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxlm
from benchmarks import speech, workloads
from benchmarks.baselines import ctc_decoder
from benchmarks.baselines.kenlm_tools import KenLM
from benchmarks.bench import Bench
from benchmarks.speech import Utterances, example
from benchmarks.variants import copying
from jaxlm.bench.corpus import SEED
from jaxlm.bench.variants import Absent, Variant

# How many standard deviations the true label of a frame stands above the noise.
_CLARITY = {"moderate": 4.0, "light": 4.5, "heavy": 3.5}
# On development text, pyctcdecode is no more accurate with a higher order, and it is slower.
_WORD_ORDER = 3
# The middle of each of pyctcdecode's grids is its default.
_OUR_GRIDS = {
    "weight": (0.4, 0.6, 0.8, 1.0, 1.2, 1.4, 1.6),
    "bonus": (-1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0),
}
_PEER_GRIDS = {
    "alpha": (0.1, 0.2, 0.35, 0.5, 0.7, 0.9, 1.2),
    "beta": (-3.0, -1.5, 0.0, 1.5, 3.0, 4.5, 6.0),
    "unk_score_offset": (-30.0, -20.0, -14.0, -10.0, -7.0, -4.0, -2.0),
}
_PEER_OPTIONS = {"pyctcdecode": {}, "pyctcdecode, pruning less": {"token_min_logp": -10.0}}
# Longer lines are not utterances.
_MOST_WORDS = 100


def run(bench: Bench) -> None:
    bench.run_parts({"CTC": _ctc, "next-token distributions": _next_token})


def _ctc(bench: Bench) -> None:
    train, *held_out = _split(bench)
    (text := bench.folder / "decoding.txt").write_text("\n".join([*train, ""]), "utf-8")
    tokenizer, stream = jaxlm.tokenize(train, unit="char")
    alphabet, order = tokenizer.alphabet, bench.pick(2, speech.ORDER, speech.ORDER)
    lm = workloads.count_model(stream, alphabet, order)
    # pyctcdecode has its own spellings of the blank and of the unknown character.
    labels = ["", "\N{DOUBLE QUESTION MARK}", *tokenizer.tokens(range(2, alphabet.size))]

    def spell(found: Iterable[np.ndarray]) -> list[str]:
        return ["".join([labels[n] for n in ids.tolist()]) for ids in found]

    def greedy(frames: list[np.ndarray]) -> list[str]:
        return spell(example.greedy(each, alphabet.boundary) for each in frames)

    def ours(frames: list[np.ndarray], **weights: float) -> list[str]:
        batch = len(frames) if bench.accelerated else 8
        fusion = example.Fusion(lm, **weights)
        return spell(example.decode(fusion, frames, batch, width=speech.WIDTH))

    words, absent = " ".join(train).split(), ctc_decoder.absence()
    peer: Any = nullcontext(absent)
    if not absent:
        model = KenLM(text, len(words), _WORD_ORDER).built()
        peer = ctc_decoder.started(labels, model, sorted(set(words)))
    with peer as theirs:
        for noise in [*_CLARITY][: bench.pick(1, 1, None)]:
            development, test = (
                speech.speak(texts, tokenizer, _CLARITY[noise], SEED + n)
                for n, texts in enumerate(held_out)
            )
            variants = {
                **_peer_variants(theirs, development, test),
                "jaxlm": _our_variant(ours, development, test),
                "greedy, no model": _variant(greedy, test),
            }
            sizes: dict[str, Any] = {"utterances": len(test.texts), "beam": speech.WIDTH}
            sizes |= {"tokens": len(stream), "vocabulary": alphabet.size, "order": order}
            bench.race(f"CTC, {noise} noise", variants, unit="frame", **sizes)


def _split(bench: Bench) -> tuple[list[str], list[str], list[str]]:
    """Return the training, development and test sentences, from consecutive parts of the text."""
    path = bench.sampling_corpus.write(bench.folder / "decoding-whole.txt")
    lines = path.read_text("utf-8").split("\n")[:-1]
    part, random = max(len(lines) // 20, 1), np.random.default_rng(SEED)

    def draw(some: list[str]) -> list[str]:
        chosen = random.permutation(len(some))[: bench.pick(4, 32, speech.UTTERANCES)]
        return [" ".join(some[n].split(" ")[:_MOST_WORDS]) for n in chosen]

    return lines[: -2 * part], draw(lines[-2 * part : -part]), draw(lines[-part:])


def _our_variant(decode: Callable[..., Any], development: Utterances, test: Utterances) -> Variant:
    def error(**weights: float) -> float:
        return development.word_error_rate(decode(development.frames, **weights))

    weights = speech.tune(error, _OUR_GRIDS)
    jax.clear_caches()  # The race then reports the time of compiling.
    return _variant(partial(decode, **weights), test, **weights)


def _peer_variants(
    decode: Callable[..., Any] | Absent, development: Utterances, test: Utterances
) -> dict[str, Variant | Absent]:
    if isinstance(decode, Absent):
        return dict.fromkeys(_PEER_OPTIONS, decode)
    search = partial(decode, beam_width=speech.WIDTH)

    def error(**weights: float) -> float:
        return development.word_error_rate(search(development.frames, weights).result)

    weights = speech.tune(error, _PEER_GRIDS)
    return {
        name: _variant(partial(search, weights=weights, **options), test, **weights, **options)
        for name, options in _PEER_OPTIONS.items()
    }


def _variant(decode: Callable[..., Any], test: Utterances, **details: Any) -> Variant:
    """Time frames on the host to text. The transcripts may differ, so their errors are recorded."""

    def answer(transcripts: list[str]) -> int:
        details["word_error_rate"] = test.word_error_rate(transcripts)
        return len(transcripts)

    frames = sum(map(len, test.frames))
    return Variant(partial(decode, test.frames), frames, answer=answer, details=details)


def _next_token(bench: Bench) -> None:
    corpus, order, count = bench.sampling_corpus, workloads.order(bench), bench.pick(4, 256, 256)
    stream, size = corpus.stream, corpus.alphabet.size
    model = workloads.count_model(stream, corpus.alphabet, order)
    places = np.random.default_rng(SEED).integers(order, len(stream), size=count)

    def answer(log_probs: Any) -> list[np.ndarray]:
        """Each row must sum to one, and must score the corpus's next token as `log_probs` does."""
        rows = np.asarray(log_probs, np.float64)
        return [np.exp(rows).sum(axis=1), rows[np.arange(count), stream[places]]]

    ours = Variant(
        jax.jit(jaxlm.score_next),
        4 * count * size,
        (model, stream[places[:, None] + np.arange(-order, 0)]),
        answer=answer,
        expected=[np.ones(count), jaxlm.score_tokens(model, stream)[places]],
    )
    copy = copying(bench)
    written = replace(copy, items=copy.inputs[0].nbytes)
    details: dict[str, Any] = workloads.sizes(corpus, order) | {"hypotheses": count}
    bench.race("next-token distributions", {"copy": written, "jaxlm": ours}, unit="byte", **details)
