import itertools

import jax
import numpy as np
import pytest

from jaxlm.applications.compression.coder import rounded
from jaxlm.applications.compression.predictors import trie_of
from tests.models import ALPHABET, build


@pytest.mark.parametrize("name", ["kneser-ney", "unigram"])
def test_every_distribution_has_the_same_bits(name):
    model = jax.tree.map(
        lambda x: rounded(np.asarray(x)) if x.dtype.kind == "f" else x, build(name)
    )
    contexts = np.array([*itertools.product(range(-1, ALPHABET.size), repeat=2)], np.int32)
    query = jax.jit(jax.vmap(lambda model, context: model.next_log_probs(context), (None, 0)))
    np.testing.assert_array_equal(query(trie_of(model), contexts), query(model, contexts))
