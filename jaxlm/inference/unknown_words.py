"""Give an unknown word only its own part of the probability of `<unk>`.

A model that saw `<unk>` in training gives it the probability of all unknown words together, which
is often more than any known word has. A single unknown word is rarer than every word that the
vocabulary kept, so it gets the probability of the least likely token at its position.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxlm.inference.blocks import query_positions
from jaxlm.inference.scoring import score_tokens
from jaxlm.model import BoundsUnknown, Composite, LearnsUnknown, Learnt, Model, distribution_width
from jaxlm.streams import PAD

# The number of contexts in which a model is probed, to estimate how common it finds each token.
_PROBES = 32
# One context is a run of this many unknown tokens, because unknown tokens tend to come together.
_UNKNOWN_RUN = 8


def learnt_unknown(model: Model) -> Learnt:
    """Infer whether a model saw `<unk>` in training. Neither models nor their files hold counts."""
    if (unknown := model.alphabet.unknown) is None:
        return False
    if isinstance(model, Composite):
        parts = tuple(map(learnt_unknown, model.models))
        return parts if any(parts) else False
    if isinstance(model, LearnsUnknown):
        return model.learnt_unknown()
    return _predicts_unknown(model, unknown)


def score_with_unknown_words(
    model: Model,
    stream: Int[np.ndarray, " tokens"],
    unknown: Bool[np.ndarray, " tokens"],
    learnt: Learnt,
    mesh: Mesh | None = None,
) -> Float[np.ndarray, " tokens"]:
    """Like `score_tokens`, but the tokens marked `unknown` are single words, not a literal `<unk>`.

    `learnt` is the result of `learnt_unknown(model)`.
    """
    if not learnt or not unknown.any():
        return score_tokens(model, stream, mesh=mesh)
    if isinstance(model, Composite) and isinstance(learnt, tuple):
        of_part = dict(zip(map(id, model.models), learnt, strict=True))
        mixed = model.score_by_parts(
            lambda part: score_with_unknown_words(part, stream, unknown, of_part[id(part)], mesh)
        )
        return np.where(stream == PAD, np.float32(0), mixed)
    scores = score_tokens(model, stream, mesh=mesh)
    if isinstance(model, BoundsUnknown):
        least = model.least_log_probs(stream, unknown, learnt, mesh)
    else:
        least = least_of_distributions(model, stream, unknown, mesh)
    scores[unknown] = np.minimum(scores[unknown], least)
    return scores


def least_of_distributions(
    model: Model, stream: np.ndarray, unknown: np.ndarray, mesh: Mesh | None
) -> Float[np.ndarray, " _unknown"]:
    """Return the lowest finite log-probability of any token wherever `unknown` is true."""
    width, places = distribution_width(model), np.flatnonzero(unknown)
    blocks = query_positions(_least, width, model, stream, places=places, mesh=mesh)
    return np.concatenate([rows for _, rows in blocks])


def _predicts_unknown(model: Model, unknown: int) -> bool:
    """Return whether the model finds `<unk>` clearly likelier than the rarest tenth of tokens."""
    size, width = model.alphabet.size, distribution_width(model)
    stream = np.full((_PROBES, _UNKNOWN_RUN + 1), PAD, np.int32)
    stream[:, -2], stream[0, :-1] = np.linspace(0, size - 1, _PROBES), unknown
    places = np.arange(_UNKNOWN_RUN, stream.size, _UNKNOWN_RUN + 1)
    blocks = query_positions(_distributions, width, model, stream.ravel(), places=places)
    total = sum((np.exp(rows).sum(axis=0) for _, rows in blocks), np.zeros(size))
    return bool(total[unknown] > 2 * np.quantile(np.delete(total, unknown), 0.1))


def _distributions(model: Model, contexts: Array, _: Array) -> Array:
    return jax.vmap(model.next_log_probs)(contexts)


def _least(model: Model, contexts: Array, tokens: Array) -> Array:
    log_probs = _distributions(model, contexts, tokens)
    return jnp.min(log_probs, axis=1, where=log_probs > -jnp.inf, initial=0)
