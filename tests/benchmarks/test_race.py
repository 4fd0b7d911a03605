"""What a race checks and records."""

import time
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from benchmarks.baselines import loops
from benchmarks.bench import Bench
from benchmarks.budget import Budget
from benchmarks.variants import scoring
from jaxlm import PAD, neural
from jaxlm.bench import corpus, gauges, precision
from jaxlm.bench.results import Process
from jaxlm.bench.shapes import LARGE, SMALL
from jaxlm.bench.variants import Absent, Timed, Variant
from jaxlm.runtime import transfers
from tests.models import STREAM, build


@pytest.fixture
def race(tmp_path):
    def race(variants, budget=None, **options):
        found = []
        bench = Bench("study", "cpu", "quick", tmp_path, found.append, budget=budget)
        bench.race("work", variants, **options)
        return {m.system: m for m in found}

    return race


def giving(result, items=1, **options):
    return Variant(lambda: Timed(result, 1.0), items, **options)


def test_only_variants_that_agree_are_timed(race):
    def exhausted():
        raise RuntimeError("RESOURCE_EXHAUSTED: no room")

    found = race(
        {
            "short": giving([1.0]),
            "long": giving([1.00001, 2.0], 2),
            "wrong later": giving([1.0, 2.01], 2),
            "nan": giving([np.nan]),
            "unused": giving(None),
            "not as expected": giving([100_000], expected=[100_001]),
            "too few": giving([1], expected=[1, 1]),
            "large": Variant(exhausted, 1),
            "peer": Absent("not installed"),
        }
    )
    assert [m.status for m in found.values()] == [
        *["ok"] * 2,
        *["failed"] * 5,
        "out of memory",
        "not measured",
    ]
    assert [name for name, m in found.items() if m.samples] == ["short", "long"]
    assert "2.01" in found["wrong later"].reason
    assert found["long"].baseline == "short"


def test_variants_take_turns_and_only_a_cold_first_run_counts(race):
    calls = []

    def logging(name, **options):
        return Variant(lambda: calls.append(name) or Timed(0, len(calls), 7), 1, **options)

    found = race({"a": logging("a"), "b": logging("b"), "c": logging("c", cold=True)})
    assert "".join(calls) == "abc" + "ab" + "abc" + "ab"
    assert (found["a"].samples, found["a"].processes[0].first_run) == ([4, 6, 9], 1)
    assert (found["c"].samples, found["c"].typical("peak_bytes")) == ([3, 8], 7)


def seconds(left, **options):
    return Budget(time.monotonic() + left, **options)


def taking(time):
    return Variant(lambda: Timed(0, time), 1, cold=True)


def test_a_budget_gives_a_slow_variant_one_sample(race):
    found = race({"jaxlm": taking(20), "peer": taking(300)}, seconds(1000))
    assert [m.samples for m in found.values()] == [[20, 20], [300]]


def test_a_long_race_settles_for_fewer_samples_near_the_end(race, monkeypatch):
    clock = iter(range(0, 10**6, 40))
    monkeypatch.setattr("jaxlm.bench.timing.time", SimpleNamespace(perf_counter=clock.__next__))
    found = race({"short": taking(2), "long": taking(20)}, seconds(60))
    assert [m.samples for m in found.values()] == [[2, 2], [20]]


def test_a_budget_is_not_spent_on_a_peer_after_jaxlm_fails(race):
    variants = {"jaxlm": giving(None), "peer": taking(300)}
    assert race(variants, seconds(1000))["peer"].status == "not measured"
    assert race(variants)["peer"].status == "ok"


def test_a_race_is_repeated_whole_if_it_has_a_new_variant(race):
    budget = seconds(1000, earlier={"work": race({"a": giving(1), "b": Absent("missing")})})
    assert race({"a": giving(1), "b": Absent("missing")}, budget) == {}
    assert [*race({"a": giving(1), "b": giving(1)}, budget)] == ["a", "b"]


@pytest.mark.parametrize(
    ("platform", "capability", "setting", "dtype", "expected"),
    [
        ("gpu", "9.0", None, "float32", "TF32"),
        ("gpu", "10.0", "high", "float32", "TF32"),
        ("gpu", "9.0", "float32", "float32", "float32"),
        ("gpu", "7.0", None, "float32", "float32"),
        ("gpu", "9.0", None, "bfloat16", "bfloat16"),
        ("tpu", "", None, "float32", "bfloat16"),
        ("cpu", "", None, "float32", "float32"),
    ],
)
def test_products_are_labelled(platform, capability, setting, dtype, expected, monkeypatch):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    monkeypatch.setattr(precision.devices, "current", lambda: device)
    with jax.default_matmul_precision(setting):
        assert precision.products(dtype) == expected


def test_a_system_without_a_peak_of_resident_memory_has_no_figure(tmp_path, monkeypatch):
    (tmp_path / "status").write_text("VmRSS:  100 kB\n")
    monkeypatch.setattr(gauges, "_STATUS", tmp_path / "status")
    with gauges.host_memory(process := Process()):
        pass
    assert process.peak_bytes is None


