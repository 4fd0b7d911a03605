"""A corpus that is read in parts, or by many processes, against the same one read whole."""

import gzip
import io
import json
import lzma
import mmap
import os
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlm
from jaxlm import errors, streams
from jaxlm.errors import InputError
from jaxlm.io import reader, sources
from jaxlm.io.reader import ReadOptions
from jaxlm.runtime import cluster, memory
from jaxlm.text import encode
from jaxlm.text.corpus import (
    TokenizerOptions,
    count_unknown,
    read_training_data,
    without_rare_tokens,
)
from jaxlm.text.vocabulary import VocabularyBuilder
from tests import needs_subwords
from tests.text.processes import in_processes

pytestmark = pytest.mark.filterwarnings("ignore:Taking the id 0")

SMALL = {"temp_dir": ".", "memory": 96 << 10}
_RANDOM = np.random.default_rng(0)
_WORDS = ["the", "The", "é", "e\u0301", "<unk>", "a-word-of-more-than-16-bytes"]
_WORDS += [f"w{n}" for n in range(900)]
LINES = [
    " ".join(_WORDS[n % len(_WORDS)] for n in _RANDOM.zipf(1.2, _RANDOM.integers(9)) - 1)
    for _ in range(500)
]
LINES[7], LINES[90] = "<s> wrapped words </s>", "long " * 300
TEXT = "\n".join(LINES)
LISTED = ["the", "w1", "w3", "never"]
IDS = _RANDOM.integers(-1, 50, 3000)


def table(lines):
    return "".join(json.dumps({"text": line}) + "\n" for line in lines)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spooling")
    ends = _RANDOM.choice(["\n", "\r\n", "\r"], len(LINES))
    mixed = "".join(line + end for line, end in zip(LINES, ends, strict=True))
    files = {
        "plain": TEXT,
        "tiny.txt": "a b",
        "tiny": "a b\n",
        "blank": " \n" * 2000,
        "empty": "",
        "late": "\n" * 5000 + TEXT,
        "mixed": mixed,
        "mac": TEXT.replace("\n", "\r"),
        "marked": "".join(f"\ufeff{line}\r\n" for line in LINES if "<s>" not in line),
        "wide": mixed.encode("utf-16"),
        "latin": mixed.encode("cp1252", "ignore"),
        "packed": gzip.compress(TEXT.encode()),
        "numbers": "1 2 3\n4 49 7 7\n" * 800,
        "t.jsonl": table(f"{a}\n{b}" for a, b in zip(LINES[::2], LINES[1::2], strict=True)),
        "t.csv": "n,text\n" + "".join(f"{n},{line}\n" for n, line in enumerate(LINES)),
        "bad.jsonl": table(LINES[:200]) + "{\n" + table([*LINES[200:], "a </s> b"]),
        "stray": mixed + "a </s> b\n" + TEXT,
        "undecodable": mixed.encode() + b"\xff\n" + TEXT.encode(),
        "bad-wide": mixed.encode("utf-16") + b"\0\xd8a\0",
        "bad-latin": b"a\r\nb\rc\r\n" * 900 + b"\x81",
        "cut": gzip.compress(TEXT.encode())[:-20],
        "binary": bytes(range(32)) * 200,
        "tables/README": "About these.",
        "tables/a.jsonl": table(LINES[:300]),
        "tables/b.jsonl.xz": lzma.compress(table(LINES[300:]).encode()),
        **{f"folder/{n}": "\n".join(LINES[n * 70 :][: n % 3 * 70]) for n in range(7)},
    }
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    pq.write_table(pa.table({"text": LINES}), folder / "t.parquet")
    arrays = {
        "int32": IDS.astype(np.int32),
        "uint16": abs(IDS).astype(np.uint16),
        "rows": IDS.reshape(-1, 30),
        "columns": np.asfortranarray(IDS.reshape(2, -1)),
        "floats": IDS / 2,
        "padding": np.full(2000, -1, np.int32),
    }
    for name, ids in arrays.items():
        np.save(folder / name, ids)
    (folder / "packed.npy").write_bytes(gzip.compress((folder / "int32.npy").read_bytes()))
    return folder


@pytest.fixture(autouse=True)
def small_parts(folder, monkeypatch):
    monkeypatch.setattr(memory, "free", lambda: 1 << 40)  # slow, for so many parts
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sources, "_HEAD_BYTES", 512)
    monkeypatch.setattr(reader, "_PART_BYTES", 8192)
    monkeypatch.setattr(streams, "PART", 1000)


def read(corpus, options=None, **more):
    options = options or {}
    groups = [
        group(**{name: options[name] for name in options.keys() & vars(group())})
        for group in (TokenizerOptions, ReadOptions)
    ]
    return read_training_data(corpus.split(), *groups, valid=options.get("valid"), **more)


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def names(tokenizer):
    return tokenizer.tokens(np.arange(tokenizer.alphabet.size))


