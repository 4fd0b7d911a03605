"""A loaded model reaches its device once, when it is first needed."""

import copy
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import ngram
from jaxlm.io import container
from jaxlm.ngram import tables
from jaxlm.ngram.columns import MISSING
from jaxlm.runtime import devices, tuning
from tests.models import HELD_OUT, TOKENIZER, build

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=["model.jaxlm", "model.arpa"])
def path(request, tmp_path):
    jaxlm.TextModel(build("kneser-ney"), TOKENIZER).save(tmp_path / request.param)
    return tmp_path / request.param


def places(model):
    return {device for leaf in jax.tree.leaves(model) for device in leaf.devices()}


def test_the_model_is_placed_once(path):
    lm = jaxlm.TextModel.load(path)
    twin, model = copy.copy(lm), lm.model
    assert places(model) == {devices.current()}
    lm.score("a cat")
    assert lm.model is twin.model is model


def test_a_cpu_shares_the_tables_with_the_host(path, on_cpu):
    lm = jaxlm.TextModel.load(path)
    addresses = [table.ctypes.data for table in jax.tree.leaves(lm.peek_model())]
    assert [table.unsafe_buffer_pointer() for table in jax.tree.leaves(lm.model)] == addresses


def test_the_first_use_may_be_under_jit_or_a_mesh(path, mesh):
    traced, meshed = (jaxlm.TextModel.load(path) for _ in range(2))
    scores = jax.jit(lambda ids: traced.model.log_probs(ids))(HELD_OUT)
    np.testing.assert_array_equal(traced.model.log_probs(HELD_OUT), scores)
    with jax.set_mesh(mesh):
        jax.eval_shape(lambda: meshed.model)
    assert places(meshed.model) == places(traced.model)


def test_the_device_is_the_one_chosen_at_loading(path):
    with jax.default_device(second := jax.devices("cpu")[1]):
        lm = jaxlm.TextModel.load(path)
    assert places(lm.model) == {second}


def test_a_model_that_does_not_fit_is_refused_and_kept(path, monkeypatch):
    lm = jaxlm.TextModel.load(path)
    with monkeypatch.context() as patch, tuning.using(tuning.H100):
        patch.setattr(devices, "free_memory", lambda: 100)
        with pytest.raises(jaxlm.InputError, match="Out of memory: the model on"):
            lm.score("a cat")
    assert lm.score("a cat").tokens == [3]


def test_a_text_model_is_immutable_and_keeps_the_model_that_it_is_given():
    lm = jaxlm.TextModel(model=(model := jax.device_get(build("mle"))), tokenizer=TOKENIZER)
    assert lm.model is model
    for name in "model", "tokenizer", "notes":
        with pytest.raises(AttributeError):
            setattr(lm, name, getattr(lm, name))
    with pytest.raises(TypeError, match="model"):
        jaxlm.TextModel(tokenizer=TOKENIZER)


@pytest.mark.parametrize("name", ["ngram", "bytes", "ids"])
def test_a_pickle_holds_no_jax_array_even_after_use(name):
    lm = jaxlm.TextModel.load(STORED / f"{name}-v1.jaxlm")
    expected = lm.score("2 3", bos=False).log_prob
    pickled = pickle.dumps(lm)
    assert b"jax._src" not in pickled
    np.testing.assert_array_equal(pickle.loads(pickled).score("2 3", bos=False).log_prob, expected)


def test_classifiers_and_open_vocabularies_are_pickled_after_use():
    classifier = jaxlm.Classifier.load(STORED / "classifier-v1.jaxlm")
    scorer = jaxlm.OpenVocabulary(jaxlm.TextModel(build("kneser-ney"), TOKENIZER))

    def answers(classifier, scorer):
        return [*classifier.predict(["good"]).probability, *scorer.score("a <unk> fox").log_prob]

    expected = answers(classifier, scorer)
    pickled = pickle.dumps((classifier, scorer))
    assert b"jax._src" not in pickled
    assert answers(*pickle.loads(pickled)) == expected


def test_a_file_that_calls_its_model_lopsided_still_opens(tmp_path):
    header, arrays = container.read(STORED / "ngram-v1.jaxlm")
    header["model"]["lopsided"] = True
    container.write(tmp_path / "model", header, arrays)
    models = (
        jaxlm.TextModel.load(p).model for p in (tmp_path / "model", STORED / "ngram-v1.jaxlm")
    )
    assert jax.tree.all(jax.tree.map(np.array_equal, *models))


def test_the_host_finds_the_rows_that_the_device_does():
    rng = np.random.default_rng(0)
    stream = rng.zipf(1.3, 150_000).clip(max=3000).astype(np.int32) - 1
    (index,) = ngram.count(stream, jaxlm.Alphabet(3000), 2).indexes
    contexts, tokens = rng.permutation(stream) - 1, rng.permutation(stream)
    expected = jax.jit(type(index).find)(index, contexts, tokens)
    assert 0.1 < np.mean(expected == MISSING) < 0.9
    np.testing.assert_array_equal(tables.find_rows(index, contexts, tokens), expected)
