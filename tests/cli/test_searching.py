"""`jaxlm index`, `find` and `overlap`."""

import json
from pathlib import Path

import numpy as np
import pytest

from jaxlm.runtime import devices
from tests.cli.running import run


def index(*arguments):
    (record,) = run("index", *arguments, "--out", "index", "--json").rows
    return record


def counts(*phrases):
    return [row["count"] for row in run("find", "index", "--json", "--", *phrases).rows]


def overlaps(*arguments):
    rows = run("overlap", "index", *arguments, "--json").rows
    return [(row["line"], row["tokens"], row["longest_match"], row["coverage"]) for row in rows]


def write_records(name, *texts):
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def test_phrases_are_counted_and_shown():
    record = index("text")
    assert (record["kind"], record["indexed_tokens"]) == ("suffixes", 26)
    phrases = "the cat", "sat\nthe dog", "sat the", "", " ", "the fox", "the cat " * 9
    assert counts(*phrases) == [2, 1, 0, 26, 26, 0, 0]
    (row,) = run("find", "index", "the fox", "--json").rows
    assert row == {"phrase": "the fox", "count": 0, "tokens": 2, "oov": 1}
    (row,) = run("find", "index", "down\na", "--json", "--show", 5).rows
    assert row["occurrences"] == [{"position": 7, "text": "the dog sat down\na cat ran"}]
    shown = run("find", "index", "sat", "fox", "--show", 2)
    assert shown.out == "4\tsat\n\t2\tthe cat sat\n\t6\tthe dog sat down\n0\tfox\n"
    assert "unknown token, which matches nothing: 1" in shown.err


def test_a_passage_is_found_as_it_was_written():
    passage = "cat sat \r\n\r\n \n\tthe dog\rran"
    Path("corpus").write_text(f"the {passage} off\n", newline="")
    index("corpus")
    assert counts(passage, "sat\n", "\n\nran", "dog\n\n") == [1, 1, 1, 1]
    assert "phrase 'the \\udcff' is not valid UTF-8" in run("find", "index", "the \udcff").err


def test_overlap_has_a_row_for_each_line():
    index("text")
    Path("test").write_text("the cat ran down the hill\n\nfox\ndown a cat ran fox the dog sat\n")
    expected = [(1, 6, 6, 1), (2, 0, 0, 0), (3, 1, 0, 0), (4, 8, 3, 0.75)]
    assert overlaps("test", "--length", 3) == expected
    done = run("overlap", "index", "--length", 4, stdin="the cat sat\nthe dog sat down\n")
    assert done.out == "3\t0\t3\t1\tstandard input\n4\t1\t4\t2\tstandard input\n"
    assert "all 7 tokens is 57.1%" in done.err


def test_a_match_may_span_lines_but_not_documents():
    write_records("corpus.jsonl", "a b\nc d", "e f")
    write_records("test.jsonl", "a b\nc d\ne f", "", "b c", "e f")
    index("corpus.jsonl", "--field", "text")
    assert counts("b\nc", "d\ne", "d e") == [1, 0, 0]
    expected = [(1, 6, 4, 4 / 6), (2, 0, 0, 0), (3, 2, 1, 0), (4, 2, 2, 0)]
    assert overlaps("test.jsonl", "--field", "text", "--length", 3) == expected


def test_unknown_words_do_not_match_each_other():
    Path("test").write_text("the owl\nran fox the\nthe <unk>\n")
    index("text", "--min-count", 2)  # "hill" is unknown.
    assert counts("the hill", "the <unk>", "down the") == [0, 0, 1]
    assert [row[2] for row in overlaps("test")] == [1, 1, 1]


def test_bad_lines_are_refused_or_skipped():
    index("text")
    Path("test").write_bytes(b"the cat\n\xff\xfe\xfd x\na dog sat\n")
    assert "line 2" in run("overlap", "index", "test").err
    assert overlaps("test", "--skip-bad") == [(1, 2, 2, 0), (3, 3, 3, 0)]
    assert "it is empty" in run("overlap", "index").err


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["char", "byte"])
def test_blanks_in_a_phrase_are_tokens(unit):
    index("text", "--unit", unit)
    text = Path("text").read_text()
    phrases = "at", " the", "the ", "at\nthe", "\n", " "
    assert counts(*phrases) == [*map(text.count, phrases)]
    assert counts("sat \n\n the dog") == [unit == "char"]


@pytest.mark.slow
def test_subwords_are_found_at_the_start_of_a_line_and_within_one():
    from tests.text import tiny_gpt

    for flags in (), ("--documents",):
        index("text", "--tokenizer", tiny_gpt.write("gpt.json"), *flags)
        assert counts("the", " the", "sat\nthe dog", "\t", "\tthe") == [4, 1, 1, 0, 0]
    assert [row[3] for row in overlaps("text")] == [1]
    index("text", "--bpe", 1000)
    assert counts("the", "the cat") == [4, 2]
    # SentencePiece marks the start of a word after a space, but not after a line break.
    Path("index").rename("bpe")
    index("text", "--tokenizer", "bpe", "--documents")
    assert counts("the cat", "the dog", "\nthe dog") == [2, 1, 1]


@pytest.mark.slow
def test_ids_and_a_line_longer_than_a_block(tune):
    tune(block_rows=2048)
    ids = np.random.default_rng(0).integers(1, 9, 5000)
    np.save("ids.npy", np.concatenate([ids, [0, 3, 0]]))
    index("ids.npy", "--boundary", 0)
    assert counts("3", " ".join(map(str, ids[7:2000]))) == [np.sum(ids == 3) + 1, 1]
    rows = run("find", "index", "--json", "--", "0 3", "\n3", "3 9", "-1", "cat").rows
    assert [(row["count"], row["oov"]) for row in rows] == [(1, 0)] * 2 + [(0, 1)] * 3
    assert overlaps("ids.npy") == [(1, 5000, 5000, 1), (2, 1, 1, 0)]


@pytest.mark.slow
def test_an_index_is_a_model():
    fitted = index("text", "--valid", "text")["valid_perplexity"]
    assert run("eval", "index", "text", "--json").rows[0]["perplexity"] == pytest.approx(fitted)
    assert run("next", "index", "ran down the", "--top", 1).out.startswith("hill\t")


def test_errors_name_a_cause_and_a_remedy(monkeypatch):
    assert "is not an index" in run("find", "model", "cat").err
    assert "make an index with `jaxlm index`.\n" in run("overlap", "model", "text").err
    assert "ARPA holds only" in run("index", "text", "--out", "x.arpa").err
    monkeypatch.setattr(devices, "free_memory", lambda: 500)
    done = run("index", "text", "--out", "index")
    assert (done.status, "26 tokens" in done.err, "several parts" in done.err) == (1, True, True)
    assert not Path("index").exists()
