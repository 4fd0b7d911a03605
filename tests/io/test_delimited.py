"""CSV and TSV, in the dialects that people's tools write."""

import csv

import pytest

import jaxlm

TEXTS = ["plain", 'she said "no"', "a, b; c", '"quoted"', "a\ttab", "two\nlines"]


@pytest.fixture
def read(tmp_path):
    def read(name, data, field="text", **options):
        (tmp_path / name).write_text(data)
        return jaxlm.read_text(tmp_path / name, field=field, **options).lines()

    return read


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize(
    ("name", "delimiter"),
    [("t.csv", ","), ("t.csv", ";"), ("t.csv", "\t"), ("t.tsv", "\t"), ("t", ","), ("t", "\t")],
)
def test_what_pythons_writer_writes(tmp_path, name, delimiter, quoting):
    with open(tmp_path / name, "w", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        writer.writerows([("id", "text"), *enumerate(TEXTS)])
    assert jaxlm.read_text(tmp_path / name, field="text").lines() == "\n".join(TEXTS).split("\n")


@pytest.mark.parametrize(
    "texts",
    [['"no," she said', "b"], ['"opens', 'closes"'], ['"whole"', "b"], ['5" wide', '"a ""b"""']],
)
def test_tsv_without_quoting_keeps_its_marks(read, texts):
    assert read("t.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == texts


def test_a_named_format_forces_quoting(read):
    assert read("t.tsv", 'id\ttext\n1\t"whole"\n', format="csv") == ["whole"]


@pytest.mark.parametrize(
    "data",
    [
        'sep=|\nid|text\n1|a, b\n2|"c"\n',
        'id, text\n1, "a, b"\n2, c\n',
        'id,text  \n1,"a, b"  \n\n  \n2,"c"\t\n',
        "id;text;price, in euros\n1;a, b;1,5\n2;c;2\n",
        'id,text,,\n1,"a, b",,\n2,c\n',
    ],
    ids=["Excel's line", "spaced", "trailing blanks", "decimal commas", "empty columns"],
)
def test_dialects(read, data):
    assert read("t.csv", data) == ["a, b", "c"]


def test_an_empty_cell_of_one_column_is_a_record(read):
    assert read("t.csv", 'text\na\n""\n\nb\n') == ["a", "", "b"]


def test_a_long_cell(read):
    assert read("t.csv", f'id,text\n1,"{"a " * 200_000}a"\n') == ["a " * 200_000 + "a"]
    assert csv.field_size_limit() < 200_000


@pytest.mark.parametrize("name", ["t.csv", "t.txt", "t"])
@pytest.mark.parametrize(
    "top", ["Text\n", "My export,,\n,,\n", "Reviews, March, 2020\n\n", "Export\nBy me, today\n"]
)
def test_a_title_is_skipped(read, name, top):
    with pytest.warns(UserWarning, match="Skipped the title"):
        assert read(name, f"{top}id, TEXT ,date\n1,a,x\n2,text,y\n") == ["a", "text"]


def test_joined_files_repeat_their_header(read):
    assert read("t.csv", "\ufeffid,text\n1,a\n" * 2) == ["a", "a"]


def test_a_number_is_a_column_though_a_label_equals_it(read):
    assert read("t.csv", "2,a\n1,b\n", field="2") == ["a", "b"]
    assert read("t.csv", "0,1\na,b\n", field="0") == ["a"]


@pytest.mark.parametrize(
    ("name", "data", "field", "message"),
    [
        ("t.csv", "Text,TEXT\na,b\n", "text", "line 1: 'text' is ambiguous"),
        ("t.csv", "text,text\na,b\n", "text", "line 1: 'text' is ambiguous"),
        ("t.csv", "a,b;c\nd,e;f\n", "2", "both commas and semicolons"),
        ("t.csv", "id,text,date\n1,a,x\n2,b\n", "text", "line 3: 2 columns"),
        ("t.tsv", '"id"\t"text"\n1\t"a\n2\tb"\n', "text", "line 2: .* hold other rows"),
        ("t.txt", '[\n  {\n    "text": "a"\n  }\n]\n', None, "one JSON value"),
    ],
)
def test_what_is_ambiguous_or_cut_is_refused(read, name, data, field, message):
    with pytest.raises(jaxlm.InputError, match=message):
        read(name, data, field)


@pytest.mark.parametrize("size", [1, 2, 3, 1000])
@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
@pytest.mark.parametrize(("encoding", "bad"), [("cp1252", b"\x81"), ("utf-16-le", b"\0\xd8")])
def test_an_undecodable_row_is_named_in_any_blocks(tmp_path, monkeypatch, encoding, bad, end, size):
    monkeypatch.setattr("jaxlm.io.sources._HEAD_BYTES", 4)
    monkeypatch.setattr("jaxlm.io.rows._BLOCK_BYTES", size)
    above, below = (text.encode(encoding) for text in (f"text{end}é{end}{end}", f"a{end}b"))
    (tmp_path / "t.csv").write_bytes(above + bad + below)
    with pytest.raises(jaxlm.InputError, match=f"line 4: not valid {encoding.upper()}"):
        jaxlm.read_text(tmp_path / "t.csv", field="text", encoding=encoding)
