"""Every command with a model of whole documents, against a model of the tokenizer's own ids."""

import json
import math
import os
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from jaxlm import ngram
from tests.cli.running import run
from tests.text import tiny_gpt
from tests.text.tiny_gpt import END, own_ids, stream_of

pytestmark = pytest.mark.slow

TRAIN = ["the cat:\n  sat\n\nthe dog:\n  ran\n" * 3, "the cat:\n  sat"]
TEST = ["the dog:\n  sat\n\n", "", "é<|endoftext|>the cat"]
FLAGS = "--tokenizer", "gpt.json", "--documents"
SMOOTHING = "--order", 3, "--smoothing", "witten-bell"


@pytest.fixture(scope="module")
def expected():
    counts = ngram.count(np.array(stream_of(TRAIN)), jaxlm.Alphabet(END + 2, END), 3)
    return ngram.estimate(counts, ngram.WittenBell())


@pytest.fixture(autouse=True)
def lm(folder, expected):
    tiny_gpt.write("gpt.json")
    for name, texts in ("train", TRAIN), ("test", TEST):
        os.mkdir(name)
        for n, text in enumerate(texts):
            Path(f"{name}/{n}").write_bytes(text.encode())
    Path("test.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEST))
    lm = jaxlm.TextModel(expected, jaxlm.load_tokenizer("gpt.json", documents=True))
    lm.save("lm")
    return lm


def log_probs(model, texts=TEST):
    return [jaxlm.evaluate(model, np.array(stream_of([text]))).log_likelihood for text in texts]


def scores(*arguments, **options):
    return [row["log_prob"] for row in run("score", *arguments, "--json", **options).rows]


def test_text_count_files_and_arpa_give_the_model_of_the_ids(expected):
    done = run("train", "ngram", "train", *FLAGS, *SMOOTHING, "--out", "direct", "--json")
    assert (done.rows[0]["documents"], done.err) == (True, "")
    run("count", "train/0", *FLAGS, "--order", 3, "--out", "counts")
    run("train", "ngram", "counts", "train/1", *SMOOTHING, "--out", "summed")
    run("convert", "direct", "lm.arpa", "--save-tokenizer", "saved")
    tokenizers = [["lm.arpa", "--tokenizer", name] for name in ("gpt.json", "saved", "direct")]
    for model, *flags in ["direct"], ["summed"], *tokenizers:
        assert scores(model, "test", *flags) == pytest.approx(log_probs(expected), rel=1e-5)


def test_a_row_is_a_file_a_record_or_a_string(lm, expected):
    wanted = pytest.approx(log_probs(expected))
    assert scores("lm", "test.jsonl", "--field", "text") == wanted
    assert scores("lm", stdin=TEST[0]) == pytest.approx(log_probs(expected, TEST[:1]))
    for found in lm.score(TEST), lm.score_documents(TEST), lm.score(jaxlm.read_text("test")):
        assert found.log_prob.tolist() == wanted
    assert lm.score(TEST[0]).tokens.tolist() == [len(own_ids(TEST[0])) + 1]
    assert lm.score([]).tokens.tolist() == []
    rows = run("score", "lm", "test", "--per-token", "--json").rows
    assert [row["file"] for row in rows] == [os.path.join("test", name) for name in "012"]
    for row, text in zip(rows, TEST, strict=True):
        tokens = [entry["token"] for entry in row["per_token"]]
        assert tokens == lm.tokenizer.tokens(stream_of([text]))


def test_filtering_keeps_whole_documents(lm):
    bound = float(np.sort(lm.score(TEST).perplexity)[:2].mean())
    (line,) = run("score", "lm", "test", "--max-perplexity", bound).out.splitlines()
    assert line.split("\t")[-1] == os.path.join("test", "0")
    for batches in jaxlm.score_files(lm, "test"), jaxlm.score_files(lm, "test.jsonl", field="text"):
        assert [text for batch in batches for text in batch.texts] == TEST


def test_bits_are_divided_by_the_bytes_of_the_documents(lm, expected):
    bits = -sum(log_probs(expected, filter(None, TEST))) / math.log(2)
    wanted = pytest.approx(bits / len("".join(TEST).encode()))
    assert run("eval", "lm", "test", "--json").rows[0]["bits_per_byte"] == wanted
    assert lm.evaluate(TEST).bits_per_byte == wanted
    for text in TEST, jaxlm.read_text("test"):
        assert jaxlm.compare({"lm": lm}, text).models[0].bits_per_byte == wanted


def test_prompts_have_several_lines(lm):
    for prompt in "the cat:\n", " the\r\n<|endoftext|>the cat:\n":
        flags = "--prompt", prompt, "--count", 1, "--temperature", 0, "--max-length", 4
        sample = run("sample", "lm", *flags, "--json").rows
        assert sample == [{"text": prompt + "  sat", "truncated": True}]
    printed = run("sample", "lm", *flags).out
    assert printed == " the\\r\\n<|endoftext|>the cat:\\n  sat\ttruncated\n"
    assert lm.next("the dog:", top=1)[0][0] == "Ċ"
    (ranked,) = jaxlm.rank(lm, "the cat:\n", ["the dog"], eos=True)
    ids, start = np.array(stream_of(["the cat:\nthe dog"])), len(own_ids("the cat:\n"))
    assert ranked.score == pytest.approx(jaxlm.score_tokens(lm.model, ids)[start:].sum())


def test_mixing_reads_the_validation_text_whole(lm):
    mixed = jaxlm.mix([lm, lm], TEST)
    assert mixed.tokenizer.documents
    assert mixed.notes["valid_perplexity"] == pytest.approx(lm.evaluate(TEST).perplexity, rel=1e-5)


def test_packing_reads_the_validation_text_whole(lm):
    texts = ["the cat", "the dog"]
    before = jaxlm.pack(lm, valid=texts).notes["valid_perplexity_before_packing"]
    assert before == pytest.approx(lm.evaluate(texts).perplexity)


def test_a_classifier_reads_each_text_whole(lm):
    texts = ["a\n\n\n", "a\n"]
    classifier = jaxlm.Classifier.train(texts, ["gaps", "none"], tokenizer=lm.tokenizer)
    assert classifier.predict(["b\n\n\n", "b\n"]).label == ["gaps", "none"]


def test_lines_and_documents_do_not_combine():
    done = run("train", "ngram", "train", *FLAGS[:2], *SMOOTHING, "--out", "lines")
    (hint,) = done.err.splitlines()
    assert "pass --documents" in hint
    run("convert", "lines", "lines.arpa")
    run("count", "train", *FLAGS[:2], "--order", 3, "--out", "counts")
    for command, cause in [
        ("mix lm lines --weights 0.5,0.5 --out new", "Only one of models 1 and 2"),
        ("train ngram counts --order 3 --tokenizer lm --out new", "different tokenizers"),
        ("eval lines.arpa test --tokenizer lm", "made with documents=False"),
        ("eval lines test --tokenizer lines --documents", "holds its own tokenizer"),
        ("eval lm test --documents", "leave it out: the file records"),
    ]:
        done = run(*command.split())
        assert (done.status, cause in done.err) == (1, True), done.err
    (report,) = run("compare", "lm", "lines", "--text", "test", "--json").rows
    assert [caveat["cause"] for caveat in report["caveats"]] == ["units"]
