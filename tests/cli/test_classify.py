import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlm
from tests.cli.running import run

ROWS = [("pos", '"A fine" film, truly'), ("neg", "a dull film"), ("pos", "fine"), ("neg", "dull")]
TSV = "".join(f"{label}\t{text}\n" for label, text in ROWS)
FORMS = {
    "crlf.tsv": (b"\xef\xbb\xbf" + TSV.replace("\n", "\r\n").encode(), []),
    "utf16.txt": (TSV.encode("utf-16"), []),
    "packed": (gzip.compress(TSV.rstrip().encode()), []),
    "header.tsv": (f"Label\tText\n\n{TSV}\npos\t\n".encode(), []),
    "stars.tsv": (f"stars\tblurb\n{TSV}".encode(), ["--label-field", "stars"]),
    "mood.tsv": (f"mood\ttext\n{TSV}".encode(), []),
    "tabs.tsv": (TSV.replace("a dull ", "a\tdull\t").encode(), []),
    "glue.tsv": ("".join(f"{t}\t{n}\n" for n, t in [("label", "sentence"), *ROWS]).encode(), []),
    "swapped.tsv": ("".join(f"{t}\t{n}\n" for n, t in ROWS).encode(), ["--label-field", 2]),
    "bad.tsv": (f"{TSV}no tab\n".encode(), ["--skip-bad"]),
    "sheet.csv": (
        b'id,text,class\n1,"""A fine"" film, truly",pos\n2,a dull film,neg\n3,fine,pos\n4,dull,neg',
        [],
    ),
    "piped": (b'label,text\npos,"""A fine"" film, truly"\nneg,a dull film\npos,fine\nneg,dull', []),
    "titled.tsv": (f"My export\n\n LABEL\tReview text\n{TSV}".encode(), []),
    "a.jsonl": ("\n".join(json.dumps({"label": n, "text": t}) for n, t in ROWS).encode(), []),
}


@pytest.fixture
def trained():
    assert run("train", "classifier", "-", "--out", "c.jaxlm", stdin=TSV).status == 0
    return "c.jaxlm"


@pytest.mark.parametrize("name", [*FORMS, "a.parquet"])
def test_every_form_of_a_file_gives_the_same_classifier(name, trained):
    data, flags = FORMS.get(name, (None, []))
    if data is None:
        pq.write_table(pa.table(list(zip(*ROWS, strict=True)), ["label", "text"]), name)
    else:
        Path(name).write_bytes(data)
    (record,) = run("train", "classifier", name, "--out", "other.jaxlm", "--json", *flags).rows
    assert (record["labels"], record["examples"]) == (["neg", "pos"], [2, 2])
    one, other = (run("classify", each, "--json", stdin=TSV) for each in (trained, "other.jaxlm"))
    assert one.rows == other.rows


def test_rows_line_up_and_accuracy_counts_the_labelled_ones(trained):
    text = "pos\tfine\n\npos\tdull\nso very fine\nmeh\tfine\n\n"
    done = run("classify", trained, "--json", stdin=text)
    assert [row["label"] for row in done.rows] == ["pos", "neg", "neg", "pos", "pos", "neg"]
    assert done.rows[1]["probability"] == 0.5
    # With their ends the labels have 6 and 10 tokens, and each of 9 ids adds 1.5.
    assert done.rows[2]["probability"] == pytest.approx(
        3.5 / 19.5**2 / (3.5 / 19.5**2 + 1.5 / 23.5**2)
    )
    assert all(part in done.err for part in ("1 of 3", "'meh'", "from line 4"))
    (summary,) = run("classify", trained, "--json", "--summary", stdin=text).rows
    assert (summary["accuracy"], summary["confusion"]) == (1 / 3, [[0, 0], [1, 1]])


@pytest.mark.parametrize(
    ("text", "flags"),
    [("fine\tthen\ndull\ndull\n", []), ("fine\tthen\nneg\tdull\nneg\tdull", ["--format", "text"])],
)
def test_plain_text_may_hold_tabs(trained, text, flags):
    done = run("classify", trained, *flags, stdin=text)
    assert [line.split("\t")[0] for line in done.out.splitlines()] == ["pos", "neg", "neg"]
    assert "Accuracy" not in done.err


def test_quotation_marks_and_commas_leave_plain_lines_alone(trained):
    assert len(run("classify", trained, "--json", stdin='"fine\nso dull"\n').rows) == 2
    assert len(run("classify", trained, "--json", stdin="so\n\nwell, text\nso, fine").rows) == 4


def test_given_labels_match_in_any_case(trained):
    assert "2 of 2" in run("classify", trained, stdin="POS\tfine\nNeg\tdull").err


