"""`jaxlm bench`: what it measures, prints and writes."""

import csv
import io

import numpy as np
import pytest

import jaxlm
from jaxlm import bench
from jaxlm.bench import lab, sweeps, workloads
from jaxlm.bench.shapes import Shape
from tests.cli.running import run
from tests.models import STREAM, TOKENIZER, build

TINY = "mlp", "--vocab", 50, "--context", 2, "--embedding", 4, "--device", "cpu"
FIGURES = "items_per_second latency_seconds peak_bytes flops_per_second bytes_per_second share"


def check_figures(row):
    assert all(row[name] > 0 for name in FIGURES.split()), row
    assert row["compilation_seconds"] >= 0
    assert row["share"] <= 1 + 1e-9
    assert row["limit"] in ("dispatch", "memory", "arithmetic")


@pytest.mark.slow
def test_the_overview_races_loops_against_batches_and_writes_a_report(tmp_path, monkeypatch):
    monkeypatch.setattr(sweeps, "_batches", lambda *_: [1, 4])
    done = run("bench", "--out", tmp_path / "new")
    assert done.status == 0, done.err
    found = bench.load(tmp_path / "new/results.json")
    assert {m.status for m in found.results} == {"ok"}
    assert {m.device for m in found.results} == found.machine["devices"].keys()
    for family in "count model", "network":
        systems = {m.system for m in found.results if m.work.startswith(family)}
        assert systems == {"jitted loop", "compiled loop", "jaxlm"}
    assert done.out == bench.summary(found) + "\n"
    assert "the jitted loop" in " ".join(done.out.split())
    with open(tmp_path / "new/results.csv") as file:
        assert [row["work"] for row in csv.DictReader(file)] == [m.work for m in found.results]
    pictures = [{path.stem for path in tmp_path.glob(f"new/*.{end}")} for end in ("png", "svg")]
    assert pictures[0] == pictures[1] != set()


@pytest.mark.slow
def test_lists_are_swept_and_a_shape_that_does_not_fit_is_recorded():
    swept = "--hidden", "2e9", "--hidden", 8, "--dtype", "float32,bfloat16", "--batch", "2e9,4"
    (printed,) = run("bench", *TINY, *swept, "--json").rows
    assert len(printed["rows"]) == 2 * 2 * 2 * 2
    for row in printed["rows"]:
        assert row["system"] == f"hidden {row['hidden']:,}, {row['dtype']}"
        fits = (row["hidden"], row["size"]) == (8, 4)
        assert row["status"] == ("ok" if fits else "out of memory"), row["reason"]
        if fits:
            check_figures(row)
            times = 6 if "train" in row["work"] else 2
            assert row["product_flops_per_call"] == times * 4 * (2 * 4 * 8 + 8 * 50)


