"""A bad value of a flag is refused before any input is opened."""

import os

import pytest

from jaxlm import cli
from tests.cli.running import run

# No input exists, so a command that opens one fails with "Cannot read".
COMMANDS = {
    "train ngram": "absent --valid absent --out new",
    "train skipgram": "absent --valid absent --out new",
    "train topics": "absent --valid absent --out new",
    "train classes": "absent --valid absent --out new",
    "count": "absent --out new",
    "index": "absent --valid absent --out new",
    "mix": "absent absent --valid absent --out new",
    "calibrate": "absent absent --out new",
    "split": "absent --out new",
    "compare": "absent --text absent",
    "compress": "absent absent --out new",
    "decompress": "absent absent --out new",
    "convert": "absent new",
    "prune": "absent --out new --size 9",
    "plot": "absent --out new.png",
    "neighbours": "absent word",
    "profile": "absent",
}
# The flags that take a path or a field's name, for which no value is bad in itself.
FREE = {"NAME": ("--field", "--tokenizer"), "MODEL|auto": ("--spelling",)}
PATHS = "FILE", "FOLDER", "MODEL", "COUNTS", "INDEX", "PNG"


def flags_with_values(name):
    command = cli.parser()
    for word in name.split():
        command = command.commands[word]
    for option in command.params:
        flag = option.opts[0]
        takes_value = flag.startswith("--") and not option.is_flag
        if takes_value and option.metavar not in PATHS and flag not in FREE.get(option.metavar, ()):
            yield flag


@pytest.mark.parametrize(("name", "arguments"), COMMANDS.items())
def test_every_flag_is_checked_before_the_input_is_opened(name, arguments):
    command = f"{name} {arguments}".split()
    assert "Cannot read absent" in run(*command).err
    flags = [*flags_with_values(name)]
    assert len(flags) >= 5
    for flag in flags:
        done = run(*command, f"{flag}=-1")
        assert (done.status, done.err.count("\n")) == (1, 1), flag
        assert "absent" not in done.err, flag
    assert sorted(os.listdir()) == ["model", "text"]


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("train ngram", "--smoothing absolute --parameter 2", "at most 1"),
        ("train ngram", "--prune 1,0", "do not decrease"),
        ("train ngram", "--device cpu:99", "the last is cpu:"),
        ("train skipgram", "--distances 2,2", "give different ones"),
        ("train classes", "--smoothing add-k --parameter nan", "is nan"),
        ("count", "--vocab-size 5 --boundary 5", "from 0 to 4"),
        ("mix", "--weights 0.9,0.9", "add up to 1.8"),
        ("calibrate", "--bins 1001", "from 1 to 1,000"),
        ("split", "--valid 0.5 --test 0.5", "sum of --valid and --test"),
    ],
)
def test_values_that_are_bad_in_other_ways(name, flags, cause):
    done = run(*f"{name} {COMMANDS[name]} {flags}".split())
    assert (done.status, cause in done.err) == (1, True), done.err