def summary(data):
    valid = None if data.valid is None else data.valid.tolist()
    tokenizer = data.tokenizer.unit, data.tokenizer.alphabet, names(data.tokenizer)
    return (
        tokenizer,
        data.stream.dtype,
        data.stream.tolist(),
        valid,
        data.tokens,
        data.sorted_by_count,
    )


def with_warnings(work):
    with warnings.catch_warnings(record=True, action="always") as given:
        return work(), {str(warning.message) for warning in given}


CASES = [
    *((corpus, {}) for corpus in ("late", "mixed", "marked", "wide", "packed")),
    ("tiny folder plain tiny", {}),
    ("latin", {"encoding": "cp1252"}),
    ("plain", {"min_count": 3, "valid": "marked"}),
    ("plain", {"max_size": 4, "lowercase": True, "normalize": "NFC"}),
    ("tiny plain", {"vocabulary": LISTED}),
    ("mixed tiny", {"unit": "char"}),
    ("marked wide binary", {"unit": "byte"}),
    ("plain tiny", {"bpe": 60}),
    ("marked", {"split_punctuation": True}),
    ("t.csv tiny.txt t.parquet", {"field": "text"}),
    ("t.jsonl", {"field": "text", "unit": "byte"}),
    ("tables bad.jsonl", {"field": "text", "skip_bad": True}),
    ("stray undecodable bad-wide", {"skip_bad": True}),
    ("bad-latin stray", {"skip_bad": True, "encoding": "cp1252", "vocabulary": LISTED}),
    ("numbers", {"unit": "id", "vocab_size": 9, "skip_bad": True}),
    ("numbers", {"unit": "id", "vocab_size": 50}),
    ("int32.npy", {}),
    ("packed.npy", {"unknown": 70}),
    ("uint16.npy rows.npy int32.npy columns.npy", {"valid": "rows.npy"}),
]


@pytest.mark.parametrize(("corpus", "options"), CASES, ids=str)
def test_parts_and_shares_give_what_the_whole_does(corpus, options):
    if "bpe" in options:
        needs_subwords()
    files = sorted(os.listdir())
    whole, warned = with_warnings(lambda: summary(read(corpus, options)))
    data, given = with_warnings(lambda: read(corpus, options, **SMALL))
    assert (summary(data), given) == (whole, warned)
    assert is_mapped(data.stream)
    assert not data.stream.flags.writeable
    assert sorted(os.listdir()) == files
    found, given = with_warnings(lambda: in_processes(3, lambda: read(corpus, options, **SMALL)))
    assert ([summary(each) for each in found], given) == ([whole] * 3, warned)


@pytest.mark.parametrize(
    ("corpus", "options", "cause"),
    [
        ("tiny stray", {}, r"stray, line \d{3}: <s>"),
        ("stray", {"vocabulary": LISTED}, r"stray, line \d{3}: <s>"),
        ("undecodable", {"encoding": "utf8"}, r"line \d{3}: not valid UTF-8"),
        ("bad-wide", {}, r"line \d{3}: not valid UTF-16"),
        ("bad-latin", {"encoding": "cp1252"}, "line 2701: not valid CP1252"),
        ("bad.jsonl", {"field": "text"}, "line 201: not JSON"),
        ("numbers", {"unit": "id", "vocab_size": 9}, "line 2: the model's tokens"),
        ("plain blank", {}, "no tokens in blank"),
        ("empty plain", {"unit": "byte"}, "no tokens in empty"),
        ("padding.npy", {}, "no tokens in padding"),
        ("plain absent", {}, "Cannot read absent"),
        ("plain cut", {}, "damaged or cut short"),
        ("binary", {}, "looks like a binary file"),
        ("t.csv", {}, "is CSV, not plain text"),
        ("folder", {"field": "text"}, "Found no table"),
        ("plain", {"min_count": 9999}, "vocabulary is empty"),
        ("plain", {"boundary": 3}, "are for ids"),
        ("numbers", {"unit": "id"}, "needs `vocab_size`"),
        ("plain", {"valid": "rows.npy"}, "the model's tokens are the ids"),
        ("int32.npy", {"lowercase": True}, "`lowercase` does not go with ids"),
        ("int32.npy", {"unit": "word"}, "holds ids, where text is needed"),
        ("plain int32.npy", {}, "holds ids, where text is needed"),
        ("int32.npy numbers", {}, "holds ids, where text is needed"),
        ("floats.npy", {}, "holds float64"),
        ("rows.npy", {"vocab_size": 49}, "The id 49 at position"),
    ],
    ids=str,
)
def test_errors_are_those_of_the_whole(corpus, options, cause):
    messages = set()
    for work in (
        lambda: read(corpus, options),
        lambda: read(corpus, options, **SMALL),
        lambda: in_processes(3, lambda: read(corpus, options, **SMALL)),
    ):
        with pytest.raises(InputError, match=cause) as caught:
            work()
        messages.add(str(caught.value))
    assert len(messages) == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [("mixed", {}), ("packed", {"bpe": 60}), ("packed.npy", {}), ("t.jsonl", {"field": "text"})],
)
def test_standard_input_is_read_once(name, options, monkeypatch):
    if "bpe" in options:
        needs_subwords()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(name).read_bytes())))
    data = read("-", options, **SMALL)
    assert is_mapped(data.stream)
    assert summary(data) == summary(read(name, options))


