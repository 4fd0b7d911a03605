"""A suffix array against a plain scan. All streams have one length, and so share their programs."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import PAD, suffixes
from jaxlm.runtime import devices, threads
from tests.models import HELD_OUT, TEXT
from tests.suffixes import scan

STORED = Path(__file__).parents[1] / "stored"
ALPHABET = jaxlm.Alphabet(6, unknown=1)
SIZE, TEXT_SIZE, WIDTH = 120, 48, 20


def drawn(seed, ids, size=SIZE):
    return np.random.default_rng(seed).choice(ids, size).tolist()


STREAMS = {
    "one token": [2] * SIZE,
    "only boundaries": [0] * SIZE,
    "only unknown": [1] * SIZE,
    "a repeated text": drawn(0, [0, 2, 3, 4], 30) * 4,
    "a repeated document": [*drawn(1, [2, 3, 4], 28), 0, PAD] * 4,
    "records": [token for n in range(20) for token in (*drawn(n, [2, 3], 4), 0, PAD)],
    "mostly padding": [PAD] * 50 + [2, 3] * 5 + [PAD] * 60,
    **{f"two ids, seed {n}": drawn(n, [2, 5]) for n in range(4)},
    **{f"all ids, seed {n}": drawn(n, [PAD, 0, 1, *[2, 3] * 4, 4]) for n in range(8)},
}


def cases():
    """Yield each stream and its index, with a text that has long and broken copies of it."""
    for seed, stream in enumerate(STREAMS.values()):
        random = np.random.default_rng(seed)
        cuts = random.integers(0, SIZE - 10, 2)
        text = [*stream[cuts[0] :][:30], *drawn(seed, range(PAD, 6), 3), *stream[cuts[1] :] * 2]
        yield stream, suffixes.build(stream, ALPHABET, context=12), text[:TEXT_SIZE]


def stripped(row):
    while row and row[-1] == PAD:
        row = row[:-1]
    return row


def phrases_of(text):
    rows = [text[n : n + size] for n in range(0, 40, 3) for size in (0, 1, 2, 3, 7, WIDTH)]
    rows += [[6], [2, 99], [-7], [PAD, 2], [1], [1, 1]]
    return [row + [PAD] * (WIDTH - len(row)) for row in rows]


@pytest.mark.usefixtures("each_tuning")
def test_phrases_are_counted_and_located():
    for stream, index, text in cases():
        phrases = phrases_of(text)
        expected = [scan.occurrences(stream, stripped(row), unknown=1) for row in phrases]
        assert index.count(phrases).tolist() == [*map(len, expected)]
        assert [*map(stripped, index.locate(phrases, SIZE).tolist())] == expected
        assert index.read(np.arange(-2, SIZE + 2)).tolist() == [PAD] * 2 + stream + [PAD] * 2


def test_a_limit_keeps_some_of_the_occurrences():
    index = suffixes.build(STREAMS["a repeated text"], ALPHABET)
    found = index.locate([3], 5).tolist()
    assert found == sorted(set(found))
    assert {STREAMS["a repeated text"][n] for n in found} == {3}


@pytest.mark.usefixtures("each_tuning")
def test_the_longest_match_at_each_position():
    for stream, index, text in cases():
        rows = [text, text[::-1]]
        expected = [scan.match_lengths(stream, row, unknown=1) for row in rows]
        assert index.match_lengths(rows).tolist() == expected


def test_what_follows_the_longest_match():
    for stream, index, text in cases():
        contexts = phrases_of(text)[:-6]
        found = jax.device_get(index.continuations(contexts))
        for context, counts, length in zip(contexts, *found, strict=True):
            expected, size = scan.continuations(stream, stripped(context), unknown=1)
            assert (counts.tolist(), length) == ([expected[n] for n in range(6)], size)
    np.testing.assert_allclose(index.continuations(contexts).probs.sum(axis=1), 1, 1e-6)


def test_the_model_follows_its_formula():
    weights = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
    for stream, index, text in cases():
        model = dataclasses.replace(index, weights=suffixes.Weights(*weights.T))
        expected = [scan.probabilities(stream, text[:n], ALPHABET, weights, 12) for n in range(49)]
        scores = [1 if token == PAD else expected[n][token] for n, token in enumerate(text)]
        np.testing.assert_allclose(np.exp(model.log_probs(np.array(text))), scores, 1e-4)
        for n in 0, 5, 29, 48:
            np.testing.assert_allclose(
                np.exp(jaxlm.next_log_probs(model, text[:n])), expected[n], 1e-4
            )


def test_queries_work_under_jit_vmap_and_scan():
    def queries(index, row):
        return index.count(row), index.match_lengths(row), index.continuations(row).length

    @jax.jit
    def transformed(index, rows):
        scanned = jax.lax.scan(lambda index, row: (index, queries(index, row)), index, rows)[1]
        return scanned, jax.vmap(queries, (None, 0))(index, rows)

    stream = STREAMS["a repeated text"]
    rows = [stream[3:9], [*stream[20:23], 5, *stream[:2]]]
    for counts, lengths, longest in transformed(suffixes.build(stream, ALPHABET), np.array(rows)):
        assert counts.tolist() == [len(scan.occurrences(stream, row)) for row in rows]
        assert lengths.tolist() == [scan.match_lengths(stream, row) for row in rows]
        assert longest.tolist() == [6, 2]


def test_a_wide_id_does_not_wrap_around():
    index = suffixes.build([2] * SIZE, ALPHABET)
    assert index.count([[2], [2**32 + 2], [2 - 2**32]]).tolist() == [SIZE, 0, 0]
    assert index.count(np.array([[2], [2**32 - 1], [2**32 + 2]], np.uint64)).tolist() == [
        SIZE,
        0,
        0,
    ]


def test_queries_without_ids():
    index = suffixes.build(STREAMS["mostly padding"], ALPHABET)
    assert index.count([]) == 10
    assert index.count(np.zeros((0, 3), int)).shape == index.match_lengths([]).shape == (0,)


@pytest.mark.parametrize("kind", ["zipf", "one token", "repeated"])
@pytest.mark.usefixtures("each_tuning")
def test_a_stream_of_many_blocks_is_sorted(kind, tune):
    """Two adjacent suffixes are in order if their first symbols are, or else their remainders."""
    tune(block_rows=2048)
    zipf = np.minimum(np.random.default_rng(0).zipf(1.3, 5000), 3000) - 2
    stream = {"zipf": zipf, "one token": 0 * zipf + 7, "repeated": np.tile(zipf[:1000], 5)}[kind]
    positions, ranks, _ = jax.device_get(suffixes.build(stream, jaxlm.Alphabet(3000)).suffixes)
    assert ranks[positions].tolist() == [*range(5002)]
    symbols, following = [PAD, *stream, PAD - 1], [*ranks[1:], -1]
    keys = [(symbols[n], following[n]) for n in positions]
    assert keys == sorted(set(keys))


@pytest.mark.slow
def test_fitting_learns_whether_long_matches_can_be_trusted():
    stream = drawn(0, [2, 3, 4, 5])
    index = suffixes.build(stream, ALPHABET, context=12)
    for valid, most in (stream, 1.2), (drawn(1, [2, 3, 4, 5]), 4.2):
        fitted = jaxlm.evaluate(suffixes.fit(index, valid), valid).perplexity
        assert fitted < min(jaxlm.evaluate(index, valid).perplexity, most)


@pytest.mark.usefixtures("on_cpu")
def test_a_very_common_id_needs_more_memory(monkeypatch):
    monkeypatch.setattr(devices, "free_memory", lambda: 9000)
    monkeypatch.setattr(threads, "cores", lambda: 2)
    assert suffixes.build(np.arange(SIZE), jaxlm.Alphabet(SIZE)).size == SIZE
    with pytest.raises(jaxlm.InputError, match="indexing 120 tokens"):
        suffixes.build([2] * SIZE, ALPHABET)


def test_a_stream_that_does_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "free_memory", lambda: 2000)
    with pytest.raises(jaxlm.InputError, match=r"indexing 120 tokens on .* in several parts"):
        suffixes.build([2] * SIZE, ALPHABET)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda _: suffixes.build([PAD], ALPHABET), "no tokens"),
        (lambda _: suffixes.build([6], ALPHABET), "outside 0 to 5"),
        (lambda _: suffixes.build([2], ALPHABET, context=0), "`context` is 0"),
        (lambda index: index.count([[2], [2, 3]]), "padded with PAD"),
        (lambda index: index.count(2), "is a scalar"),
        (lambda index: index.locate([2], 0), "`limit` is 0"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(jaxlm.InputError, match=cause):
        call(suffixes.build([2] * SIZE, ALPHABET))


def test_a_stored_index_answers_as_when_it_was_written():
    """The order of the suffixes and the meaning of the weights are part of the file format."""
    loaded = jaxlm.TextModel.load(STORED / "suffixes-v1.jaxlm")
    assert loaded.tokenizer.decode(loaded.model.read(np.arange(26))) == TEXT.splitlines()
    assert [found.count for found in jaxlm.find(loaded, ["the cat", "sat"])] == [2, 4]
    scores = loaded.model.log_probs(HELD_OUT)
    np.testing.assert_allclose(scores.sum(), -33.15006, atol=1e-4)


@pytest.mark.parametrize("name", ["positions", "ranks", "starts", "weights"])
def test_arrays_that_do_not_fit_together_are_refused(name):
    index = suffixes.build([2] * SIZE, ALPHABET)
    for damage in (lambda x: x[1:]), np.float64:
        stored = index.to_stored()
        stored.arrays[name] = damage(stored.arrays[name])
        with pytest.raises(ValueError, match=r"arrays|slots"):
            suffixes.SuffixArray.from_stored(stored, ALPHABET)
