"""Whole documents, against the tokenizer's own library."""

import codecs
import gzip
import json
import math
import os
import pickle
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm
from jaxlm import errors
from jaxlm.runtime import memory
from jaxlm.text import whole
from jaxlm.text.corpus import encode_corpus, read_training_data
from jaxlm.text.serialization import summarize_tokenizer
from tests.text import tiny_gpt
from tests.text.processes import in_processes
from tests.text.test_subwords import PIECES, sentencepiece, word_pieces
from tests.text.tiny_gpt import END, USER, own_ids, stream_of

TEXTS = ["  the cat\n\n\n\tsat \n", "no line break at the end", "\n", "é\n\ufeffthe\0\n\n"]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tiny_gpt.write(tmp_path_factory.mktemp("tokenizer") / "gpt.json")


@pytest.fixture(scope="module")
def tokenizer(file):
    return jaxlm.load_tokenizer(file, documents=True)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(corpus, tokenizer, reading=None, **more):
    options = jaxlm.TokenizerOptions(tokenizer=tokenizer)
    return read_training_data(corpus, options, jaxlm.ReadOptions(**reading or {}), **more)


def write_folder(texts):
    os.mkdir("corpus")
    for n, text in enumerate(texts):
        Path(f"corpus/{n:03}").write_bytes(text.encode())
    return "corpus"


_PARTS = ["the", " cat", " ", "\n", "\r", "\t", "\0", "é", "\ufeff", "<|endoftext|>", "<|user|>"]


@given(st.lists(st.lists(st.sampled_from(_PARTS)).map("".join), max_size=4))
def test_strings_get_the_ids_of_the_library(tokenizer, texts):
    assert tokenizer.encode(texts, keep_blank=True).tolist() == stream_of(texts)
    assert tokenizer.encode(texts).tolist() == stream_of(filter(None, texts))
    for text in texts:
        assert tokenizer.encode(text, keep_blank=True).tolist() == stream_of([text])
        assert tokenizer.encode_prompt(text).tolist() == own_ids(text)


def test_documents_decode_to_their_text(tokenizer):
    assert tokenizer.decode(tokenizer.encode(TEXTS)) == TEXTS


@pytest.mark.parametrize("limits", [{}, {"memory": 1, "temp_dir": "."}])
def test_files_are_never_divided(tokenizer, limits, monkeypatch):
    monkeypatch.setattr(whole, "_BATCH_CHARACTERS", 20)
    texts = [*TEXTS, "the cat\n\n\n" * 2000, "", *TEXTS]
    corpus, expected = write_folder(texts), stream_of(filter(None, texts))
    data = train(corpus, tokenizer, valid=corpus, **limits)
    assert data.stream.tolist() == data.valid.tolist() == expected
    assert data.tokens == len(expected) - expected.count(-1)
    stream, size = encode_corpus(tokenizer, jaxlm.read_text(corpus))
    assert (stream.tolist(), size) == (expected, len("".join(texts).encode()))


def test_processes_divide_a_corpus_between_files(tokenizer):
    texts = ["a\n\n\n" * 500, "the cat\n"]
    corpus = write_folder(texts)
    for data in in_processes(3, lambda: train(corpus, tokenizer, temp_dir=".")):
        assert data.stream.tolist() == stream_of(texts)


def test_records_keep_their_exact_text(tokenizer):
    texts = [*TEXTS, "a\r\nb\r", "", "\ufeffthe"]
    Path("t.jsonl").write_text("".join(json.dumps({"text": text}) + "\r\n" for text in texts))
    pq.write_table(pa.table({"text": texts}), "t.parquet")
    for name in "t.jsonl", "t.parquet":
        data = train(name, tokenizer, {"field": "text"}, temp_dir=".")
        assert data.stream.tolist() == stream_of(filter(None, texts))
    Path("t.csv").write_bytes(b'id,text\r\n1," a\r\n\r\nb"\r\n2,"c\r\n"\r\n')
    data = train("t.csv", tokenizer, {"field": "text"})
    assert data.stream.tolist() == stream_of([" a\n\nb", "c\n"])


@pytest.mark.parametrize(
    "data",
    [
        "é\r\n\r\nb\rc".encode(),
        "é\n\nb\nc".encode("utf-8-sig"),
        "é\r\n\r\nb\r\nc".encode("utf-16"),
        gzip.compress("é\n\nb\nc".encode(), mtime=0),
    ],
    ids=["returns", "mark", "utf-16", "gzip"],
)
def test_a_file_is_read_as_python_reads_text(tokenizer, data):
    Path("text").write_bytes(data)
    expected = stream_of(["é\n\nb\nc"])
    assert train("text", tokenizer, temp_dir=".").stream.tolist() == expected
    assert tokenizer.encode(Path("text")).tolist() == expected


def test_bad_lines_are_refused_or_left_out(tokenizer):
    Path("text").write_bytes(b"a\n\nb\xff\nc\n\xff")
    with pytest.raises(jaxlm.InputError, match="text, line 3: not valid UTF-8"):
        train("text", tokenizer, temp_dir=".")
    with pytest.warns(UserWarning, match="Skipped 2 bad lines, from text, line 3"):
        data = train("text", tokenizer, {"skip_bad": True}, temp_dir=".")
    assert data.stream.tolist() == stream_of(["a\n\nc\n"])
    with pytest.raises(jaxlm.InputError, match="item 2: a lone surrogate"):
        tokenizer.encode(["a\n", "\udcff"])


