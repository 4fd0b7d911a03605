"""One small model of every kind, for the tests that hold for any model."""

from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

import jaxlm
from jaxlm import mixtures, neural, ngram, pipeline, suffixes
from jaxlm.ngram.packed import renormalized
from jaxlm.ngram.tables import model_of, tables_of
from jaxlm.runtime import devices, tuning
from tests.mixtures.gates import randomly_gated

SMOOTHERS = {name: getattr(ngram, kind) for name, kind in pipeline.SMOOTHERS.items()}
TEXT = "the cat sat\nthe dog sat down\na cat ran\nthe cat ran down the hill\na dog sat\nsat\n"
TOKENIZER, STREAM = jaxlm.tokenize(TEXT)
ALPHABET = TOKENIZER.alphabet
HELD_OUT = TOKENIZER.encode("the cat sat down\n\na fox ran down the hill\ndog", keep_blank=True)

NETWORKS = {
    "mlp": {},
    "mlp-deep-tied": {
        "hidden": (8, 6),
        "tied": True,
        "activation": "tanh",
        "initializer": "xavier",
    },
    "mlp-bfloat16": {"dtype": "bfloat16"},
}
CLASSES = np.arange(ALPHABET.size) % 3
OTHERS = {
    "unigram": lambda: ngram.estimate(ngram.count(STREAM, ALPHABET, 1)),
    "padded-counts": lambda: ngram.estimate(ngram.count_padded(STREAM, ALPHABET, 3)),
    "packed": lambda: renormalized(ngram.pack(bigrams_of(build("modified-kneser-ney")), 2)),
    "loglinear": lambda: jax.tree.map(
        lambda x: jax.random.normal(jax.random.key(1), x.shape),
        neural.log_linear(ALPHABET, context=2),
    ),
    "mlp-triggers": lambda: randomized(
        neural.feed_forward(jax.random.key(1), ALPHABET, context=2, hidden=8, triggers=5), 0.3
    ),
    "loglinear-triggers": lambda: randomized(neural.log_linear(ALPHABET, context=2, triggers=5), 1),
    "skipgram": lambda: mixtures.skip_gram(STREAM, ALPHABET, (1, 3)),
    "classes": lambda: mixtures.class_model(STREAM, ALPHABET, CLASSES, 2),
    "cache": lambda: mixtures.cache(ALPHABET, 6, decay=0.8, bigram_weight=0.3),
    "mixture": lambda: mixtures.mix([build("mle"), build("loglinear")], weights=[0.3, 0.7]),
    "gated": lambda: randomly_gated(build("mle"), build("loglinear")),
    "adapter": lambda: neural.adapt(
        residual, (build("add-k"), build("loglinear").weights[0], 0.5), ALPHABET, context=2
    ),
    "topics": lambda: mixtures.topic_model(STREAM, ALPHABET, [0, 1, 0, 0, 1, 1], 2),
    "suffixes": lambda: suffixes.build(STREAM, ALPHABET, context=10),
    "tempered": lambda: mixtures.Tempered(build("mlp"), jnp.float32(1.5)),
}
NAMES = [*SMOOTHERS, *NETWORKS, *OTHERS]


def build(name):
    return _build(name, devices.current(), tuning.current())


def bigrams_of(model):
    return model_of(tables_of(model)[:2], ALPHABET)


def residual(params, contexts, key):
    base, table, scale = params
    return jax.vmap(base.next_log_probs)(contexts) + scale * table[contexts[:, 0]]


def randomized(model, scale):
    random = np.random.default_rng(1)
    return jax.tree.map(lambda x: jnp.float32(random.normal(0, scale, x.shape)), model)


def altered(model, alter):
    """With `alter` applied to every float leaf."""
    return jax.tree.map(lambda x: alter(x) if x.dtype == jnp.float32 else x, model)


@cache
def _build(name, _device, _tuning):
    if name in NETWORKS:
        settings = {"context": 3, "embedding": 4, "hidden": 8} | NETWORKS[name]
        return neural.feed_forward(jax.random.key(1), ALPHABET, **settings)
    if name in OTHERS:
        return OTHERS[name]()
    return ngram.estimate(ngram.count(STREAM, ALPHABET, 3), SMOOTHERS[name]())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Table:
    """A user's own bigram model, with nothing but the interface. Row 0 starts a sentence."""

    table: jax.Array
    context_size = 1

    @property
    def alphabet(self):
        return jaxlm.Alphabet(len(self.table), unknown=1)

    def log_probs(self, stream):
        before = jnp.maximum(jnp.append(0, stream[:-1]), 0)
        return jnp.where(stream < 0, 0, jnp.log(self.table[before, stream]))

    def next_log_probs(self, context):
        return jnp.log(self.table[jnp.maximum(jnp.append(0, context)[-1], 0)])
