"""The order of a run with a budget, and the files that it may continue."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest

import jaxlm
from benchmarks import progress, schedule, studies
from benchmarks.progress import Progress
from benchmarks.schedule import Study
from jaxlm.bench import results
from jaxlm.bench.results import Measurement, Process, Run

ALL = {name: Study(built_in=True) for name in studies.built_in()}
RUN = Run(
    {"devices": {"gpu": "H100"}, "cores": 16, "commit": "abc"},
    {"md5": "0", "sampling": {"md5": "1"}},
    {"scale": "full"},
    results=[Measurement("study", "work", "jaxlm", "gpu", processes=[Process([1])])],
)


@pytest.mark.parametrize("devices", [["gpu"], ["cpu"], ["cpu", "gpu"]])
def test_every_part_of_every_study_runs_once_in_full_on_each_device(devices):
    steps = [step for step in schedule.by_importance(ALL, devices) if not step.outline]
    for study in ALL:
        parts = getattr(import_module(f"benchmarks.studies.{study}"), "PARTS", [None])
        for device in devices:
            taken = [step.part for step in steps if (step.study, step.device) == (study, device)]
            assert sorted(taken) == sorted(parts)


def test_both_devices_have_the_essentials_before_the_slow_peers():
    names = [step.name for step in schedule.by_importance(ALL, ["gpu"])]
    slow = names.index("peers:build on gpu")
    assert names[slow + 1 : slow + 3] == ["peers:score (outline) on gpu", "peers:estimate on gpu"]
    essentials = "batching:score", "limits:count-models", "devices:sizes (outline)"
    essentials += "peers:small-network (outline)", "peers:large-network (outline)"
    assert {f"{e} on {device}" for e in essentials for device in ("cpu", "gpu")} < {*names[:slow]}
    assert "peers:build on cpu" not in names


def test_only_the_named_parts_run_and_a_study_of_ones_own_runs_whole():
    chosen = {"peers": Study(built_in=True, parts=("estimate",)), "limits": Study(built_in=False)}
    names = [step.name for step in schedule.by_importance(chosen, ["gpu"])]
    assert names == ["peers:estimate on gpu", "limits on gpu"]
    assert studies.split(["peers:build", "limits:copy", "limits"])[1] == {"peers": ["build"]}


def test_a_step_that_lacked_a_peer_is_due_when_one_appears():
    step = Progress(progress.LACKING, ["nltk 3"])
    assert not step.is_due(["nltk 3"], built_in=True)
    assert step.is_due(["nltk 3", "lmplz"], built_in=True)


def test_a_step_that_keeps_stalling_waits_unless_the_budget_grows():
    assert [Progress(stalls=n, budget=100).setback(100) for n in range(3)] == [0, 0, 1]
    assert Progress(stalls=2, budget=100).setback(200) == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"corpus": RUN.corpus | {"md5": "2"}}, "its corpus is"),
        ({"corpus": RUN.corpus | {"sampling": {"md5": "2"}}}, "its sampling corpus is"),
        ({"machine": RUN.machine | {"devices": {"gpu": "H200"}}}, "H100.*H200"),
        ({"machine": RUN.machine | {"cores": 8}}, "is 16, and this run's is 8"),
        ({"machine": RUN.machine | {"tuning": "gpu"}}, "tuning"),
    ],
)
def test_other_conditions_are_refused(change, cause):
    with pytest.raises(jaxlm.InputError, match=f"{cause}.*another --out"):
        progress.continued(RUN, replace(RUN, **change), Path("run.json"))


def test_a_continued_file_keeps_its_scale_and_names_every_commit(tmp_path):
    results.save(RUN, path := tmp_path / "run.json")
    with pytest.raises(jaxlm.InputError, match="its scale is full, and this run's is quick"):
        progress.earlier_run(path, "quick")
    later = replace(RUN, machine=RUN.machine | {"commit": "def"}, results=[])
    run = progress.continued(progress.earlier_run(path, "full"), later, path)
    assert (run.machine["commit"], run.results) == ("abc, def", RUN.results)
