import pytest

from tests.cli.running import run

TYPED = "the cat sat\r\n\r\nthe dog sat dwon\r\n"


def test_the_three_forms_of_output():
    assert run("correct", "model", "--top", 1, stdin=TYPED).out.startswith("3:13\tdwon\tdown=")
    fixed = run("correct", "model", "--apply", stdin=TYPED).out
    assert fixed == "the cat sat\n\nthe dog sat down\n"
    rows = run("correct", "model", "--json", stdin=TYPED).rows
    assert [row["corrected"] for row in rows] == fixed.splitlines()
    (suspect,) = rows[2]["suspects"]
    assert (suspect["word"], suspect["start"], suspect["unknown"]) == ("dwon", 12, True)
    assert suspect["replacements"][0]["word"] == "down"
    assert 0.5 < suspect["replacements"][0]["probability"] <= suspect["probability"] <= 1


def test_records_keep_their_other_fields(folder):
    lines = [
        r'{"id": 1.10, "page": {"text": "the dog sat dwon\r\n\nthe cat sat"}, "x": "dwon"}',
        r'{"id": 2, "page": {"text": ""}}',
        r'{"page":{"text":"a dgo sat\n"},"id":12345678901234567890}',
    ]
    (folder / "in.jsonl").write_text("\n".join(lines))
    fixed = run("correct", "model", "in.jsonl", "--field", "page.text", "--apply").out
    assert fixed == "\n".join([*lines, ""]).replace("sat dwon", "sat down").replace("dgo", "dog")
    (folder / "in.csv").write_text('id,Text\n7,"a dgo sat"\n')
    rows = run("correct", "model", "in.csv", "--field", "text", "--apply").rows
    assert rows == [{"id": "7", "Text": "a dog sat"}]


def test_a_skipped_line_is_reported_once(folder):
    (folder / "in.txt").write_bytes(b"a dgo sat\n\xff\nsat\n")
    done = run("correct", "model", "in.txt", "--apply", "--skip-bad")
    assert (done.out, done.err.count("Skipped 1 bad line")) == ("a dog sat\n\nsat\n", 1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [([], "it is empty"), (["--top", 0], "--top is 0"), (["--error-rate", "nan"], "rate is nan")],
)
def test_bad_input(flags, cause):
    done = run("correct", "model", *flags)
    assert (done.status, done.out) == (1, "")
    assert cause in done.err