@pytest.mark.slow
def test_ngram_models_of_a_corpus(tmp_path):
    (tmp_path / "text").write_text("a b c\nb c a\n" * 25)
    flags = "--order", "1,2", "--tokens", "100,400", "--batch", 8, "--corpus", tmp_path / "text"
    done = run("bench", "ngram", *flags, "--device", "cpu", "--csv")
    assert "only 200 tokens" in done.err
    rows = [*csv.DictReader(io.StringIO(done.out))]
    assert [(row["work"], row["tokens"], row["order"], row["status"]) for row in rows] == [
        (f"count model: {work}", tokens, order, "ok")
        for work in ("build", "score by batch")
        for tokens in ("100", "400")
        for order in "12"
    ]
    assert all(0 < float(row["share"]) <= 1 + 1e-9 for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mle", "gated"])
def test_a_model_file(name, tmp_path):
    jaxlm.TextModel(build(name), TOKENIZER).save(tmp_path / "model")
    (printed,) = run("bench", tmp_path / "model", "--batch", 8, "--device", "cpu", "--json").rows
    assert [(row["system"], row["status"]) for row in printed["rows"]] == [
        (system, "ok") for system in ("jitted loop", "compiled loop", "jaxlm")
    ]
    check_figures(printed["rows"][-1])


def test_loops_and_batches_give_the_scores_of_their_tokens():
    model = build("kneser-ney")
    for loop in workloads.loops(model, STREAM):
        found = np.array(loop.run(*loop.inputs))[: len(STREAM)]
        np.testing.assert_allclose(found, model.log_probs(STREAM), rtol=1e-5)
    batches = workloads.scoring(model, STREAM, 4)
    assert batches.items == 4 * batches.calls == len(STREAM) // 4 * 4
    np.testing.assert_allclose(batches.run(*batches.inputs)[1], model.log_probs(STREAM[4:8]))


@pytest.mark.parametrize("name", ["kneser-ney", "mlp", "suffixes"])
def test_a_loop_does_not_score_its_whole_window_for_each_token(name):
    model = build(name)
    loop, batch = workloads.loops(model, STREAM)[0].cost, workloads.scoring(model, STREAM, 1).cost
    assert loop.product_flops <= batch.product_flops
    assert loop.lookups <= 4 * batch.lookups


def test_training_steps_lower_the_loss():
    (variant,) = workloads.training(Shape(50, 2, 4, 8, 1), np.tile(np.int32([1, 2, 3, 0]), 64), [4])
    losses = variant.run(*variant.inputs)
    assert len(losses) == variant.calls == 64
    assert np.all(np.diff(losses) < 0)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("width", [1, 10_000, 10**9])
def test_a_default_curve_has_at_least_six_points(platform, width):
    assert sweeps._batches(platform, width)[:6] == [1, 4, 16, 64, 256, 1024]


def test_a_failed_row_sets_the_status_and_an_interruption_loses_no_row(tmp_path, monkeypatch):
    errors = iter([ZeroDivisionError("bad"), KeyboardInterrupt(), ZeroDivisionError("bad")])

    def fail(*_):
        raise next(errors)

    monkeypatch.setattr(sweeps, "_initialised", fail)
    flags = *TINY, "--work", "score", "--batch", 1
    assert run("bench", *flags, "--hidden", "8,9", "--out", tmp_path).status == 130
    assert [m.system for m in bench.load(tmp_path / "results.json").results] == ["hidden 8"]
    done = run("bench", *flags)
    assert (done.status, "failed: ZeroDivisionError: bad" in done.out) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("mlp --hidden 8,0", "--hidden is 0"),
        ("mlp --batch 1.5", "--batch is 1.5"),
        ("mlp --batch nan", "--batch is nan"),
        ("mlp --batch 16k", "whole numbers"),
        ("mlp --hidden 1,024", "commas only between"),
        ("mlp --batch ,", "--batch is empty"),
        ("mlp --vocab 1", "--vocab is 1"),
        ("mlp --dtype float32,int8", "choose one of float32, bfloat16"),
        ("mlp --work build", "choose one of score, train"),
        ("mlp --order 3", "only with `jaxlm bench ngram`"),
        ("--batch 4", "only with `jaxlm bench mlp`"),
        ("ngram --order 33", "--order is 33"),
        ("ngram --tokens 1e12", "--tokens is 1000000000000"),
        ("ngram --corpus absent", "Cannot read"),
        ("ngram --unit char", "ARPA"),
        ("ngram --field text", "give --corpus"),
        ("npl", "mlp, ngram"),
        ("--json --csv", "choose one"),
        ("--device abacus", "choose auto"),
        ("--out file", "not a folder"),
        ("--out -", "not a folder"),
        ("--out csv", "is not a table of results"),
        ("--out html", "index.html exists"),
    ],
)
def test_bad_values_are_refused_before_anything_runs(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lab, "_measured", lambda *_: pytest.fail("it ran"))
    for name in "file", "csv/results.csv", "html/index.html":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    done = run("bench", *arguments.split())
    assert (done.status, done.out) == (1, "")
    assert cause in done.err
