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


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        ("id;text\n" + "1;a b\n" * 5, "CSV"),
        (",text\n" + "1,a b\n" * 5, "CSV"),
        ("id\ttext\n" + "1\tword\n" * 5, "TSV"),
        ('[\n  {\n    "text": "a"\n  }\n]\n', "one JSON value"),
    ],
)
def test_a_table_without_its_suffix_is_not_plain_text(read, data, kind):
    with pytest.raises(jaxlm.InputError, match=f"is {kind}"):
        read("corpus.txt", data, field=None)
