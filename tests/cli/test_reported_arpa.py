"""Reported faults with ARPA files and tokenizers, each on the input that showed it."""

import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import jaxlm
from tests import needs_subwords
from tests.cli.running import run
from tests.storage import arpa_reference

CASES = Path(__file__).parent.parent / "cases/reported"
# Debian keeps IRSTLM's programs off PATH.
COMPILE_LM = shutil.which("compile-lm") or shutil.which("compile-lm", path="/usr/lib/irstlm/bin")

needs_hub = pytest.mark.skipif(
    "JAXLM_HUB" not in os.environ, reason="set JAXLM_HUB=1 to download tokenizers"
)


def scores(done):
    return pytest.approx([row["log_prob"] for row in done.rows], abs=2e-6)


def train(corpus, *flags):
    done = run("train", "ngram", CASES / corpus, *flags)
    assert done.status == 0, done.err
    return done


def test_the_first_of_two_ends_of_sentence_wins():
    done = run("score", CASES / "repeated_end.arpa", CASES / "two.txt", "--json")
    assert scores(done) == [-1.381551, -0.690776]
    assert "line 9: the unigram </s> is on line 8 too" in done.err


@pytest.mark.parametrize(
    ("old", "new"), [("-1\t<unk>", "-1\t<s>"), ("\tfox\t", "\tred\t"), ("red fox", "fox </s>")]
)
def test_other_repeats_are_refused(old, new):
    Path("m.arpa").write_text((CASES / "repeated_end.arpa").read_text().replace(old, new))
    done = run("score", "m.arpa", CASES / "two.txt")
    first, second = map(int, re.findall(r"line (\d+): this \S+ is on line (\d+)", done.err)[-1])
    lines = Path("m.arpa").read_text().split("\n")
    assert done.status == 1
    assert lines[first - 1].split("\t")[1] == lines[second - 1].split("\t")[1] != "</s>"


def test_a_missing_unknown_word_is_explained():
    done = run("eval", CASES / "no_unk.arpa", CASES / "one_unknown.txt", "--json")
    log10 = 2 * (-0.1 - 0.2 - 0.3) + (-0.1 - 0.2 - 100 - 0.5)
    assert done.rows[0]["perplexity"] == pytest.approx(10 ** (-log10 / 9), rel=1e-5)
    assert "no_unk.arpa has no <unk>" in done.err


def test_back_off_weights_at_the_top_order():
    done = run("score", CASES / "top_backoff.arpa", CASES / "two.txt", "--json")
    assert scores(done) == [-1.381551, -1.842068]
    assert "line 13: the top order has back-off weights" in done.err


def test_a_plain_file_gets_no_warning():
    done = run("score", CASES / "plain.arpa", CASES / "two.txt", "--json")
    assert scores(done) == [-1.381551, -1.842068]
    assert "plain.arpa" not in done.err


def test_sections_follow_the_order_of_the_unigrams():
    train("three.txt", "--order", 3, "--out", "o.arpa")
    text = Path("o.arpa").read_text()
    assert arpa_reference.is_sorted(text)
    total = sum(arpa_reference.score(text, (CASES / "three.txt").read_text().splitlines()))
    assert round(math.exp(-total / 12), 2) == 1.82


@pytest.mark.slow
@pytest.mark.skipif(not COMPILE_LM, reason="IRSTLM is not installed")
@pytest.mark.parametrize("flags", [[], ["--lowercase"]], ids=["plain", "with a comment"])
def test_irstlm_agrees(flags):
    train("three.txt", "--order", 3, "--out", "o.arpa", *flags)
    lines = (CASES / "three.txt").read_text().splitlines()
    Path("wrapped").write_text("".join(f"<s> {line} </s>\n" for line in lines))
    assert "PP=1.82 " in subprocess.check_output(
        [COMPILE_LM, "o.arpa", "--eval=wrapped"], text=True
    )


def test_lower_casing_survives_arpa_and_a_saved_tokenizer():
    needs_subwords()
    train("cased.txt", "--bpe", 25, "--lowercase", "--order", 2, "--out", "m.jaxlm")
    done = run("convert", "m.jaxlm", "m.arpa", "--save-tokenizer", "t.model")
    assert (done.status, "Other programs ignore" in done.err) == (0, True)
    # The tokenizer alone keeps it too.
    train("cased.txt", "--tokenizer", "t.model", "--order", 2, "--out", "again.jaxlm")
    for model in "m.jaxlm", "again.jaxlm", "m.arpa --tokenizer t.model":
        done = run("score", *model.split(), CASES / "cased_test.txt", "--json")
        assert scores(done) == [-5.138471]
        assert "another tokenizer" not in done.err


@needs_hub
@pytest.mark.slow
def test_a_line_that_quotes_the_end_token_of_t5():
    """`test_special_tokens_are_text` covers this kind of tokenizer without a download."""
    needs_subwords()
    train("quoted_end.txt", "--tokenizer", "google-t5/t5-small", "--order", 2, "--out", "m.jaxlm")
    tokenizer = jaxlm.TextModel.load("m.jaxlm").tokenizer
    pieces = tokenizer.tokens(tokenizer.encode(CASES / "quoted_end.txt"))
    # T5 has no piece for "<".
    assert " ".join(pieces) == "▁close ▁it ▁with ▁ <unk> / s > ▁please </s>"


@pytest.mark.parametrize(
    ("name", "size", "ids"),
    [
        (CASES / "ctc", 7, [5, 6, 4, 6, 5, 2]),
        (CASES / "ctc/vocab.json", 7, [5, 6, 4, 6, 5, 2]),
        pytest.param(
            "facebook/wav2vec2-base-960h",
            32,
            [7, 24, 4, 24, 7, 2],
            marks=[needs_hub, pytest.mark.slow],
        ),
    ],
    ids=["folder", "file", "wav2vec2"],
)
def test_the_vocabulary_of_a_speech_model(name, size, ids):
    needs_subwords()
    train("ctc.txt", "--tokenizer", name, "--order", 2, "--out", "m.jaxlm")
    tokenizer = jaxlm.TextModel.load("m.jaxlm").tokenizer
    assert tokenizer.alphabet == jaxlm.Alphabet(size, boundary=2, unknown=3)
    assert tokenizer.encode(CASES / "ctc.txt").tolist() == ids
    assert tokenizer.decode(ids) == ["AB BA"]
