from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm import ngram
from jaxlm.inference import blocks
from jaxlm.runtime import transfers
from tests.models import ALPHABET, STREAM, TOKENIZER, build


def test_ids_on_the_device_stay_there():
    stream = jnp.asarray(STREAM)
    assert transfers.checked_corpus(stream, ALPHABET) is stream
    model = ngram.estimate(ngram.count(stream, ALPHABET, 3))
    expected = build("modified-kneser-ney").log_probs(STREAM)
    np.testing.assert_array_equal(model.log_probs(STREAM), expected)


@pytest.mark.parametrize("ids", [[1, ALPHABET.size], [1, -2], [-1], []])
def test_bad_ids_on_the_device_are_refused(ids):
    with pytest.raises(jaxlm.InputError, match=r"is outside 0 to|holds no tokens"):
        ngram.count(jnp.array(ids, jnp.int32), ALPHABET, 2)


def test_a_model_saved_through_pinned_memory_is_the_same_file(tmp_path, monkeypatch, tune):
    model = jaxlm.TextModel(build("kneser-ney"), TOKENIZER)
    model.save(tmp_path / "direct")
    tune(stage_bytes=4 * 7, direct_bytes=0)
    monkeypatch.setattr(transfers, "_block", cut := mock.Mock(wraps=transfers._block))
    model.save(tmp_path / "staged")
    assert len({id(call.args[0]) for call in cut.mock_calls}) == 11
    assert (tmp_path / "staged").read_bytes() == (tmp_path / "direct").read_bytes()


@pytest.mark.parametrize("name", ["kneser-ney", "mixture"])
def test_scoring_cuts_ids_on_the_device_and_stages_the_scores(name, monkeypatch, tune):
    model, stream = build(name), np.tile(np.append(STREAM, np.int32(jaxlm.PAD)), 9)
    expected = jaxlm.score_tokens(model, stream), jaxlm.evaluate(model, stream).log_likelihood
    tune(direct_bytes=0, stage_bytes=1 << 10, scoring_tile=None, working_set=1 << 12)
    monkeypatch.setattr(blocks, "with_context", None)
    monkeypatch.setattr(jax, "device_put", put := mock.Mock(wraps=jax.device_put))
    ids = jnp.asarray(stream)
    np.testing.assert_allclose(jaxlm.score_tokens(model, ids), expected[0], atol=1e-5)
    assert "pinned_host" in {getattr(call.args[-1], "memory_kind", "") for call in put.mock_calls}
    assert jaxlm.evaluate(model, ids).log_likelihood == pytest.approx(expected[1])
    assert jaxlm.score_sentences(model, ids).log_prob.sum() == pytest.approx(expected[1])
    with pytest.raises(jaxlm.InputError, match="is outside 0 to"):
        jaxlm.score_tokens(model, ids + 1)


def test_ids_on_another_device_than_the_model_go_through_the_host(on_cpu, tune):
    model, (here, there, *_) = build("kneser-ney"), jax.devices("cpu")
    tune(direct_bytes=0, scoring_tile=None)
    scores = jaxlm.score_tokens(jax.device_put(model, there), jax.device_put(STREAM, here))
    np.testing.assert_allclose(scores, model.log_probs(STREAM), atol=1e-6)
