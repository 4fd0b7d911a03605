"""Count files that Python writes and those that `jaxlm count` writes are interchangeable."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import ngram
from tests.cli.running import run
from tests.models import ALPHABET, STREAM, TEXT, TOKENIZER
from tests.ngram.test_chunked import assert_same, many_times

STORED = Path(__file__).parents[1] / "stored/counts-v1.counts"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(TEXT)


def saved(tokenizer, text=TEXT, path="saved.counts"):
    ngram.count(tokenizer.encode(text), tokenizer.alphabet, 3).save(path, tokenizer)
    return path


def trained(*arguments):
    done = run("train", "ngram", *arguments, "--order", 3, "--out", "new.jaxlm")
    assert done.status == 0, done.err
    return Path("new.jaxlm").read_bytes()


@pytest.mark.usefixtures("each_tuning")
def test_saving_and_loading_change_nothing():
    counts = ngram.count(STREAM, ALPHABET, 3)
    counts.save("ids.counts")
    assert_same(counts, ngram.count(STREAM, ALPHABET, 3))
    assert_same(ngram.Counts.load("ids.counts"), counts)
    assert_same(ngram.Counts.load("ids.counts", order=1), ngram.count(STREAM, ALPHABET, 1))
    assert jaxlm.load_tokenizer("ids.counts").unit == "id"
    np.testing.assert_array_equal(counts.unigram_counts(), np.bincount(STREAM))


def test_a_file_from_the_command_is_loaded_and_saved_byte_for_byte():
    tokenizer = jaxlm.load_tokenizer(STORED)
    counts = ngram.Counts.load(STORED, tokenizer)
    assert_same(counts, ngram.count(tokenizer.encode(TEXT), tokenizer.alphabet, 3))
    counts.save("again.counts", tokenizer)
    assert Path("again.counts").read_bytes() == STORED.read_bytes()


@pytest.mark.usefixtures("each_tuning")
def test_files_are_renumbered_to_one_tokenizer():
    words = sorted(set(TEXT.split()))
    for name, vocabulary in ("a", words), ("b", words[::-1]):
        saved(jaxlm.Tokenizer("word", vocabulary), path=name)
    total = ngram.merge(*(ngram.Counts.load(name, TOKENIZER) for name in "ab"))
    assert_same(total, ngram.merge(*[ngram.count(STREAM, ALPHABET, 3)] * 2))


@pytest.mark.slow
def test_loaded_words_that_the_tokenizer_lacks_become_unknown():
    tokenizer = jaxlm.Tokenizer("word", ["sat", "unused", "the"])
    expected = ngram.count(tokenizer.encode(TEXT), tokenizer.alphabet, 3)
    assert_same(ngram.Counts.load(STORED, tokenizer), expected)


@pytest.mark.slow
def test_training_takes_a_list_of_held_out_files_and_thresholds_with_commas():
    found = jaxlm.train_ngram(STORED, 3, valid=["text"], prune="0,1")
    assert found.notes == jaxlm.train_ngram("text", 3, valid="text", prune=[0, 1]).notes


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["word", "char", "byte"])
def test_the_command_trains_on_a_saved_file_as_on_its_text(unit):
    tokenizer, _ = jaxlm.tokenize(TEXT, unit=unit)
    assert trained(saved(tokenizer)) == trained("text", "--unit", unit)


@pytest.mark.slow
def test_a_vocabulary_in_any_order():
    lines = TEXT.splitlines(keepends=True)
    tokenizer = jaxlm.Tokenizer("word", ["unused", *sorted(set(TEXT.split()), reverse=True)])
    Path("rest").write_text("".join(lines[3:]))
    saved(tokenizer, "".join(lines[:3]))

    def scores(*arguments):
        trained(*arguments)
        loaded = jaxlm.TextModel.load("new.jaxlm")
        ids = loaded.tokenizer.encode([*map(str.strip, lines), "fox the unused dog"])
        return loaded.tokenizer.alphabet.size, loaded.model.log_probs(ids)

    jax.tree.map(np.testing.assert_allclose, scores("saved.counts", "rest"), scores("text"))
    trained("saved.counts", "--tokenizer", "saved.counts")
    ids = np.arange(tokenizer.alphabet.size)
    assert jaxlm.load_tokenizer("new.jaxlm").tokens(ids) == tokenizer.tokens(ids)


@pytest.mark.slow
def test_padded_and_wide_counts_and_plain_ids():
    ngram.count_padded(STREAM, ALPHABET, 3).save("padded.counts")
    assert_same(ngram.Counts.load("padded.counts"), ngram.count(STREAM, ALPHABET, 3))
    trained("padded.counts")
    expected = ngram.estimate(ngram.count(STREAM, ALPHABET, 3)).log_probs(STREAM)
    np.testing.assert_allclose(jaxlm.TextModel.load("new.jaxlm").model.log_probs(STREAM), expected)
    _, wide = many_times(40)
    wide.save("wide.counts")
    assert_same(ngram.Counts.load("wide.counts"), wide)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda counts: counts.save("new", jaxlm.Tokenizer("byte")), "the tokenizer that made"),
        (lambda counts: counts.save("text", TOKENIZER), "exists and is not"),
        (lambda counts: jax.tree.map(np.atleast_2d, counts).save("new"), "batch of counts"),
        (lambda counts: counts.save("new.jaxlm", TOKENIZER), "the name of a model"),
        (lambda counts: ngram.Counts.load("missing"), "Cannot read missing"),
        (lambda counts: ngram.Counts.load(STORED), "give the `tokenizer`"),
        (lambda counts: ngram.Counts.load(STORED, jaxlm.Tokenizer("byte")), "different tokenizers"),
        (lambda counts: ngram.Counts.load("text"), "not a count file"),
        (lambda counts: ngram.Counts.load(STORED, order=4), "pass `order=3`"),
        (lambda counts: ngram.Counts.load(STORED, order=0), "`order` is 0"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises(jaxlm.InputError, match=cause):
        call(ngram.count(STREAM, ALPHABET, 3))
    assert [path.read_text() for path in Path().iterdir()] == [TEXT]
