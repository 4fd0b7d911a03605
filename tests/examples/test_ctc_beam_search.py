"""The search against exhaustive search, and with a narrow beam against a plain dictionary."""

import doctest
import itertools
import re
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from benchmarks.speech import example
from jaxlm import PAD, ngram

pytestmark = pytest.mark.slow

# The blank is neither the first label nor the last.
BLANK, SIZE = 1, 3
ALPHABET = jaxlm.Alphabet(SIZE, BLANK)
LENGTHS = np.array([5, 0, 1, 4, 5, 2, 3, 5])


@cache
def model(smoother=ngram.WittenBell):
    stream = [0, 2, 2, 1, 2, 0, 1, 0, 2, 0, 2, 1, 2, 1]
    return ngram.estimate(ngram.count(stream, ALPHABET, 3), smoother())


def random_frames(*shape):
    return np.log(np.random.default_rng(0).dirichlet([0.7] * SIZE, shape), dtype=np.float32)


@cache
def fused(fusion, ids, ended):
    log_prob = jaxlm.score_tokens(fusion.lm, [*ids, BLANK])[: len(ids) + ended].sum()
    return (fusion.weight and fusion.weight * log_prob) + fusion.bonus * len(ids)


def exhaustive(fusion, frames):
    totals = defaultdict(float)
    for path in itertools.product(range(SIZE), repeat=len(frames)):
        ids = tuple(label for label, _ in itertools.groupby(path) if label != BLANK)
        totals[ids] += np.exp(sum(map(np.take, frames, path)))
    scores = {ids: np.log(p) + fused(fusion, ids, True) for ids, p in totals.items() if p}
    return {ids: score for ids, score in scores.items() if score > -np.inf}


def with_a_dictionary(fusion, frames, width):
    """Prune as the example does. Also count the merges with a parent that had left the beam."""
    beam, orphans, reunions = {(): np.array([1.0, 0])}, set(), 0
    for frame in np.exp(frames.astype(float)):
        after, extensions = defaultdict(lambda: np.zeros(2)), []
        for ids, (blank, label) in beam.items():
            after[ids] += (blank + label) * frame[BLANK], label and label * frame[ids[-1]]
            for n in {*range(SIZE)} - {BLANK}:
                if p := frame[n] * (blank + label * (ids[-1:] != (n,))):
                    extensions.append((np.log(p) + fused(fusion, ids, False), (*ids, n), p))
        for _, ids, p in sorted(extensions)[-width:]:
            after[ids][1] += p
            reunions += ids in orphans and ids in beam
        ranks = {ids: np.log(p.sum()) + fused(fusion, ids, False) for ids, p in after.items()}
        beam = {ids: after[ids] for ids in sorted(ranks, key=ranks.get)[-width:]}
        orphans = {ids for ids in beam if ids in orphans or ids[:-1] not in beam}
    return {ids: np.log(p.sum()) + fused(fusion, ids, True) for ids, p in beam.items()}, reunions


def assert_found(ids, scores, expected):
    assert (scores[:-1] >= scores[1:]).all()
    real = scores != -np.inf
    found = [tuple(row[row != PAD].tolist()) for row in ids[real]]
    assert sorted(found) == sorted(expected)
    assert found[:1] == sorted(expected, key=expected.get)[-1:]
    np.testing.assert_allclose(scores[real], [expected[row] for row in found], atol=2e-4)


@pytest.mark.parametrize(
    ("smoother", "weight", "bonus"),
    [(ngram.WittenBell, 0.7, 0.4), (ngram.MLE, 2.0, -1.0), (ngram.MLE, 0.0, 0.0)],
)
def test_a_wide_beam_gives_every_transcript_its_exact_score(smoother, weight, bonus):
    fusion, frames = example.Fusion(model(smoother), weight, bonus), random_frames(len(LENGTHS), 5)
    frames[4, 2] = 0, -np.inf, -np.inf
    frames[np.arange(5) >= LENGTHS[:, None]] = np.nan
    ids, scores = map(np.asarray, example.beam_search(fusion, frames, LENGTHS))
    for n, length in enumerate(LENGTHS):
        assert_found(ids[n], scores[n], exhaustive(fusion, frames[n, :length]))


def test_a_narrow_beam_merges_with_parents_that_left_it_and_came_back():
    fusion, frames = example.Fusion(model(), 0.5, 0.3), random_frames(16, 20)
    ids, scores = map(np.asarray, example.beam_search(fusion, frames, np.full(16, 20), width=4))
    expected, reunions = zip(*(with_a_dictionary(fusion, x, 4) for x in frames), strict=True)
    assert sum(reunions) > 5
    for found in zip(ids, scores, expected, strict=True):
        assert_found(*found)


def test_decode_keeps_the_order_of_utterances_of_any_length():
    fusion, lengths = example.Fusion(model(), 0.7, 0.4), [*LENGTHS, 3, 5, 4]
    utterances = [x[:n] for x, n in zip(random_frames(len(lengths), 5), lengths, strict=True)]
    found = example.decode(fusion, utterances)
    for ids, frames in zip(found, utterances, strict=True):
        expected = exhaustive(fusion, frames)
        assert tuple(ids) == max(expected, key=expected.get)
    assert example.decode(fusion, []) == []


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (np.log(np.full((2, 4), 0.25)), "4 labels, but the model has 3 ids"),
        (np.exp(random_frames(2)), "not log-probabilities"),
        (random_frames(2) + 10, "not log-probabilities"),
    ],
)
def test_other_kinds_of_frames_are_refused(frames, message):
    with pytest.raises(ValueError, match=message):
        example.decode(example.Fusion(model()), [frames])


def test_half_precision_frames_are_summed_in_full_precision():
    fusion, frames = example.Fusion(model(), 0.7, 0.4), random_frames(1, 5).astype(np.float16)
    (ids,), (scores,) = map(np.asarray, example.beam_search(fusion, frames, np.array([5])))
    assert_found(ids, scores, exhaustive(fusion, frames[0].astype(float)))


def test_only_frames_that_cannot_matter_are_dropped():
    path = [0, 0, BLANK, BLANK, 0, BLANK, 2, 2, 2, BLANK, 0, BLANK, 2]
    frames = np.log(np.eye(SIZE)[path] + 1e-9)
    frames[7], frames[10] = np.log([0.005, 0.005, 0.99]), np.log([0.9, 0.0999, 1e-4])
    frames[12] = np.log([0.1, 0.1, 0.8])
    kept = [0, 2, 4, 6, 7, 8, 10, 11, 12]
    np.testing.assert_array_equal(example.shorten(frames, BLANK), frames[kept])


def test_clear_frames_spell_what_was_said():
    ids = np.array([0, 0, 2, 2, 2, 0] * 10)
    frames = example.hear(ids, ALPHABET, 20, np.random.default_rng(0))
    np.testing.assert_array_equal(example.greedy(frames, BLANK), ids)


def test_the_model_corrects_many_names(capsys):
    example.main()
    greedy, alone, with_model = map(int, re.findall(r"(\d+)%", capsys.readouterr().out))
    assert with_model > max(greedy, alone) + 25


def test_the_guide_decodes_with_the_example(monkeypatch):
    page, names = (Path(__file__).parents[2] / "docs/decoding.md").read_text(), {}
    setup, code = (re.search(f"```{x}\n(.*?)```", page, re.S)[1] for x in ("pycon", "python"))
    monkeypatch.setitem(sys.modules, "ctc_beam_search", example)
    exec(doctest.script_from_examples(setup) + code, names)
    assert names["ids"].tolist() == [2, 0, 1]
