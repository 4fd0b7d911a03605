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


@pytest.mark.parametrize(
    ("flags", "cause"),
    [([], "it is empty"), (["--top", 0], "--top is 0"), (["--error-rate", "nan"], "rate is nan")],
)
def test_bad_input(flags, cause):
    done = run("correct", "model", *flags)
    assert (done.status, done.out) == (1, "")
    assert cause in done.err
