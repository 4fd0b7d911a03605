"""`jaxlm score` as a filter."""

import datetime
import gzip
import json
import sys
from pathlib import Path

import jax.numpy as jnp
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlm
from jaxlm import mixtures
from jaxlm.io import reader, rows, sources
from tests.cli.running import run
from tests.models import ALPHABET, TEXT, TOKENIZER, build
from tests.storage import arpa_reference

LINES = [
    '{"id": 12345678901234567890.10, "text": "the cat sat\\n\\na dog ran\\n", "by": "é"}',
    '{"text":""}',
    '{"text": "hill hill hill"}',
]
SCORE = "score", "model", "--field", "text"


@pytest.fixture(autouse=True, params=[1, 1 << 22], ids=["a record a part", "one part"])
def parts(request, monkeypatch):
    monkeypatch.setattr(reader, "_PART_BYTES", request.param)
    monkeypatch.setattr(sources, "_HEAD_BYTES", min(64 * request.param, 1 << 16))


def test_records_come_back_as_they_were_with_their_scores():
    done = run(*SCORE, "--per-token", stdin="\n".join(LINES))
    for line, printed in zip(LINES, done.out.splitlines(), strict=True):
        assert printed.startswith(line[:-1] + ', "log_prob": ')
    a, b, blank, hills = (
        jaxlm.TextModel.load("model").score("the cat sat\na dog ran\n\nhill hill hill").log_prob
    )
    assert [row["log_prob"] for row in done.rows] == pytest.approx([a + b, blank, hills])
    assert [row["tokens"] for row in done.rows] == [8, 1, 4]
    assert [entry["token"] for entry in done.rows[2]["per_token"]] == ["hill"] * 3 + ["</s>"]

    Path("t.jsonl").write_text("\n".join(LINES), "utf-8")
    whole = jaxlm.TextModel.load("model").score(jaxlm.read_text("t.jsonl", field="text"))
    assert whole.perplexity == pytest.approx([row["perplexity"] for row in done.rows])


def test_the_bounds_filter():
    rows = sorted(run(*SCORE, stdin="\n".join(LINES)).rows, key=lambda row: row["perplexity"])
    bounds = (
        "--min-perplexity",
        rows[1]["perplexity"] - 0.01,
        "--max-perplexity",
        rows[1]["perplexity"] + 0.01,
    )
    done = run(*SCORE, *bounds, stdin="\n".join(LINES))
    assert (done.rows, "Kept 1 of 3." in done.err) == (rows[1:2], True)
    plain = run("score", "model", "--max-perplexity", 5, stdin="hill hill\nthe  cat sat\n")
    assert [line.split("\t")[4:] for line in plain.out.splitlines()] == [["the  cat sat"]]


def test_bad_records():
    text = "\n".join([LINES[0], "{oops", '{"text": "a </s> b"}', LINES[2]])
    refused, skipped = run(*SCORE, stdin=text), run(*SCORE, "--skip-bad", stdin=text)
    assert (refused.status, "standard input, line 2: not JSON" in refused.err) == (1, True)
    assert skipped.rows == run(*SCORE, stdin="\n".join(LINES[::2])).rows
    assert "Skipped 2 bad records" in skipped.err


def test_no_field_is_overwritten():
    line = '{"text": "the", "tokens": 7}'
    assert "already has a field 'tokens'" in run(*SCORE, stdin=line).err
    (row,) = run(*SCORE, "--prefix", "lm_", stdin=line).rows
    assert (row["tokens"], row["lm_tokens"]) == (7, 2)


def test_other_tables_come_back_as_json_lines():
    columns = {"text": ["the"], "on": [datetime.date(2020, 1, 2)], "raw": [b"\xff"], "x": [1e999]}
    pq.write_table(pa.table(columns), "t.parquet")
    Path("t.csv").write_text("text,on\nthe,2020-01-02\n")
    (parquet,), (csv,) = (run(*SCORE, name).rows for name in ("t.parquet", "t.csv"))
    assert parquet == csv | {"raw": "/w==", "x": None}


def test_plain_text_in_parts():
    Path("saved").write_bytes(
        gzip.compress(Path("text").read_text().replace("\n", " \r\n").encode("utf-16"))
    )
    assert run("score", "model", "saved").out == run("score", "model", "text").out != ""
    Path("bad").write_bytes(b"the cat\n" * 9 + b"caf\xe9\n")
    assert "bad, line 10: not valid UTF-8" in run("score", "model", "bad").err
    assert "line 10: a misplaced <s>" in run("score", "model", stdin="the cat\n" * 9 + "<s>").err