def test_an_unranked_vocabulary_is_in_order_of_first_use():
    words = [word for word in TEXT.split() if word not in ("<s>", "</s>", "<unk>")]
    expected = ["</s>", "<unk>", *(word for word, n in Counter(words).items() if n > 1)]
    ranked = read("plain", {"min_count": 2})

    def unranked(**more):
        return read("plain", {"min_count": 2}, sort_by_count=False, **more)

    for data in unranked(), unranked(**SMALL), *in_processes(2, unranked):
        assert (names(data.tokenizer), data.sorted_by_count) == (expected, False)
        assert data.tokenizer.tokens(data.stream) == ranked.tokenizer.tokens(ranked.stream)


def test_rare_tokens_go_by_their_counts():
    data = read("plain", **SMALL)
    kept = without_rare_tokens(data.tokenizer, np.bincount(data.stream), 2)
    assert names(kept) == names(read("plain", {"min_count": 3}).tokenizer)


@pytest.mark.parametrize(
    ("corpus", "filled"), [("plain", 4), ("folder", 4), ("packed", 1), ("mac", 1), ("tiny", 1)]
)
def test_own_shares_are_the_corpus_in_order(corpus, filled):
    whole = read(corpus)
    found = in_processes(4, lambda: read(corpus, sharded=True, **SMALL))
    joined = np.concatenate([data.stream for data in found])
    assert joined[joined >= 0].tolist() == whole.stream[whole.stream >= 0].tolist()
    assert [data.tokens for data in found] == [whole.tokens] * 4
    lengths = [len(data.stream) for data in found if len(data.stream)]
    assert len(lengths) == filled
    assert max(lengths) <= 2 * len(whole.stream) / filled


def test_each_process_encodes_only_its_shard_with_bpe(monkeypatch):
    def watched(self, found, keep_blank):
        sizes.extend(len(document.data) for document in found)
        return encode_documents(self, found, keep_blank)

    needs_subwords()
    sizes, encode_documents = [], jaxlm.Tokenizer.encode_documents
    monkeypatch.setattr(jaxlm.Tokenizer, "encode_documents", watched)
    in_processes(2, lambda: read("plain", {"bpe": 60}, sharded=True))
    assert sum(sizes) == pytest.approx(len(TEXT.encode()), abs=1)


def test_a_histogram_takes_narrow_integers():
    assert encode.histogram(np.uint8([255, 0, 255]), 256)[[0, 255]].tolist() == [1, 2]


def test_a_text_in_memory_is_sharded_between_sentences():
    text = jaxlm.read_text("tiny", "plain")
    whole = read_training_data(text)
    found = in_processes(3, lambda: read_training_data(text, sharded=True, **SMALL))
    assert np.array_equal(np.concatenate([data.stream for data in found]), whole.stream)
    assert [(data.stream[-1], data.tokens) for data in found] == [(0, whole.tokens)] * 3


@pytest.mark.parametrize(("options", "warned"), [({}, True), ({"boundary": 0}, False)])
def test_an_assumed_boundary_is_reported(options, warned):
    data, given = with_warnings(lambda: read("int32.npy", options))
    assert data.tokenizer.alphabet == jaxlm.Alphabet(50, 0)
    assert any("Taking the id 0" in message for message in given) == warned


