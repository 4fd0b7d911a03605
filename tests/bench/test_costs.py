"""Counted costs equal counts by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm.bench import Cost, cost, workloads
from jaxlm.bench.shapes import MEDIUM, SMALL, Shape
from tests.models import build


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


X, W = array(8, 10), array(10, 10)
PRODUCT = 2 * 8 * 10 * 10


def three_layers(x, w):
    return jax.lax.scan(lambda x, _: (x @ w, None), x, length=3)[0]


def with_dead_code(x, w):
    return jax.jit(lambda: (x @ w, -x))()[1]


def branching(x, w):
    return jax.lax.cond(x[0, 0] > 0, lambda: x @ w @ w, lambda: x @ w)


def looping(x, w):
    return jax.lax.while_loop(lambda x: x[0, 0] < 5, lambda x: x @ w, x)


@pytest.mark.parametrize(
    ("function", "products", "others", "floats"),
    [
        (jnp.matmul, PRODUCT, 0, 80 + 100 + 80),
        (lambda x, w: jax.nn.relu(x @ w + 1).sum(), PRODUCT, 3 * 80, 80 + 100 + 1),
        (jax.vmap(jnp.matmul, (0, None)), PRODUCT, 0, 80 + 100 + 80),
        (jax.checkpoint(jnp.matmul), PRODUCT, 0, 80 + 100 + 80),
        (three_layers, 3 * PRODUCT, 0, 80 + 100 + 80),
        (with_dead_code, 0, 80, 80 + 80),
        (branching, PRODUCT, 0, 80 + 100 + 80),
        (looping, PRODUCT, 0, 80 + 100 + 80),
        # The sum's own value is not needed, so only the two backward products remain.
        (jax.grad(lambda x, w: (x @ w).sum(), (0, 1)), 2 * PRODUCT, 0, 2 * (80 + 100)),
    ],
)
def test_dense_functions(function, products, others, floats):
    assert cost(function, X, W) == Cost(products + others, 4 * floats, products)


def test_every_shard_counts():
    mesh, rows = jax.sharding.Mesh(jax.devices("cpu")[:2], "x"), jax.P("x")
    sharded = jax.shard_map(jnp.matmul, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows)
    assert cost(sharded, X, W) == cost(jnp.matmul, X, W)


def test_arithmetic_that_is_not_counted_gives_a_warning():
    with pytest.warns(UserWarning, match="fft is not counted"):
        cost(jnp.fft.rfft, X)


def test_a_convolution():
    def convolve(x, kernel):
        return jax.lax.conv(x, kernel, (1,), "VALID")

    # Each of 2 x 5 x 8 results sums 3 channels at 3 places.
    assert cost(convolve, array(2, 3, 10), array(5, 3, 3)).flops == 2 * (2 * 5 * 8) * (3 * 3)


@pytest.mark.parametrize(("ids", "rows_read"), [(7, 7), (5000, 1000)])
def test_a_table_counts_for_the_rows_that_are_read(ids, rows_read):
    table, places = np.zeros((1000, 4), np.float32), array(ids, dtype="int32")
    expected = Cost(0, 16 * rows_read + 4 * ids + 16 * ids, lookups=ids)
    assert cost(jax.jit(lambda table, places: table[places]), table, places) == expected
    assert cost(lambda places: jnp.asarray(table)[places], places) == expected


def test_the_dtype_is_that_of_the_products():
    def mixed(x, w):
        return jnp.exp((x.astype("bfloat16") @ w.astype("bfloat16")).astype("float32"))

    assert cost(mixed, X, W).dtype == "bfloat16"


@pytest.mark.parametrize("shape", [SMALL, MEDIUM, Shape(32_768, 4, 128, 512, 16, "bfloat16")])
def test_a_network_takes_two_flops_a_weight_to_score_and_six_to_train(shape):
    weights = shape.context * shape.embedding * shape.hidden + shape.hidden * shape.vocabulary
    model = jax.eval_shape(shape.model)
    scoring = cost(type(model).log_probs, model, array(shape.batch, dtype="int32"))
    assert (scoring.product_flops, scoring.dtype) == (2 * weights * shape.batch, shape.dtype)
    training = workloads.training_cost(shape)
    # A large step sums the biases' gradients in its products, through a column of ones.
    assert training.product_flops == pytest.approx(6 * weights * shape.batch, rel=0.002)
    # The weights and Adam's two moments are read and written.
    parameters = sum(leaf.size for leaf in jax.tree.leaves(model))
    assert training.bytes == pytest.approx(2 * 3 * 4 * parameters, rel=0.002)


def test_an_ngram_model_adds_weights_and_multiplies_no_matrices():
    model = build("kneser-ney")
    one, many = (cost(type(model).log_probs, model, array(n, dtype="int32")) for n in (1, 100))
    assert (many.flops, many.product_flops) == (100 * (2 * len(model.sizes) - 1), 0)
    assert many.lookups == 100 * one.lookups > 0


def test_a_build_is_counted_by_its_formula():
    model = build("kneser-ney")
    found = workloads.building_cost(model, 1000)
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    assert len(model.sizes) == 3
    assert found == Cost(5 * int(model.sizes.sum()), 4000 + 2 * 16_000 + stored, lookups=2000)


def test_a_function_that_cannot_be_traced_is_refused():
    with pytest.raises(jaxlm.InputError, match="by hand"):
        cost(np.sort, X)
