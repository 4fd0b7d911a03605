from dataclasses import dataclass, replace
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxlm import PAD, Alphabet, neural
from jaxlm.neural import softmax
from jaxlm.neural.batches import Examples
from jaxlm.neural.steps import check_memory, choose_step, make_optimizer
from jaxlm.runtime import memory, meshes
from tests.models import ALPHABET, STREAM, build

KEY = jax.random.key(0)
WORDS = Alphabet(250_000)


def ids(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


def working_bytes(function, *shapes):
    return jax.jit(function).lower(*shapes).compile().memory_analysis().temp_size_in_bytes


def make_mlp():
    return neural.feed_forward(KEY, WORDS, embedding=8, hidden=8)


@pytest.mark.parametrize("name", ["mlp", "loglinear"])
def test_blocks_give_the_same_loss_and_gradient(name, monkeypatch):
    """With dropout, padding, and a last block that overlaps."""
    model = build(name)
    batch = neural.examples(model, np.append(STREAM, np.int32([PAD, PAD])))

    @jax.jit
    def both(model):
        whole = jax.value_and_grad(neural.loss)(model, batch, KEY)
        monkeypatch.setattr(softmax, "block_width", lambda examples, vocabulary: 4)
        return whole, jax.value_and_grad(neural.loss)(model, batch, KEY)

    assert "scan" in str(both.trace(model).jaxpr)
    chex.assert_trees_all_close(*both(model), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "size", "shared"),
    [
        (make_mlp, 4096, True),
        (partial(neural.log_linear, Alphabet(8192), context=1), 1 << 17, False),
    ],
)
@pytest.mark.usefixtures("on_cpu")
def test_a_step_holds_a_small_part_of_the_logits(make, size, shared, mesh, monkeypatch):
    model, row = jax.eval_shape(make), meshes.flat(mesh) if shared else None
    recipe = neural.Recipe(batch_size=size, optimizer="sgd", learning_rate=0.01, warmup=0, epochs=1)
    state = jax.eval_shape(make_optimizer(recipe, 10).init, model)
    step = choose_step(model, None, recipe, 10, row)
    batch = Examples(ids(size, model.context_size), ids(size))
    logits = 4 * size * model.alphabet.size
    alone = 3 if jax.__version_info__ >= (0, 12) else 2  # JAX 0.10 keeps more temporaries
    assert working_bytes(step, model, state, batch, KEY) < logits / (64 if shared else alone)
    monkeypatch.setattr(memory, "free", lambda: logits)
    check_memory(model, size, recipe)


@pytest.mark.usefixtures("on_cpu")
def test_held_out_text_is_scored_in_smaller_batches():
    score = partial(softmax.stream_loss, batch_size=4096)
    assert working_bytes(score, jax.eval_shape(make_mlp), ids(10_000)) < 4 * 4096 * WORDS.size / 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bigram(neural.SoftmaxModel):
    """A model that a user might write."""

    table: jax.Array
    bias: jax.Array
    alphabet = ALPHABET
    context_size = 1

    def logits(self, contexts, key=None):
        return self.table[contexts[..., 0]] + self.bias

    def output_layer(self, contexts, key=None):
        apply = jax.tree_util.Partial(lambda ids, _, columns: columns.logits(ids), contexts)
        return neural.OutputLayer(apply, (), self)

    def with_bias(self, function):
        return replace(self, bias=function(self.bias))


@pytest.mark.slow
def test_a_subclass_trains_in_blocks_from_the_unigram(monkeypatch):
    recipe = neural.Recipe(epochs=3, batch_size=8, optimizer=optax.sgd(0.5))
    expected = neural.train(neural.log_linear(ALPHABET, context=1), STREAM, KEY, recipe).model
    monkeypatch.setattr(softmax, "block_width", lambda batch_size, vocabulary: 4)
    model = Bigram(jnp.zeros((ALPHABET.size, ALPHABET.size)), jnp.zeros(ALPHABET.size))
    assert softmax.needs_blocks(model, 8)
    found = neural.train(model, STREAM, KEY, recipe).model
    np.testing.assert_allclose(found.log_probs(STREAM), expected.log_probs(STREAM), atol=1e-5)