def test_tokenize_needs_no_other_process():
    found = in_processes(2, lambda: names(jaxlm.tokenize("ab"[cluster.process_index()])[0]))
    assert [vocabulary[2:] for vocabulary in found] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"field": ""}, "`field` is empty"),
        ({"format": "xml"}, "`format` is 'xml'"),
        ({"bpe": 3}, "`bpe` is 3"),
        ({"bpe": 9, "split_punctuation": True}, "`split_punctuation` does not go with `bpe`"),
        ({"unit": "char", "split_punctuation": True}, "`split_punctuation` applies only to words"),
        ({"unit": "char", "boundary": 0}, '`boundary` does not go with `unit="char"`'),
        ({"vocab_size": 5, "unknown": 5}, "`unknown` is 5"),
        ({"vocab_size": 5, "normalize": "NFC"}, "`normalize` does not go with ids"),
        ({"tokenizer": "gpt2"}, "`load_tokenizer`"),
        ({"tokenizer": jaxlm.Tokenizer("byte"), "min_count": 2}, "`min_count` does not go with"),
        ({"vocabulary": ["a b"]}, "is not one word"),
    ],
    ids=str,
)
def test_options_are_checked_before_any_file_is_opened(options, cause):
    with pytest.raises(InputError, match=cause):
        read("absent", options | {"valid": "absent"})


def test_a_cut_may_fall_on_any_byte(tmp_path):
    (path := tmp_path / "text").write_bytes(b"a\r\n\nb c\rd\n\xef\xbb\xbfe\nf")
    found = in_processes(20, lambda: read(str(path)))
    assert [summary(data) for data in found] == [summary(read(str(path)))] * 20


def test_processes_need_the_same_files(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for corpus, options in ("-", {}), (f"plain {pipe}", {}), ("plain", {"valid": "-"}):
        with pytest.raises(InputError, match="Many processes cannot share"):
            in_processes(2, lambda corpus=corpus, options=options: read(corpus, options))
    with pytest.raises(InputError, match="see different files"):
        in_processes(2, lambda: read(["plain", "tiny"][cluster.process_index()]))


def test_only_a_long_corpus_needs_the_disk():
    for corpus in "plain packed folder", "int32.npy", "packed.npy rows.npy":
        assert summary(read(corpus, temp_dir="absent")) == summary(read(corpus))
    assert len(in_processes(2, lambda: read("int32.npy", **SMALL | {"temp_dir": "absent"}))) == 2
    with pytest.raises(InputError, match=r"Cannot keep the corpus in .*absent: No such"):
        read("plain", **SMALL | {"temp_dir": "absent"})


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("corpus", ["plain", "packed.npy", "rows.npy"])
def test_a_full_disk_is_named(corpus, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: io.FileIO("/dev/full", "r+"))
    with pytest.raises(
        InputError, match=r"Cannot keep the corpus in .*No space left.*have free space"
    ):
        read(corpus, **SMALL)


def test_only_what_is_held_at_once_has_a_limit(monkeypatch):
    monkeypatch.setattr(errors, "MAX_TOKENS", 1000)
    assert read("plain", **SMALL).tokens > 2000
    with pytest.raises(InputError, match="the limit is 1,000"):
        read("plain")


def test_text_and_ids_are_let_go_on_the_way(tmp_path, monkeypatch):
    def watched(self, batch):
        held.append(sum(len(document.data) for document in batch))
        held.append(sum(ids.nbytes for ids in self._spool._held))
        return encode(self, batch)

    held, encode = [], VocabularyBuilder.encode
    monkeypatch.setattr(VocabularyBuilder, "encode", watched)
    (path := tmp_path / "text").write_text((TEXT + "\n") * 20)
    assert read(str(path), temp_dir=".", memory=1 << 19).tokens == 20 * read("plain").tokens
    assert len(TEXT) < max(held) < 4 * len(TEXT)


@pytest.mark.skipif(not psutil.LINUX, reason="reads the resident size of one map")
@pytest.mark.slow
def test_a_pass_over_a_map_leaves_little_of_it_in_memory(tmp_path, monkeypatch):
    def resident():
        return sum(m.rss for m in psutil.Process().memory_maps() if m.path == str(path))

    monkeypatch.setattr(streams, "PART", 1 << 20)
    alphabet, size = jaxlm.Alphabet(3, 0, 1), 3 << 21
    np.save(path := tmp_path / "ids.npy", np.tile(np.array([2, 1, 0], np.int32), size // 3))
    stream = read(str(path), temp_dir=".").stream
    for walk, expected in [
        (lambda: is_mapped(streams.as_corpus(stream, alphabet)), True),
        (lambda: streams.count_tokens(stream), size),
        (lambda: count_unknown(stream, alphabet), (size // 3, 2 * size // 3)),
        (lambda: encode.histogram(stream, 3).tolist(), [size // 3] * 3),
        (lambda: sum(int(slab.sum()) for slab in streams.slabs(stream)), size),
    ]:
        assert walk() == expected
        assert resident() < stream.nbytes / 4
    assert stream.sum() == size
    assert resident() >= stream.nbytes


def test_changes_to_a_private_map_are_kept():
    ids = np.load("int32.npy", mmap_mode="c")
    ids[:] = 1
    assert streams.count_tokens(ids) == ids.sum() == len(IDS)
