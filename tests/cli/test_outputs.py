"""No output costs a file, comes back as part of a corpus, or reveals more than its input."""

import gzip
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxlm
from jaxlm.io import formats, outputs
from jaxlm.mixtures.classes import format_classes
from jaxlm.ngram.counting import count_file
from tests import needs_subwords
from tests.cli.running import run
from tests.models import TEXT, TOKENIZER, build

STORED = Path(__file__).parent.parent / "stored"
ARPA = b"\\data\\\nngram 1=2\n\n\\1-grams:\n-1\t</s>\n-1\t<unk>\n\n\\end\\\n"
PHOTO = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(17)
# For each kind of file: the stored example, or the content.
SAMPLES = {
    "text": b"my notes\n",
    "text about ARPA": b"It looks like this:\n" + ARPA,
    "packed text": gzip.compress(b"my notes\n"),
    "frequencies": b"zebra\t1\ncat\t2\nthe\t40\n",
    "photo": PHOTO,
    "model": (STORED / "ngram-v1.jaxlm").read_bytes(),
    "counts": (STORED / "counts-v1.counts").read_bytes(),
    "arpa": ARPA,
    "classes": b"the\t1\n<unk>\t1\ncat\t2\n",
    "plot": PHOTO + b"\0\0\0:tEXtSoftware\0Matplotlib version3.9",
    "tokenizer": b'{\n  "version": "1.0",\n  "added_tokens": [],\n  "model": {}\n}',
}
# Every output of every command, with a name for it and the kind of file that it may replace.
WRITERS = [
    ("train ngram absent --out {}", "x.jaxlm", "model"),
    ("train ngram absent --out {}", "x.arpa", "arpa"),
    ("train ngram absent --out {}", "x.arpa.gz", "arpa"),
    ("train skipgram absent --out {}", "x.jaxlm", "model"),
    ("train classes absent --out {}", "x.jaxlm", "model"),
    ("train classes absent --out new --save-classes {}", "x.tsv", "classes"),
    ("train classifier absent --out {}", "x.jaxlm", "model"),
    ("train mlp absent --out {}", "x.jaxlm", "model"),
    ("train mlp absent --out new --plot {}", "x.png", "plot"),
    ("train loglinear absent --out new --plot {}", "x.png", "plot"),
    ("count absent --out {}", "x.counts", None),
    ("mix absent --valid text --out {}", "x.jaxlm", "model"),
    ("calibrate absent text --out {}", "x.jaxlm", "model"),
    ("calibrate absent text --plot {}", "x.png", "plot"),
    ("plot absent --out {}", "x.png", "plot"),
    ("convert absent {}", "x.arpa", "arpa"),
    ("convert absent new --save-tokenizer {}", "x.json", "tokenizer"),
    ("prune absent --size 9 --out {}", "x.jaxlm", "model"),
    ("compress absent text --out {}", "x.jlz", None),
    ("decompress absent text --out {}", "x.txt", None),
    ("split absent", "valid.txt", None),
]


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refusal(command):
    """Return the error of a command that must fail and leave every file as it was."""
    before = contents()
    done = run(*command.split())
    assert (done.status, done.out, done.err.count("\n")) == (1, "", 1), done.err
    assert contents() == before
    return done.err


def succeed(command):
    done = run(*command.split())
    assert done.status == 0, done.err
    return done


@pytest.fixture
def corpus():
    Path("corpus").mkdir()
    shutil.copy("text", "corpus/shard")


@pytest.mark.parametrize(("command", "name", "own"), WRITERS)
def test_only_a_file_of_the_same_kind_is_replaced(command, name, own):
    """The input is absent, so its error shows that the output was accepted, and was tried first."""
    for kind, content in SAMPLES.items():
        Path(name).write_bytes(content)
        expected = "Cannot read absent" if kind == own else f"{name} exists"
        assert expected in refusal(command.format(name)), kind


@pytest.mark.parametrize("command", ["compress absent text --out train.txt", "split absent"])
def test_force_replaces_only_ordinary_files(command):
    for kind, content in SAMPLES.items():
        Path("train.txt").write_bytes(content)
        kept = kind in ("model", "counts", "arpa", "plot", "tokenizer")
        assert ("exists" if kept else "Cannot read") in refusal(f"{command} --force"), kind


@pytest.mark.parametrize("name", ["x.jaxlm", "x.arpa", "x.arpa.xz", "x"])
def test_the_library_replaces_only_a_file_of_the_same_kind(name):
    model = jaxlm.TextModel(build("kneser-ney"), TOKENIZER)
    Path(name).write_text(TEXT)
    with pytest.raises(jaxlm.InputError, match="exists and is not a"):
        model.save(name)
    assert Path(name).read_text() == TEXT
    Path(name).write_text("")
    for _ in range(2):
        model.save(name)
    assert formats.kind_of(name) is (formats.ARPA if "arpa" in name else formats.MODEL)


