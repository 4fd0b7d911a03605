"""Scores for the lines of a text, or for its records."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int

from jaxlm.applications.unknown_words import Learnt, score_with_unknown_words
from jaxlm.inference.scoring import SentenceScores, sum_sentences
from jaxlm.inference.windows import token_log_probs
from jaxlm.model import Model
from jaxlm.ngram.model import BackoffModel
from jaxlm.text.assembly import Coded
from jaxlm.text.documents import Document
from jaxlm.text.streams import PAD, sentence_spans
from jaxlm.text.tokenizer import Tokenizer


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
        coded, unknown = tokenizer._encode_marking_unknown(documents, keep_blank=True)
    else:
        coded, unknown = tokenizer._encode(documents, keep_blank=True), None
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