@pytest.mark.parametrize("flag", ["--eos", "--no-eos", "--spelling=auto"])
def test_a_cache_sees_across_parts_but_not_across_files(flag):
    cache = mixtures.cache(ALPHABET, 12)
    mixture = mixtures.Mixture((build("unigram"), cache), jnp.array([0.5, 0.5]))
    scorer = text_model = jaxlm.TextModel(mixture, TOKENIZER)
    text_model.save("cached")
    Path("folder").mkdir()
    for name in "ab":
        Path("folder", name).write_text(TEXT * 2)
    if flag == "--spelling=auto":
        scorer = jaxlm.OpenVocabulary(text_model)
    expected = scorer.score(TEXT * 2, eos=flag != "--no-eos").log_prob.tolist()
    assert expected[0] != pytest.approx(expected[6])
    rows = run("score", "cached", "folder", "--json", flag).rows
    assert [row["log_prob"] for row in rows] == pytest.approx(expected * 2)


def test_records_are_printed_before_later_ones_are_read(monkeypatch):
    monkeypatch.setattr(reader, "_PART_BYTES", 1000)
    monkeypatch.setattr(rows, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(sources, "_HEAD_BYTES", 1000)
    leads, read = [], sources.Source._read

    def watched(source, size):
        if source.name == "standard input":
            leads.append(source._file.tell() // 100 - sys.stdout.getvalue().count("\n"))
        return read(source, size)

    monkeypatch.setattr(sources.Source, "_read", watched)
    line = json.dumps({"text": "the cat"}).ljust(99) + "\n"
    assert len(run(*SCORE, stdin=line * 300).rows) == 300
    assert len(leads) >= 30
    assert max(leads) < 30


@pytest.mark.parametrize(("bos", "eos"), [(False, True), (True, False), (False, False)])
def test_fragments(bos, eos):
    path, lines = Path(__file__).parent.parent / "cases/arpa/irstlm.arpa", ["the ferry", "", "a x"]
    expected = arpa_reference.score(path.read_text(), lines, bos, eos)
    flags = ["--no-bos"] * (not bos) + ["--no-eos"] * (not eos)
    rows = run("score", path, *flags, "--json", "--per-token", stdin="\n".join(lines)).rows
    assert [row["log_prob"] for row in rows] == pytest.approx(expected)
    assert [len(row["per_token"]) for row in rows] == [2 + eos, eos, 2 + eos]
    assert jaxlm.TextModel.load(path).score(lines, bos=bos, eos=eos).log_prob == pytest.approx(
        expected
    )


def test_parquets_times_and_letters_come_back_whole():
    nanoseconds = pa.array([1], pa.timestamp("ns"))
    lists = pa.ListArray.from_arrays([0, 1], nanoseconds)
    pq.write_table(pa.table({"text": ["thé"], "at": nanoseconds, "all": lists}), "t.parquet")
    done, time = run(*SCORE, "t.parquet"), "1970-01-01 00:00:00.000000001"
    assert (done.rows[0]["at"], done.rows[0]["all"], "thé" in done.out) == (time, [time], True)


def test_rows_line_up_with_skipped_lines():
    Path("bad").write_bytes(b"\xe9\nthe cat\n" + b"caf\xe9 " * 30 + b"\n\na <s>\nthe dog\n")
    done = run("score", "model", "bad", "--skip-bad", "--json")
    a, blank, b = run("score", "model", "--json", stdin="the cat\n\nthe dog").rows
    none = {"log_prob": None, "tokens": 0, "oov": 0, "perplexity": None}
    assert done.rows == [none, a, none, blank, none, b]
    assert done.err.count("Skipped") == done.err.count("Skipped 3 bad lines, from bad, line 1") == 1
    assert run("score", "model", "bad", "--skip-bad").out.startswith("nan\t0\t0\tnan\n")
    kept = run("score", "model", "bad", "--skip-bad", "--json", "--min-perplexity", 1).rows
    assert [row["text"] for row in kept] == ["the cat", "", "the dog"]
    with pytest.warns(UserWarning, match="Skipped 3"):
        scores = jaxlm.TextModel.load("model").score(jaxlm.read_text("bad", skip_bad=True))
    assert scores.tokens.tolist() == [row["tokens"] for row in done.rows]
    assert jnp.isnan(scores.perplexity).tolist() == [True, False] * 3


def test_nothing_but_bad_records():
    done = run(*SCORE, "--skip-bad", stdin='{"body": "a"}')
    assert (done.status, "all its records are bad" in done.err) == (1, True)
