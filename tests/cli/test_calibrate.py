from pathlib import Path

import pytest

import jaxlm
from tests.cli.running import run
from tests.models import TOKENIZER, build

HELD_OUT = "a dog ran\nthe cat sat down\nthe hill\n"


@pytest.fixture(autouse=True)
def quick_to_compile(folder):
    jaxlm.TextModel(build("unigram"), TOKENIZER).save("model")


def test_measures_alone():
    (record,) = run("calibrate", "model", "-", "--bins", 5, "--json", stdin=HELD_OUT).rows
    filled = [each for each in record["bins"] if each["count"]]
    gaps = sum(each["count"] * abs(each["accuracy"] - each["confidence"]) for each in filled)
    assert (record["tokens"], len(record["bins"]), "temperature" in record) == (12, 5, False)
    assert record["ece"] == pytest.approx(gaps / 12)
    assert all(each["low"] < each["confidence"] <= each["high"] for each in filled)


def test_a_tempered_model_can_be_mixed():
    jaxlm.TextModel(jaxlm.mixtures.Tempered(build("unigram"), 2.0), TOKENIZER).save("new")
    (record,) = run("mix", "model", "new", "--weights", "0.5,0.5", "--out", "both", "--json").rows
    size = TOKENIZER.alphabet.size
    assert [part["parameters"] for part in record["models"]] == [size, size + 1]


def test_the_new_model_is_the_one_measured():
    Path("held").write_text(HELD_OUT)
    done = run("calibrate", "model", "held", "--out", "new", "--plot", "p.png", "--json")
    (record,), (old,), (new,) = (
        done.rows,
        *(run("eval", name, "held", "--json").rows for name in ("model", "new")),
    )
    assert record["perplexity"] == pytest.approx(old["perplexity"])
    assert record["perplexity_after"] == pytest.approx(new["perplexity"])
    assert new["perplexity"] < old["perplexity"]
    assert (record["after_is_held_out"], "optimistic" in done.err) == (False, True)
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")

    again = run("calibrate", "new", "-", "--valid", "held", "--json", stdin="the dog sat\n")
    assert again.rows[0]["temperature"] == record["temperature"]
    assert (again.rows[0]["after_is_held_out"], "optimistic" in again.err) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("text --out model", "would overwrite model"),
        ("text --out new.arpa", "ARPA holds only"),
        ("text --plot text", "would overwrite text"),
        ("text --out new --plot new", "would overwrite new"),
        ("text --plot nowhere/p.png", "Cannot write"),
        ("text --bins 0", "--bins is 0"),
        ("- --valid -", "only once"),
        ("text --valid - --out new", "no tokens in standard input"),
    ],
)
def test_bad_input(arguments, cause, folder):
    done = run("calibrate", "model", *arguments.split())
    assert (done.status, done.out, cause in done.err) == (1, "", True), done.err
    assert sorted(path.name for path in folder.iterdir()) == ["model", "text"]