_SIZE = 100_000_000
_filled = jax.jit(lambda: jax.numpy.arange(_SIZE // 4, dtype="float32"))


def _in_a_cycle():
    (cycle := [np.ones(_SIZE, np.uint8)]).append(cycle)
    return 0


@pytest.mark.slow
@pytest.mark.skipif(not gauges._RESET.exists(), reason="needs Linux's peak of resident memory")
@pytest.mark.parametrize(
    "work",
    [
        pytest.param(lambda: np.ones(_SIZE, np.uint8), id="NumPy, returned"),
        pytest.param(lambda: np.ones(_SIZE, np.uint8).max(), id="NumPy, temporary"),
        pytest.param(lambda: [np.ones(_SIZE // 2000, np.uint8) for _ in range(2000)], id="small"),
        pytest.param(_in_a_cycle, id="NumPy, left in a cycle"),
        pytest.param(lambda: _filled(), id="JAX, returned"),
        pytest.param(lambda: _filled()[5], id="JAX, temporary"),
        pytest.param(lambda: np.asarray(_filled()), id="JAX, seen by NumPy"),
        pytest.param(
            lambda: jax.device_put(transfers.padded(np.ones(1), _SIZE // 8, 1).view(np.int32)),
            id="NumPy, adopted by JAX",
        ),
    ],
)
def test_identical_variants_have_the_memory_that_they_allocate(work, race, on_cpu):
    found = race({str(n): Variant(work, 1, answer=lambda _: 0) for n in range(8)})
    peaks = [each.typical("peak_bytes") for each in found.values()]
    assert peaks == pytest.approx([_SIZE] * 8, rel=0.1)


def test_every_run_is_waited_for(race):
    runs, waits = [], []

    class Result:
        def block_until_ready(self):
            waits.append(self)

    race({"a": Variant(lambda: runs.append(0) or Result(), 1, answer=lambda _: 0)})
    assert len(waits) == len(runs) > 3


def test_compilation_and_transfers_stand_apart(race):
    variant = Variant(jax.jit(lambda x: x * 37), lambda result: len(result), (np.arange(3),))
    cold, warm = (race({"a": variant})["a"] for _ in range(2))
    assert cold.typical("compilation") > warm.typical("compilation") == 0
    assert None not in (cold.typical("to_device"), cold.typical("to_host"))
    assert cold.items == 3


@pytest.mark.parametrize(("peak", "expected"), [(900, 800), (500, None)])
def test_an_accelerators_peak_counts_only_if_the_work_raised_it(peak, expected, monkeypatch):
    stats = iter([{"bytes_in_use": 100, "peak_bytes_in_use": size} for size in (500, peak)])
    monkeypatch.setattr(
        gauges.devices, "current", lambda: SimpleNamespace(memory_stats=stats.__next__)
    )
    with gauges.device_memory(process := Process(), "gpu"):
        pass
    assert process.peak_bytes == expected


def test_an_accelerator_has_its_own_sizes_in_a_full_run(tmp_path):
    benches = [Bench("", d, s, tmp_path, print) for d in ("cpu", "gpu") for s in ("quick", "full")]
    assert [bench.pick(1, 2, 3, 4) for bench in benches] == [2, 3, 2, 4]


def test_scoring_as_an_accelerator_does_it_agrees(race):
    ways = {str(there): scoring(build("mle"), STREAM, there) for there in (False, True)}
    assert [m.status for m in race(ways).values()] == ["ok", "ok"]


@pytest.mark.parametrize("rows", [1, 7])
def test_batches_of_sentences_keep_every_sentence_whole(rows):
    text = corpus.generate(2000)
    lengths = text.lengths[:60]
    batches, places = loops.bucketed(text, lengths.sum(), rows)
    np.testing.assert_array_equal(
        np.concatenate(batches, None)[places], text.stream[: sum(lengths)]
    )
    real = [(int((row != PAD).sum()), len(row)) for batch in batches for row in batch]
    assert sorted(length for length, _ in real if length) == sorted(lengths)
    assert all(width < 2 * length for length, width in real if length)
    assert max(map(len, batches)) == rows


def test_an_eager_model_runs_its_queries_an_operation_at_a_time():
    model, ids = jax.eval_shape(SMALL.model), np.zeros(5, np.int32)

    def operations(query):
        return len(jax.make_jaxpr(query)(model).eqns)

    jitted = operations(lambda model: model.next_log_probs(ids))
    assert operations(lambda model: loops.eager(model).next_log_probs(ids)) > jitted + 5


def test_the_large_network_lowers_for_a_gpu_with_its_products_in_bfloat16():
    def train(stream):
        return neural.train_pure(
            LARGE.model(), stream, jax.random.key(0), LARGE.recipe()
        ).model.params

    stream = jax.ShapeDtypeStruct((2 * LARGE.batch,), np.int32)
    text = jax.export.export(jax.jit(train), platforms=["cuda"])(stream).mlir_module()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) >= 6  # a forward and two backward for each layer
    assert not any("f32" in line for line in products)
