"""Races of a user's own functions, and their rooflines."""

import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm import bench
from jaxlm.bench import Cost, Effort, Roofline, Timed, Variant, exports, limits
from tests.bench.conftest import BRIEF


def race(variants, **options):
    return {m.system: m for m in bench.race("work", variants, effort=BRIEF, **options).results}


def giving(result, seconds=1.0, **options):
    return Variant(lambda: Timed(result, seconds), 10, **options)


@pytest.mark.parametrize("order", [1, -1])
def test_variants_may_differ_in_precision_or_shape(order):
    exact = np.array([1.003, -np.inf], np.float32)
    variants = {
        "float32": giving(exact),
        "bfloat16": giving(exact.astype(jnp.bfloat16)),
        "rounded inside": giving(exact.round(2), tolerance=0.01),
        "another shape": giving(np.zeros((3, 3)), compare=False),
    }
    assert {m.status for m in race(dict([*variants.items()][::order])).values()} == {"ok"}


def test_a_wrong_variant_is_named_with_the_remedy():
    with pytest.warns(UserWarning, match="'wrong' was not timed.*compare=False"):
        found = race({"right": giving([1.0, -np.inf]), "wrong": giving([1.003, -np.inf])})
    assert [m.status for m in found.values()] == ["ok", "failed"]


X = np.arange(1.0, 9.0, dtype=np.float32)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((X, [50_000, 7]), (X, [50_003, 7])),
        ((X, [50_000, 7]), (1.3 * X, [50_000, 7])),
        (X, X[0]),
        (X + 1j, X - 5j),
        (X, (x for x in X)),
    ],
)
def test_answers_that_differ(first, second):
    with pytest.warns(UserWarning, match="'b' was not timed"):
        assert race({"a": giving(first), "b": giving(second)})["a"].status == "ok"


def test_answers_that_agree():
    def result(dtype):
        return (X / 3).astype(dtype), np.float32("nan"), jax.random.key(0)

    variants = {dtype: giving(result(jnp.dtype(dtype))) for dtype in ("float32", "bfloat16")}
    with pytest.warns(UserWarning, match="only NaN"):
        found = race({"broken": giving(X * np.nan)} | variants)
    assert [m.status for m in found.values()] == ["failed", "ok", "ok"]


def test_races_join_into_a_curve_and_survive_their_file(tmp_path):
    run = None
    for size in 1, 4:
        variants = {"a": giving(1, 2.0, calls=4), "b": bench.Absent("not installed")}
        run = bench.race("work", variants, at=("rows", size), effort=BRIEF, into=run, width=3)
    first = bench.rows(run)[0]
    assert [(row["size"], row["status"]) for row in bench.rows(run)][1:3] == [
        (1, "not measured"),
        (4, "ok"),
    ]
    assert (first["items_per_second"], first["latency_seconds"], first["width"]) == (5, 0.5, 3)
    with pytest.raises(jaxlm.InputError, match="already has results"):
        bench.race("work", variants, at=("rows", 4), into=run, width=5)
    exports.save_tables(run, tmp_path)
    assert bench.load(str(tmp_path / "results.json")) == run


@pytest.mark.parametrize(
    ("cost", "limit", "seconds"),
    [
        (Cost(10, 10), "dispatch", 1),
        (Cost(10, 300), "memory", 3),
        (Cost(10, 300, lookups=40), "memory", 4),
        (Cost(5000, 300), "arithmetic", 5),
    ],
)
def test_the_slowest_limit_binds(cost, limit, seconds):
    roofline = Roofline(cost, 1, 100, 1000, 10)
    assert (roofline.limit, roofline.floors[limit]) == (limit, seconds)


@pytest.fixture
def probes_take_a_second(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(limits, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    monkeypatch.setattr(limits, "_IMPLAUSIBLE", 1.5)


def test_a_share_is_the_least_time_over_the_measured_time(probes_take_a_second):
    found = race({"a": giving(1, seconds=24, calls=2, cost=Cost(3 * 2 * 32**3, 8))})["a"]
    assert found.roofline == Roofline(found.roofline.cost, 1 / 100, 2 << 14, 2 * 32**3)
    assert (found.details["limit"], found.share) == ("arithmetic", pytest.approx(3 / 12))


def test_a_variant_that_outruns_a_probe_raises_the_limit(probes_take_a_second):
    with pytest.warns(UserWarning, match="3.0 times as fast as the probe for arithmetic"):
        found = race({"a": giving(1, cost=Cost(3 * 2 * 32**3, 8))})["a"]
    assert (found.roofline.flops_per_second, found.share) == (3 * 2 * 32**3, pytest.approx(1))


def test_the_probes_take_turns_with_the_variants_in_each_dtype(monkeypatch):
    calls = []
    monkeypatch.setattr(limits, "_RUNS_A_ROUND", 1)
    monkeypatch.setattr(limits, "_multiply", lambda a, _: calls.append(a.dtype.name[0]))

    def variant(name, dtype):
        return Variant(lambda: calls.append(name) or 0, 1, cost=Cost(0, 8, dtype=dtype))

    variants = {"1": variant("1", "float32"), "2": variant("2", "bfloat16")}
    bench.race("work", variants, effort=Effort(2, 2, 0, 0, memory=False))
    assert "".join(calls) == "12fb" * 3


def test_a_race_runs_on_the_device_that_it_names():
    seen = []
    inputs = np.ones(2), jnp.ones(2), jax.device_put(1.0, jax.devices("cpu")[2]), "static"
    variant = Variant(lambda *xs: seen.extend(x.device for x in xs[:3]) or len(xs[3]), 1, inputs)
    assert race({"a": variant}, device="cpu:1")["a"].status == "ok"
    assert set(seen) == {jax.devices("cpu")[1]}


@pytest.mark.parametrize(
    ("variants", "options", "cause"),
    [
        ({}, {}, "dictionary"),
        ({"a": len}, {}, "give Variant"),
        ({"a": giving(1)}, {"baseline": "b"}, "choose one of a"),
        ({"a": giving(1)}, {"at": ("rows", 0)}, "`at`"),
        ({"a": giving(1)}, {"at": 64}, "a name and a value"),
        ({"a": giving(1)}, {"tolerance": -1.0}, "`tolerance`"),
        ({"a": giving(1)}, {"shape": np.ones(2)}, "details"),
        ({"a": giving(1)}, {"device": "abacus"}, "choose auto"),
    ],
)
def test_bad_arguments_are_refused(variants, options, cause, without_type_checks):
    with pytest.raises(jaxlm.InputError, match=cause):
        race(variants, **options)


@pytest.mark.parametrize("fields", [{"inputs": X}, {"items": 2.7}, {"cost": (1, 2)}, {"calls": 0}])
def test_a_bad_variant_is_refused(fields, without_type_checks):
    with pytest.raises(jaxlm.InputError):
        Variant(**{"run": len, "items": 1} | fields)
