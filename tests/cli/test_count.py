"""Counts saved apart, in chunks or on many devices give the file that one pass does."""

import gzip
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from jaxlm.io import container
from jaxlm.runtime import devices, memory
from tests import needs_subwords
from tests.cli.running import run
from tests.models import TEXT

STORED = Path(__file__).parent.parent / "stored" / "counts-v1.counts"
LINES = TEXT.splitlines(keepends=True)


@pytest.fixture(autouse=True)
def thirds(folder):
    """The text in three files, each with words of its own."""
    for name, start in zip("abc", (0, 2, 4), strict=True):
        Path(name).write_text("".join(LINES[start : start + 2]))
    Path("listed").write_text("sat\nfox\nthe\n")


def succeeding(line):
    return run(*line.split(), "--order", 3, "--json").rows[0]


def trained(arguments):
    succeeding(f"train ngram {arguments} --out new.jaxlm")
    return Path("new.jaxlm").read_bytes()


@pytest.mark.parametrize(
    ("tokens", "choice"),
    [
        ("", ""),
        ("", "--min-count 2 --valid c"),
        ("", "--max-vocab 5"),
        ("", "--vocab listed"),
        ("", "--tokenizer model"),
        ("", "--prune 1"),
        ("--unit char --lowercase", ""),
    ],
)
def test_counts_and_text_in_any_mixture(tokens, choice):
    succeeding(f"count a {tokens} --out a.counts")
    succeeding(f"count c {tokens} --out c.counts")
    assert trained(f"a.counts b c.counts {choice}") == trained(f"text {tokens} {choice}")


def test_counts_grow_and_serve_a_lower_order():
    Path("parts").mkdir()
    run("count", "a", "--order", 4, "--out", "a.counts")
    succeeding("count a.counts b --out parts/1")
    printed = succeeding("count c --out parts/2")
    assert run("info", "parts/2", "--json").rows[0].items() < printed.items()
    assert (printed["ngrams"], printed["training_tokens"]) == ([5, 5, 4], 6)
    assert trained("parts") == trained("text")


def test_subwords_and_ids_keep_their_tokenizer():
    needs_subwords()
    tokenizer = jaxlm.train_bpe(TEXT, 260)
    model = jaxlm.neural.log_linear(tokenizer.alphabet, context=1)
    jaxlm.TextModel(model, tokenizer).save("bpe")
    succeeding("count a --tokenizer bpe --out a.counts")
    assert trained("a.counts b c") == trained("text --tokenizer bpe")
    np.save("few.npy", [1, 3, 2, 3])
    np.save("many.npy", [9, 1, 3, 5, 3])
    for name in "few", "many":
        succeeding(f"count {name}.npy --boundary 3 --out {name}.counts")
    expected = trained("few.npy many.npy --boundary 3")
    assert trained("few.counts many.counts") == trained("few.npy many.counts") == expected
    done = run("train", "ngram", "many.counts", "--order", 3, "--vocab-size", 5, "--out", "new")
    assert "The counts have 10 ids" in done.err


@pytest.mark.parametrize("flags", ["--memory 32K", "--devices all", "--devices 1 --memory 0.5GiB"])
def test_budgets_and_devices_change_nothing(flags):
    Path("long").write_text(TEXT * 30)
    assert trained(f"long {flags}") == trained("long")


def test_version_1_opens():
    assert trained(STORED) == trained("text")
    counts = jaxlm.ngram.Counts.load(STORED, jaxlm.load_tokenizer(STORED))
    assert counts.sizes.tolist() == [10, 18, 19]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train ngram a.counts --out new", "counted to order 3; pass --order 3"),
        ("train ngram a.counts --order 3 --lowercase --out new", "not counted with this --lower"),
        ("train ngram a.counts --order 3 --bpe 300 --out new", "--bpe does not go with count"),
        ("train ngram a.counts --order 3 --min-count 0 --out new", "--min-count is 0"),
        ("train ngram a.counts chars --order 3 --out new", "have different tokenizers"),
        ("train ngram chars --order 3 --tokenizer model --out new", "have different tokenizers"),
        ("train ngram packed.gz --out new", "neither compressed nor piped"),
        ("train ngram cut --out new", "cut is damaged"),
        ("train ngram flipped --order 3 --out new", "checksum does not match"),
        ("train ngram text --out a.counts", "exists and is not a model"),
        ("train ngram text --memory 1 --out new", "give 32K or more"),
        ("train ngram text --memory lots --out new", "--memory is 'lots'"),
        ("train mlp a.counts --out new", "a.counts is a count file"),
        ("eval a.counts text", "holds counts; make a model"),
        ("count text --out a.counts", "exists; remove it"),
        ("count text --out new.jaxlm", "is the name of a model"),
    ],
)
def test_refusals(line, cause):
    Path("a.counts").write_bytes(saved := STORED.read_bytes())
    Path("packed.gz").write_bytes(gzip.compress(saved))
    Path("cut").write_bytes(saved[:-1])
    Path("flipped").write_bytes(saved[:-1] + b"?")
    if "chars" in line:
        succeeding("count a --unit char --out chars")
    done = run(*line.split())
    assert (done.status, done.err.count("\n")) == (1, 1)
    assert cause in done.err
    assert Path("a.counts").read_bytes() == saved
    assert not list(Path().glob("new*"))


@pytest.mark.parametrize(
    ("version", "change", "cause"),
    [
        (2, {}, "newer jaxlm"),
        (1, {"2/tokens": lambda x: x + 10}, "damaged"),
        (1, {"3/contexts": lambda x: x[::-1]}, "damaged"),
        (1, {"3/counts": lambda x: x[1:]}, "damaged"),
        (1, {"1/counts": lambda x: x / 2}, "damaged"),
    ],
)
def test_a_file_that_is_newer_or_unsound(version, change, cause):
    header, arrays = container.read(STORED, container.COUNTS)
    arrays |= {name: edit(arrays[name]) for name, edit in change.items()}
    container.write("other", header, arrays, container.COUNTS._replace(version=version))
    assert cause in run("info", "other").err


def test_a_model_that_cannot_fit_is_refused(monkeypatch):
    Path("long").write_text(" ".join(map(str, np.random.default_rng(0).integers(99, size=9000))))
    monkeypatch.setattr(memory, "free", lambda: 300_000)
    done = run("train", "ngram", "long", "--order", 3, "--out", "new", "--device", "cpu")
    assert "a model of some 1" in done.err
    assert "Use a lower order" in done.err


def test_smoothing_that_falls_back_to_the_cpu_says_so(on_cpu, monkeypatch, tune):
    """The second CPU device stands for an accelerator that cannot hold the counts."""
    flags = "--order", 3, "--device", "cpu:1", "--json"
    assert run("train", "ngram", "text", "--out", "whole.jaxlm", *flags).rows[0]["device"] == "cpu"
    tune(host_memory=False, merges_on_device=True)
    monkeypatch.setattr(devices, "free_memory", lambda: 1000 if devices.current().id else 10**9)
    monkeypatch.setattr(devices, "describe", lambda device: ["cpu", "card"][device.id])
    done = run("train", "ngram", "text", "--out", "fallen.jaxlm", *flags)
    assert done.rows[0]["device"] == "card for counting, then cpu"
    assert "the CPU smooths them" in done.err
    assert Path("fallen.jaxlm").read_bytes() == Path("whole.jaxlm").read_bytes()
