"""Stored results, and what the report makes of them."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import jaxlm
from jaxlm.bench import results
from jaxlm.bench.report import comparison, page, tables
from jaxlm.bench.results import Measurement, Process, Run

ROOT = Path(__file__).parent.parent.parent


def made_up(device, seconds, **machine):
    """A curve, and jaxlm beside a peer."""
    point = Measurement("devices", "score", "jaxlm", device, axis="tokens")
    found = [replace(point, size=n, items=n, processes=[Process([s])]) for n, s in seconds.items()]
    ours = Measurement("peers", "build", "jaxlm", device, baseline="jaxlm")
    found.append(replace(ours, processes=[Process([1, 2]), Process([4])]))
    found.append(replace(ours, system="KenLM", processes=[Process([8, 10, 12])]))
    found.append(replace(ours, system="NLTK", status=results.NOT_MEASURED))
    return Run(machine, {"md5": "0", "tokens": 5}, {"scale": "full"}, {}, found)


CPU = made_up("cpu", {1: 2, 10: 2, 100: 4, 1000: 40})
GPU = made_up("gpu", {1: 1, 10: 3, 100: 3, 1000: 3})


def test_machines_merge_and_the_crossover_is_marked(tmp_path):
    html = page.write({"a": CPU, "b": GPU}, tmp_path).read_text()
    assert "b, gpu is ahead of a, cpu from 100 tokens on" in html
    assert "Not comparable" not in html
    images = re.findall(r'src="(.*?)"', html)
    assert sorted(images) == sorted(path.name for path in tmp_path.glob("*.png"))
    assert len(images) == 3
    slow = made_up("gpu", {1: 1, 1000: 99})
    assert "b, gpu is behind a, cpu at the end" in page.markdown({"a": CPU, "b": slow})


def on_both(accelerator, **machine):
    """One run that has an accelerator and its host."""
    run = made_up("cpu", {1: 1, 1000: 1}, **machine)
    run.results += made_up(accelerator, {1: 2, 1000: 0.5}).results
    for device in "cpu", accelerator:
        for family in "count model", "network":
            way = Measurement("batching", f"{family}: score", "jitted loop", device)
            run.results.append(replace(way, processes=[Process([1])], details={"products": "TF32"}))
    return run


@pytest.mark.slow
def test_a_run_with_both_devices_stands_beside_the_stored_runs(tmp_path):
    runs = {path.stem: results.load(path) for path in sorted(ROOT.glob("benchmarks/runs/*.json"))}
    text = page.write(runs | {"card": on_both("gpu")}, tmp_path).with_suffix(".md").read_text()
    assert re.search(r"\| Work \| Peer \| cpu \|.* card, cpu \| card, gpu \|", text)
    assert re.findall("card, gpu is (.*) tokens on", text) == ["ahead of card, cpu from 1,000"]
    assert "(batching.png)" in text
    assert (tmp_path / "batching.png").read_bytes().startswith(b"\x89PNG")
    assert "| TF32 |" in text


def test_a_rehearsal_passes_for_no_measurement():
    text = page.markdown({"a": CPU, "b": on_both("rehearsal", tuning="gpu")})
    assert text.startswith("**Rehearsal, not a measurement.** The run b")
    assert "**Not comparable**: tuning" in text
    assert text.count("GPU: not measured.") == 3


def test_headlines_give_the_spread_and_what_is_missing():
    text = page.markdown({"a": CPU})
    assert "| build | KenLM | **5.00** (2.00 to 12.0) | not measured |" in text
    assert "| build | NLTK | not measured | not measured |" in text
    assert "0.200 times jaxlm" in text


@pytest.mark.parametrize(
    ("other", "flag"),
    [
        (replace(GPU, corpus={"md5": "1"}), "corpus is `0` in a, `1` in b"),
        (replace(GPU, settings={"scale": "quick"}), "scale is"),
        (made_up("gpu", {}, xla_flags="--fast"), "xla_flags is"),
        (made_up("gpu", {}, commit="abc"), "commit is"),
    ],
)
def test_runs_that_are_not_comparable_are_flagged(other, flag):
    assert f"**Not comparable**: {flag}" in page.markdown({"a": CPU, "b": other})


def test_compare_tells_a_change_from_noise():
    after = made_up("cpu", {1: 1}, cores=4)
    after.results[2].processes = [Process([4, 5, 6])]
    text = comparison.markdown(CPU, after)
    assert "**Not comparable**: cores" in text
    for row in ("KenLM.* 2.00 . faster", "jaxlm.* 1.00 . within the spread", "2.00 . too few"):
        assert re.search(row, text)
    with pytest.raises(jaxlm.InputError, match="share no measurement"):
        comparison.markdown(CPU, replace(CPU, results=[]))


def test_processes_pool_and_a_failure_stands_beside_them(tmp_path):
    run = made_up("cpu", {1: 2})
    run.add([*made_up("cpu", {1: 4}).results[:1], replace(run.results[0], status=results.FAILED)])
    assert (run.results[0].samples, run.results[-1].status) == ([2, 4], "failed")
    results.save(run, tmp_path / "run.json")
    assert results.load(tmp_path / "run.json") == run


def test_scores_stand_beside_their_targets(tmp_path):
    def scored(name, **score):
        details = {"score": {"measure": "points", "command": f"train {name}", **score}}
        return Measurement(
            "quality", "data", name, "cpu", details=details, processes=[Process([2])]
        )

    found = [
        scored("low", test=120, target=122, reference=125.7),
        scored("high", test=123, target=122),
        scored("short", test=65, target=66, at_least=True),
        replace(scored("large", target=89), status=results.NOT_MEASURED, processes=[]),
    ]
    run = Run({}, {}, {"scale": "full"}, {}, found)
    text = page.write({"a": CPU, "b": run}, tmp_path).with_suffix(".md").read_text()
    assert "| low | 120.0 points | 125.7 | 122 or less: met | 2 s |" in text
    assert "122 or less: **missed**" in text
    assert "66 or more: **missed**" in text
    assert "| large | not measured |  | 89 or less |  |" in text
    assert "not run:\n\n```sh\njaxlm train large\n```" in text
    assert "Not comparable" not in text
    assert "| 120.0 points | 120.0 points |" in comparison.markdown(run, run)


def test_figures():
    assert [tables.scaled("s", x) for x in (0.0009996, 1234, 5e-5)] == [
        "1.00 ms",
        "1.23 ks",
        "50.0 µs",
    ]


def test_the_docs_show_the_stored_results():
    runs = {path.stem: results.load(path) for path in sorted(ROOT.glob("benchmarks/runs/*.json"))}
    text = page.markdown(runs, "plots/{}".format)
    assert text in (ROOT / "docs/benchmarks.md").read_text()
    assert all((ROOT / "docs" / name).exists() for name in re.findall(r"\]\((.*?)\)", text))


def test_version_2_opens_whole(tmp_path):
    path = ROOT / "tests/stored/results-v2.json"
    results.save(results.load(path), tmp_path / "copy")
    assert json.loads((tmp_path / "copy").read_text()) == json.loads(path.read_text())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 99}, "newer"),
        ({"results": [{}]}, "Cannot read"),
        ({"corpus": 3}, "Cannot read"),
    ],
)
def test_other_files_are_refused(change, cause, tmp_path):
    record = json.loads((ROOT / "tests/stored/results-v2.json").read_text())
    (tmp_path / "run").write_text(json.dumps(record | change))
    with pytest.raises(jaxlm.InputError, match=cause):
        results.load(tmp_path / "run")
