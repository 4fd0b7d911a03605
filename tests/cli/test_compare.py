"""`jaxlm compare`, and `--spelling` wherever it is taken."""

import math
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from jaxlm import Tokenizer, ngram
from tests.cli.running import run
from tests.models import TOKENIZER

WORDS = TOKENIZER.tokens(np.arange(2, TOKENIZER.alphabet.size))
TOKENIZERS = {
    "byte": Tokenizer("byte"),
    "char": Tokenizer("char", "the cat"),
    "shuffled": Tokenizer("word", WORDS[::-1]),
    "other": Tokenizer("word", [*WORDS[:-1], "fox"]),
    "lower": Tokenizer("word", WORDS, lowercase=True),
}


def save(name):
    """A uniform model: every token has been seen once."""
    tokenizer = TOKENIZERS[name]
    counts = ngram.count(np.arange(tokenizer.alphabet.size), tokenizer.alphabet, 1)
    jaxlm.TextModel(ngram.estimate(counts, ngram.AddK()), tokenizer).save(name)
    return name


def compare(*arguments, text):
    return run("compare", *arguments, "--text", "-", "--json", stdin=text).rows[0]


def test_every_model_is_given_the_same_text():
    report = compare(save("shuffled"), save("byte"), text="\ufeff the \t cat \r\n\r\n<s> a </s>")
    words, bytes = report["models"]
    assert (report["bytes"], report["words"], words["tokens"], bytes["tokens"]) == (10, 5, 5, 10)
    assert (bytes["bits_per_byte"], words["perplexity_per_word"]) == pytest.approx((8, 10))
    assert bytes["perplexity_per_word"] == pytest.approx(256**2, rel=1e-5)
    assert words["bits_per_byte"] == pytest.approx(math.log2(10) / 2)


@pytest.mark.parametrize(("names", "size"), [(["byte"], 12), (["byte", "char"], 9)])
def test_finer_units_keep_more_blanks(names, size):
    report = compare(*map(save, names), text=" the  cat \n\n")
    assert [report["bytes"], *(row["tokens"] for row in report["models"])] == [size] * (
        1 + len(names)
    )


@pytest.mark.parametrize(
    ("other", "text", "causes", "per_byte"),
    [
        ("shuffled", "the fox", [], True),
        ("other", "the cat", ["vocabularies"], True),
        ("other", "the fox", ["vocabularies", "unknown_tokens"], False),
        ("other --spelling auto", "the fox", [], True),
        ("byte", "the <unk>", ["units"], True),
        ("byte", "the fox", ["units", "unknown_tokens"], False),
        ("byte --unknown-share 0.1", "the fox", ["units"], True),
        ("char --spelling byte", "the fox", ["units", "unknown_tokens"], False),
        ("lower", "the cat", [], True),
        ("lower", "the cat Sat", ["normalization"], False),
    ],
)
def test_caveats(other, text, causes, per_byte):
    arguments = [save(word) if word in TOKENIZERS else word for word in other.split()]
    report = compare("model", *arguments, text=text)
    assert [caveat["cause"] for caveat in report["caveats"]] == causes
    assert (report["comparable"], report["comparable_per_byte"]) == (not causes, per_byte)


def test_the_table_names_the_remedy():
    done = run("compare", "model", save("byte"), "--text", "-", stdin="the fox")
    assert done.out.splitlines()[2].split()[:6] == ["byte", "byte", "256", "8", "0", "256"]
    assert "pass --spelling auto" in " ".join(done.out.split())


def test_records_stay_apart_and_flags_are_for_arpa():
    table = '{"t": "the  cat\\n\\ncat"}\n{"t": ""}\n{"t": "the"}\n'
    jaxlm.TextModel.load(save("char")).save("char.arpa")
    report = compare("model", "char.arpa", "--unit", "char", "--field", "t", text=table)
    assert [row["tokens"] for row in report["models"]] == [7, 16]


def test_ids():
    np.save("ids.npy", TOKENIZER.encode("the cat"))
    (report,) = run("compare", "model", save("lower"), "--text", "ids.npy", "--json").rows
    assert (report["bytes"], report["models"][1]["perplexity"]) == (None, pytest.approx(10))
    assert "number differently" in run("compare", "model", save("other"), "--text", "ids.npy").err
    run("convert", "model", "model.arpa")
    with pytest.raises(jaxlm.InputError, match="does not say how its tokens are numbered"):
        jaxlm.compare({"arpa": jaxlm.TextModel.load("model.arpa")}, jaxlm.read_text("ids.npy"))


def test_eval_score_and_compare_spell_alike():
    Path("held").write_text("fox\n")
    arguments = "--spelling", save("byte"), "--unknown-share", 0.25, "--json"
    # Three bytes and either end of a word; then one of the nine ids besides <unk>.
    expected = pytest.approx(math.log(0.25 * 2 / 256**4 * 0.75 / 9))
    name = save("shuffled")
    assert run("eval", name, "held", *arguments).rows[0]["log_likelihood"] == expected
    assert run("score", name, "held", *arguments).rows[0]["log_prob"] == expected
    assert compare(name, *arguments, text="fox")["models"][0]["log_likelihood"] == expected


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("compare byte --text text --spelling auto", "No model is one of words"),
        ("compare model --text -", "no tokens in standard input"),
        ("eval byte text --spelling auto", "for word models"),
        ("eval model text --spelling model", "--unit char"),
        ("eval model text --spelling missing", "missing"),
        ("score model text --unknown-share nan", "--unknown-share is nan"),
    ],
)
def test_bad_input(command, cause):
    save("byte")
    done = run(*command.split())
    assert (done.status, done.out, cause in done.err) == (1, "", True), done.err
