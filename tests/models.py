"""One small model of every kind, for the tests that hold for any model."""

from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp

import jaxlm
from jaxlm import neural, ngram
from jaxlm.ngram.smoothers import SMOOTHERS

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
NAMES = [*SMOOTHERS, "unigram", "padded-counts", *NETWORKS]


@cache
def build(name):
    if name in NETWORKS:
        settings = {"context": 3, "embedding": 4, "hidden": 8} | NETWORKS[name]
        return neural.feed_forward(jax.random.key(1), ALPHABET, **settings)
    if name == "unigram":
        return ngram.estimate(ngram.count(STREAM, ALPHABET, 1))
    if name == "padded-counts":
        return ngram.estimate(ngram.count_padded(STREAM, ALPHABET, 3))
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
