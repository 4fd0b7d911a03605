import jax
import numpy as np
import pytest

import jaxlm

LINES = [f"line {n}" for n in range(100)]


def split(text=LINES, **options):
    return [part.lines() for part in jaxlm.split_text(text, **options)]


def test_batches():
    first, last = jaxlm.batches([2, 3, 0, -1, 0, 4, -1], jaxlm.Alphabet(5), 2)
    assert first.ids.tolist() == [[2, 3, 0, -1], [0, -1, -1, -1]]
    assert last.ids.tolist() == [[4], [-1]]
    assert last.mask.tolist() == [[True], [False]]
    assert list(jaxlm.batches([], jaxlm.Alphabet(5), 2)) == []


def test_a_batch_never_cuts_a_sentence():
    with pytest.raises(jaxlm.InputError, match="from 3"):
        next(jaxlm.batches([2, 3, 0], jaxlm.Alphabet(5), 2, length=2))


def test_traced_ids_are_refused():
    tokenizer = jaxlm.Tokenizer("byte")

    def first_batch(ids):
        return next(jaxlm.batches(ids, tokenizer.alphabet, 1))

    for function in tokenizer.decode, tokenizer.tokens, first_batch:
        with pytest.raises(jaxlm.InputError, match=r"runs on the host.*return the ids"):
            jax.eval_shape(function, np.zeros(3, np.int32))


@pytest.mark.parametrize("arguments", [(0,), (2**31,), (3, 3), (3, 0, 3), (3, 1, 1)])
def test_bad_alphabets(arguments):
    with pytest.raises(jaxlm.InputError):
        jaxlm.Alphabet(*arguments)


def test_an_alphabet_holds_plain_integers():
    assert repr(jaxlm.Alphabet(*np.uint8([255, 0, 1]))) == repr(jaxlm.Alphabet(255, 0, 1))


def test_a_split_is_a_seeded_partition():
    parts = split([*LINES, "", " "], valid=0.2, test=0.05)
    assert [len(part) for part in parts] == [75, 20, 5]
    assert sorted(line for part in parts for line in part) == sorted(LINES)
    assert parts == split(valid=0.2, test=0.05) != split(valid=0.2, test=0.05, seed=1)


def test_splits_are_written_to_files(tmp_path):
    (corpus := tmp_path / "corpus").write_text("\n".join(LINES))
    with pytest.raises(jaxlm.InputError, match="`test` is 1"):
        jaxlm.split_files(corpus, tmp_path / "new", test=1)
    with pytest.raises(jaxlm.InputError, match="Cannot read"):
        jaxlm.split_files(tmp_path / "absent", tmp_path / "new")
    assert [*tmp_path.iterdir()] == [corpus]
    written = jaxlm.split_files(corpus, tmp_path / "new", seed=1)
    assert [*written.values()] == [80, 10, 10]
    assert [jaxlm.read_text(path).lines() for path in written] == split(seed=1)


def test_small_splits():
    assert [len(part) for part in split(LINES[:3])] == [1, 1, 1]
    assert [len(part) for part in split(LINES[:3], test=0)] == [2, 1, 0]
    with pytest.raises(jaxlm.InputError, match="leaves none to train on"):
        split(LINES[:2])
