"""Scores for the lines or records of a text, and for its unknown words."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxlm.inference.scoring import SentenceScores, score_tokens, sum_sentences
from jaxlm.inference.windows import distribution_width, each_block, token_log_probs
from jaxlm.io.documents import Document
from jaxlm.mixtures.cache_model import Cache
from jaxlm.mixtures.classes import ClassModel
from jaxlm.mixtures.mixture import Mixture
from jaxlm.mixtures.skipgram import SkipGram
from jaxlm.mixtures.tempered import Tempered
from jaxlm.model import Model, scoring_width
from jaxlm.ngram.model import BackoffModel, has_counted, log_backoff, rarest_unigram
from jaxlm.streams import PAD, sentence_spans
from jaxlm.text.encode import Coded
from jaxlm.text.tokenizer import Tokenizer

# Give an unknown word only its own part of the probability of `<unk>`.
#
# A model that met `<unk>` in training gives it the probability of all unknown words together, which
# is often more than any known word has. One unknown word is rarer than every word that the
# vocabulary kept, so it gets the probability of the least likely token in its place.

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
        return learnt_unknown(model.base)
    if isinstance(model, Tempered):
        return bool(learnt_unknown(model.model))
    if isinstance(model, BackoffModel):
        return bool(has_counted(model, unknown))
    if isinstance(model, SkipGram):  # in which a token has a second id as a context
        ids = unknown, unknown + model.alphabet.size
        return any(has_counted(model.ngrams, id) for id in ids)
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
        mixed = model.score_by_parts(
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
        return score_with_unknown_words(model.base, own_ids, unknown, learnt, mesh)[places]
    if isinstance(model, BackoffModel):  # which need not build the distribution
        query: Any = _least_by_backing_off, scoring_width(model)
        arguments = [rarest_unigram(model, model.alphabet.unknown)]
    else:
        query, arguments = (_least_of_distribution, distribution_width(model)), []
    blocks = each_block(*query, model, stream, *arguments, places=places, mesh=mesh)
    return np.concatenate([rows for _, rows in blocks])


def _least_by_backing_off(model: BackoffModel, contexts: Array, _: Array, rarest: Array) -> Array:
    return rarest + jax.vmap(log_backoff, (None, 0))(model, contexts)


def _least_of_distribution(model: Model, contexts: Array, tokens: Array) -> Array:
    log_probs = _distribution(model, contexts, tokens)
    return jnp.min(log_probs, axis=1, where=log_probs > -jnp.inf, initial=0)


def _has_counted_in_class(model: ClassModel, unknown: int) -> bool:
    """A token that the corpus lacks counts once, so its share divides all others in its class."""
    classes, log_shares = np.asarray(model.classes), np.asarray(model.log_shares, np.float64)
    ratios = np.exp(log_shares[classes == classes[unknown]] - log_shares[unknown])
    if len(ratios) == 1:
        return bool(has_counted(model.base, int(classes[unknown])))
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
    return isinstance(model, ClassModel) and model.base.alphabet.unknown is not None


# Scores for the lines of a text, or for its records.


class Scored(NamedTuple):
    stream: Int[np.ndarray, " tokens"]
    log_probs: Float[np.ndarray, " tokens"]
    # Each line or record that was not skipped, and which those are.
    rows: SentenceScores
    kept: Bool[np.ndarray, " given"]
    # How many tokens are unknown, and how many there are besides boundaries.
    unknown: tuple[int, int]
    # What a later part of the same file needs of this one.
    context: Int[np.ndarray, " _context"]


class Layout(NamedTuple):
    """The ids that a model reads in order to score a stream.

    Blank lines are left out, because a cache would count them against the lines that follow.
    Each is scored where it would have stood.
    """

    ids: Int[np.ndarray, " ids"]
    # Where each token of the stream stands among the `ids`, or would if it were not `blank`.
    places: Int[np.ndarray, " tokens"] | slice
    blank: Int[np.ndarray, " _blank"]
    # What a later part of the same file needs of this one.
    context: Int[np.ndarray, " _context"]

    def log_probs(
        self, model: Model, scores: Float[np.ndarray, " ids"], mesh: Mesh | None
    ) -> Float[np.ndarray, " _tokens"]:
        """Turn the scores of the `ids` into those of the stream."""
        log_probs = scores[self.places]
        if len(self.blank):
            places, boundary = np.asarray(self.places)[self.blank], model.alphabet.boundary
            log_probs[self.blank] = token_log_probs(model, self.ids, boundary, places, mesh)
        return log_probs


def score_documents(
    model: Model,
    tokenizer: Tokenizer,
    documents: Sequence[Document],
    eos: bool,
    context: Any = (),
    mesh: Mesh | None = None,
    learnt: Learnt = False,
) -> Scored:
    """`context` holds the ids that went before, which a model with a cache can see. `learnt` says
    whether the model has learnt `<unk>`, of which an unknown word then gets only a part.
    """
    if learnt:
        coded, unknown = tokenizer.encode_marking_unknown(documents, keep_blank=True)
    else:
        coded, unknown = tokenizer.encode_documents(documents, keep_blank=True), None
    # Bytes and arrays of ids have no blank lines to skip, in training and evaluation either.
    verbatim = tokenizer.unit == "byte" or any(document.ids is not None for document in documents)
    layout = lay_out(model, coded.stream, context, verbatim)
    marked = np.zeros(len(layout.ids), bool)
    if unknown is not None:
        marked[np.arange(len(marked))[layout.places][unknown]] = True
    scores = score_with_unknown_words(model, layout.ids, marked, learnt, mesh)
    return sum_documents(model, coded, layout.log_probs(model, scores, mesh), layout.context, eos)


def lined_up(scored: Scored, documents: Sequence[Document]) -> SentenceScores:
    """Return the rows, with NaN for each line of plain text that was skipped as bad."""
    if scored.kept.all() or any(document.records for document in documents):
        return scored.rows
    places = np.cumsum(scored.kept)[~scored.kept]
    columns = zip(vars(scored.rows).values(), (np.nan, 0, 0), strict=True)
    return SentenceScores(*(np.insert(column, places, fill) for column, fill in columns))


def lay_out(model: Model, stream: np.ndarray, context: Any, verbatim: bool = False) -> Layout:
    """The stream follows the `context`. If it is `verbatim`, it keeps its blank lines."""
    boundary, blank = model.alphabet.boundary, np.zeros(0, np.int64)
    if not (verbatim or isinstance(model, BackoffModel)):  # which never looks past a boundary
        ends = np.flatnonzero(stream == boundary)
        blank = ends[(ends == 0) | np.isin(stream[ends - 1], (boundary, PAD))]
    kept = np.delete(stream, blank) if len(blank) else stream
    ids = np.concatenate([context, kept]) if len(context) else kept
    later = ids[max(len(ids) - model.context_size, 0) :]
    if not len(blank):
        return Layout(ids, slice(len(context), None), blank, later)
    tokens = np.arange(len(stream))
    places = len(context) + tokens - np.searchsorted(blank, tokens)
    return Layout(np.append(ids, np.int32(PAD)), places, blank, later)


def sum_documents(
    model: Model, coded: Coded, log_probs: np.ndarray, context: np.ndarray, eos: bool
) -> Scored:
    """Add up the rows. A record is the sum of its sentences. Without `eos`, their ends become
    padding.
    """
    stream, sentences = coded.stream, coded.sentences
    rows = sum_sentences(log_probs, stream, model.alphabet)
    unknown = int(rows.oov.sum()), int(rows.tokens.sum()) - len(rows.tokens)
    if not eos:
        ends = stream == model.alphabet.boundary
        starts, stops = sentence_spans(stream, model.alphabet.boundary)
        log_probs, stream = np.where(ends, 0, log_probs), np.where(ends, PAD, stream)
        totals = np.add.reduceat(log_probs, starts, dtype=np.float64)
        rows = SentenceScores(totals, rows.tokens - ends[stops - 1], rows.oov)
    if sentences is None:
        return Scored(stream, log_probs, rows, np.ones(len(rows.tokens), bool), unknown, context)
    firsts = (np.cumsum(sentences) - sentences)[sentences > 0]
    rows = SentenceScores(*(np.add.reduceat(column, firsts) for column in vars(rows).values()))
    return Scored(stream, log_probs, rows, sentences > 0, unknown, context)
