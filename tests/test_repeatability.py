"""What a GPU would be asked to run gives the same bits on every call and for every batch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm import mixtures, neural
from jaxlm.applications.compression import coder
from jaxlm.applications.compression.predictors import exact_predictor
from tests.models import NAMES, NETWORKS, STREAM, build
from tests.test_accelerators import KEY, lower


def float_scatters(text):
    """The scatters that combine floating-point numbers, and do not just store them."""
    bodies = re.findall(r'"stablehlo.scatter".*?\^bb0(.*?)stablehlo.return', text, re.S)
    return [body for body in bodies if re.search(r"= stablehlo.*tensor<b?f\d+>", body)]


def test_a_float_scatter_is_recognised():
    def text(values):
        return lower(lambda x: jax.ops.segment_sum(x, STREAM, 3), "cuda", values)

    assert [len(float_scatters(text(STREAM.astype(kind)))) for kind in ("f4", "i4")] == [1, 0]


@pytest.mark.parametrize("name", NAMES)
def test_inference_has_no_float_scatter(name):
    """A GPU adds a scatter's updates in no fixed order."""

    def infer(model, stream, key):
        return (
            model.log_probs(stream),
            jaxlm.score_next(model, stream[None]),
            jaxlm.sample(model, key, 2),
            jaxlm.sample(model, key, 2, top_k=3, top_p=0.9),
        )

    assert not float_scatters(lower(infer, "cuda", build(name), STREAM, KEY))


@pytest.mark.parametrize("exact", [True, False])
def test_the_range_coder_has_no_float_scatter(exact):
    alphabet = jaxlm.Alphabet(256)
    counted = mixtures.skip_gram(STREAM, alphabet, [2])
    parts = counted, mixtures.cache(alphabet, 9), neural.feed_forward(KEY, alphabet)
    predictor = exact_predictor(counted) if exact else coder.Predictor(parts, jnp.zeros(3))
    state = coder.start_coder(4, predictor.context_size)
    blank = np.zeros((4, 8), np.int16), np.zeros((4, 28), np.uint8)
    traced = coder.advance_coder.trace(0, predictor, state, *blank)
    assert not float_scatters(traced.lower(lowering_platforms=("cuda",)).as_text())


@pytest.mark.parametrize("count", [1, 64])
@pytest.mark.parametrize("name", [*NETWORKS, "tempered"])
def test_sampling_multiplies_in_float32(name, count):
    """A GPU's default is float32 for one lane and TF32 for many."""
    with jax.default_matmul_precision("default"):
        text = lower(lambda model, key: jaxlm.sample(model, key, count), "cuda", build(name), KEY)
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
