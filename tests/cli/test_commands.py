import math
import re

import pytest

from tests.cli.running import run
from tests.models import TEXT, TOKENIZER
from tests.reference import Reference

SENTENCES = [TOKENIZER.encode(line)[:-1].tolist() for line in TEXT.splitlines()]
SIZE = TOKENIZER.alphabet.size
REFERENCE = Reference(SENTENCES, SIZE, 3, "kneser-ney")


def test_the_default_is_a_modified_kneser_ney_5_gram():
    trained = run("train", "ngram", "-", "--out", "new", "--device", "cpu", "--json", stdin=TEXT)
    assert trained.rows == [run("info", "new", "--json").rows[0] | {"device": "cpu"}]
    assert re.fullmatch(r"warning: Using the discounts .*\n", trained.err)
    total = sum(Reference(SENTENCES, SIZE, 5, "modified-kneser-ney").log_probs(SENTENCES))
    assert run("eval", "new", "text", "text", "--json", "--device", "cpu").rows == [
        pytest.approx(
            {
                "log_likelihood": 2 * total,
                "tokens": 52,
                "oov": 0,
                "perplexity": math.exp(-total / 26),
                "perplexity_excluding_oov": math.exp(-total / 26),
                "bits_per_token": -total / 26 / math.log(2),
                "bits_per_byte": -total / len(TEXT) / math.log(2),
                "device": "cpu",
            }
        )
    ]


def test_score_gives_a_row_for_every_line():
    lines, ids = "the cat\n\nthe fox", [SENTENCES[0][:2], [], [SENTENCES[0][0], 1]]
    rows = run("score", "model", "--json", "--per-token", stdin=lines).rows
    assert [(row["tokens"], row["oov"]) for row in rows] == [(3, 0), (1, 0), (3, 1)]
    assert [item["token"] for item in rows[2]["per_token"]] == ["the", "<unk>", "</s>"]
    table = run("score", "model", stdin=lines).out.splitlines()
    for row, line, sentence in zip(rows, table, ids, strict=True):
        expected = REFERENCE.log_probs([sentence])
        assert [item["log_prob"] for item in row.pop("per_token")] == pytest.approx(expected)
        assert row["log_prob"] == pytest.approx(sum(expected))
        assert list(map(float, line.split("\t"))) == pytest.approx(list(row.values()))


def test_infinity_is_valid_json():
    run("train", "ngram", "text", "--out", "mle", "--smoothing", "mle", "--order", 2)
    for command in "eval", "score":
        assert run(command, "mle", "-", "--json", stdin="cat the").rows[0]["perplexity"] is None
    assert "inf" in run("eval", "mle", "-", stdin="cat the").out


def test_valid_fits_the_parameter():
    command = "train", "ngram", "text", "--out", "new", "--order", 2, "--smoothing", "add-k"
    assert run(*command, "--parameter", "0.5,2", "--json").rows[0]["k"] == [0.5, 2]
    before = run("eval", "new", "-", "--json", stdin="the cat ran").rows[0]["perplexity"]
    (fitted,) = run(*command, "--valid", "-", "--json", stdin="the cat ran").rows
    after = run("eval", "new", "-", "--json", stdin="the cat ran").rows[0]["perplexity"]
    assert after == fitted["valid_perplexity"] < before


def test_vocabulary_flags(folder):
    (folder / "vocab").write_bytes(b"\xef\xbb\xbfthe\r\ncat\r\nsat\r\nfox")
    for flags, size in ("--vocab vocab", 6), ("--min-count 3", 5), ("--max-vocab 4", 4):
        done = run("train", "ngram", "text", "--out", "new", "--order", 1, "--json", *flags.split())
        assert done.rows[0]["vocabulary"] == size


@pytest.mark.parametrize("command", ["eval model -", "score model", "next model xyz"])
def test_mostly_unknown_text_gets_a_warning(command):
    done = run(*command.split(), stdin="le chat\nsat\n")
    assert done.status == 0
    assert re.search(r"warning: (67|100)% of the tokens in .* are unknown", done.err)
    assert "warning" not in run("eval", "model", "-", stdin="the fox").err


def test_next():
    (ranked,) = run("next", "model", "the cat", "--top", 99, "--json").rows
    expected = sorted(
        (REFERENCE.prob(tuple(SENTENCES[0][:2]), w) for w in range(SIZE)), reverse=True
    )
    assert [item["probability"] for item in ranked] == pytest.approx(expected)
    assert run("next", "model", "", "--top", 1).out.startswith("the\t0.")


def test_sample():
    first, again, other = (
        run("sample", "model", "--count", 20, "--prompt", "a fox", "--seed", seed).out
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert [line.split()[:2] for line in first.splitlines()] == [["a", "fox"]] * 20


def test_train_mlp(folder):
    flags = "--hidden 8 --hidden 6 --tied --unit char --epochs 3 --valid text --plot p.png --json"
    done = run("train", "mlp", "text", "--out", "new", *flags.split())
    (trained,) = done.rows
    assert (trained["hidden"], trained["tied"], trained["unit"]) == ([8, 6], True, "char")
    assert len(re.findall(r"epoch \d/3 .* validation perplexity", done.err)) == 3
    assert (folder / "p.png").read_bytes().startswith(b"\x89PNG")
    perplexity = run("eval", "new", "text", "--json").rows[0]["perplexity"]
    assert perplexity == pytest.approx(trained["valid_perplexity"], rel=1e-5)


def test_split(folder):
    assert run("split", "text", "--out", "parts").status == 0
    parts = [(folder / f"parts/{name}.txt").read_text() for name in ("train", "valid", "test")]
    assert [part.count("\n") for part in parts] == [4, 1, 1]
    assert sorted("".join(parts).splitlines()) == sorted(TEXT.splitlines())
    assert "--force" in run("split", "text", "--out", "parts").err
    assert "overwrite" in run("split", "parts/train.txt", "--out", "parts", "--force").err
    assert run("split", "text", "--out", "parts", "--force").status == 0
