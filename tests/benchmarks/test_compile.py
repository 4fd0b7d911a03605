"""What the programs hold when compiled for an H100, and that each check of them can fail."""

import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from benchmarks.compiling import blanks, hlo, jobs, results, table, targets
from benchmarks.compiling.rehearsal import Plan, Rehearsal
from jaxlm import mixtures, neural, ngram, suffixes
from jaxlm.bench.shapes import LARGE
from jaxlm.ngram.counting import counts
from jaxlm.runtime import tuning

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "benchmarks/compiled/h100.json"
# A comparator sort of rows up to this long runs within a block's shared memory.
SHORT_ROW = 1 << 10
KEYS = 1 << 20
# One forward and two backward products for each layer.
LARGE_FLOPS = LARGE.flops_per_token * LARGE.batch


def command(*arguments, prelude="pass"):
    code = f"import runpy; {prelude}; runpy.run_module('benchmarks', run_name='__main__')"
    line = [sys.executable, "-c", code, "compile", *map(str, arguments)]
    return subprocess.run(line, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture(scope="module")
def plugin():
    try:
        targets.versions()
    except jaxlm.InputError as error:
        (pytest.fail if os.environ.get("JAXLM_REQUIRE_CUDA_PLUGIN") else pytest.skip)(str(error))


@pytest.fixture(scope="module")
def compiled(plugin, tmp_path_factory):
    """One run of the command, which replaces an earlier report and the table of a page."""
    out, page = (tmp_path_factory.mktemp("compiled") / name for name in ("h100.json", "page.md"))
    results.save(earlier := results.Report("another card", {"jax": "0"}, []), out)
    page.write_text(f"Before.\n\n{table.markdown(earlier)}\n\nAfter.\n")
    done = command("--target", "h100", "--out", out, "--page", page)
    assert done.returncode == 0, done.stderr
    return results.load(out), done.stdout, page.read_text()


@pytest.fixture(scope="module")
def programs(compiled):
    return compiled[0].programs


@pytest.fixture(scope="module")
def controls(plugin):
    """The compiler must start before JAX does, so it gets a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(compile_controls).result()


def compile_controls():
    """Programs whose contents are known, and programs with the faults that the tests look for."""
    target = targets.find("h100")
    cards = targets.start(target)
    there = jax.sharding.make_single_device_sharding(cards[0])
    ints, floats = (jax.ShapeDtypeStruct((KEYS,), x, sharding=there) for x in ("int32", "float32"))
    left, right = (
        jax.ShapeDtypeStruct(shape, "bfloat16", sharding=there)
        for shape in ((4096, 1024), (1024, 1024))
    )

    def text(function, *shapes, **options):
        return jax.jit(function).lower(*shapes).compile(options).as_text()

    def products(x, w):
        return jax.lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=7)[0]

    def add(values, places):
        return jax.ops.segment_sum(values, places, 100)

    found = {
        "one key": text(jnp.sort, ints),
        "two keys": text(lambda x, y: jax.lax.sort((x, y), num_keys=2), ints, ints),
        "rows": text(lambda x: jax.lax.sort((x, -x), dimension=0, num_keys=2), left),
        "float add": text(add, floats, ints),
        "integer add": text(add, ints, ints),
        "float set": text(lambda x, places: jnp.zeros(100).at[places].set(x), floats, ints),
        "triton": text(products, left, right),
        "cublas": text(products, left, right, xla_gpu_enable_triton_gemm=False),
    }
    rehearsal = Rehearsal(target._replace(tuning=replace(tuning.H100, most_logits=1 << 28)), cards)
    with rehearsal.installed():
        ids, other = (blanks.on_device(ints, jax.devices()[0]) for _ in range(2))
        with rehearsal.job("held"), rehearsal.planning(Plan("the ids alone", ids.nbytes + 4096)):
            counts.histogram(ids, 100)
        del ids, other
        jobs.train(rehearsal, "blocked", LARGE, 2)
    return found | {"held": rehearsal.programs[0], "blocked": rehearsal.programs[1:]}


def flops_of_steps(programs):
    return {each.flops for each in programs if each.steps}


def test_every_large_sort_is_a_radix_sort(programs):
    large = [(each, x) for each in programs for x in each.contents.sorts if x.size > SHORT_ROW]
    assert {each.job for each, _ in large} >= {
        "count at once",
        "count in chunks",
        "count on a mesh",
        "index",
    }
    assert [(each.job, each.name) for each, sort in large if not sort.radix] == []


def test_a_sort_by_two_keys_is_seen_as_not_radix(controls):
    assert hlo.read(controls["one key"]).sorts == [hlo.Sort(KEYS, radix=True)]
    assert hlo.read(controls["two keys"]).sorts == [hlo.Sort(KEYS, radix=False)]
    assert hlo.read(controls["rows"]).sorts == [hlo.Sort(4096, radix=False, rows=1024)]


def test_the_large_network_computes_its_logits_once(programs):
    assert pytest.approx(7.42e12, rel=1e-3) == LARGE_FLOPS
    assert flops_of_steps(x for x in programs if x.job == "train, large network") == {LARGE_FLOPS}


def test_the_blocked_softmax_is_seen_to_compute_them_twice(controls):
    shape = LARGE
    logits = 2 * shape.batch * shape.hidden * shape.vocabulary
    assert flops_of_steps(controls["blocked"]) == {LARGE_FLOPS + logits}


@pytest.mark.parametrize("library", ["triton", "cublas"])
def test_products_are_counted_in_every_trip_of_a_loop(controls, library):
    assert f"__{library}" in controls[library]
    found = hlo.read(controls[library])
    assert (found.loops, found.matmul_flops) == ([7], 7 * 2 * 4096 * 1024 * 1024)


def test_planned_memory_covers_the_compilers(programs):
    planned = [each for each in programs if each.job.startswith(("count", "train", "index"))]
    assert {each.memory.plan for each in planned} == {
        "count.planned_bytes",
        "token_bytes",
        "MERGE_BYTES",
        "MODEL_BYTES",
        "steps.planned_bytes",
        "sorting.planned_bytes",
    }
    assert [(x.job, x.name, x.memory) for x in planned if x.memory.peak > x.memory.planned] == []


def test_the_peak_includes_arrays_that_the_program_does_not_read(controls, programs):
    memory = controls["held"].memory
    assert memory.total < memory.planned < memory.peak == memory.total + 4 * KEYS
    # Smoothing does not read the indexes, which take more than 8 bytes an n-gram.
    smoothing = [x.memory for x in programs if x.name.endswith("._smooth")]
    assert min(x.peak - x.total for x in smoothing) > 8 * sum(jobs.SIZES)


def test_only_training_has_a_float_atomic(programs):
    exact = [each for each in programs if not each.job.startswith("train")]
    kinds = {re.match(r"\w+", each.job)[0] for each in exact}
    assert kinds == {"count", "score", "sample", "decode", "code", "index", "search"}
    assert [(each.job, each.name) for each in exact if each.contents.float_atomics] == []


def test_a_float_scatter_add_is_seen_as_atomic(controls):
    found = [hlo.read(controls[name]) for name in ("float add", "integer add", "float set")]
    assert [each.float_atomics for each in found] == [1, 0, 0]
    assert found[0].kernels == 2  # the zeros, and the scatter


def test_no_program_of_a_real_run_is_missing(programs, mesh):
    stream = np.random.default_rng(0).integers(256, size=300_000, dtype=np.int32)
    tokenizer, key, short = jaxlm.Tokenizer("byte"), jax.random.key(0), stream[:3000]
    alphabet, recipe = tokenizer.alphabet, neural.Recipe(epochs=1)

    def estimate(**options):
        return ngram.estimate(ngram.count(short, alphabet, 3, **options))

    with tuning.using(tuning.H100):
        model, network = estimate(), neural.feed_forward(key, alphabet, context=2, hidden=8)
        mixture = mixtures.Mixture((model, mixtures.cache(alphabet, 8), network), jnp.ones(3))
        work = {
            "count at once": estimate,
            "count in chunks": lambda: estimate(memory=1 << 17),
            "count on a mesh": lambda: estimate(mesh=mesh),
            "score, 5-gram": lambda: jaxlm.score_tokens(model, jax.device_put(stream)),
            "sample, 5-gram": lambda: jaxlm.sample(model, key, 4),
            "index": lambda: suffixes.build(short, alphabet),
            "train, small network": lambda: neural.train(network, short, key, recipe),
            "score, small network": lambda: jaxlm.score_tokens(network, short),
            "sample, small network": lambda: jaxlm.sample(network, key, 4),
            "code, 5-gram": lambda: jaxlm.compress(jaxlm.TextModel(model, tokenizer), b"abc"),
            "code, mixture": lambda: jaxlm.compress(jaxlm.TextModel(mixture, tokenizer), b"abc"),
        }
        for job, run in work.items():
            listed = {each.name.rpartition(".")[2] for each in programs if each.job == job}
            real = compiled_by(run)
            assert real & listed, job
            # A single operation outside `jit` is compiled under its name in JAX.
            others = {x for x in real - listed if not (hasattr(jnp, x) or hasattr(jax.lax, x))}
            assert others == set(), job


def compiled_by(run):
    names = set()

    def listen(event, _seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.add(re.sub(r"^jit\((.*)\)$", r"\1", fun_name))

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        run()
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    return names


def test_the_table_is_printed_and_put_into_the_page(compiled):
    report, printed, page = compiled
    assert printed.startswith("Compiled, not measured: NVIDIA H100")
    assert printed == table.markdown(report) + "\n"
    assert page == f"Before.\n\n{printed}\nAfter.\n"


def test_the_docs_show_the_saved_report():
    page = (ROOT / "docs/accelerators.md").read_text()
    assert table.PATTERN.findall(page) == [table.markdown(results.load(SAVED))]


def test_without_the_plugin_it_says_what_to_install(tmp_path):
    hide = (
        "import importlib.metadata as m; real = m.version; "
        "m.version = lambda name: real(name.replace('jax-cuda13', 'not-installed'))"
    )
    done = command("--out", tmp_path / "h100.json", prelude=hide)
    assert done.returncode == 1
    assert re.fullmatch(r"error: .*pjrt is missing.*pip install '\.\[compile\]'.*\n", done.stderr)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("others", "plugin"), [("0.12.2", "0.12.1"), ("0.11.2", "0.11.2")])
def test_unsuitable_versions_are_refused(monkeypatch, others, plugin):
    monkeypatch.setattr(metadata, "version", lambda name: plugin if "cuda" in name else others)
    monkeypatch.setattr(jax, "__version_info__", tuple(map(int, others.split("."))))
    with pytest.raises(jaxlm.InputError, match=f"has jax {others}.*pip install"):
        targets.versions()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target a100 --out {0}/new.json", "choose one of h100"),
        ("--out {0}/absent/new.json", "Cannot write"),
        ("--out {0}", "is a folder"),
        ("--out {0}/other.json", "is not a report"),
        ("--out {0}/new.json --page {0}/other.json", "must hold one table"),
    ],
)
def test_bad_arguments_are_refused_and_change_no_file(tmp_path, arguments, message):
    (other := tmp_path / "other.json").write_text(content := '{"programs": []}')
    done = command(*(word.format(tmp_path) for word in arguments.split()))
    assert done.returncode == 1
    assert re.fullmatch(f"error: .*{message}.*\n", done.stderr)
    assert ([*tmp_path.iterdir()], other.read_text()) == ([other], content)
