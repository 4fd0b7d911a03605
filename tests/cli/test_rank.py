from dataclasses import asdict

import pytest

import jaxlm
from tests.cli.running import run


def test_the_flags_reach_the_library():
    flags = "--paraphrases", "|", "--eos", "--length-normalize"
    model, answers = jaxlm.TextModel.load("model"), ["dog", ["cat sat", "cat ran"]]
    expected = jaxlm.rank(model, "the", answers, eos=True, length_normalize=True)
    (ranking,) = run("rank", "model", "the", "dog", "cat sat|cat ran", *flags, "--json").rows
    assert ranking == [asdict(each) for each in expected]
    lines = run("rank", "model", "the", "dog", "cat").out.splitlines()
    assert [line.split("\t")[0] for line in lines] == ["cat", "dog"]


@pytest.mark.parametrize(
    "text",
    [
        '{"prompt": "the", "answers": ["sat", ["cat", "dog"]], "correct": 1}\n\n'
        '{"prompt": "a dog", "answers": ["sat", "the"], "correct": "the"}',
        "\ufeffprompt\ta\tb\tcorrect\r\nthe\tsat\tcat\tcat\r\n\r\na dog\tsat\tthe\tthe\r\n",
        "correct\tB\tA\tprompt\ncat\tcat\tsat\tthe\nthe\tthe\tsat\ta dog\n",
        "ID, Question, A, B, C, Key\n1, the, sat, cat, , B\n2, a dog, sat, the, , b\n",
        "prompt\tcorrect\tone\tother\nthe\tcat\tsat\tcat\na dog\tthe\tsat\tthe\n",
    ],
)
def test_a_file_of_questions_gives_a_row_for_each(text):
    done = run("rank", "model", "--questions", "-", stdin=text)
    assert [line.split("\t")[0] for line in done.out.splitlines()] == ["cat", "sat"]
    assert "1 of 2 are right" in done.err


@pytest.mark.parametrize(
    ("arguments", "text", "cause"),
    [
        ("the", "", "either a prompt and its answers"),
        ("the cat --questions -", "", "either a prompt and its answers"),
        ("the cat --samples 0", "", "samples is 0"),
        ("--questions -", "prompt\ta\tb\tcorrect\nthe\tcat\tcat", "line 2: 3 columns"),
        ("--questions -", "prompt\tone\tcorrect\tnote\nthe\tcat\tcat\tx", "line 1: it is unclear"),
        ("--questions -", "\n", "no questions"),
        ("--questions -", "the\tcat\nthe cat", "line 2: no prompt with answers"),
        ("--questions -", '{"prompt": "a", "answers": "cat"}', "line 1: The answers are"),
        ("--questions -", '{"prompt": "a", "answers": ["cat"], "correct": 1}', '"correct" is 1'),
    ],
)
def test_bad_input(arguments, text, cause):
    done = run("rank", "model", *arguments.split(), stdin=text)
    assert (done.status, done.out) == (1, "")
    assert cause in done.err
