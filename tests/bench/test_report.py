"""Stored results, and what the report makes of them."""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import jaxlm
from benchmarks import publish
from jaxlm.bench import results
from jaxlm.bench.report import charts, comparison, glossary, page, series, tables
from jaxlm.bench.report.findings import findings
from jaxlm.bench.results import Cost, Measurement, Process, Roofline, Run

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


def timed(work, system, seconds, device="cpu", study="lab", **fields):
    return Measurement(study, work, system, device, processes=[Process([seconds])], **fields)


def curve(rates, system="jaxlm", device="cpu"):
    """Scoring by batch, where a call takes 1 ms at least and a token takes 1 µs of arithmetic."""
    points = []
    for size, rate in rates.items():
        roofline = Roofline(Cost(1000 * size, 100 + size), 1e-3, 1e8 + size, 1e9)
        point = timed("network: score by batch", system, size / rate, device, items=size)
        point.axis, point.size, point.floor = "tokens a call", size, max(1e-3 / size, 1e-6)
        point.details = {"hidden": 64, "roofline": asdict(roofline)}
        points.append(point)
    return points


def run_of(*found, **settings):
    return {"run": Run({}, {}, settings, {}, [*found])}


RATES = {1: 800, 100: 70_000, 10_000: 170_000, 100_000: 200_000}
LOOPS = (
    timed("network: score", "jitted loop", 1, items=1000, baseline="jitted loop"),
    timed("network: score", "compiled loop", 1, items=50_000, baseline="jitted loop"),
)


def test_findings_give_the_gain_the_level_and_the_reason():
    batching, devices = findings(run_of(*LOOPS, *curve(RATES)))
    for part in (
        "200 k tokens/s at 100,000 tokens a call",
        "200 times as fast as the jitted loop and 4.00 times as fast as the compiled loop",
        "levels off at 10,000 tokens a call",
        "dispatch at 1 token a call (80% reached) and arithmetic at 100,000 tokens a call (20%",
        "so most of the time at 100,000 tokens a call goes to other costs",
    ):
        assert part in batching
    assert devices == "No GPU or TPU was measured."
    rising = findings(run_of(*curve({1: 800, 100: 70_000})))[0]
    assert "87.5 times as fast as at 1 token a call. The rate is still rising at 100" in rising
    assert "gain little or nothing" in findings(run_of(*curve({1: 800, 100: 700})))[0]


def test_findings_say_where_an_accelerator_overtakes():
    ahead = curve({1: 900, 100: 100, 10_000: 200_000, 100_000: 600_000}, device="gpu")
    said = findings(run_of(*curve(RATES), *ahead))[-1]
    assert "GPU is ahead of the CPU from 10,000 tokens a call on, and 3.00 times as fast" in said
    said = findings(run_of(*curve(RATES), *ahead[:2]))[-1]
    assert "GPU is behind the CPU at 100 tokens a call" in said


def test_a_sweep_is_summarised_with_what_did_not_fit():
    shapes = [curve({1: 100, 100: 100 * n}, f"hidden {n}") for n in range(2, 22)]
    large = replace(shapes[0][1], system="huge", status=results.OUT_OF_MEMORY, processes=[])
    sweep, _, failed = findings(run_of(*(m for shape in shapes for m in shape), large))
    for part in "fastest with “hidden 21”", "20 variants, “hidden 2”", "2.00 to 21.0 times":
        assert part in sweep
    assert "One measurement did not fit in memory: “network: score by batch” with “huge”" in failed


def test_a_race_of_any_names_is_set_against_its_baseline():
    ways = {"a*b*c": 1, "second": 2, "old": 8}
    runs = run_of(*(timed("join", n, s, unit="query", baseline="old") for n, s in ways.items()))
    assert "1.00 queries/s, which is 8.00 times as fast as the baseline, “old”" in findings(runs)[0]
    assert r"| join | a\*b\*c |" in page.markdown(runs)


def test_the_page_has_findings_conditions_definitions_and_then_tables():
    text = page.markdown(run_of(*LOOPS, *curve(RATES), scale="quick", sizes="It has 9 tokens."))
    assert re.findall("## (.*)", text) == ["Findings", "Machine", "Shapes", "Definitions", "Lab"]
    assert re.search("This is a quick run.* It has 9 tokens", text)
    assert re.findall(r"- \*\*(.*?)\*\*", text) == ["jitted loop", "compiled loop"]
    assert "| hidden 64 |" in text
    assert "| FLOP/s | Bytes/s | Share | Limit |" in text
    assert "| 1.25 ms | 800 k | 80.8 k | 80% | dispatch |" in text


def test_every_system_of_the_stored_loops_and_peers_is_defined():
    found = series.rows(publish.stored(ROOT))
    loops = [row for row in found if row.result.baseline == "jitted loop"]
    for row in *loops, *series.against_peers(found):
        assert row.result.system in glossary.systems([row])


def test_files_of_one_machine_share_a_column_and_another_commit_is_named():
    first, second = (replace(CPU, machine={"commit": "new"}, results=[]) for _ in range(2))
    first.results, second.results = CPU.results[:4], CPU.results[4:]
    second.machine = second.machine | {"torch": "2"}
    text = page.markdown({"a": first, "b": second})
    assert "| Work | Peer | CPU |" in text
    assert "Not comparable" not in text
    card = replace(GPU, machine={"commit": "old", "devices": {"gpu": "H100"}})
    text = page.markdown({"a": first, "b": second, "card": card})
    assert "| Work | Peer | CPU (new) | GPU (card at old) |" in text
    assert "GPU (card at old) is ahead of the CPU (new) from 100 tokens on" in text