def test_a_classifier_does_not_replace_a_text():
    with pytest.raises(jaxlm.InputError, match="text exists and is not a model"):
        jaxlm.Classifier.load(STORED / "classifier-v1.jaxlm").save("text")
    assert Path("text").read_text() == TEXT


@pytest.mark.parametrize("link", [os.link, os.symlink, None])
@pytest.mark.parametrize(
    ("command", "source"),
    [
        ("train ngram text --tokenizer model --out {}", "model"),
        ("train mlp text --tokenizer model --out {}", "model"),
        ("train classifier text --tokenizer model --out {}", "model"),
        ("train ngram text --valid list --out {}", "list"),
        ("train skipgram text --vocab list --out {}", "list"),
        ("train classes text --classes list --out new --save-classes {}", "list"),
        ("train classes corpus --out new --save-classes {}", "corpus/shard"),
        ("train mlp corpus --out new --plot {}", "corpus/shard"),
        ("convert x.arpa new --tokenizer pieces --save-tokenizer {}", "pieces/tokenizer.json"),
        ("convert x.arpa {} --tokenizer model", "model"),
        ("prune model --size 9 --out {}", "model"),
        ("compress model text --force --out {}", "text"),
    ],
)
def test_an_input_is_never_replaced(corpus, command, source, link):
    Path("list").write_bytes(SAMPLES["classes"])
    Path("pieces").mkdir()
    Path("pieces/tokenizer.json").write_bytes(SAMPLES["tokenizer"])
    if link:
        link(source, "alias")
    assert f"would overwrite {source}" in refusal(command.format("alias" if link else source))


@pytest.mark.parametrize(
    "command",
    [
        "train classes text --out new --save-classes alias",
        "train mlp text --out new --plot here/new",
        "calibrate model text --out alias --plot new",
        "convert model new --save-tokenizer here/alias",
        "split text --force",
    ],
)
def test_two_outputs_do_not_collide(command):
    for name, target in ("alias", "new"), ("here", "."), ("test.txt", "train.txt"):
        os.symlink(target, name)
    assert "would overwrite" in refusal(command)


@pytest.mark.parametrize(
    ("appear", "cause"),
    [
        (lambda: shutil.copy("text", "new"), "new exists and is not a model"),
        (lambda: os.symlink("model", "new"), "would overwrite model"),
    ],
)
def test_the_output_is_checked_again_as_it_is_replaced(monkeypatch, appear, cause):
    before, flush = contents(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (appear(), flush(file)))
    done = run("convert", "model", "new")
    assert (done.status, cause in done.err) == (1, True)
    assert Path("new").read_bytes() in before.values()
    assert contents().items() >= before.items()


def test_a_count_fails_if_another_finished_first(monkeypatch):
    def save(*arguments, real=count_file.write):
        Path("new").write_bytes(SAMPLES["counts"])
        real(*arguments)

    monkeypatch.setattr(count_file, "write", save)
    done = run("count", "text", "--order", 3, "--out", "new")
    assert (done.status, "new exists" in done.err) == (1, True)
    assert Path("new").read_bytes() == SAMPLES["counts"]


def test_of_two_writers_that_pass_every_check_one_fails(monkeypatch):
    out, guard = outputs.guard("new", formats.COUNTS, replace_existing=False), outputs.guard
    together = threading.Barrier(2, timeout=60)
    monkeypatch.setattr(outputs, "guard", lambda *a, **k: (guard(*a, **k), together.wait()))

    def write(content):
        with outputs.replacing(out, formats.COUNTS) as scratch:
            scratch.write_text(content)

    with ThreadPoolExecutor(2) as pool:
        writes = {content: pool.submit(write, content) for content in ("one", "two")}
    assert writes.pop(Path("new").read_text()).exception() is None
    assert "new exists" in str(writes.popitem()[1].exception())