def test_python_gets_what_the_commands_do(trained):
    Path("a.tsv").write_text(f"label\ttext\n{TSV}")
    logged = []
    classifier = jaxlm.train_classifier(Path("a.tsv"), log=logged.append)
    classifier.save("python.jaxlm")
    assert Path("python.jaxlm").read_bytes() == Path(trained).read_bytes()
    assert logged == ["Taking line 1 of a.tsv as the names of its columns."]
    result = classifier.classify_file("a.tsv")
    assert result.predictions.label == [label for label, _ in ROWS]
    assert result[1:] == ([2, 2], 4, 4, 1, [[2, 0], [0, 2]])
    with pytest.raises(jaxlm.InputError, match="`label_field` is '0'"):
        jaxlm.train_classifier("absent", label_field="0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, ["so", "fine", "!"]),
        ({"lowercase": False}, ["So", "fine", "!"]),
        ({"lowercase": False, "split_punctuation": False}, ["So", "fine!"]),
    ],
)
def test_python_chooses_case_and_punctuation(options, tokens):
    Path("a.tsv").write_text("pos\tSo fine!\nneg\tdull\n")
    tokenizer = jaxlm.train_classifier("a.tsv", **options).text_model.tokenizer
    assert tokenizer.tokens(tokenizer.encode_prompt("So fine!")) == tokens


@pytest.mark.slow
def test_a_tokenizer_of_characters_gets_their_default_order():
    Path("a.tsv").write_text(TSV)
    run("train", "ngram", "a.tsv", "--format", "text", "--unit", "char", "--order", 1, "--out", "m")
    done = run("train", "classifier", "a.tsv", "--tokenizer", "m", "--out", "c", "--json")
    assert done.rows[0]["order"] == 4


def test_the_flags_reach_the_models():
    flags = "--keep-case --min-count 2 --smoothing dirichlet --parameter 3 --json"
    text = "x\tA A a b\ny\ta b c\n"
    (record,) = run("train", "classifier", "-", "--out", "c", *flags.split(), stdin=text).rows
    assert (record["vocabulary"], record["alpha"]) == (5, [3])
    flags = "--tokenizer model --order 3 --json"
    text = "x\tthe cat\ny\ta dog\n"
    (record,) = run("train", "classifier", "-", "--out", "c", *flags.split(), stdin=text).rows
    assert [model["order"] for model in record["models"]] == [3, 3]


@pytest.mark.parametrize(
    ("command", "text", "cause"),
    [
        ("train classifier - --out c", "", "no text with a label"),
        ("train classifier text --out c", "", "no text with a label in text"),
        ("train classifier - --out c", f"{TSV}\nno tab", "line 6: a text without a label"),
        ("train classifier - --out c", f"\n{TSV}pos\ta <s>", "line 6: <s>"),
        ("train classifier - --out c", "x\ta\nx\tb", "only the label 'x'"),
        ("train classifier - --out c", "".join(f"a {n}\t{n}\n" for n in range(30)), "of their own"),
        ("train classifier - --out c", "".join(f"a {n}\tx\n" for n in range(5)), "swapped"),
        ("train classifier - --out c --format csv", "x,a, b\ny,c, d", "with --field"),
        ("train classifier - --out c --field body", TSV, "no field 'body'"),
        ("train classifier - --out c --label-field mood", TSV, "label with --label-field"),
        ("train classifier - --out c.arpa", TSV, "ARPA holds only"),
        ("train classifier - --out c --order 0", TSV, "--order is 0"),
        ("train classifier - --out c --keep-case --lowercase", TSV, "does not go with"),
        ("train classifier text --out text", "", "text"),
        ("train classifier absent --out c --vocab absent --label-field 0", "", "--label-field is"),
        ("classify absent absent --label-field 0", "", "--label-field is '0'"),
        ("classify model text", "", "not a classifier"),
        ("classify c.jaxlm", "", "it is empty"),
        ("classify c.jaxlm --skip-bad", "a <s>", "all its records are bad"),
    ],
)
def test_bad_input(trained, command, text, cause):
    done = run(*command.split(), stdin=text)
    assert (done.status, done.out, Path("c").exists()) == (1, "", False)
    assert cause in done.err


def test_sentiment(data):
    if not (data / "sst").is_dir():
        pytest.skip("JAXLM_DATA has no sst/")
    assert run("train", "classifier", data / "sst/train.tsv", "--out", "c").status == 0
    (summary,) = run("classify", "c", data / "sst/test.tsv", "--summary", "--json").rows
    assert summary["labelled"] == 2210
    assert summary["accuracy"] >= 0.66


def test_punctuation_is_split_off_unless_it_is_kept(folder):
    (folder / "films.tsv").write_text("good\tso fine\n" * 3 + "bad\tterrible\n" * 2)
    (folder / "words").write_text("so\nfine\nterrible\n")
    for flags, label in (
        ([], "bad"),
        (["--vocab", "words"], "bad"),
        (["--keep-punctuation"], "good"),
    ):
        assert run("train", "classifier", "films.tsv", "--out", "films", *flags).status == 0
        assert run("classify", "films", "--json", stdin="Terrible!").rows[0]["label"] == label