def on_both(accelerator, **machine):
    """One run that has an accelerator and its host."""
    run = made_up("cpu", {1: 1, 1000: 1}, **machine)
    run.results += made_up(accelerator, {1: 2, 1000: 0.5}).results
    return run


def test_an_accelerator_is_set_against_its_own_host():
    text = page.markdown({"a": CPU, "b": on_both("gpu")})
    assert re.findall(r"GPU \(b\) is (.*) at 1,000 tokens", text) == ["ahead of the CPU (b)"]


def test_a_rehearsal_passes_for_no_measurement():
    text = page.markdown({"a": CPU, "b": on_both("rehearsal", tuning="gpu")})
    assert text.startswith("**Rehearsal, not a measurement.** The run b")
    assert "**Not comparable**: tuning" in text
    assert "No GPU or TPU was measured." in text


def test_headlines_give_the_spread_the_losses_and_what_is_missing():
    lost = [
        timed("count", n, s, baseline="tokengrams") for n, s in [("jaxlm", 4), ("tokengrams", 1)]
    ]
    text = page.markdown(run_of(*CPU.results, *lost))
    assert "| build | KenLM | **5.00** (2.00 to 12.0) |" in text
    assert "| build | NLTK | not measured |" in text
    assert "| count | tokengrams | **0.250**" in text
    assert re.search(r"in 1 of 2 races.* loses in “count” \(tokengrams: 4.00 times", text)
    assert "0.200 times jaxlm" in text


@pytest.mark.parametrize(
    ("other", "flag"),
    [
        (replace(GPU, corpus={"md5": "1"}), "corpus is `0` in a; `1` in b"),
        (replace(GPU, settings={"scale": "quick"}), "scale is"),
        (made_up("gpu", {}, xla_flags="--fast"), "xla_flags is"),
        (made_up("gpu", {}, commit="abc"), "commit is"),
        (made_up("gpu", {}, torch="2"), "torch is"),
    ],
)
def test_runs_that_are_not_comparable_are_flagged(other, flag):
    runs = {"a": replace(CPU, machine={"torch": "1"}), "b": other}
    assert f"**Not comparable**: {flag}" in page.markdown(runs)


def planned(runs):
    return {c.name: c for group in charts.charts(series.rows(runs)).values() for c in group}


def test_each_figure_has_its_own_name_and_data():
    alike = [timed(work, system, 1) for work in ("a/b", "A b") for system in "xy"]
    both = *curve(RATES), *curve(RATES, device="gpu")
    found = planned(run_of(*LOOPS, *both, *alike, *CPU.results[4:]))
    assert {name.removeprefix("lab-") for name in found} == {
        *("headline", "peers-build", "a-b", "a-b-2", "devices-tokens", "network-score"),
        *("network-score-throughput", "network-score-latency"),
        *("roofline-cpu-float32", "roofline-gpu-float32"),
    }
    assert [p.values[0] for p in found["lab-network-score"].points] == [1000, 50_000, 200_000]
    assert found["lab-network-score-latency"].points[0].values[0] == 1 / 800
    roofline = found["lab-roofline-cpu-float32"]
    assert (roofline.points[0].x, *roofline.points[0].values) == (1000 / 101, 800_000)
    assert roofline.roofs == (1e8 + 1, 1e8 + 100_000, 1e9)


@pytest.mark.slow
def test_no_text_is_clipped_or_covered():
    from matplotlib.text import Text

    from jaxlm.bench.report import plots

    names = [f"a variant with $5 and a name that is far too long for one line, {n}" for n in "ab"]
    found = [m for n in names for device in ("cpu", "gpu") for m in curve(RATES, n, device)]
    for chart in planned(run_of(*found)).values():
        figure = plots.draw(chart)
        figure.canvas.draw()
        texts = [text for text in figure.findobj(Text) if text.get_visible() and text.get_text()]
        boxes = [text.get_window_extent() for text in texts]
        assert figure.get_figwidth() == 3.3
        for n, (text, box) in enumerate(zip(texts, boxes, strict=True)):
            assert all(figure.bbox.contains(*corner) for corner in box.get_points()), text
            assert not box.count_overlaps(boxes[:n]), text


@pytest.mark.slow
def test_a_report_replaces_only_its_own_files_and_with_the_same_bytes(tmp_path):
    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    (tmp_path / "index.md").write_text("# jaxlm benchmarks\n\n## Runs\n")
    html = page.write(run_of(*LOOPS), tmp_path).read_text()
    first = files()
    assert {*re.findall(r'(?:src|href)="(.*?)"', html)} == first.keys() - {"index.md", "index.html"}
    assert first["lab-network-score.png"].startswith(b"\x89PNG")
    page.write(run_of(*LOOPS), tmp_path)
    assert files() == first
    (tmp_path / "lab-network-score.svg").write_bytes(mine := b'<?xml version="1.0"?>\n<svg/>')
    with pytest.raises(jaxlm.InputError, match=r"lab-network-score\.svg"):
        page.write(run_of(*LOOPS, scale="quick"), tmp_path)
    assert files() == first | {"lab-network-score.svg": mine}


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


def test_scores_stand_beside_their_targets():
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
    text = page.markdown({"a": CPU, "b": run})
    assert "meet 1 of 3 targets for quality. The target is missed by “high” and “short”" in text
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
    for path, text in publish.pages(publish.stored(ROOT), ROOT / "docs").items():
        assert path.read_text() == text, "Run `python -m benchmarks publish`."
        assert all((path.parent / name).exists() for name in re.findall(r"\((plots/.*?)\)", text))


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