def test_outputs_in_the_corpus_folder_are_not_read_back(corpus):
    succeed("train ngram text --order 3 --out expected")
    succeed("count corpus --order 3 --out corpus/all.counts")
    for name in "arpa", "classes", "plot", "tokenizer":
        Path("corpus", name).write_bytes(SAMPLES[name])
    Path("corpus/packed").write_bytes(gzip.compress(b"# A comment.\n" + ARPA))
    shutil.copy(STORED / "compressed-v1.jlz", "corpus")
    shutil.copytree(STORED / "checkpoint-v1", "corpus/run")
    with outputs.replacing("corpus/unfinished", outputs.BYTES) as scratch:
        scratch.write_text("half of an output")
        for _ in range(2):
            done = succeed("train ngram corpus --order 3 --out corpus/model")
            assert Path("corpus/model").read_bytes() == Path("expected").read_bytes()
            assert done.err.count("in corpus: corpus/all.counts, corpus/classes.") == 1


def test_a_count_file_that_is_named_is_added_to_its_folder(corpus):
    Path("corpus/old.counts").write_bytes(SAMPLES["counts"])
    records = [
        run("count", *inputs, "--order", 3, "--out", len(inputs), "--json").rows[0]
        for inputs in (["corpus"], ["corpus", "corpus/old.counts"])
    ]
    assert records[1]["training_tokens"] == 2 * records[0]["training_tokens"]


def test_what_only_resembles_an_output_is_read(corpus):
    names = "frequencies", "packed text", "photo", "text about ARPA"
    for name in names:
        Path("corpus", name).write_bytes(SAMPLES[name])
    assert formats.files_of("corpus") == sorted(f"corpus/{name}" for name in (*names, "shard"))


def test_a_redirected_standard_output_is_not_read_back(corpus):
    saved = os.dup(1)
    try:
        with open("corpus/log", "w") as log:
            os.dup2(log.fileno(), 1)
        assert formats.files_of("corpus") == ["corpus/shard"]
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def test_a_folder_of_count_files():
    Path("parts").mkdir()
    Path("parts/README.md").write_text("These are counts.\n")
    Path("parts/1").write_bytes(SAMPLES["counts"])
    shutil.copy("model", "parts")
    assert formats.files_of("parts") == ["parts/1", "parts/README.md"]
    assert "counted twice" in refusal("count parts --order 3 --out parts/all")


@pytest.mark.parametrize("out", ["corpus", "corpus/new/parts", "alias", "elsewhere"])
def test_splits_stay_out_of_their_corpus(corpus, out):
    Path("elsewhere").mkdir()
    os.symlink("corpus", "alias")
    os.symlink("../elsewhere", "corpus/link")
    assert "would become part of the corpus in corpus" in refusal(f"split corpus --out {out}")
    succeed("split corpus --out corpus/_parts")
    assert formats.files_of("corpus") == ["corpus/shard"]


@pytest.mark.parametrize("unit", ["word", "char", "byte"])
def test_saved_class_lists_are_recognised(unit):
    tokenizer, _ = jaxlm.tokenize("a b\tc é\v 7", unit=unit)
    classes = 1 + np.arange(tokenizer.alphabet.size) % 2
    Path("saved").write_bytes(format_classes(classes, tokenizer).encode())
    assert formats.kind_of("saved") is formats.CLASSES


def test_saved_plots_and_tokenizers_are_recognised():
    needs_subwords()
    Figure(figsize=(1, 1)).savefig("plot.png")
    succeed(f"convert {STORED / 'subword-v1.jaxlm'} new --save-tokenizer stored")
    Path("learnt").write_bytes(jaxlm.train_bpe(TEXT, 30).engine_file)
    kinds = [formats.kind_of(name) for name in ("plot.png", "stored", "learnt")]
    assert kinds == [formats.PLOT, formats.TOKENIZER, formats.TOKENIZER]


def test_a_mixture_does_not_record_where_its_parts_were(folder):
    succeed(f"mix {folder}/model model --weights 0.5,0.5 --out new")
    assert jaxlm.TextModel.load("new").notes["sources"] == ["model", "model"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "count {0}/corpus --order 3 --out {0}/corpus/out",
        "train ngram {0}/corpus --order 3 --valid {0}/text --out {0}/corpus/out.arpa",
        "train skipgram {0}/corpus --tokenizer {0}/model --out {0}/corpus/out",
        "train classes {0}/corpus --out {0}/corpus/out --save-classes {0}/corpus/classes",
        "train loglinear {0}/corpus --out {0}/corpus/out --plot {0}/corpus/p --checkpoint {0}/run",
        "calibrate {0}/model {0}/corpus --valid {0}/text --out {0}/corpus/out --plot {0}/corpus/p",
    ],
)
def test_a_second_run_repeats_the_first_and_no_output_holds_a_path(corpus, folder, command):
    succeed(command.format(folder))
    first = contents()
    assert not [path for path, content in first.items() if bytes(folder) in (content or b"")]
    assert run(*command.format(folder).split()).status == command.startswith("count")
    assert contents() == first
