"""How many programs a 5-gram compiles, and when. Each one costs more than the work that it does."""

import gzip
import os
import subprocess
import sys
import threading
from pathlib import Path

import jax
import pytest

from jaxlm.text import vocabulary
from jaxlm.text.corpus import read_training_data
from tests.cli.running import run


@pytest.mark.parametrize("record", ["cpu", "gpu"])
def test_the_penn_treebank_and_a_second_corpus(record, data, on_cpu):
    def compiled(corpus):
        """Every program that is compiled leaves one entry in the cache."""
        variables = {"JAX_COMPILATION_CACHE_DIR": "cache", "JAXLM_TUNING": record}
        command = sys.executable, "-m", "jaxlm", "train", "ngram", corpus, "--out", "new.jaxlm"
        before = {*Path("cache").glob("*-cache")}
        subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
        return len({*Path("cache").glob("*-cache")} - before)

    # Cut at every "e", the text has other words. These are 70% as many tokens.
    words = (data / "ptb/train.txt").read_text().replace("e", " ").split()
    lines = (" ".join(words[n : n + 21]) for n in range(0, 620_000, 21))
    Path("second.txt").write_text("\n".join(lines))
    assert 0 < compiled(data / "ptb/train.txt") <= 8
    assert 0 < compiled("second.txt") <= 2


def test_the_sorts_are_compiled_once_while_the_text_is_read(monkeypatch):
    names, ready, rank = [], threading.Event(), vocabulary.most_frequent

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)
            if {"jit(group_unigrams)", "jit(extend)"} <= {*names}:
                ready.set()

    def rank_later(*arguments, **options):
        assert ready.wait(120), "reading would have ended before the sorts were compiled"
        return rank(*arguments, **options)

    monkeypatch.setattr(vocabulary, "most_frequent", rank_later)
    Path("long").write_text("a b c\n" * 20_000)  # a length that no other test has compiled
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert run("train", "ngram", "long", "--order", 3, "--out", "new.jaxlm").status == 0
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert (names.count("jit(group_unigrams)"), names.count("jit(extend)")) == (1, 1)


@pytest.mark.parametrize(("name", "estimates"), [("long", True), ("long.gz", False)])
def test_only_plain_text_gives_estimates_of_its_length(name, estimates):
    Path("long").write_bytes(text := b"a b c\n" * 20_000)
    Path("long.gz").write_bytes(gzip.compress(text))
    heard = []
    read_training_data(name, temp_dir=".", memory=1 << 18, report_length=heard.append)
    assert (len(heard) > 3) == estimates
    assert heard == pytest.approx([80_000] * len(heard), rel=0.01)
