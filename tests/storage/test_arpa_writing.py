import bz2
import gzip
import lzma
import math
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm
from jaxlm import ngram
from jaxlm.storage import arpa_tokens, arpa_writer
from tests.models import SMOOTHERS, TEXT, TOKENIZER, build
from tests.storage import arpa_reference

SENTENCES = [*TEXT.splitlines(), "a fox ran down", "", "hill hill the"]
NAMES = (Path(jaxlm.__file__).parent / "data/names.txt").read_text().split()
AWKWARD = "a b\tc\\x20 é\v<s>😀 \0x\n\\ \\x\x7f"


def trained(text, order, **options):
    tokenizer, stream = jaxlm.tokenize(text, **options)
    return jaxlm.TextModel(
        ngram.estimate(ngram.count(stream, tokenizer.alphabet, order)), tokenizer
    )


@pytest.mark.parametrize("name", [*sorted(SMOOTHERS.keys() - {"mle"}), "unigram", "padded-counts"])
def test_the_file_gives_the_models_scores(name, tmp_path, monkeypatch):
    monkeypatch.setattr(arpa_writer, "_BLOCK_ROWS", 3)
    model = jaxlm.TextModel(build(name), TOKENIZER)
    model.save(path := tmp_path / "m.arpa")
    expected, loaded = model.score(SENTENCES).log_prob, jaxlm.TextModel.load(path)
    np.testing.assert_allclose(arpa_reference.score(path.read_text(), SENTENCES), expected, 1e-6)
    np.testing.assert_allclose(loaded.score(SENTENCES).log_prob, expected, 1e-6)
    assert arpa_reference.is_sorted(path.read_text())
    assert loaded.tokenizer.encode(TEXT).tolist() == TOKENIZER.encode(TEXT).tolist()


@pytest.mark.parametrize(
    ("suffix", "unpack"),
    [
        (".gz", gzip.decompress),
        (".bz2", bz2.decompress),
        (".XZ", lzma.decompress),
        (".zst", lambda data: pa.CompressedInputStream(pa.BufferReader(data), "zstd").read()),
    ],
)
def test_compressed(tmp_path, suffix, unpack):
    model = jaxlm.TextModel(build("kneser-ney"), TOKENIZER)
    model.save(plain := tmp_path / "m.arpa")
    model.save(packed := tmp_path / f"m.arpa{suffix}")
    assert unpack(packed.read_bytes()) == plain.read_bytes()
    assert jaxlm.TextModel.load(packed).evaluate(TEXT) == jaxlm.TextModel.load(plain).evaluate(TEXT)


@pytest.mark.parametrize(("name", "message"), [("mle", "an mle model"), ("mlp", "only n-gram")])
def test_what_arpa_cannot_hold(tmp_path, name, message):
    with pytest.raises(jaxlm.InputError, match=message):
        jaxlm.TextModel(build(name), TOKENIZER).save(tmp_path / "m.arpa")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("unit", ["word", "char", "byte"])
def test_awkward_tokens_come_back(tmp_path, unit):
    text = AWKWARD.encode() + b"\xff\r\n" * (unit == "byte")
    model = trained(text, 3, unit=unit)
    model.save(tmp_path / "m.arpa")
    loaded, ids = (
        jaxlm.TextModel.load(tmp_path / "m.arpa", unit=unit),
        range(model.model.alphabet.size),
    )
    assert loaded.tokenizer.tokens(ids) == model.tokenizer.tokens(ids)
    np.testing.assert_allclose(loaded.score(text).log_prob, model.score(text).log_prob, 1e-6)
    assert ("\t\\x09\t" in (tmp_path / "m.arpa").read_text("utf-8")) == (unit != "word")


@given(st.lists(st.sampled_from([*"\\x20 \n\0é", "\\x20", "<s>", "</s>", "<unk>"]), min_size=1))
def test_the_escape_is_reversible(parts):
    name = arpa_tokens.escape(token := "".join(parts))
    assert arpa_tokens.unescape(name) == token
    assert name.split() == [name]
    assert name not in ("<s>", "</s>", "<unk>")


def test_a_wrong_unit_names_the_line(tmp_path):
    jaxlm.TextModel(build("kneser-ney"), TOKENIZER).save(tmp_path / "m.arpa")
    for unit in "char", "byte", "id":
        with pytest.raises(jaxlm.InputError, match=f"line 10: 'the' is not one {unit}. .*`unit`"):
            jaxlm.TextModel.load(tmp_path / "m.arpa", unit=unit)


@cache
def spelt(order):
    return trained([" ".join(name) for name in NAMES[::2]], order)


@pytest.mark.parametrize("order", [2, 3, 6])
def test_kenlm_agrees(tmp_path, order):
    kenlm = pytest.importorskip("kenlm", reason="KenLM's Python module is not installed")
    whole, sentences = spelt(order), [" ".join(name) for name in NAMES[1::2]] + ["", "a ? b"]
    for model in whole.model, ngram.prune_by_entropy(whole.model, 1e-4):
        (paired := jaxlm.TextModel(model, whole.tokenizer)).save(tmp_path / "m.arpa")
        theirs = [*map(kenlm.Model(str(tmp_path / "m.arpa")).score, sentences)]
        np.testing.assert_allclose(
            paired.score(sentences).log_prob / math.log(10), theirs, atol=1e-4
        )


def test_kenlm_reads_escaped_bytes(tmp_path):
    kenlm = pytest.importorskip("kenlm", reason="KenLM's Python module is not installed")
    (model := trained(AWKWARD, 3, unit="byte")).save(tmp_path / "m.arpa")
    theirs = kenlm.Model(str(tmp_path / "m.arpa")).score(r"a \x20 \xC3 \xA9 \x0B \ x")
    assert model.score("a é\v\\x").log_prob[0] == pytest.approx(theirs * math.log(10), abs=1e-4)


@pytest.mark.filterwarnings("ignore:.*has no <unk>")
def test_a_probability_of_zero_is_written(tmp_path):
    grams = {("<s>",): (0, 0), ("</s>",): (-1, 0), ("a",): (-math.inf, 0)}
    (tmp_path / "m.arpa").write_text(arpa_reference.write(grams, 1))
    jaxlm.TextModel.load(tmp_path / "m.arpa").save(tmp_path / "m.arpa")
    assert "-inf\ta" in (tmp_path / "m.arpa").read_text()


@pytest.mark.parametrize("rows", [1, 7, 1000])
def test_sections_are_sorted_wherever_the_boundary_is(tmp_path, monkeypatch, rows):
    """The boundary of bytes is the id 10, and a tab comes before it."""
    monkeypatch.setattr(arpa_writer, "_BLOCK_ROWS", rows)
    model = trained(TEXT.replace(" ", "\t"), 3, unit="byte")
    model.save(tmp_path / "m.arpa")
    text = (tmp_path / "m.arpa").read_text()
    assert arpa_reference.is_sorted(text)
    (expected,) = arpa_reference.score(text, [r"t h e \x09 c a t"])
    assert model.score("the\tcat").log_prob[0] == pytest.approx(expected, rel=1e-6)
