import codecs
import gzip
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm
from jaxlm.text import words as units
from jaxlm.text.corpus import encode_corpus

CLEAN = "un café noir\ndeux thés\n"


def tokens(text, **options):
    tokenizer, stream = jaxlm.tokenize(text, **options)
    return tokenizer.tokens(stream)


@pytest.fixture
def file(tmp_path):
    def write(data, **options):
        (tmp_path / "corpus.txt").write_bytes(data)
        return jaxlm.read_text(tmp_path / "corpus.txt", **options)

    return write


@pytest.mark.parametrize("unit", ["word", "char"])
@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("\n", "\n\n \t\n").encode(),
        CLEAN.replace("\n", " \t\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-32"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    ],
)
def test_files_as_people_save_them(file, data, unit):
    tokenizer, stream = jaxlm.tokenize(CLEAN, unit=unit)
    assert tokens(file(data), unit=unit) == tokenizer.tokens(stream)
    assert encode_corpus(tokenizer, file(data))[1] == len(CLEAN.encode())


@given(st.text(" \t\0\n\rab\xa0\v\u2028é😀", max_size=60), st.sampled_from([1, 7, 1000]))
def test_splitting_follows_the_rules_in_any_passages(text, passage):
    lines = re.split("\r\n|\r|\n", text + "a")
    words = [re.findall("[^ \t\0]+", line) for line in lines]
    characters = [list(line.strip(" \t\0")) for line in lines]
    whole = jaxlm.tokenize(text + "a")[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(units, "_PASSAGE_BYTES", passage)
        for unit, rows in (("word", words), ("char", characters)):
            expected = [token for row in rows if row for token in (*row, "</s>")]
            assert tokens(text + "a", unit=unit) == expected
        assert jaxlm.tokenize(text + "a")[1].tolist() == whole.tolist()


def test_bytes_are_never_decoded_or_dropped(file):
    data = codecs.BOM_UTF8 + b" a\r\n\n" + bytes(range(256))
    tokenizer, stream = jaxlm.tokenize(file(data), unit="byte")
    assert stream.tolist() == [*data, 10]
    assert tokenizer.alphabet == jaxlm.Alphabet(256, boundary=10, unknown=None)


def test_a_wrapped_line_is_the_bare_line():
    tokenizer, stream = jaxlm.tokenize("a b\nc <s>d")
    wrapped, size = encode_corpus(tokenizer, " <s>\ta b </s> \n<s> </s>\nc <s>d")
    assert (wrapped.tolist(), size) == (stream.tolist(), 11)


@pytest.mark.parametrize("line", ["<s> a", "a </s>", "a <s> b", "<s> a </s> <s> b </s>", "</s>"])
def test_a_stray_marker_names_its_line(file, line, monkeypatch):
    monkeypatch.setattr(units, "_PASSAGE_BYTES", 2)
    with pytest.raises(jaxlm.InputError, match=r"corpus.txt, line 4: <s> and </s>"):
        tokens(file(f"a b\n\nc\r\n{line}\n".encode()))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"ok\r\nok\rcaf\xe9\n", r"corpus.txt, line 3: not valid UTF-8.*`encoding`"),
        (CLEAN.encode("utf-16")[:-1], r"line 2: not valid UTF-16"),
        ("plain words\n".encode("utf-16-le"), '`encoding="utf-16-le"`'),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-4], r"gzip data is damaged or cut short"),
        (bytes(range(128)), r"binary"),
        (b"", r"corpus.txt: it is empty"),
        (b" \n\t\n", r"corpus.txt: it is empty or blank"),
    ],
)
def test_bad_files(file, data, message):
    with pytest.raises(jaxlm.InputError, match=message):
        tokens(file(data))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_a_named_encoding(file, encoding):
    assert tokens(file(CLEAN.encode(encoding), encoding=encoding)) == tokens(CLEAN)


def test_padding_separates_files(tmp_path):
    (tmp_path / "1").write_text("a b")
    (tmp_path / "2").write_text("b")
    _, stream = jaxlm.tokenize(jaxlm.read_text(tmp_path / "1", tmp_path / "2"))
    assert stream.tolist() == [3, 2, 0, jaxlm.PAD, 2, 0]
    assert tokens(tmp_path / "1") == ["a", "b", "</s>"]


def test_a_list_has_one_line_an_item():
    assert tokens(["a b\n", "c"]) == ["a", "b", "</s>", "c", "</s>"]
    with pytest.raises(jaxlm.InputError, match=r"Item 2 .* line break"):
        tokens(["a", "b\nc"])
    with pytest.raises(jaxlm.InputError, match="line 2: a lone surrogate"):
        tokens(["a", "\ud800"])


def test_outside_training_a_stray_marker_is_an_unknown_word():
    tokenizer = jaxlm.Tokenizer("word", ["a"])
    with pytest.warns(UserWarning, match="line 2: a misplaced <s> or </s> .* 1 more"):
        stream = tokenizer.encode("a\n<s> a </s> a </s>\n<s> a")
    assert tokenizer.decode(stream) == ["a", "a <unk> a", "<unk> a"]
    with pytest.raises(jaxlm.InputError, match=r"line 1: <s> and </s> .*`skip_bad=True`"):
        jaxlm.tokenize("a <s>", vocabulary=["a"])


def test_the_name_of_a_file_is_not_taken_for_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name in "a.txt", "a.":
        (tmp_path / name).write_text("a b c")
    tokenizer = jaxlm.Tokenizer("word", ["a.txt", "data", "."])
    for call in jaxlm.tokenize, jaxlm.split_text, lambda text: encode_corpus(tokenizer, text):
        for name in "a.txt", "data", ["a.txt", "a."]:
            with pytest.raises(jaxlm.InputError, match=r"name of a file.*read_text"):
                call(name)
    for name in "a.txt", "./data":
        with pytest.raises(jaxlm.InputError, match="name of a file"):
            tokenizer.encode(name)
    with pytest.raises(jaxlm.InputError, match="name of a file"):
        jaxlm.tokenize("a", unit="char", vocabulary="a.txt")
    texts = "a.txt\n", ["a.txt"], "data", "."
    assert [tokenizer.encode(text)[0] for text in texts] == [2, 2, 3, 4]
    assert tokens("a.txt\n") == ["a.txt", "</s>"]
    assert jaxlm.Tokenizer("char", "a").encode_prompt("a").tolist() == [2]


def test_too_many_tokens(monkeypatch):
    monkeypatch.setattr("jaxlm.errors.MAX_TOKENS", 3)
    for unit in units.UNITS:
        with pytest.raises(jaxlm.InputError, match="the limit is 3"):
            tokens("a b c d", unit=unit)
