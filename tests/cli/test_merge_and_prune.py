"""Merging, `prune --vocab` and ARPA on standard output, through the commands."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from jaxlm import cli
from tests.cli.running import run
from tests.models import TOKENIZER, build
from tests.storage import arpa_reference

REPORTED = Path(__file__).parent.parent / "cases/reported"


def record(command, **options):
    return run(*command.split(), "--json", **options).rows[0]


def grams(path):
    return arpa_reference.parse(Path(path).read_text())[0]


@pytest.fixture
def mixture():
    jaxlm.TextModel(build("unigram"), TOKENIZER).save("unigram")
    return record("mix model unigram --weights 0.75,0.25 --valid text --out mixture")


def test_two_arpa_files_become_one():
    parts = REPORTED / "plain.arpa", REPORTED / "second.arpa"
    done = run("mix", *parts, "--weights", "0.5,0.5", "--out", "o.arpa")
    assert (done.status, "approximates the mixture" in done.err) == (0, True)
    assert grams("o.arpa").keys() == grams(parts[0]).keys() | grams(parts[1]).keys()


def test_every_way_to_merge_gives_one_model(mixture):
    mixing = "mix model unigram --weights 0.75,0.25 --valid text --out"
    expected = record(f"{mixing} mixed.arpa")
    assert expected["mixture_valid_perplexity"] == pytest.approx(mixture["valid_perplexity"])
    assert expected["valid_perplexity"] == pytest.approx(
        record("eval mixed.arpa text")["perplexity"]
    )
    for command in (
        f"{mixing} merged --merge",
        "convert mixture merged --merge --valid text",
        "convert mixture converted.arpa --valid text",
        "prune mixture --threshold 0 --valid text --out merged",
    ):
        found = record(command)
        assert (found["kind"], found["ngrams"]) == ("ngram", expected["ngrams"])
        for name in "weights", "mixture_valid_perplexity", "valid_perplexity":
            assert found[name] == pytest.approx(expected[name], rel=1e-5)
    assert record("convert mixture copy")["kind"] == "mixture"
    assert "valid_perplexity" not in (small := record("prune mixture --size 20 --out small"))
    assert sum(small["ngrams"]) == 20


def test_pruning_reports_both_perplexities():
    found = record("prune model --size 20 --valid text --out small")
    expected = [record(f"eval {name} text")["perplexity"] for name in ("model", "small")]
    pair = [found["valid_perplexity_before_pruning"], found["valid_perplexity"]]
    assert pair == pytest.approx(expected)


@pytest.mark.parametrize(
    "listed",
    [
        b"the\ncat\nsat\n",
        b"\xef\xbb\xbfsat \r\n\r\n\tthe\r\ncat\r\nsat",
        b"<s>\n</s>\n<unk>\nthe cat sat\n",
        "the\ncat\nsat\n".encode("utf-16"),
    ],
)
def test_a_word_list_keeps_the_lines_of_its_words(listed):
    Path("list").write_bytes(listed)
    done = run("prune", "model", "--vocab", "list", "--out", "cut.arpa")
    assert (done.status, done.err) == (0, "")
    record("convert model whole.arpa")
    words = {"<s>", "</s>", "<unk>", "the", "cat", "sat"}
    assert grams("cut.arpa") == {g: x for g, x in grams("whole.arpa").items() if set(g) <= words}


def test_a_bad_line_of_a_word_list_can_be_skipped():
    Path("list").write_bytes(b"the\ncaf\xe9\ncat\n")
    assert record("prune model --vocab list --skip-bad --out cut")["vocabulary"] == 4


@pytest.mark.skipif(not shutil.which("filter"), reason="KenLM's filter is not on PATH")
def test_the_same_file_as_kenlms_filter():
    Path("list").write_text("the dog\nsat\ndown\nemu\n")
    record("convert model whole.arpa")
    command = "filter single threads:1 vocab:list theirs.arpa"
    subprocess.run(command.split(), input=Path("whole.arpa").read_bytes(), check=True)
    done = run("prune", "whole.arpa", "--vocab", "list", "--out", "ours.arpa")
    assert "lacks 1 of the 5 words in --vocab, such as 'emu'" in done.err
    ours, theirs = grams("ours.arpa"), grams("theirs.arpa")
    assert ours.keys() == theirs.keys()
    np.testing.assert_allclose([ours[gram] for gram in theirs], [*theirs.values()], atol=1e-6)


def test_a_word_list_is_normalised_and_goes_with_a_size():
    record("convert model whole.arpa")
    command = "prune whole.arpa --lowercase --vocab - --size 8 --out cut"
    found = record(command, stdin="THE\nCat\nsat\n")
    assert (found["vocabulary"], sum(found["ngrams"])) == (5, 8)
    tokenizer = jaxlm.TextModel.load("cut").tokenizer
    assert tokenizer.decode(tokenizer.encode("CAT dog")) == ["cat <unk>"]


@pytest.mark.parametrize(
    ("command", "listed", "cause"),
    [
        ("prune model --out new", "", "or --vocab"),
        ("prune model --vocab list --out new", "\n", "is empty"),
        ("prune model --vocab list --out new", "the,3\ncat,2", "none of the words in --vocab"),
        ("prune model --vocab absent --out new", "", "absent"),
        ("prune model --vocab list --out list", "the", "would overwrite"),
        ("prune model --vocab - --valid - --out new", "", "only once"),
        ("prune bytes --vocab list --out new", "the", "fixed set of tokens"),
        ("prune model --vocab list --valid ids.npy --out new", "the", "give text, not ids"),
        ("prune cached --size 20 --out new", "", "Model 2 of the mixture is a Cache"),
        ("convert cached new.arpa", "", "Model 2 of the mixture is a Cache"),
        ("mix model cached --valid text --out new.arpa", "", "Model 2 of cached is a Cache"),
        ("mix model model --valid text --gate --merge --out new", "", "--gate cannot be merged"),
        ("convert cache new --merge", "", "This is a Cache"),
        ("split text --out -", "", "to standard output"),
        ("train mlp text --checkpoint - --out new", "", "to standard output"),
        ("train skipgram text --out -", "", "Only ARPA can go to standard output"),
        ("train ngram text --smoothing mle --out -", "", "cannot hold an mle model"),
    ],
)
def test_bad_input(command, listed, cause, folder):
    Path("list").write_text(listed)
    np.save("ids.npy", np.int32([2, 3, 0]))
    shutil.copy(REPORTED.parents[1] / "stored/bytes-v1.jaxlm", "bytes")
    cached = jaxlm.mixtures.Mixture((build("mle"), build("cache")), np.float32([0.5, 0.5]))
    jaxlm.TextModel(cached, TOKENIZER).save("cached")
    jaxlm.TextModel(build("cache"), TOKENIZER).save("cache")
    done = run(*command.split())
    assert (done.status, done.out, done.err.count("\n")) == (1, "", 1)
    assert cause in done.err
    assert not [*folder.glob("new*"), *folder.glob("-")]


@pytest.mark.parametrize(
    "command",
    [
        "convert model",
        "prune model --size 20 --out",
        "mix model model --weights 0.5,0.5 --out",
        pytest.param("train ngram text --order 3 --out", marks=pytest.mark.slow),
    ],
)
def test_standard_output_holds_only_the_arpa_file(command, capsysbinary, folder):
    expected = record(f"{command} file.arpa")
    with pytest.raises(SystemExit) as exit:
        cli.run([*command.split(), "-", "--json"])
    out, err = capsysbinary.readouterr()
    assert (exit.value.code, out) == (0, Path("file.arpa").read_bytes())
    del expected["file_bytes"]
    assert json.loads(err.splitlines()[-1]) == expected | {"file": "-"}
    assert not (folder / "-").exists()


def test_standard_output_that_takes_part_of_each_write(monkeypatch):
    class Interrupted(io.BytesIO):
        def write(self, data):
            return super().write(data[:7])

    model = jaxlm.TextModel.load("model")
    model.save("file.arpa")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(Interrupted()))
    model.save("-")
    assert sys.stdout.buffer.getvalue() == Path("file.arpa").read_bytes()


def test_standard_output_that_takes_no_bytes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    with pytest.raises(jaxlm.InputError, match="Name a file"):
        jaxlm.TextModel.load("model").save("-")


@pytest.mark.slow
def test_a_pipe_that_closes_in_the_middle_is_quiet():
    words = {(f"word{n}",): (-5, 0) for n in range(50_000)}
    markers = {(marker,): (-1, 0) for marker in ("<s>", "</s>", "<unk>")}
    Path("long.arpa").write_text(arpa_reference.write(markers | words, 1))
    command = [sys.executable, "-m", "jaxlm", "convert", "long.arpa", "-", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\\data\\\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
