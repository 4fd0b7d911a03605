import numpy as np
import pytest

import jaxlm

TEXT = "b a <unk> c\na c d a\n"


@pytest.mark.parametrize(
    ("options", "vocabulary", "stream"),
    [
        ({}, "a c b d", [4, 2, 1, 3, 0, 2, 3, 5, 2, 0]),
        ({"min_count": 2}, "a c", [1, 2, 1, 3, 0, 2, 3, 1, 2, 0]),
        ({"max_size": 5}, "a c b", [4, 2, 1, 3, 0, 2, 3, 1, 2, 0]),
        (
            {"vocabulary": ["<s>", "z", "c ", "", "</s>", "a", "c", "<unk>"]},
            "z c a",
            [1, 4, 1, 3, 0, 4, 3, 1, 4, 0],
        ),
    ],
)
def test_vocabularies(options, vocabulary, stream):
    tokenizer, ids = jaxlm.tokenize(TEXT, **options)
    assert tokenizer.tokens(range(tokenizer.alphabet.size)) == [
        "</s>",
        "<unk>",
        *vocabulary.split(),
    ]
    assert ids.tolist() == tokenizer.encode(TEXT).tolist() == stream
    assert ids.dtype == np.int32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_count": 9}, "vocabulary is empty"),
        ({"min_count": 0}, "`min_count` is 0"),
        ({"max_size": 2}, "`max_size` is 2"),
        ({"unit": "syllable"}, "choose one of word, char, byte"),
        ({"unit": "byte", "min_count": 2}, "fixed vocabularies"),
        ({"unit": "byte", "vocabulary": ["a"]}, "none for bytes"),
        ({"vocabulary": ["a", "b\t12"]}, "line 2: .* is not one word"),
        ({"vocabulary": ["a", "bc"], "unit": "char"}, "line 2: 'bc' is not one char"),
        ({"vocabulary": "vocab.txt"}, "is a str; give a list"),
        ({"vocabulary": {"a": 5}}, "is a dict; give a list"),
        ({"vocabulary": []}, "vocabulary is empty"),
    ],
)
def test_bad_vocabularies(options, message):
    with pytest.raises(jaxlm.InputError, match=message):
        jaxlm.tokenize(TEXT, **options)


@pytest.mark.parametrize("unit", ["word", "char", "byte"])
def test_decoding_undoes_encoding(unit):
    lines = ["é b", "", "😀"]
    tokenizer, _ = jaxlm.tokenize(lines, unit=unit)
    stream = tokenizer.encode(lines, keep_blank=True)
    (batch,) = jaxlm.batches(stream, tokenizer.alphabet, 4)
    assert tokenizer.decode(stream) == tokenizer.decode(batch.ids) == lines
    assert tokenizer.decode(tokenizer.encode("")) == []


def test_any_bytes_survive_decoding():
    tokenizer = jaxlm.Tokenizer("byte")
    stream = tokenizer.encode(b"\xff\xc8 \r\n")
    assert tokenizer.encode(tokenizer.decode(stream)).tolist() == [255, 200, 32, 13, 10]


def test_a_vocabulary_that_loses_most_of_its_text_warns():
    with pytest.warns(UserWarning, match="60% of the tokens"):
        jaxlm.tokenize("a a b c d", min_count=2)


def test_a_prompt_is_the_start_of_one_sentence():
    tokenizer = jaxlm.Tokenizer("word", ["a"])
    assert tokenizer.encode_prompt("<s> a").tolist() == [2]
    with pytest.raises(jaxlm.InputError, match="line break"):
        tokenizer.encode_prompt("a\na")


def test_rows_without_a_boundary_stay_apart():
    assert jaxlm.Tokenizer("word", ["a", "b"]).decode([[2, 3], [3, 2]]) == ["a b", "b a"]


@pytest.mark.parametrize(("unit", "expected"), [("word", "a"), ("char", "a "), ("byte", "a ")])
def test_a_prompt_stays_open(unit, expected):
    tokenizer, _ = jaxlm.tokenize("a b", unit=unit)
    assert tokenizer.tokens(tokenizer.encode_prompt("a ")) == list(expected)
    assert len(tokenizer.encode_prompt("")) == 0
