import jax
import numpy as np
import pytest

import jaxlm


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
