"""Give an unknown word only its own part of the probability of `<unk>`.

A model that met `<unk>` in training gives it the probability of all unknown words together, which
is often more than any known word has. One unknown word is rarer than every word that the
vocabulary kept, so it gets the probability of the least likely token in its place.
"""

from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxlm.inference.scoring import score_tokens
from jaxlm.inference.windows import distribution_width, each_block
from jaxlm.mixtures.classes import ClassModel
from jaxlm.mixtures.interpolation import Mixture
from jaxlm.mixtures.recency import Cache
from jaxlm.mixtures.skipgram import SkipGram
from jaxlm.mixtures.tempered import Tempered
from jaxlm.model import Model, scoring_width
from jaxlm.ngram import unseen
from jaxlm.ngram.model import BackoffModel
from jaxlm.text.streams import PAD

# Whether a model has learnt `<unk>`. For a mixture in which some have, one entry for each model.
Learnt = bool | tuple["Learnt", ...]

# How many contexts a model is asked about, to judge how common it thinks each token is.
_PROBES = 32
# One of them is a run of this many unknown tokens, because those tend to come together.
_RUN = 8


def learnt_unknown(model: Model) -> Learnt:
    """Find out from the model alone, because neither models nor their files hold counts."""
    if (unknown := model.alphabet.unknown) is None:
        return False
    if isinstance(model, Mixture):
        parts = tuple(learnt_unknown(part) for part in model.models)
        return any(parts) and parts
    if _is_widened(model):
        return learnt_unknown(model._model)
    if isinstance(model, Tempered):
        return bool(learnt_unknown(model.model))
    if isinstance(model, BackoffModel):
        return bool(unseen.has_counted(model, unknown))
    if isinstance(model, SkipGram):  # in which a token has a second id as a context
        ids = unknown, unknown + model.alphabet.size
        return any(unseen.has_counted(model._grams, id) for id in ids)
    if isinstance(model, ClassModel):
        return _has_counted_in_class(model, unknown)
    # A cache learns from the text that it scores.
    return isinstance(model, Cache) or _predicts_unknown(model, unknown)


def score_with_unknown_words(
    model: Model,
    stream: Int[np.ndarray, " tokens"],
    unknown: Bool[np.ndarray, " tokens"],
    learnt: Learnt,
    mesh: Mesh | None = None,
) -> Float[np.ndarray, " tokens"]:
    """`score_tokens`, where the tokens marked `unknown` are single words and not a literal `<unk>`.

    `learnt` is the result of `learnt_unknown(model)`.
    """
    if not learnt or not len(places := np.flatnonzero(unknown)):
        return score_tokens(model, stream, mesh=mesh)
    if isinstance(model, Mixture) and isinstance(learnt, tuple):
        of_part = dict(zip(map(id, model.models), learnt, strict=True))
        mixed = model._scored_by(
            lambda part: score_with_unknown_words(part, stream, unknown, of_part[id(part)], mesh)
        )
        return np.where(stream == PAD, np.float32(0), mixed)
    scores = score_tokens(model, stream, mesh=mesh)
    scores[places] = np.minimum(scores[places], _least(model, stream, unknown, learnt, mesh))
    return scores


def _least(
    model: Model, stream: np.ndarray, unknown: np.ndarray, learnt: Learnt, mesh: Mesh | None
) -> Float[np.ndarray, " _unknown"]:
    """The log-probability of the least likely token in the place of each unknown word."""
    places = np.flatnonzero(unknown)
    if isinstance(model, Cache):  # which rules out every word that it does not hold
        return np.full(len(places), -np.inf)
    if _is_widened(model):
        own_ids = np.append(model.classes, np.int32(PAD))[stream]
        return score_with_unknown_words(model._model, own_ids, unknown, learnt, mesh)[places]
    if isinstance(model, BackoffModel):  # which need not build the distribution
        query: Any = _least_by_backing_off, scoring_width(model)
        arguments = [unseen.rarest_unigram(model, model.alphabet.unknown)]
    else:
        query, arguments = (_least_of_distribution, distribution_width(model)), []
    blocks = each_block(*query, model, stream, *arguments, places=places, mesh=mesh)
    return np.concatenate([rows for _, rows in blocks])


def _least_by_backing_off(model: BackoffModel, contexts: Array, _: Array, rarest: Array) -> Array:
    return rarest + jax.vmap(unseen.log_backoff, (None, 0))(model, contexts)


def _least_of_distribution(model: Model, contexts: Array, tokens: Array) -> Array:
    log_probs = _distribution(model, contexts, tokens)
    return jnp.min(log_probs, axis=1, where=log_probs > -jnp.inf, initial=0)


def _has_counted_in_class(model: ClassModel, unknown: int) -> bool:
    """A token that the corpus lacks counts once, so its share divides all others in its class."""
    classes, log_shares = np.asarray(model.classes), np.asarray(model._log_shares, np.float64)
    ratios = np.exp(log_shares[classes == classes[unknown]] - log_shares[unknown])
    if len(ratios) == 1:
        return bool(unseen.has_counted(model._model, int(classes[unknown])))
    return not np.allclose(ratios, ratios.round(), rtol=1e-5, atol=0)


def _predicts_unknown(model: Model, unknown: int) -> bool:
    """Whether `<unk>` is clearly likelier than the rarest tenth of tokens, over some contexts."""
    size = model.alphabet.size
    stream = np.full((_PROBES, _RUN + 1), PAD, np.int32)
    stream[:, -2], stream[0, :-1] = np.linspace(0, size - 1, _PROBES), unknown
    places = np.arange(_RUN, stream.size, _RUN + 1)
    width = distribution_width(model)
    blocks = each_block(_distribution, width, model, stream.ravel(), places=places)
    total = sum((np.exp(rows).sum(axis=0) for _, rows in blocks), np.zeros(size))
    return bool(total[unknown] > 2 * np.quantile(np.delete(total, unknown), 0.1))


def _distribution(model: Model, contexts: Array, _: Array) -> Array:
    return jax.vmap(model.next_log_probs)(contexts)


def _is_widened(model: Model) -> TypeGuard[ClassModel]:
    """Whether it is a model of words that `mix` has extended to a joint vocabulary."""
    return isinstance(model, ClassModel) and model._model.alphabet.unknown is not None
