"""A GPU gives the CPU's answers, with the optimiser and the matmul precision that users have.

The corpus is long enough for XLA's radix sort, which starts at 2**17 keys. Without a GPU these
tests skip, unless `JAXLM_TUNING=gpu` asks to rehearse them with a second CPU device in its place.
"""

import contextlib
import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import mixtures, neural, ngram
from jaxlm.runtime import devices, tuning
from tests.cli.running import run
from tests.models import HELD_OUT, build

pytestmark = pytest.mark.gpu

WORDS = jaxlm.Alphabet(5000, unknown=1)
RANDOM = np.random.default_rng(0)
ZIPF = (WORDS.size ** RANDOM.random(600_000)).astype(np.int32) - 1
LETTERS = (28 ** RANDOM.random(20_000)).astype(np.int32) - 1
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def gpu(optimised):
    if jax.default_backend() == "gpu":
        device = jax.devices()[0]
    elif os.environ.get("JAXLM_TUNING") == "gpu":
        device = jax.devices("cpu")[1]
    else:
        pytest.skip("JAX finds no GPU")
    with jax.default_device(device), jax.default_matmul_precision(None):
        yield device


@pytest.fixture
def card(gpu):
    if gpu.platform != "gpu":
        pytest.skip("this needs a real card")
    return gpu


@contextlib.contextmanager
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]), tuning.using(tuning.CPU):
        yield


@functools.cache
@on_cpu()
def cpu_counts(order):
    return ngram.count(ZIPF, WORDS, order)


@functools.cache
@on_cpu()
def cpu_model():
    return ngram.estimate(cpu_counts(5))


def moved(tree):
    return jax.device_put(jax.device_get(tree))


def assert_same(found, expected, gpu):
    assert {leaf.device for leaf in jax.tree.leaves(found)} == {gpu}
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.parametrize("fused_rows", [0, 2**30])
def test_counting_and_smoothing(fused_rows, gpu, tune):
    tune(fused_rows=fused_rows)
    counts = ngram.count(jax.device_put(ZIPF), WORDS, 5)
    assert_same(counts, cpu_counts(5), gpu)
    close = functools.partial(np.testing.assert_allclose, rtol=0, atol=2e-5)
    jax.tree.map(close, ngram.estimate(counts), cpu_model())


def test_chunks_merge_on_the_device(gpu, monkeypatch):
    expected, seen = cpu_counts(3), []
    monkeypatch.setattr("jaxlm.ngram.counting.runs.merge_on_host", None)
    assert_same(ngram.count(ZIPF, WORDS, 3, memory=20 << 20, report=seen.append), expected, gpu)
    assert len(seen) == 3


def test_counting_on_a_mesh(gpu):
    mesh = jax.make_mesh((jax.device_count(),), ("devices",))
    assert_same(ngram.count(ZIPF, WORDS, 3, mesh=mesh), cpu_counts(3), gpu)


def test_scoring_from_the_host_and_from_the_device():
    stream = np.tile(ZIPF[::-1], 8)  # two blocks
    with on_cpu():
        expected = jaxlm.score_tokens(cpu_model(), stream)
    model = moved(cpu_model())
    for ids in stream, jax.device_put(stream):
        np.testing.assert_allclose(jaxlm.score_tokens(model, ids), expected, atol=1e-5)


@pytest.mark.parametrize(
    "name", ["katz", "packed", "suffixes", "gated", "topics", "mlp-triggers", "loglinear-triggers"]
)
def test_building_and_scoring_other_kinds(name):
    with on_cpu():
        expected = jaxlm.score_tokens(build(name), HELD_OUT)
    np.testing.assert_allclose(jaxlm.score_tokens(build(name), HELD_OUT), expected, atol=2e-2)


def test_sampling_a_count_model():
    with on_cpu():
        expected = np.asarray(jaxlm.sample(cpu_model(), moved(KEY), 2000, max_length=30))
    found = np.asarray(jaxlm.sample(moved(cpu_model()), moved(KEY), 2000, max_length=30))
    # The two devices may round `exp` differently, which moves a rare draw to its neighbour.
    assert (found == expected).all(axis=1).mean() > 0.98


