"""Any model seen as a table of bigrams."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm.inference.decoding import score_next
from jaxlm.inference.sampling import sample_quietly
from jaxlm.model import Model, signature
from jaxlm.text.streams import PAD

_SENTENCES, _LENGTH = 1024, 100
# The most contexts that are averaged for one row.
_CONTEXTS = 128


def bigram_table(
    model: Model, key: PRNGKeyArray, top: int
) -> tuple[Int[np.ndarray, " tokens"], Float[np.ndarray, "tokens tokens"]]:
    """The boundary and the commonest tokens in the model's own sentences, `top` in all, and the
    probability of each (a column) after each (a row).

    A row is the mean distribution after the places where its token was drawn, so a bigram model's
    is exact. The boundary, and a token that was never drawn, are read at a sentence's start.
    """
    size, boundary = model.alphabet.size, model.alphabet.boundary
    sentences = np.asarray(sample_quietly(model, key, _SENTENCES, max_length=_LENGTH))
    counts = np.bincount(sentences[sentences != PAD], minlength=size)
    counts[boundary] = sentences.size + 1
    ids = np.argsort(-counts, kind="stable")[:top]

    def row(token: int) -> np.ndarray:
        lines, places = np.nonzero(sentences == token)
        if token == boundary or not len(lines):
            hypotheses, lengths = np.full_like(sentences[:1], token), np.ones(1, np.int32)
        else:
            hypotheses, lengths = sentences[lines[:_CONTEXTS]], places[:_CONTEXTS] + 1
        again = np.arange(_CONTEXTS) % len(lengths)  # one shape for every row
        found = _after(model, hypotheses[again], lengths[again], ids, signature(model))
        return np.asarray(found)[: len(lengths)].mean(axis=0, dtype=np.float64)

    return ids, np.stack([*map(row, ids.tolist())])


@jax.jit(static_argnums=4)
def _after(model: Model, hypotheses: Array, lengths: Array, ids: Array, _: int) -> Array:
    return jnp.exp(score_next(model, hypotheses, lengths)[:, ids])