@pytest.mark.parametrize("data", [b"", codecs.BOM_UTF8])
def test_an_empty_corpus_is_refused(tokenizer, data):
    Path("text").write_bytes(data)
    with pytest.raises(jaxlm.InputError, match="no tokens in text"):
        train("text", tokenizer, temp_dir=".")


def test_a_document_that_is_too_long(tokenizer, monkeypatch):
    Path("text").write_bytes(data := b"a\n" * 200_000)
    Path("text.gz").write_bytes(gzip.compress(data))
    with monkeypatch.context() as patch:
        patch.setattr(errors, "MAX_LINE_BYTES", len(data) - 1)
        for corpus in "text", "text.gz", jaxlm.read_text("text"):
            with pytest.raises(jaxlm.InputError, match="for a document that is encoded whole"):
                train(corpus, tokenizer, temp_dir=".")
    monkeypatch.setattr(memory, "free", lambda: 10 * len(data))
    with pytest.raises(jaxlm.InputError, match=r"Out of memory.*shorter documents"):
        train("text", tokenizer)


def test_special_tokens_are_ids_only_in_documents(file, tokenizer):
    text = "<|user|>a<|endoftext|>"
    assert tokenizer.encode(text).tolist() == [USER, *own_ids("a"), END, END]
    assert max(jaxlm.load_tokenizer(file).encode(text)[:-1]) < END
    settings = word_pieces() | {"truncation": None}
    Path("pieces.json").write_text(json.dumps(settings))
    pieces = jaxlm.load_tokenizer("pieces.json", documents=True)
    assert pieces.encode("a [SEP]\ncat").tolist() == [*own_ids("a [SEP]\ncat", settings), 12]


def test_sentencepiece_and_lower_case():
    theirs = sentencepiece.SentencePieceProcessor(str(PIECES / "pieces.model"))
    tokenizer = jaxlm.load_tokenizer(PIECES / "pieces.model", lowercase=True, documents=True)
    expected = [*theirs.encode("the cat\n\nsat </s>"), tokenizer.alphabet.boundary]
    assert tokenizer.encode("The CAT\n\nsat </s>").tolist() == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("engine", ["huggingface", "sentencepiece"])
def test_the_setting_is_saved_only_if_it_is_set(file, engine):
    source = file if engine == "huggingface" else PIECES / "pieces.model"
    by_lines = jaxlm.load_tokenizer(source)
    asked = jaxlm.TokenizerOptions(tokenizer=by_lines, documents=True).tokenizer
    assert summarize_tokenizer(by_lines) == {"unit": "subword", "engine": engine}
    for tokenizer in by_lines, asked:
        jaxlm.save_tokenizer(tokenizer, "saved")
        saved = Path("saved").read_bytes()
        assert (b"documents" in saved) == (b'"jaxlm-tokenizer"' in saved) == (tokenizer is asked)
        for copy in jaxlm.load_tokenizer("saved"), pickle.loads(pickle.dumps(tokenizer)):
            assert copy.documents == (tokenizer is asked)
            assert copy.encode("a\n<|user|>").tolist() == tokenizer.encode("a\n<|user|>").tolist()


@pytest.mark.slow
def test_a_stored_model_keeps_its_meaning():
    lm = jaxlm.TextModel.load(Path(__file__).parents[1] / "stored/documents-v1.jaxlm")
    assert lm.tokenizer.encode(TEXTS).tolist() == stream_of(TEXTS)
    assert lm.score("the cat\n").log_prob.tolist() == pytest.approx([math.log(1 / 2)])


@pytest.mark.parametrize(
    "options", [{}, {"unit": "char"}, {"unit": "byte"}, {"vocab_size": 9}, {"bpe": 99}]
)
def test_other_units_are_refused(options):
    with pytest.raises(jaxlm.InputError, match="`documents` needs a language model's `tokenizer`"):
        jaxlm.TokenizerOptions(documents=True, **options)


def test_a_tokenizer_of_words_is_refused():
    jaxlm.save_tokenizer(jaxlm.tokenize("a b")[0], "words")
    with pytest.raises(jaxlm.InputError, match="only to subwords, and the unit is word"):
        jaxlm.load_tokenizer("words", documents=True)


def test_a_warning_if_the_setting_does_not_suit_the_tokenizer(file, tokenizer):
    Path("text").write_text("the cat\nsat\n")
    Path("pieces.json").write_text(json.dumps(word_pieces()))
    with pytest.warns(UserWarning, match="pass `documents=True`"):
        train("text", jaxlm.load_tokenizer(file))
    with pytest.warns(UserWarning, match="cannot spell a line break"):
        train("text", jaxlm.load_tokenizer("pieces.json", documents=True))
    learnt = jaxlm.train_bpe("the cat\nsat\n", 1000)
    assert learnt.keeps_line_breaks()
    with warnings.catch_warnings(action="error"):
        train("text", learnt)
        train("text", tokenizer)
        train("text", jaxlm.load_tokenizer("pieces.json"))


@pytest.mark.skipif("JAXLM_HUB" not in os.environ, reason="set JAXLM_HUB=1 to download tokenizers")
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_by_name(name):
    from huggingface_hub import hf_hub_download

    tokenizer = jaxlm.load_tokenizer(name, documents=True)
    settings = json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_bytes())
    text = "".join(TEXTS) + "<|im_start|>user\r\n  def f():</s><|endoftext|> 12\n"
    assert tokenizer.encode(text).tolist() == [
        *own_ids(text, settings),
        tokenizer.alphabet.boundary,
    ]
