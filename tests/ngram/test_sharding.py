import pickle
import re
import socket
import subprocess
import sys
from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import mixtures, ngram
from jaxlm.ngram.index import mulhi
from jaxlm.ngram.sharding import gathered
from jaxlm.runtime import devices
from jaxlm.storage import model_file
from jaxlm.storage.arpa_tokens import TokenOptions
from jaxlm.text.words import Normalizer
from tests.models import ALPHABET, TOKENIZER, build

# Enough n-grams to reach most devices, in tables of the size that other tests compile for.
TRAIN, TEST = np.random.default_rng(0).integers(ALPHABET.size, size=(2, 250), dtype=np.int32)
TRAIN[-1] = ALPHABET.boundary
WORDS = TokenOptions(None, None, Normalizer(False, None))


@cache
def whole():
    return ngram.estimate(ngram.count(TRAIN, ALPHABET, 3))


def scores(model):
    """In blocks of a shape that other tests compile for."""
    return jaxlm.score_tokens(model, TEST, block_size=4)


def assert_same(model, other):
    jax.tree.map(np.testing.assert_array_equal, gathered(model), other)


def is_split(model):
    return all(x.addressable_shards[0].data.size * 4 == x.size for x in jax.tree.leaves(model))


@pytest.fixture
def sharded(mesh):
    return ngram.shard(whole(), mesh)


@pytest.mark.slow
def test_the_answers_are_those_of_one_device(sharded):
    assert is_split(sharded)
    assert (whole().sizes[1:] > np.array([1, 2]) * len(whole().stored_log_probs[1]) // 4).all()
    keys = [jax.random.key(n) for n in range(20)]
    for ask in (
        lambda model: model.sizes,
        scores,
        lambda model: scores(model.without_start()),
        lambda model: [jaxlm.next_log_probs(model, pair) for pair in TEST[:60].reshape(-1, 2)],
        lambda model: [jaxlm.sample(model, key, 10, max_length=9) for key in keys],
    ):
        np.testing.assert_array_equal(ask(sharded), ask(whole()))


def test_high_products_are_exact_on_a_mesh(mesh):
    x, y = np.random.default_rng(0).integers(2**32, size=(2, 1000), dtype=np.uint32)
    x[0] = y[0] = 2**32 - 1
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(jax.jit(mulhi)(x, y), x.astype(np.uint64) * y >> 32)


@pytest.mark.usefixtures("on_cpu")
def test_no_device_holds_a_whole_table(sharded):
    """Compiled for tables of a million rows, every array is at most one device's share."""
    rows, share = 1 << 20, 1 << 18

    def grown(table):
        padded = jax.ShapeDtypeStruct((rows,), table.padded.dtype, sharding=table.padded.sharding)
        return replace(table, padded=padded, rows=rows - 1) if len(table) > 200 else table

    def answers(model):
        sampler = model.fast_sampler()
        drawn = sampler.attempt(jax.random.key(0), jax.numpy.array([3, 5]))
        return model.next_log_probs(TEST[:2]), drawn

    large = jax.tree.map(grown, sharded, is_leaf=lambda node: hasattr(node, "padded"))
    program = jax.jit(answers).lower(large).compile().as_text()
    lengths = {int(n) for n in re.findall(r"[sfu]32\[(\d+)", program)}
    assert share <= max(lengths) <= share + 1


@pytest.mark.parametrize("name", ["model.jaxlm", "model.arpa"])
def test_a_file_is_the_same_and_is_sharded_only_if_it_must_be(
    name, sharded, mesh, tmp_path, monkeypatch
):
    path, other = tmp_path / name, tmp_path / f"other-{name}"
    model_file.save(path, sharded, TOKENIZER, {})
    model_file.save(other, whole(), TOKENIZER, {})
    assert path.read_bytes() == other.read_bytes()
    plain = jaxlm.TextModel.load(path, mesh=mesh).model
    assert all(leaf.devices() == {devices.current()} for leaf in jax.tree.leaves(plain))

    monkeypatch.setattr("jaxlm.ngram.sharding._least_free", lambda mesh: 4000)
    loaded = jaxlm.TextModel.load(path, mesh=mesh).model
    assert is_split(loaded)
    assert_same(loaded, plain)
    monkeypatch.setattr("jaxlm.ngram.sharding._least_free", lambda mesh: 400)
    with pytest.raises(jaxlm.InputError, match=r"Out of memory: .* on 4 devices .* prune"):
        model_file.load(path, WORDS, None, mesh=mesh)


def test_a_pickle_holds_the_whole_tables(sharded):
    model, text_model = pickle.loads(pickle.dumps((sharded, jaxlm.TextModel(sharded, TOKENIZER))))
    for copy in model, text_model.model:
        np.testing.assert_array_equal(scores(copy), scores(whole()))


def test_pruning_and_mixing_keep_the_shards(sharded, mesh):
    pruned = ngram.prune_by_entropy(sharded, size=200)
    assert is_split(pruned)
    assert_same(pruned, ngram.prune_by_entropy(whole(), size=200))

    mixed, plain = (mixtures.mix([x, build("mle")], weights=[0.4, 0.6]) for x in (sharded, whole()))
    for model in mixed, ngram.shard(plain, mesh):
        assert is_split(model.models[0])
        assert_same(model, plain)
    np.testing.assert_array_equal(scores(mixed), scores(plain))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mesh: ngram.shard(mixtures.cache(ALPHABET, 6), mesh), "has n-gram tables"),
        (lambda mesh: ngram.shard(jax.tree.map(np.atleast_2d, whole()), mesh), "batch"),
        (lambda mesh: jax.jit(lambda model: ngram.shard(model, mesh))(whole()), "outside jit"),
    ],
)
def test_refusals(call, message, mesh):
    with pytest.raises(jaxlm.InputError, match=message):
        call(mesh)


@pytest.mark.slow
def test_two_processes_share_the_tables(tmp_path, on_cpu):
    script = """
import sys, jax, numpy as np, jaxlm
jax.config.update("jax_disable_most_optimizations", True)
address, own = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, own, coordinator_bind_address=address)
loaded = jaxlm.TextModel.load("model.jaxlm")
model = jaxlm.ngram.shard(loaded.model, jax.make_mesh((2,), ("hosts",)))
assert not any(leaf.is_fully_addressable for leaf in jax.tree.leaves(model))
jaxlm.TextModel(model, loaded.tokenizer).save(f"{own}.jaxlm")
np.save(f"{own}.npy", jaxlm.score_tokens(model, np.load("test.npy")))
"""
    jaxlm.TextModel(whole(), TOKENIZER).save(tmp_path / "model.jaxlm")
    np.save(tmp_path / "test.npy", TEST)
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [sys.executable, "-c", script, f"127.0.0.1:{free.getsockname()[1]}"]
    job = [subprocess.Popen([*command, own], cwd=tmp_path) for own in "01"]
    try:
        assert [process.wait(200) for process in job] == [0, 0]
    finally:
        for process in job:
            process.kill()
    for own in "01":
        assert (tmp_path / f"{own}.jaxlm").read_bytes() == (tmp_path / "model.jaxlm").read_bytes()
        np.testing.assert_array_equal(np.load(tmp_path / f"{own}.npy"), scores(whole()))
