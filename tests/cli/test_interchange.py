"""ARPA files, pruning and arrays of ids, through the commands."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from tests import needs_subwords
from tests.cli.running import run
from tests.storage import arpa_reference

NAMES = (Path(jaxlm.__file__).parent / "data/names.txt").read_text().split()


def record(command):
    return run(*command.split(), "--json").rows[0]


def likelihood(arguments):
    return pytest.approx(record(f"eval {arguments}")["log_likelihood"], rel=1e-6)


@pytest.mark.slow
def test_every_command_takes_an_arpa_file():
    assert record("convert model m.arpa.gz")["ngrams"] == record("info model")["ngrams"]
    record("convert m.arpa.gz back.jaxlm")
    assert record("eval back.jaxlm text")["log_likelihood"] == likelihood("model text")
    for command in "score {} text", "next {} the", "sample {}":
        ours, theirs = (run(*command.format(name).split()) for name in ("back.jaxlm", "m.arpa.gz"))
        assert (theirs.status, theirs.out) == (0, ours.out)
    assert record("profile m.arpa.gz --count 1 --max-length 2")["kind"] == "ngram"
    assert sum(record("prune m.arpa.gz --size 20 --out small.arpa")["ngrams"]) == 20
    assert sum(record("prune model --threshold 0.01 --out small")["ngrams"]) < 45


@pytest.mark.parametrize(
    "flags",
    [
        "text --unit char --lowercase",
        "text --unit byte",
        "text --tokenizer bpe",
        "ids.npy --boundary 7 --unknown 2",
    ],
)
def test_only_subwords_need_a_flag_and_the_note_gives_it(flags):
    needs_subwords()
    np.save("ids.npy", np.uint16([3, 0, 7, 3, 9, 7]))
    record("train ngram text --bpe 30 --order 1 --out bpe")
    record(f"train ngram {flags} --order 2 --out model")
    for command in f"train ngram {flags} --order 2 --out m.arpa", "convert model m.arpa":
        needed = "".join(re.findall("Read it with: (.*)", run(*command.split()).err))
        assert bool(needed) == ("--tokenizer" in flags)
        corpus = flags.split()[0]
        found = run("eval", "m.arpa", corpus, "--json", *shlex.split(needed)).rows[0]
        assert found["log_likelihood"] == likelihood(f"model {corpus}")


def test_a_learnt_tokenizer_can_be_taken_out():
    needs_subwords()
    record("train ngram text --bpe 30 --order 2 --out bpe")
    record("convert bpe m.arpa --save-tokenizer pieces.model")
    found = record("eval m.arpa text --tokenizer pieces.model")
    assert found["log_likelihood"] == likelihood("bpe text")


def test_normalisation_is_stored():
    Path("upper").write_text(Path("text").read_text().upper())
    trained = record("train ngram upper --lowercase --normalize NFKC --order 2 --out model")
    assert (trained["lowercase"], record("info model")["normalize"]) == (True, "NFKC")
    assert record("eval model upper") == record("eval model text")


@pytest.mark.parametrize("dtype", ["uint16", "int32", ">i8", "uint64"])
def test_ids_keep_their_numbering(dtype):
    stream = np.array([40, 0, 7, 40, 0, 1, 7], dtype)
    np.save("ids.npy", stream)
    assert record("train ngram ids.npy --boundary 7 --order 2 --out model")["vocabulary"] == 41
    expected = jaxlm.ngram.estimate(jaxlm.ngram.count(stream, jaxlm.Alphabet(41, 7), 2))
    rows = run("score", "model", "ids.npy", "--json").rows
    assert [row["log_prob"] for row in rows] == jaxlm.score_sentences(
        expected, stream
    ).log_prob.tolist()
    assert run("score", "model", "--json", stdin="40 0\n40 0 1").rows == rows
    assert record("next model 40")[0]["token"] == "0"
    assert record("eval model ids.npy")["bits_per_byte"] is None


def test_an_array_is_mapped():
    np.save("ids.npy", np.int32([2, 3, 0]))
    stream = jaxlm.id_tokenizer(jaxlm.Alphabet(4)).encode(Path("ids.npy"))
    np.load("ids.npy", mmap_mode="r+")[0] = 1
    assert stream.tolist() == [1, 3, 0]


def test_a_matrix_has_a_document_in_each_row():
    np.save("ids.npy", np.int32([[2, 3, 0], [2, -1, -1]]))
    assert [row["tokens"] for row in run("score", "model", "ids.npy", "--json").rows] == [3, 1]


@pytest.mark.parametrize(
    ("array", "command", "message"),
    [
        ([1.5], "train ngram ids.npy --out new", "holds float64"),
        ([1, -2], "train ngram ids.npy --out new", "ids.npy: The id -2 at position 1 is negative"),
        ([2**40], "train ngram ids.npy --out new", "vocabulary size is"),
        ([99], "eval model ids.npy", "ids.npy: The id 99"),
        ([1], "eval model ids.npy text", "holds ids, where text is needed"),
        ([1], "split ids.npy", "holds ids, where text is needed"),
        (np.int32([]), "eval model ids.npy", "no tokens"),
    ],
)
def test_bad_arrays(array, command, message):
    np.save("ids.npy", array)
    done = run(*command.split())
    assert (done.status, message in done.err) == (1, True), done.err


def test_pruned_unigrams_become_unknown():
    trained = record("train ngram text --prune 1 --order 2 --valid text --out model")
    found = record("eval model text")
    assert (trained["vocabulary"], trained["prune"], found["oov"]) == (9, [1, 1], 1)
    assert found["perplexity"] == pytest.approx(trained["valid_perplexity"])


@pytest.mark.skipif(not shutil.which("lmplz"), reason="KenLM's lmplz is not on PATH")
@pytest.mark.parametrize("prune", ["0", "0 0 1", "0 1 2 4", "2 2 3"])
def test_the_same_file_as_lmplz(prune):
    # The last line keeps lmplz's fault with the last n-gram's counts out of its discounts.
    lines = [" ".join(re.findall("..?", name)) for name in NAMES] + ["W X Y Z"]
    Path("text").write_text("\n".join(lines) + "\n")
    command = f"lmplz -o 4 -S 50M --discount_fallback --text text --arpa k.arpa --prune {prune}"
    subprocess.run(command.split(), check=True, capture_output=True)
    record(f"train ngram text --order 4 --prune {prune.replace(' ', ',')} --out j.arpa")
    ours, theirs = (arpa_reference.parse(Path(f"{x}.arpa").read_text())[0] for x in "jk")
    assert ours.keys() == theirs.keys()
    np.testing.assert_allclose([ours[gram] for gram in theirs], [*theirs.values()], atol=1e-5)


@pytest.mark.parametrize("command", ["eval", "score"])
def test_an_array_needs_an_arpa_files_numbering(command):
    np.save("ids.npy", np.int32([3, 2, 7]))
    record("train ngram ids.npy --boundary 7 --order 2 --out m.arpa")
    for flags in [], ["--unit", "id"]:
        done = run(command, "m.arpa", "ids.npy", *flags)
        assert (done.status, "Taking the id" in done.err) == (0, False)

    Path("m.arpa").write_text(Path("m.arpa").read_text().partition("\n")[2])  # without the comment
    done = run(command, "m.arpa", "ids.npy")
    assert (done.status, "does not say how its tokens are numbered" in done.err) == (1, True)
    assert "Taking the id 7 as </s>" in run(command, "m.arpa", "ids.npy", "--unit", "id").err


def test_a_speller_keeps_its_unit():
    record("train ngram text --unit byte --order 2 --out bytes")
    record("convert bytes bytes.arpa")
    Path("new").write_text("the héron sat\n")
    found = record("eval model new --spelling bytes.arpa")
    assert found["log_likelihood"] == likelihood("model new --spelling bytes")


def test_names_that_promise_another_format():
    for name in "m.arpa.txt", "m.arpa.bin", "m.jaxlm.gz":
        done = run("convert", "model", name)
        assert (done.status, "as its name asks" in done.err) == (1, True)
        assert not Path(name).exists()
    done = run("convert", "model", "m.klm")
    assert (done.status, "KenLM cannot read" in done.err) == (0, True)


def test_pruning_a_file_in_another_encoding():
    record("convert model m.arpa")
    Path("m.arpa").write_text(Path("m.arpa").read_text().replace("the", "thé"), "latin-1")
    assert "`jaxlm convert IN OUT --encoding NAME`" in run("info", "m.arpa").err
    record("prune m.arpa --encoding latin-1 --size 20 --out small.arpa")
    assert "thé" in Path("small.arpa").read_text("utf-8")