def test_samples_of_a_network_do_not_depend_on_their_number():
    model = jax.tree.map(lambda x: 3 * x, neural.feed_forward(moved(KEY), WORDS))
    many = np.asarray(jaxlm.sample(model, moved(KEY), 64, max_length=1000))
    np.testing.assert_array_equal(jaxlm.sample(model, moved(KEY), 1, max_length=1000), many[:1])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("bfloat16", 1e-2)])
def test_training(dtype, tolerance):
    def train():
        key = moved(KEY)
        recipe = neural.Recipe(epochs=2, batch_size=1024, learning_rate=1e-3, unigram_start=False)
        model = neural.feed_forward(key, jaxlm.Alphabet(27), context=3, hidden=64, dtype=dtype)
        found = neural.train(model, LETTERS, key, recipe, LETTERS[:2000])
        return np.append(found.train_loss, found.valid_loss)

    with on_cpu():
        expected = train()
    assert expected[-1] < expected[0] - 0.1
    np.testing.assert_allclose(train(), expected, rtol=tolerance)


@functools.cache
@on_cpu()
def byte_model():
    data = bytes((97 + LETTERS).tolist()).replace(b"d", b"\n")
    tokenizer, stream = jaxlm.tokenize(data, unit="byte")
    return data, tokenizer, ngram.estimate(ngram.count(stream, tokenizer.alphabet, 3))


def test_a_count_model_compresses_to_the_same_bytes():
    data, tokenizer, model = byte_model()
    with on_cpu():
        expected = jaxlm.compress(jaxlm.TextModel(model, tokenizer), data)
    text_model = jaxlm.TextModel(moved(model), tokenizer)
    assert jaxlm.compress(text_model, data) == expected
    assert jaxlm.decompress(text_model, expected) == data


def test_a_cache_and_a_network_compress_repeatably():
    data, tokenizer, model = byte_model()
    network = neural.feed_forward(moved(KEY), tokenizer.alphabet, context=3, hidden=32)
    parts = [moved(model), mixtures.cache(tokenizer.alphabet, 500), network]
    text_model = jaxlm.TextModel(mixtures.mix(parts, weights=[0.6, 0.3, 0.1]), tokenizer)
    packed = jaxlm.compress(text_model, data)
    assert jaxlm.compress(text_model, data) == packed
    assert jaxlm.decompress(text_model, packed) == data


def test_the_commands_count_and_save_the_same_model(card, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("ids.npy", ZIPF)
    flags = "--order", 3, "--json"
    assert run("count", "ids.npy", "--out", "counts", *flags).rows[0]["device"].startswith("gpu")
    (record,) = run("train", "ngram", "counts", "--out", "model.jaxlm", *flags).rows
    assert record["device"] == devices.describe(card)
    with on_cpu():
        found, expected = jaxlm.TextModel.load("model.jaxlm").model, ngram.estimate(cpu_counts(3))
        np.testing.assert_allclose(found.log_probs(ZIPF), expected.log_probs(ZIPF), atol=2e-5)


def test_free_memory_leaves_out_what_another_process_holds(card):
    limit = card.memory_stats()["bytes_limit"]
    hold = "import jax; jax.numpy.zeros(1).block_until_ready(); print(flush=True); input()"
    half = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold], env=os.environ | half, **pipes) as other:
        other.stdout.readline()
        free = devices.free_memory()
        other.communicate(b"\n")
    assert 0 < free < 0.7 * limit


def test_counting_falls_back_to_chunks_when_the_card_is_full(card):
    """JAX may use 200 MB, and jaxlm is told that there is far more."""
    script = """
import numpy as np, jaxlm, jaxlm.runtime.devices
jaxlm.runtime.devices.free_memory = lambda: 2**34
ids, seen = np.arange(6_000_000, dtype=np.int32) % 1000, []
counts = jaxlm.ngram.count(ids, jaxlm.Alphabet(1000), 3, report=seen.append)
assert counts.sizes.tolist() == [1000, 1001, 999], counts.sizes
assert len(seen) > 1
"""
    share = 200e6 / (card.memory_stats()["bytes_limit"] / 0.75)
    environment = os.environ | {"XLA_PYTHON_CLIENT_MEM_FRACTION": str(share)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
