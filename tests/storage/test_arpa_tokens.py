"""The comment that says what the tokens of an ARPA file are."""

import dataclasses
import gzip
import math

import numpy as np
import pytest

import jaxlm
from jaxlm import ngram
from jaxlm.storage import arpa_reader, model_file
from jaxlm.text.words import Normalizer
from tests.models import TEXT, TOKENIZER, build

LINES = ["The CAT sat", "a \ufb01ne dog, \uff52an!"]
FOLDED = {"lowercase": True, "normalize": "NFKC"}
IDS = jaxlm.id_tokenizer(jaxlm.Alphabet(9, boundary=7, unknown=2))


def trained(tokenizer, text=TEXT):
    counts = ngram.count(tokenizer.encode(text), tokenizer.alphabet, 2)
    return jaxlm.TextModel(ngram.estimate(counts), tokenizer)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.arpa"


@pytest.fixture
def folded(path):
    (model := trained(jaxlm.tokenize(TEXT, **FOLDED)[0])).save(path)
    return model


@pytest.mark.parametrize(
    "options", [FOLDED, {"unit": "char"}, {"unit": "char", **FOLDED}, {"unit": "byte"}], ids=str
)
def test_the_settings_survive_with_or_without_the_options(path, options):
    (model := trained(jaxlm.tokenize(TEXT, **options)[0])).save(path)
    for given in {}, options, {"tokenizer": model.tokenizer}:
        loaded = jaxlm.TextModel.load(path, **given)
        np.testing.assert_allclose(loaded.score(LINES).log_prob, model.score(LINES).log_prob, 1e-6)


SWITCHES = {field.name for field in dataclasses.fields(Normalizer) if field.default is False}


# Only subwords have `documents`, which tests/cli/test_documents.py follows through an ARPA file.
@pytest.mark.parametrize("setting", sorted(SWITCHES - {"documents"}))
def test_every_switch_of_the_normalizer_survives(path, setting):
    tokenizer = jaxlm.Tokenizer.from_strings(
        "word", TOKENIZER.token_strings, Normalizer(**{setting: True})
    )
    jaxlm.TextModel(build("kneser-ney"), tokenizer).save(path)
    assert jaxlm.TextModel.load(path).tokenizer.normalizer.settings == {setting: True}


def test_ids_keep_their_alphabet(path):
    ids = np.int32([3, 0, 7, 2, 8, 7])
    (model := trained(IDS, ids)).save(path)
    for given in {}, {"unit": "id"}, {"tokenizer": IDS}:
        loaded = jaxlm.TextModel.load(path, **given)
        assert loaded.model.alphabet == IDS.alphabet
        np.testing.assert_allclose(loaded.score(ids).log_prob, model.score(ids).log_prob, 1e-6)
    with pytest.raises(jaxlm.InputError, match=r"made with .*boundary=7.* not .*boundary=0"):
        jaxlm.TextModel.load(path, tokenizer=jaxlm.id_tokenizer(jaxlm.Alphabet(9)))


def test_plain_words_need_no_comment(path):
    jaxlm.TextModel(build("kneser-ney"), TOKENIZER).save(path)
    assert path.read_text().startswith("\\data\\\n")
    assert jaxlm.TextModel.load(path, lowercase=True).score(["THE"]).oov.tolist() == [0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"unit": "char"}, "a model of words, not of chars"),
        ({"tokenizer": IDS}, "a model of words, not of ids"),
        ({"normalize": "NFC"}, "made with normalize=NFKC, not NFC"),
        ({"tokenizer": jaxlm.tokenize(TEXT, normalize="NFD")[0]}, "normalize=NFKC, not NFD"),
    ],
)
def test_options_that_contradict_the_file(path, folded, given, message):
    with pytest.raises(jaxlm.InputError, match=message):
        jaxlm.TextModel.load(path, **given)


def test_lower_casing_cannot_be_added(path):
    trained(jaxlm.tokenize(TEXT, unit="char")[0]).save(path)
    with pytest.raises(jaxlm.InputError, match="made with lowercase=False, not True"):
        jaxlm.TextModel.load(path, lowercase=True)


def test_a_given_tokenizer_gains_the_settings_and_is_not_changed(path, folded):
    loaded = jaxlm.TextModel.load(path, tokenizer=TOKENIZER)
    assert loaded.tokenizer.encode(LINES).tolist() == folded.tokenizer.encode(LINES).tolist()
    assert not TOKENIZER.normalizer.settings


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: ("My model\n\\by me\n\n  " + text.replace("\n", "\n# of cats\n", 1)).encode(),
    ],
    ids=["Windows", "packed UTF-16", "among other notes"],
)
def test_the_comment_as_people_save_it(path, folded, save, monkeypatch):
    monkeypatch.setattr(arpa_reader, "_BLOCK_BYTES", 13)
    path.write_bytes(save(path.read_text("utf-8")))
    assert jaxlm.TextModel.load(path).tokenizer.normalizer.settings == FOLDED
    assert model_file.describes_tokens(str(path))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"unit": "word", "lowercase": tr', "Expecting value"),
        ("7", "not iterable"),
        ('{"lowercase": true}', "'unit' is missing"),
        ('{"unit": "phoneme"}', "the unit is 'phoneme'"),
        ('{"unit": "word", "stem": true}', "stem=True is not a setting"),
        ('{"unit": "word", "lowercase": "no"}', "lowercase='no' is not a setting"),
        ('{"unit": "word", "normalize": "NFX"}', "normalize is 'NFX'"),
        ('{"unit": "byte", "lowercase": true}', "not a setting of bytes"),
        ('{"unit": "id", "vocab_size": 3, "boundary": 3, "unknown": null}', "boundary id is 3"),
    ],
)
def test_a_comment_that_cannot_be_read(path, record, cause):
    path.write_text(f"\n# jaxlm: {record}\n\\data\\\nngram 1=1\n\\1-grams:\n0 </s>\n\\end\\\n")
    with pytest.raises(jaxlm.InputError, match=f"m.arpa, line 2: .*{cause}"):
        jaxlm.TextModel.load(path)


def test_kenlm_skips_the_comment(path, folded):
    kenlm = pytest.importorskip("kenlm", reason="KenLM's Python module is not installed")
    theirs = kenlm.Model(str(path)).score("the cat sat") * math.log(10)
    assert folded.score(LINES).log_prob[0] == pytest.approx(theirs, abs=1e-4)
