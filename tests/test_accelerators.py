"""The code lowers for accelerators. Nothing here runs on one."""

import re

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import neural, ngram
from tests.models import ALPHABET, STREAM, build

KEY = jax.random.key(0)


def lower(function, platform, *arguments):
    exported = jax.export.export(jax.jit(function), platforms=[platform])(*arguments)
    assert exported.platforms == (platform,)
    text = exported.mlir_module()
    assert "callback" not in text
    assert "f64" not in text
    return text


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
class TestLowering:
    def test_counting_sorts_one_unsigned_key(self, platform):
        """That is the form which XLA gives to the radix sort on every NVIDIA card."""
        text = lower(
            lambda ids: ngram.estimate(ngram.count_padded(ids, ALPHABET, 4)), platform, STREAM
        )
        sorts = re.findall(r'"stablehlo.sort"\((.*?)\).*?\^bb0\((.*?)\):\n(.*?)return', text, re.S)
        assert sorts
        for operands, arguments, comparator in sorts:
            assert "," not in operands
            assert arguments.count("tensor<ui64>") == 2
            assert re.findall(r"stablehlo\.(\w+ *\w*)", comparator)[0].split() == ["compare", "LT"]

    @pytest.mark.parametrize("name", ["modified-kneser-ney", "mlp-bfloat16"])
    def test_scoring_and_sampling(self, platform, name):
        assert "gather" in lower(lambda m, ids: m.log_probs(ids), platform, build(name), STREAM)

        assert "gather" in lower(jaxlm.score_next, platform, build(name), STREAM[None])

        def sample(model, key, prompt):
            return jaxlm.sample(model, key, 4, prompt=prompt, top_k=3, top_p=0.9)

        assert "while" in lower(sample, platform, build(name), KEY, STREAM[:2])

    def test_drawing_from_a_count_model_has_no_inner_loop(self, platform):
        sampler = build("mle").fast_sampler()
        arguments = sampler, KEY, sampler.start(STREAM)
        assert "stablehlo.while" not in lower(type(sampler).attempt, platform, *arguments)
        assert "while" in lower(lambda m, key: jaxlm.sample(m, key), platform, build("mle"), KEY)

    def test_training(self, platform):
        def train(model, stream, key):
            return neural.train_pure(model, stream, key, neural.Recipe(batch_size=8), stream).model

        assert "dot_general" in lower(train, platform, build("mlp"), STREAM, KEY)


@pytest.mark.slow
def test_works_in_64_bit_mode():
    expected = build("modified-kneser-ney").log_probs(STREAM)
    with jax.enable_x64(True):
        counts = ngram.count(STREAM, ALPHABET, 3)
        model = ngram.estimate(counts)
        np.testing.assert_allclose(jaxlm.score_tokens(model, STREAM), expected, atol=1e-6)
        assert jaxlm.sample(model, KEY, 2, top_p=0.9).dtype == np.int32
        assert ngram.fit(counts, ngram.AddK(), STREAM).k.shape == (3,)
        assert neural.train(build("mlp"), STREAM, KEY, valid=STREAM).epochs == 7
        assert neural.train_pure(build("mlp"), STREAM, KEY, valid=STREAM).epochs == 7
