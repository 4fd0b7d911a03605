from pathlib import Path

import pytest

import jaxlm
from jaxlm import mixtures
from tests.cli.running import run
from tests.mixtures.gates import randomly_gated


@pytest.mark.parametrize("weights", ["0.25,0.75", "0.25 0.75", "0.25 --weights 0.75"])
def test_ways_to_write_weights(weights):
    (record,) = run(*f"mix model model --weights {weights} --out mixed --json".split()).rows
    assert (record["weights"], record["sources"]) == ([0.25, 0.75], ["model", "model"])


def test_a_saved_mixture_scores_as_it_was_fitted():
    (record,) = run(
        "mix", "model", "--valid", "text", "--cache", "6", "--out", "mixed", "--json"
    ).rows
    assert [part["kind"] for part in record["models"]] == ["ngram", "cache"]
    (measured,) = run("eval", "mixed", "text", "--json").rows
    assert measured["perplexity"] == pytest.approx(record["valid_perplexity"])
    assert "(kind cache, " in run("info", "mixed").out


@pytest.mark.slow
def test_a_gated_mixture_works_in_other_commands():
    Path("valid").write_text(("hill a ran sat the\n" * 9 + "the cat sat\nthe dog sat down\n") * 9)
    command = "mix model --valid valid --cache 3 --cache 20 --gate --out mixed --json"
    (record,) = run(*command.split()).rows
    caches = [(part["size"], part["bigram_weight"]) for part in record["models"][1:]]
    assert (record["kind"], caches) == ("gated", [(3, 0), (3, 1), (20, 0), (20, 1)])
    (measured,) = run("eval", "mixed", "valid", "--json").rows
    assert measured["perplexity"] == pytest.approx(record["valid_perplexity"])
    assert "holdout_perplexity" in run("info", "mixed").out
    assert len(run("sample", "mixed", "--count", "3").out.splitlines()) == 3
    ranked = run("rank", "mixed", "the dog", "emu", "sat").out.splitlines()
    assert [line.split("\t")[0] for line in ranked] == ["sat", "emu"]


@pytest.mark.slow
def test_a_gated_mixture_compresses():
    counted = jaxlm.TextModel.load(Path(__file__).parent.parent / "stored/bytes-v1.jaxlm")
    gated = randomly_gated(counted.model, mixtures.cache(counted.model.alphabet, 50))
    jaxlm.TextModel(gated, counted.tokenizer).save("gated")
    assert run("compress", "gated", "text", "--out", "packed").status == 0
    assert run("decompress", "gated", "packed", "--out", "copy").status == 0
    assert Path("copy").read_bytes() == Path("text").read_bytes()


def test_classes_are_read_and_written():
    Path("list").write_bytes(
        b"\xef\xbb\xbfThe\tdet\r\na det \r\n\r\ncat\tnoun\ndog\tnoun\nemu\tbird"
    )
    done = run(
        "train",
        "classes",
        "text",
        "--lowercase",
        "--order",
        "2",
        "--classes",
        "list",
        "--out",
        "c",
        "--save-classes",
        "saved",
    )
    assert "4 tokens are not in list" in done.err
    found = dict(line.split("\t") for line in Path("saved").read_text().splitlines())
    assert (
        found["the"] == found["a"] != found["cat"] == found["dog"] != found["sat"] == found["<unk>"]
    )
    assert (
        run("train", "classes", "text", "--order", "2", "--classes", "saved", "--out", "d").status
        == 0
    )
    first, second = (jaxlm.TextModel.load(name).evaluate("the dog ran") for name in "cd")
    assert first.log_likelihood == pytest.approx(second.log_likelihood)


@pytest.mark.parametrize(
    ("command", "listed", "cause"),
    [
        ("mix model model --out mixed", "", "--valid"),
        ("mix model --valid text --out model", "", "would overwrite"),
        ("mix model --valid text --cache 5 --out mixed.arpa", "", "--cache cannot be merged"),
        ("mix model --valid list --out mixed", "", "no tokens"),
        ("mix model absent --valid text --out mixed", "", "absent"),
        ("mix model model --gate --out mixed", "", "--gate needs --valid"),
        ("mix model --valid text --cache 5 --cache 0 --out mixed", "", "--cache is 0"),
        ("mix model --weights half --out mixed", "", "give numbers"),
        ("train skipgram text --distances 1,x --out mixed", "", "whole numbers"),
        ("train skipgram text --distances , --out mixed", "", "give different ones"),
        ("train classes text --classes 0 --out mixed", "", "number of classes is 0"),
        ("train classes text --classes list --out mixed", "", "lists none"),
        ("train classes text --classes list --out mixed", "a 1\ncat", "line 2: not one token"),
        ("train classes text --classes list --out mixed", "01\ta\t5", "line 1: not one token"),
        ("train classes text --classes list --out mixed", "a 1\na 2", "line 2: 'a' has a class"),
        ("train classes text --save-classes text --out mixed", "", "would overwrite"),
    ],
)
def test_bad_input(command, listed, cause, folder):
    Path("list").write_text(listed)
    done = run(*command.split())
    assert (done.status, done.err.count("\n")) == (1, 1)
    assert cause in done.err
    assert not [*folder.glob("mixed*")]
